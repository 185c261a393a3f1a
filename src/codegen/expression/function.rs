//! Calls of DataFusion's built-in functions, which are known by their type and never by name.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::functions::core::nullif::NullIfFunc;
use datafusion::functions::datetime::date_bin::DateBinFunc;
use datafusion::functions::datetime::date_part::DatePartFunc;
use datafusion::functions::datetime::date_trunc::DateTruncFunc;
use datafusion::functions::datetime::from_unixtime::FromUnixtimeFunc;
use datafusion::functions::datetime::to_timestamp::{
    ToTimestampFunc, ToTimestampMicrosFunc, ToTimestampMillisFunc, ToTimestampNanosFunc,
    ToTimestampSecondsFunc,
};
use datafusion::functions::math::{
    abs::AbsFunc, ceil::CeilFunc, floor::FloorFunc, round::RoundFunc,
};
use datafusion::functions::string::{
    contains::ContainsFunc, ends_with::EndsWithFunc, octet_length::OctetLengthFunc,
    starts_with::StartsWithFunc,
};
use datafusion::functions::unicode::{
    character_length::CharacterLengthFunc, left::LeftFunc, right::RightFunc, substr::SubstrFunc,
};
use datafusion::physical_expr::{PhysicalExpr, ScalarFunctionExpr};

use super::exact::OnError;
use super::{cast, compare, lower, math, plain, refuse, retyped, text, time};
use crate::codegen::builder::Builder;
use crate::codegen::value::Value;
use crate::codegen::{Expr, Lowered};

pub(super) fn call(builder: &mut Builder, call: &ScalarFunctionExpr) -> Lowered<Value> {
    let function = call.fun().inner();
    let to = plain(call.return_type());
    let arguments = &mut Arguments {
        builder,
        name: call.name(),
        exprs: call.args(),
        has_dictionary: false,
    };
    let result = if function.is::<AbsFunc>() {
        math::abs(arguments)
    } else if function.is::<RoundFunc>() {
        math::round(arguments, to)
    } else if function.is::<FloorFunc>() {
        math::floor_or_ceil(arguments, "floor")
    } else if function.is::<CeilFunc>() {
        math::floor_or_ceil(arguments, "ceil")
    } else if function.is::<NullIfFunc>() {
        let [value, other] = arguments.values()?;
        compare::null_if(arguments.builder, value, &other)
    } else if function.is::<CharacterLengthFunc>() {
        text::length(arguments, true, to)
    } else if function.is::<OctetLengthFunc>() {
        text::length(arguments, false, to)
    } else if function.is::<SubstrFunc>() {
        text::substr(arguments, to)
    } else if function.is::<LeftFunc>() {
        text::end(arguments, false, to)
    } else if function.is::<RightFunc>() {
        text::end(arguments, true, to)
    } else if function.is::<StartsWithFunc>() {
        text::has(arguments, text::Place::Start)
    } else if function.is::<EndsWithFunc>() {
        text::has(arguments, text::Place::End)
    } else if function.is::<ContainsFunc>() {
        text::has(arguments, text::Place::Anywhere)
    } else if function.is::<DatePartFunc>() {
        time::date_part(arguments, to)
    } else if function.is::<DateTruncFunc>() {
        time::date_trunc(arguments)
    } else if function.is::<DateBinFunc>() {
        time::date_bin(arguments)
    } else if function.is::<ToTimestampFunc>() {
        to_timestamp(arguments, true, to)
    } else if function.is::<ToTimestampSecondsFunc>()
        || function.is::<ToTimestampMillisFunc>()
        || function.is::<ToTimestampMicrosFunc>()
        || function.is::<ToTimestampNanosFunc>()
    {
        to_timestamp(arguments, false, to)
    } else if function.is::<FromUnixtimeFunc>() {
        // A second argument is the time zone, which the result's type has.
        let seconds = arguments.value(0)?;
        cast::cast(arguments.builder, seconds, to, OnError::Fail)
    } else {
        refuse(format!("the function {}", call.name()))
    }?;
    if plain(&result.data_type) != to {
        return arguments.refuse(&result);
    }
    if arguments.has_dictionary {
        // Some functions are planned with a dictionary, and then fail on it.
        call.evaluate(&RecordBatch::new_empty(Arc::clone(builder.schema())))?;
    }
    Ok(retyped(result, call.return_type()))
}

/// The arguments of a call, not yet compiled, as a function needs some to be literals.
pub(crate) struct Arguments<'a> {
    pub builder: &'a mut Builder,
    pub exprs: &'a [Expr],
    name: &'a str,
    has_dictionary: bool,
}

impl Arguments<'_> {
    /// The argument at `index`, out of its dictionary.
    pub fn value(&mut self, index: usize) -> Lowered<Value> {
        let Some(expr) = self.exprs.get(index) else {
            return self.refuse_form("so few arguments");
        };
        let value = lower(self.builder, expr)?;
        let data_type = plain(&value.data_type).clone();
        self.has_dictionary |= data_type != value.data_type;
        Ok(retyped(value, &data_type))
    }

    /// All the arguments, of which there must be `N`.
    pub fn values<const N: usize>(&mut self) -> Lowered<[Value; N]> {
        let values = (0..self.exprs.len()).map(|index| self.value(index));
        let values = values.collect::<Lowered<Vec<_>>>()?.try_into();
        values.or_else(|_| self.refuse_form("that number of arguments"))
    }

    /// Refuses the function for the type of `value`.
    pub fn refuse<T>(&self, value: &Value) -> Lowered<T> {
        refuse(format!("{} of {}", self.name, value.data_type))
    }

    pub fn refuse_form<T>(&self, form: &str) -> Lowered<T> {
        refuse(format!("{} with {form}", self.name))
    }
}

/// An integer counts seconds if `from_seconds`, and else the units of `to`.
fn to_timestamp(arguments: &mut Arguments, from_seconds: bool, to: &DataType) -> Lowered<Value> {
    let [mut value] = arguments.values()?;
    let from = &value.data_type;
    if from.is_integer() && from_seconds {
        let seconds = DataType::Timestamp(TimeUnit::Second, None);
        value = cast::cast(arguments.builder, value, &seconds, OnError::Fail)?;
    } else if !matches!(from, DataType::Timestamp(..)) && (from_seconds || !from.is_numeric()) {
        return arguments.refuse(&value);
    }
    cast::cast(arguments.builder, value, to, OnError::Fail)
}
