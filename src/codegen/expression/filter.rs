//! The predicates of filters. A row that one term excludes does not fail in another, whichever comes
//! first: stock DataFusion never sees such a row if its scan prunes by that term.

use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::BinaryExpr;

use super::{check_size, lower};
use crate::codegen::builder::Builder;
use crate::codegen::{Expr, Lowered};

/// C++ for what a predicate makes of a row.
pub(in crate::codegen) struct Verdict {
    /// Whether the row passes, or fails.
    pub stays: String,
    pub fails: Option<String>,
}

pub(in crate::codegen) fn verdict(builder: &mut Builder, predicate: &Expr) -> Lowered<Verdict> {
    check_size(predicate)?;
    judge(builder, predicate)
}

#[recursive::recursive]
fn judge(builder: &mut Builder, predicate: &Expr) -> Lowered<Verdict> {
    let link = predicate.downcast_ref::<BinaryExpr>();
    let Some(link) = link.filter(|link| matches!(link.op(), Operator::And | Operator::Or)) else {
        let (value, fails) = builder.deferring_faults(|builder| lower(builder, predicate));
        let passes = value?.is_true();
        let stays = match &fails {
            Some(fails) => builder.flag(format!("{passes} | {fails}")),
            None => passes,
        };
        return Ok(Verdict { stays, fails });
    };
    let left = judge(builder, link.left())?;
    let not = if *link.op() == Operator::Or { "!" } else { "" };
    let is_open = format!("{not}({})", left.stays);
    let right = builder.only_where(is_open, |builder| judge(builder, link.right()))?;
    if *link.op() == Operator::And {
        let stays = builder.flag(format!("({}) & ({})", left.stays, right.stays));
        let fails = builder.any(left.fails.into_iter().chain(right.fails));
        let fails = fails.map(|fails| builder.flag(format!("{stays} & {fails}")));
        return Ok(Verdict { stays, fails });
    }
    let right_fails = right
        .fails
        .map(|fails| builder.flag(format!("!({}) & {fails}", left.stays)));
    Ok(Verdict {
        stays: builder.flag(format!("({}) | ({})", left.stays, right.stays)),
        fails: builder.any(left.fails.into_iter().chain(right_fails)),
    })
}
