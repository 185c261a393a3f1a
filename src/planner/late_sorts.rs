//! Lifts a sort above the join that DataFusion has pushed it through. The device's join keeps no order.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::physical_expr::expressions::DynamicFilterPhysicalExpr;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::{HashJoinExec, NestedLoopJoinExec};
use datafusion::physical_plan::limit::GlobalLimitExec;
use datafusion::physical_plan::sorts::sort::SortExec;

use crate::pipeline::Plan;
use crate::plan::is_in_order;

/// A plan of the same rows in the same order, if it has such a sort. With a limit, stock may never join most rows.
pub(super) fn with_late_sorts(plan: &Plan) -> Result<Option<Plan>> {
    let lifted = Arc::clone(plan)
        .transform_up(|node| Ok(lifted(&node)?.map_or(Transformed::no(node), Transformed::yes)))?;
    let has_limit = |node: &Plan| Ok(node.fetch().is_some() || node.is::<GlobalLimitExec>());
    Ok((lifted.transformed && !plan.exists(has_limit)?).then_some(lifted.data))
}

fn lifted(join: &Plan) -> Result<Option<Plan>> {
    if !(join.is::<HashJoinExec>() || join.is::<NestedLoopJoinExec>()) {
        return Ok(None);
    }
    let (left, right) = (join.children()[0], join.children()[1]);
    let (Some(sort), Some(order)) = (right.downcast_ref::<SortExec>(), join.output_ordering())
    else {
        return Ok(None);
    };
    // The join's projection may have dropped a key that the rows are still to be in the order of.
    let mut orders = join.equivalence_properties().oeq_class().iter();
    if !orders.any(|order| order.len() >= sort.expr().len()) {
        return Ok(None);
    }
    // The join's own dynamic filter only spared the sort some rows.
    let is_dynamic = |filter: &&FilterExec| {
        filter.predicate().is::<DynamicFilterPhysicalExpr>() && filter.projection().is_none()
    };
    let filter = sort.input().downcast_ref().filter(is_dynamic);
    let unsorted = filter.map_or(sort.input(), FilterExec::input);
    let unsorted = replace_children_if_necessary(
        Arc::clone(join),
        vec![Arc::clone(left), Arc::clone(unsorted)],
    )?;
    let late = SortExec::new(order.clone(), unsorted)
        .with_preserve_partitioning(sort.preserve_partitioning());
    let late = Arc::new(late) as Plan;
    Ok(is_in_order(&late, join.properties())?.then_some(late))
}
