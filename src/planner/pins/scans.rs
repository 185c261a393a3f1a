//! Finds the scans whose rows may go straight to a device node.

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{LogicalPlan, TableScan};

fn is_operator(node: &LogicalPlan) -> bool {
    use LogicalPlan::{Aggregate, Join, Sort, Union, Unnest, Window};
    matches!(
        node,
        Aggregate(_) | Window(_) | Join(_) | Union(_) | Unnest(_) | Sort(_)
    )
}

pub(super) fn is_step(node: &LogicalPlan) -> bool {
    matches!(
        node,
        LogicalPlan::Projection(_) | LogicalPlan::Filter(_) | LogicalPlan::SubqueryAlias(_)
    )
}

/// `plan`, with what `replace` gives for each scan that only filters and projections keep from an
/// aggregate, a window, a join, a union, an unnest or a sort.
pub(super) fn replace_scans(
    plan: &LogicalPlan,
    mut replace: impl FnMut(&TableScan) -> Result<Option<LogicalPlan>>,
) -> Result<LogicalPlan> {
    let replaced = plan
        .clone()
        .transform_up_with_subqueries(|node| match is_operator(&node) {
            true => node.map_children(|child| below_operator(child, &mut replace)),
            false => Ok(Transformed::no(node)),
        });
    Ok(replaced?.data)
}

#[recursive::recursive]
fn below_operator(
    plan: LogicalPlan,
    replace: &mut impl FnMut(&TableScan) -> Result<Option<LogicalPlan>>,
) -> Result<Transformed<LogicalPlan>> {
    match &plan {
        step if is_step(step) => plan.map_children(|child| below_operator(child, replace)),
        LogicalPlan::TableScan(scan) => {
            Ok(replace(scan)?.map_or(Transformed::no(plan), Transformed::yes))
        }
        _ => Ok(Transformed::no(plan)),
    }
}

/// The scans of `plan` that [`replace_scans`] passes by, each with the operator that reads it.
pub(super) fn scans_out_of_reach(plan: &LogicalPlan) -> Result<Vec<(TableScan, String)>> {
    let mut scans = Vec::new();
    plan.apply_with_subqueries(|node| {
        if is_step(node) || is_operator(node) {
            return Ok(TreeNodeRecursion::Continue);
        }
        for mut input in node.inputs() {
            while is_step(input) {
                input = input.inputs()[0];
            }
            if let LogicalPlan::TableScan(scan) = input {
                scans.push((scan.clone(), node.display().to_string()));
            }
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(scans)
}
