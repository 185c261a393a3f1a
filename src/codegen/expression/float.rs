//! Operations on floats, which give the host's own NaNs.

use std::hint::black_box;

use datafusion::logical_expr::Operator;

use crate::codegen::Lowered;
use crate::codegen::value::Value;
use crate::ir::{Op, Term, call};

pub(super) fn arithmetic(a: &Value, op: Operator, b: &Value) -> Lowered<Value> {
    let result = match op {
        Operator::Plus => call!(Add, a, b),
        Operator::Minus => call!(Sub, a, b),
        Operator::Multiply => call!(Mul, a, b),
        Operator::Divide => call!(Div, a, b),
        _ => call!(FloatRemainder, a, b),
    };
    // The sign of a new NaN depends on the processor and, for a remainder, on its library.
    let nan = match op {
        Operator::Modulo => black_box(1f64) % black_box(0.),
        _ => black_box(0f64) / black_box(0.),
    };
    Value::of(
        &a.data_type,
        call!(WithHostNan, result, a, b, nan.is_sign_negative()),
        [a, b],
    )
}

/// Applies `op`, which makes a whole number.
pub(super) fn whole(op: Op, value: &Value) -> Lowered<Value> {
    let result = Term::apply(op, vec![value.into()]);
    Value::of(
        &value.data_type,
        call!(WithHostNan, result, value, value, false),
        [value],
    )
}
