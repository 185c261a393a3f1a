//! Finds the scans whose rows may go straight to a device node.

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{LogicalPlan, TableScan};

/// `plan`, with what `replace` gives for each scan that only filters and projections keep from an
/// aggregate, a window or a top-k.
pub(super) fn replace_scans(
    plan: &LogicalPlan,
    mut replace: impl FnMut(&TableScan) -> Result<Option<LogicalPlan>>,
) -> Result<LogicalPlan> {
    let replaced = plan.clone().transform_up_with_subqueries(|node| {
        let is_operator = match &node {
            LogicalPlan::Aggregate(_) | LogicalPlan::Window(_) => true,
            LogicalPlan::Sort(sort) => sort.fetch.is_some(),
            _ => false,
        };
        match is_operator {
            true => node.map_children(|child| below_operator(child, &mut replace)),
            false => Ok(Transformed::no(node)),
        }
    });
    Ok(replaced?.data)
}

#[recursive::recursive]
fn below_operator(
    plan: LogicalPlan,
    replace: &mut impl FnMut(&TableScan) -> Result<Option<LogicalPlan>>,
) -> Result<Transformed<LogicalPlan>> {
    match &plan {
        LogicalPlan::Projection(_) | LogicalPlan::Filter(_) | LogicalPlan::SubqueryAlias(_) => {
            plan.map_children(|child| below_operator(child, replace))
        }
        LogicalPlan::TableScan(scan) => {
            Ok(replace(scan)?.map_or(Transformed::no(plan), Transformed::yes))
        }
        _ => Ok(Transformed::no(plan)),
    }
}
