//! Operations on floats, which give the host's own NaNs.

use std::hint::black_box;

use datafusion::arrow::datatypes::DataType;
use datafusion::logical_expr::Operator;

use crate::codegen::Lowered;
use crate::codegen::builder::Builder;
use crate::codegen::value::Value;

pub(super) fn arithmetic(
    builder: &mut Builder,
    a: &Value,
    op: Operator,
    b: &Value,
) -> Lowered<Value> {
    let (x, y) = (&a.code, &b.code);
    // The sign of a new NaN depends on the processor and, for a remainder, on its library.
    let (result, nan) = match op {
        Operator::Modulo => (format!("fmod({x}, {y})"), black_box(1f64) % black_box(0.)),
        _ => (format!("{x} {op} {y}"), black_box(0f64) / black_box(0.)),
    };
    let negative = nan.is_sign_negative();
    let valid = builder.all([&a.valid, &b.valid]);
    builder.include("floats.cuh");
    let code = format!("sql::with_host_nan<{negative}>({result}, {x}, {y})");
    builder.value(&a.data_type, code, valid)
}

/// Applies `function`, which is one of CUDA's and makes a whole number.
pub(super) fn whole(builder: &mut Builder, function: &str, value: &Value) -> Lowered<Value> {
    let x = &value.code;
    builder.include("floats.cuh");
    let code = format!("sql::with_host_nan<false>({function}({x}), {x}, {x})");
    builder.value(&value.data_type, code, value.valid.clone())
}

/// Applies a function of `kernels/sql/floats.cuh`, whose result has the type `result`.
pub(super) fn apply(
    builder: &mut Builder,
    function: &str,
    value: &Value,
    result: &DataType,
) -> Lowered<Value> {
    builder.include("floats.cuh");
    let code = format!("sql::{function}({})", value.code);
    builder.value(result, code, value.valid.clone())
}
