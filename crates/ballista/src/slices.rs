//! Keeps the rows of a stage the same when several tasks each run a slice of its partitions.
//!
//! Ballista makes a task's plan by taking the other tasks' partitions out of the stage's leaves. That
//! cannot remove a partition that some other node makes, so every task would give its rows again.

use std::sync::Arc;

use ballista_core::execution_plans::{OrderedRangeRepartitionExec, UnorderedRangeRepartitionExec};
use ballista_scheduler::state::task_builder::restrict_plan_to_partitions;
use datafusion::arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::arrow::datatypes::Schema;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{JoinType, Result};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::joins::{
    HashJoinExec, NestedLoopJoinExec, PartitionMode, PiecewiseMergeJoinExec,
};
use datafusion::physical_plan::limit::LocalLimitExec;
use datafusion::physical_plan::placeholder_row::PlaceholderRowExec;

use crate::engine::Plan;

fn partition_count(plan: &Plan) -> usize {
    plan.output_partitioning().partition_count()
}

/// `stage`, with no leaf that Ballista would slice wrongly.
pub fn with_sliceable_leaves(stage: &Plan) -> Result<Plan> {
    Ok(Arc::clone(stage).transform_up(sliceable_leaf)?.data)
}

fn sliceable_leaf(node: Plan) -> Result<Transformed<Plan>> {
    // A slice of a table in memory loses the table's limit.
    let source = node.downcast_ref().map(DataSourceExec::data_source);
    if let Some(limit) = node.fetch()
        && source.is_some_and(|source| source.is::<MemorySourceConfig>())
    {
        return Ok(Transformed::yes(Arc::new(LocalLimitExec::new(node, limit))));
    }
    // Ballista puts a table in the place of these two leaves, but only in some tasks. The tasks then report
    // different numbers of nodes, so the scheduler drops the files of some: the query loses rows, or never ends.
    let (schema, batches) = if node.is::<EmptyExec>() {
        (node.schema(), Vec::new())
    } else if node.is::<PlaceholderRowExec>() {
        // This leaf may declare columns, but has no values for them, and so nothing reads them.
        let schema = Arc::new(Schema::empty());
        let one_row = RecordBatchOptions::new().with_row_count(Some(1));
        let row = RecordBatch::try_new_with_options(Arc::clone(&schema), Vec::new(), &one_row)?;
        (schema, vec![row])
    } else {
        return Ok(Transformed::no(node));
    };
    let partitions = vec![batches; partition_count(&node)];
    let table = MemorySourceConfig::try_new_exec(&partitions, schema, None)?;
    Ok(Transformed::yes(table))
}

/// Whether tasks can share the stage that `writer` ends. If not, one task must run all of it.
pub fn can_be_sliced(writer: &Plan) -> bool {
    let rows = below_range_exchange(writer).unwrap_or(writer.children()[0]);
    // What is left of no partitions is in every task, such as a union's input that gathers its rows in one.
    let leaves_nothing = restrict_plan_to_partitions(Arc::clone(rows), &[])
        .is_ok_and(|rest| partition_count(&rest) == 0);
    let shares_rows = |node: &Plan| Ok(partition_count(node) > 1 && shares_matches(node));
    leaves_nothing && partition_count(rows) > 1 && matches!(rows.exists(shares_rows), Ok(false))
}

/// The input of a parallel window's exchange, for which every task is meant to write every range.
fn below_range_exchange(node: &Plan) -> Option<&Plan> {
    let [input] = node.children()[..] else {
        return None;
    };
    match node.is::<OrderedRangeRepartitionExec>() || node.is::<UnorderedRangeRepartitionExec>() {
        true => Some(input),
        false => below_range_exchange(input),
    }
}

/// Whether `node` is a join whose partitions share a left input, and must agree on which of its rows matched.
fn shares_matches(node: &Plan) -> bool {
    let kind = if let Some(join) = node.downcast_ref::<HashJoinExec>() {
        (*join.partition_mode() == PartitionMode::CollectLeft).then(|| *join.join_type())
    } else if let Some(join) = node.downcast_ref::<NestedLoopJoinExec>() {
        Some(*join.join_type())
    } else {
        node.downcast_ref().map(PiecewiseMergeJoinExec::join_type)
    };
    use JoinType::{Full, Left, LeftAnti, LeftMark, LeftSemi};
    matches!(kind, Some(Left | Full | LeftSemi | LeftAnti | LeftMark))
}
