//! Comparisons.

use datafusion::arrow::datatypes::DataType;
use datafusion::logical_expr::Operator;

use super::exact::I64;
use super::function::Arguments;
use super::{choose, plain, refuse};
use crate::codegen::Lowered;
use crate::codegen::value::Value;
use crate::column::Kind;
use crate::ir::call;

/// An SQL comparison operator, under which -0.0 equals 0.0.
pub(super) fn compare(a: &Value, op: Operator, b: &Value) -> Lowered<Value> {
    let holds = relation(a, op, b, true)?;
    let is_same = || holds.is_true() | !(a.is_valid() | b.is_valid());
    match op {
        Operator::IsDistinctFrom => Value::new(&DataType::Boolean, !is_same(), None),
        Operator::IsNotDistinctFrom => Value::new(&DataType::Boolean, is_same(), None),
        _ => Ok(holds),
    }
}

/// The equality of `IN`, `CASE` and `nullif`, under which floats are equal if their bits are.
pub(super) fn identical(a: &Value, b: &Value) -> Lowered<Value> {
    relation(a, Operator::Eq, b, false)
}

/// Checks that values of two types are held alike.
pub(super) fn expect_comparable(a: &DataType, b: &DataType) -> Lowered<()> {
    let (a, b) = (plain(a), plain(b));
    if (a == b || a.is_string() && b.is_string()) && Kind::of(a) != Some(Kind::I256) {
        return Ok(());
    }
    refuse(format!("comparisons of {a} with {b}"))
}

/// An `op` that is no order, and not `<>`, stands for `=`.
fn relation(a: &Value, op: Operator, b: &Value, zeros_are_equal: bool) -> Lowered<Value> {
    use Operator::{Gt, GtEq, Lt, LtEq, NotEq};
    expect_comparable(&a.data_type, &b.data_type)?;
    let fits_a_word = |value: &Value| value.range.is_some_and(|range| range.is_within(I64));
    // Stock does not look for zeros inside a dictionary.
    let place = |value: &Value| match zeros_are_equal && value.data_type.is_floating() {
        true => call!(PlaceInComparison, value),
        false => call!(PlaceInOrder, value),
    };
    let (x, y) = match a.kind {
        Kind::Text if matches!(op, Lt | LtEq | Gt | GtEq) => (call!(Compare, a, b), 0.into()),
        Kind::Text => (call!(Equal, a, b), true.into()),
        Kind::F32 | Kind::F64 => (place(a), place(b)),
        Kind::I128 if fits_a_word(a) && fits_a_word(b) => {
            (a.term.to(Kind::I64), b.term.to(Kind::I64))
        }
        _ => (a.term.clone(), b.term.clone()),
    };
    let holds = match op {
        NotEq => x.is_not(y),
        Lt => x.is_below(y),
        LtEq => x.is_at_most(y),
        Gt => x.is_above(y),
        GtEq => x.is_at_least(y),
        _ => x.is(y),
    };
    Value::of(&DataType::Boolean, holds, [a, b])
}

pub(super) fn null_if(value: Value, other: &Value) -> Lowered<Value> {
    let valid = Some(value.is_valid() & !identical(&value, other)?.is_true());
    Ok(Value { valid, ..value })
}

/// `greatest` or `least`, which skip nulls. A value takes the lead if it stands in the relation `op` to it.
pub(super) fn extreme(arguments: &mut Arguments, op: Operator) -> Lowered<Value> {
    let mut values = arguments.all()?;
    let first = values.remove(0);
    values.iter().try_fold(first, |lead, value| {
        let beats = value.is_valid() & (!lead.is_valid() | relation(value, op, &lead, false)?.term);
        let is_nullable = lead.valid.is_some() && value.valid.is_some();
        let chosen = choose(&beats, value, &lead)?;
        Ok(Value {
            valid: chosen.valid.filter(|_| is_nullable),
            ..chosen
        })
    })
}
