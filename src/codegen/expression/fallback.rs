//! Chooses how an expression is computed, where there is more than the row program's own way.

use datafusion::common::tree_node::TreeNode;
use datafusion::physical_expr::expressions::DynamicFilterPhysicalExpr;
use datafusion::physical_expr::scalar_subquery::ScalarSubqueryExpr;
use datafusion::physical_expr_common::physical_expr::is_volatile;

use super::{case, refuse};
use crate::codegen::builder::Builder;
use crate::codegen::derived::{by_stock, look_up};
use crate::codegen::value::Value;
use crate::codegen::{Expr, Lowered};
use crate::ir::Term;

/// Whether `expr` gives the same whenever it is evaluated for a row, as each program that needs it does that anew.
fn is_repeatable(expr: &Expr) -> bool {
    let changes = expr.exists(|part| Ok(part.is::<DynamicFilterPhysicalExpr>()));
    !is_volatile(expr) && matches!(changes, Ok(false))
}

/// The value of `expr` from a table over its columns' dictionaries, if they have small ones.
pub(super) fn from_dictionaries(builder: &mut Builder, expr: &Expr) -> Option<Value> {
    // The table outlasts a run of the plan, which a subquery's value does not.
    let is_fixed = || {
        matches!(
            expr.exists(|part| Ok(part.is::<ScalarSubqueryExpr>())),
            Ok(false)
        )
    };
    if !builder.output_layout().is_resident || !is_repeatable(expr) || !is_fixed() {
        return None;
    }
    builder.attempt(|builder| look_up(builder, expr)).ok()
}

/// The value of `expr`, which the device lacks, from stock DataFusion.
pub(super) fn from_stock(builder: &mut Builder, expr: &Expr) -> Option<Value> {
    let value = from_dictionaries(builder, expr).or_else(|| {
        let may_visit = builder.may_visit_host && is_repeatable(expr);
        may_visit.then(|| builder.attempt(|builder| by_stock(builder, expr)).ok())?
    })?;
    builder.by_stock.push(expr.to_string());
    Some(value)
}

/// The value of `expr`, of which the device has computed the common cases: those where `is_common` is true.
pub(super) fn with_rare_cases(
    builder: &mut Builder,
    expr: &Expr,
    (common, is_common): (Value, Term),
) -> Lowered<Value> {
    if !builder.may_visit_host || !is_repeatable(expr) {
        return refuse(format!("the rare cases of {expr}"));
    }
    let is_rare = common.is_valid() & !is_common;
    let rare = builder.guarded(&is_rare, |builder| by_stock(builder, expr))?;
    case::choose(&is_rare, &rare, &common)
}
