//! Calls of DataFusion's built-in functions, which are known by their type and never by name.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::functions::datetime::to_timestamp::{
    ToTimestampFunc, ToTimestampMicrosFunc, ToTimestampMillisFunc, ToTimestampNanosFunc,
    ToTimestampSecondsFunc,
};
use datafusion::functions::{self as stock, core, datetime, string, unicode};
use datafusion::functions_nested as lists;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::{PhysicalExpr, ScalarFunctionExpr};

use super::exact::OnError;
use super::nested::Distance;
use super::real::{self, Real};
use super::text::Place;
use super::{
    cast, compare, digest, lower, lower_any, math, nested, new_text, numerals, plain, refuse,
    regex, retyped, text, time,
};
use crate::codegen::builder::Builder;
use crate::codegen::value::Value;
use crate::codegen::{Expr, Lowered};

/// Writes the terms of a call, whose result has the given type.
type Writer = fn(&mut Arguments, &DataType) -> Lowered<Value>;

/// The writer of the first of these types that the function of `call` has.
macro_rules! by_type {
    ($call:expr, $($function:ty => $writer:expr,)*) => {{
        let function = $call.fun().inner();
        None$(.or(function.is::<$function>().then_some($writer as Writer)))*
    }};
}

/// The functions that work through all of a string. A small dictionary spares them that.
pub(super) fn of_text(call: &ScalarFunctionExpr) -> Option<Writer> {
    // Its type is that of all the SHA-2 functions.
    if *call.fun() == *stock::crypto::sha256() {
        return Some(digest::sha256);
    }
    by_type!(call,
        string::concat::ConcatFunc => |call, to| new_text::concat(call, false, to),
        string::concat_ws::ConcatWsFunc => |call, to| new_text::concat(call, true, to),
        string::lower::LowerFunc => |call, to| new_text::change_case(call, true, to),
        string::upper::UpperFunc => |call, to| new_text::change_case(call, false, to),
        string::replace::ReplaceFunc => new_text::replace,
        unicode::lpad::LPadFunc => |call, to| new_text::pad(call, true, to),
        unicode::rpad::RPadFunc => |call, to| new_text::pad(call, false, to),
        string::ltrim::LtrimFunc => |call, to| text::trim(call, [true, false], to),
        string::rtrim::RtrimFunc => |call, to| text::trim(call, [false, true], to),
        string::btrim::BTrimFunc => |call, to| text::trim(call, [true, true], to),
        string::split_part::SplitPartFunc => text::split_part,
        unicode::strpos::StrposFunc => text::strpos,
        stock::regex::regexplike::RegexpLikeFunc => text::regexp_like,
        stock::regex::regexpreplace::RegexpReplaceFunc => regex::replace,
        stock::regex::regexpmatch::RegexpMatchFunc => regex::groups,
        stock::regex::regexpcount::RegexpCountFunc => regex::count,
        stock::crypto::md5::Md5Func => digest::md5,
        stock::encoding::inner::EncodeFunc => digest::encode,
    )
}

fn of_others(call: &ScalarFunctionExpr) -> Option<Writer> {
    // These two have no type that can be named.
    if *call.fun() == *stock::math::degrees() {
        return Some(|call, _| real::scaled(call, (1f32.to_degrees(), 1f64.to_degrees())));
    } else if *call.fun() == *stock::math::radians() {
        return Some(|call, _| real::scaled(call, (1f32.to_radians(), 1f64.to_radians())));
    }
    by_type!(call,
        stock::math::abs::AbsFunc => |call, _| math::abs(call),
        stock::math::round::RoundFunc => math::round,
        stock::math::trunc::TruncFunc => |call, _| math::trunc(call),
        stock::math::floor::FloorFunc => |call, _| math::floor_or_ceil(call, false),
        stock::math::ceil::CeilFunc => |call, _| math::floor_or_ceil(call, true),
        stock::math::signum::SignumFunc => |call, _| real::signum(call),
        stock::math::nans::IsNanFunc => |call, _| real::is_nan(call),
        stock::math::nanvl::NanvlFunc => |call, _| real::nanvl(call),
        core::greatest::GreatestFunc => |call, _| compare::extreme(call, Operator::Gt),
        core::least::LeastFunc => |call, _| compare::extreme(call, Operator::Lt),
        core::nullif::NullIfFunc => |call, _| {
            let [value, other] = call.values()?;
            compare::null_if(value, &other)
        },
        unicode::character_length::CharacterLengthFunc => |call, to| text::length(call, true, to),
        string::octet_length::OctetLengthFunc => |call, to| text::length(call, false, to),
        unicode::substr::SubstrFunc => text::substr,
        unicode::left::LeftFunc => |call, to| text::end(call, false, to),
        unicode::right::RightFunc => |call, to| text::end(call, true, to),
        string::starts_with::StartsWithFunc => |call, _| text::has(call, Place::Start),
        string::ends_with::EndsWithFunc => |call, _| text::has(call, Place::End),
        string::contains::ContainsFunc => |call, _| text::has(call, Place::Anywhere),
        stock::math::random::RandomFunc => |call, to| Value::new(to, call.builder.draw()?, None),
        core::getfield::GetFieldFunc => nested::get_field,
        lists::extract::ArrayElement => nested::array_element,
        lists::length::ArrayLength => |call, to| nested::length(call, false, to),
        lists::cardinality::Cardinality => |call, to| nested::length(call, true, to),
        lists::empty::ArrayEmpty => nested::is_empty,
        lists::array_has::ArrayHas => nested::has,
        lists::array_has::ArrayHasAll => |call, to| nested::has_some(call, true, to),
        lists::array_has::ArrayHasAny => |call, to| nested::has_some(call, false, to),
        lists::string::StringToArray => nested::split,
        lists::distance::ArrayDistance => |call, to| nested::distance(call, Distance::Euclidean, to),
        lists::cosine_distance::CosineDistance => |call, to| nested::distance(call, Distance::Cosine, to),
        lists::inner_product::InnerProduct => |call, to| nested::distance(call, Distance::InnerProduct, to),
        datetime::to_char::ToCharFunc => time::to_char,
        datetime::date_part::DatePartFunc => time::date_part,
        datetime::date_trunc::DateTruncFunc => |call, _| time::date_trunc(call),
        datetime::date_bin::DateBinFunc => |call, _| time::date_bin(call),
        datetime::make_date::MakeDateFunc => |call, _| time::make_date(call),
        datetime::to_unixtime::ToUnixtimeFunc => |call, _| time::to_unixtime(call),
        datetime::to_local_time::ToLocalTimeFunc => time::to_local_time,
        ToTimestampFunc => |call, to| to_timestamp(call, true, to),
        ToTimestampSecondsFunc => |call, to| to_timestamp(call, false, to),
        ToTimestampMillisFunc => |call, to| to_timestamp(call, false, to),
        ToTimestampMicrosFunc => |call, to| to_timestamp(call, false, to),
        ToTimestampNanosFunc => |call, to| to_timestamp(call, false, to),
        // A second argument is the time zone, which the result's type has.
        datetime::from_unixtime::FromUnixtimeFunc => |call, to| {
            let seconds = call.value(0)?;
            cast::cast(call.builder, seconds, to, OnError::Fail)
        },
    )
}

pub(super) fn call(
    builder: &mut Builder,
    expr: &Expr,
    call: &ScalarFunctionExpr,
) -> Lowered<Value> {
    let to = plain(call.return_type());
    let arguments = &mut Arguments {
        builder,
        call: expr,
        name: call.name(),
        exprs: call.args(),
        has_dictionary: false,
    };
    let result = if let Some(writer) = of_others(call).or_else(|| of_text(call)) {
        writer(arguments, to)
    } else if let Some(real) = Real::of(call.fun()) {
        real.call(arguments)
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
    pub call: &'a Expr,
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

    /// The argument at `index`, which must be a list, a map or a struct.
    pub fn nested(&mut self, index: usize) -> Lowered<Value> {
        let Some(expr) = self.exprs.get(index) else {
            return self.refuse_form("so few arguments");
        };
        match lower_any(self.builder, expr)? {
            value if value.data_type.is_nested() => Ok(value),
            value => self.refuse(&value),
        }
    }

    pub fn list(&mut self, index: usize) -> Lowered<Value> {
        match self.nested(index)? {
            value if value.data_type.is_list() => Ok(value),
            value => self.refuse(&value),
        }
    }

    /// All the arguments, of which there must be `N`.
    pub fn values<const N: usize>(&mut self) -> Lowered<[Value; N]> {
        let values = self.all()?.try_into();
        values.or_else(|_| self.refuse_form("that number of arguments"))
    }

    /// All the arguments, of which there must be one at least.
    pub fn all(&mut self) -> Lowered<Vec<Value>> {
        (0..self.exprs.len().max(1))
            .map(|index| self.value(index))
            .collect()
    }

    /// The argument at `index`, which must be a string.
    pub fn string(&mut self, index: usize) -> Lowered<Value> {
        let value = self.value(index)?;
        match value.data_type.is_string() {
            true => Ok(value),
            false => self.refuse(&value),
        }
    }

    pub fn strings(&mut self) -> Lowered<Vec<Value>> {
        (0..self.exprs.len().max(1))
            .map(|index| self.string(index))
            .collect()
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
    if let (true, DataType::Timestamp(unit, None)) = (from.is_string(), to) {
        return numerals::read_timestamp(arguments.builder, arguments.call, &value, *unit);
    } else if from.is_integer() && from_seconds {
        let seconds = DataType::Timestamp(TimeUnit::Second, None);
        value = cast::cast(arguments.builder, value, &seconds, OnError::Fail)?;
    } else if !matches!(from, DataType::Timestamp(..)) && (from_seconds || !from.is_numeric()) {
        return arguments.refuse(&value);
    }
    cast::cast(arguments.builder, value, to, OnError::Fail)
}
