//! The predicates of filters. A row that one term excludes does not fail in another, whichever comes
//! first: stock DataFusion never sees such a row if its scan prunes by that term.

use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::BinaryExpr;

use super::{check_size, lower};
use crate::codegen::builder::Builder;
use crate::codegen::{Expr, Lowered};
use crate::ir::Term;

/// What a predicate makes of a row.
pub(in crate::codegen) struct Verdict {
    /// Whether the row passes, or fails.
    pub stays: Term,
    pub fails: Option<Term>,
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
        let stays = fails
            .iter()
            .fold(value?.is_true(), |passes, fails| passes | fails);
        return Ok(Verdict { stays, fails });
    };
    let (left, is_or) = (judge(builder, link.left())?, *link.op() == Operator::Or);
    let is_open = if is_or {
        !&left.stays
    } else {
        left.stays.clone()
    };
    let right = builder.only_where(is_open.clone(), |builder| judge(builder, link.right()))?;
    if is_or {
        let right_fails = right.fails.map(|fails| is_open & fails);
        return Ok(Verdict {
            stays: left.stays | right.stays,
            fails: Term::any(left.fails.into_iter().chain(right_fails)),
        });
    }
    let stays = left.stays & right.stays;
    let fails = Term::any(left.fails.into_iter().chain(right.fails)).map(|fails| &stays & fails);
    Ok(Verdict { stays, fails })
}
