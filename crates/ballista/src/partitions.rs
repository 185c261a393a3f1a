//! Whether later stages rely on which partition of a stage a row is in.

use ballista_core::execution_plans::{ShuffleReaderExec, SortShuffleWriterExec};
use datafusion::common::Result;
use datafusion::common::tree_node::TreeNode;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::{ExecutionPlanProperties, Partitioning};

use crate::engine::Plan;

fn is_by_keys(plan: &Plan) -> bool {
    matches!(
        plan.output_partitioning(),
        Partitioning::Hash(..) | Partitioning::Range(_)
    )
}

/// Whether they may rely on it, for the stage that `writer` ends.
pub fn keeps_partitions(writer: &Plan) -> Result<bool> {
    let mut top = writer.children()[0];
    while let Some(projection) = top.downcast_ref::<ProjectionExec>() {
        top = projection.input();
    }
    let keys = top.downcast_ref().map(AggregateExec::group_expr);
    let is_gathered = top.is::<SortExec>() || keys.is_some_and(|keys| keys.is_true_no_grouping());
    // That writer hashes the rows anew.
    if writer.is::<SortShuffleWriterExec>() || is_gathered {
        return Ok(false);
    }
    // The scheduler may know more of an earlier stage's rows than their reader declares.
    let is_undeclared = |node: &Plan| {
        let reader = node.downcast_ref::<ShuffleReaderExec>();
        Ok(reader.is_some_and(|reader| !reader.broadcast) && !is_by_keys(node))
    };
    Ok(is_by_keys(top) || top.exists(is_undeclared)?)
}
