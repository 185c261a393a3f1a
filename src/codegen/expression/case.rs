//! `CASE`. Every branch is computed, but fails only on the rows that take it.

use datafusion::arrow::datatypes::DataType;
use datafusion::physical_expr::expressions::CaseExpr;

use super::exact::{OnError, hull};
use super::{binary, cast, compare, lower, null, refuse};
use crate::codegen::Lowered;
use crate::codegen::builder::Builder;
use crate::codegen::value::Value;
use crate::ir::Term;

pub(super) fn case(builder: &mut Builder, case: &CaseExpr) -> Lowered<Value> {
    let base = case.expr().map(|base| lower(builder, base)).transpose()?;
    let mut undecided = base.as_ref().map_or_else(|| true.into(), Value::is_valid);
    let mut branches = Vec::new();
    for (when, then) in case.when_then_expr() {
        let mut test = builder.guarded(&undecided, |builder| lower(builder, when))?;
        if let Some(base) = &base {
            test = compare::identical(base, &test)?;
        }
        binary::expect_boolean(&test)?;
        let taken = &undecided & test.is_true();
        let value = builder.guarded(&taken, |builder| lower(builder, then))?;
        undecided = undecided & !test.is_true();
        branches.push((test.is_true(), value));
    }
    if let Some(base) = &base {
        undecided = undecided | !base.is_valid();
    }
    let otherwise = match case.else_expr() {
        Some(otherwise) => builder.guarded(&undecided, |builder| lower(builder, otherwise))?,
        None => null(&DataType::Null)?,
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
        result = choose(&test, &value, &result)?;
    }
    Ok(result)
}

/// `a` where `test` is true, and else `b`.
pub(in crate::codegen) fn choose(test: &Term, a: &Value, b: &Value) -> Lowered<Value> {
    let valid =
        (a.valid.is_some() || b.valid.is_some()).then(|| test.choose(a.is_valid(), b.is_valid()));
    let range = match [a, b].map(|value| value.is_valid().constant()) {
        [Some(0), _] => b.range,
        [_, Some(0)] => a.range,
        _ => a.range.zip(b.range).map(|(a, b)| hull(a, b)),
    };
    Ok(Value {
        range,
        ..Value::new(&a.data_type, test.choose(a, b), valid)?
    })
}
