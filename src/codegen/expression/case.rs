//! `CASE`. Every branch is computed, but fails only on the rows that take it.

use datafusion::arrow::datatypes::DataType;
use datafusion::physical_expr::expressions::CaseExpr;

use super::exact::{OnError, hull};
use super::{binary, cast, compare, lower, null, refuse};
use crate::codegen::Lowered;
use crate::codegen::builder::Builder;
use crate::codegen::value::Value;
use crate::column::Kind;

pub(super) fn case(builder: &mut Builder, case: &CaseExpr) -> Lowered<Value> {
    let base = case.expr().map(|base| lower(builder, base)).transpose()?;
    let mut undecided = base.as_ref().map_or("true", Value::is_valid).to_owned();
    let mut branches = Vec::new();
    for (when, then) in case.when_then_expr() {
        let mut test = builder.guarded(&undecided, |builder| lower(builder, when))?;
        if let Some(base) = &base {
            test = compare::identical(builder, base, &test)?;
        }
        binary::expect_boolean(&test)?;
        let taken = format!("({undecided} & {})", test.is_true());
        let value = builder.guarded(&taken, |builder| lower(builder, then))?;
        undecided = builder.variable(Kind::Bool, format!("{undecided} & !{}", test.is_true()));
        branches.push((test.is_true(), value));
    }
    if let Some(base) = &base {
        undecided = format!("{undecided} | !{}", base.is_valid());
    }
    let otherwise = match case.else_expr() {
        Some(otherwise) => builder.guarded(&undecided, |builder| lower(builder, otherwise))?,
        None => null(builder, &DataType::Null)?,
    };

    let mut types = branches.iter().map(|branch| &branch.1.data_type);
    let data_type = types.find(|data_type| !data_type.is_null());
    let data_type = data_type.unwrap_or(&otherwise.data_type).clone();
    let mut result = builder.guarded(&undecided, |builder| {
        cast::cast(builder, otherwise, &data_type, OnError::Null)
    })?;
    for (test, value) in branches.into_iter().rev() {
        if value.data_type != data_type && !value.data_type.is_null() {
            return refuse(format!("a CASE of {data_type} and {}", value.data_type));
        }
        let value = cast::cast(builder, value, &data_type, OnError::Null)?;
        result = choose(builder, &test, &value, &result)?;
    }
    Ok(result)
}

/// `a` where `test` is true, and else `b`.
pub(in crate::codegen) fn choose(
    builder: &mut Builder,
    test: &str,
    a: &Value,
    b: &Value,
) -> Lowered<Value> {
    let valid = match a.valid == b.valid {
        true => a.valid.clone(),
        false => {
            let code = format!("{test} ? {} : {}", a.is_valid(), b.is_valid());
            Some(builder.variable(Kind::Bool, code))
        }
    };
    let range = match (a.is_valid(), b.is_valid()) {
        ("false", _) => b.range,
        (_, "false") => a.range,
        _ => a.range.zip(b.range).map(|(a, b)| hull(a, b)),
    };
    let code = format!("{test} ? {} : {}", a.code, b.code);
    Ok(Value {
        range,
        ..builder.value(&a.data_type, code, valid)?
    })
}
