//! Guesses the size of a stock plan's result.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::stats::Precision;
use datafusion::common::{Result, Statistics};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::physical_plan::statistics::{ChildStats, StatisticsArgs, StatisticsContext};

use crate::pipeline::Plan;

pub(crate) fn estimated_rows(plan: &Plan) -> Option<usize> {
    statistics(plan).ok()?.num_rows.get_value().copied()
}

/// DataFusion's statistics, but only the row count of a table in memory. The rest of those visit
/// each of its arrays, which takes milliseconds.
#[recursive::recursive]
fn statistics(plan: &Plan) -> Result<Arc<Statistics>> {
    let unknown = |plan: &Plan| Statistics::new_unknown(&plan.schema());
    if let Some(rows) = rows_in_memory(plan) {
        return Ok(unknown(plan).with_num_rows(Precision::Exact(rows)).into());
    }
    let requests = plan.child_stats_requests(None);
    let of_child = |(child, request): (&Plan, ChildStats)| match request {
        ChildStats::Skip => Ok(unknown(child).into()),
        ChildStats::At(None) => statistics(child),
        ChildStats::At(partition) => StatisticsContext::new().compute(
            child.as_ref(),
            &StatisticsArgs::new().with_partition(partition),
        ),
    };
    let children = plan.children().into_iter().zip(requests).map(of_child);
    plan.statistics_from_inputs(
        &children.collect::<Result<Vec<_>>>()?,
        &StatisticsArgs::new(),
    )
}

fn rows_in_memory(scan: &Plan) -> Option<usize> {
    let source = scan.downcast_ref::<DataSourceExec>()?.data_source();
    let partitions = source.downcast_ref::<MemorySourceConfig>()?.partitions();
    let batches = partitions.iter().flatten();
    (scan.fetch().is_none()).then(|| batches.map(RecordBatch::num_rows).sum())
}
