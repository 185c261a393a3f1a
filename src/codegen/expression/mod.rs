//! DataFusion's physical expressions as CUDA C++.

use datafusion::physical_expr::expressions::{Column, Literal};

use super::builder::Builder;
use super::value::Value;
use super::{Expr, Lowered, Unsupported};

/// Writes the code of `expr`, or says what the device lacks.
pub(super) fn compile(builder: &mut Builder, expr: &Expr) -> Lowered<Value> {
    if let Some(column) = expr.downcast_ref::<Column>() {
        return builder.column(column.index());
    }
    if let Some(literal) = expr.downcast_ref::<Literal>() {
        return builder.literal(literal.value());
    }
    Err(Unsupported(format!("the device lacks `{expr}`")))
}
