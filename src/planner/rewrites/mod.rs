//! Spells parts of a logical plan in ways that the device can run, and that give the same rows on the CPU.

mod tuples;
mod window_filters;

use std::borrow::Cow;

use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::logical_expr::LogicalPlan;

use self::tuples::{has_tuples, with_flat_keys};
use self::window_filters::{has_filter, without_filter};

pub(super) fn rewritten(plan: &LogicalPlan) -> Result<Cow<'_, LogicalPlan>> {
    let search = plan.apply_with_subqueries(|node| {
        Ok(match has_tuples(node) || has_filter(node) {
            true => TreeNodeRecursion::Stop,
            false => TreeNodeRecursion::Continue,
        })
    })?;
    if search != TreeNodeRecursion::Stop {
        return Ok(Cow::Borrowed(plan));
    }
    let rewritten = plan.clone().transform_down_with_subqueries(|node| {
        with_flat_keys(node)?.transform_data(without_filter)
    })?;
    Ok(Cow::Owned(rewritten.data))
}
