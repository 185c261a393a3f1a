//! Guesses the size of a stock plan's result.

use datafusion::arrow::array::RecordBatch;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::physical_plan::statistics::{StatisticsArgs, StatisticsContext};

use super::Plan;

pub(crate) fn estimated_rows(plan: &Plan) -> Option<usize> {
    rows_in_memory(plan).or_else(|| {
        let known = StatisticsContext::new().compute(plan.as_ref(), &StatisticsArgs::new());
        known.ok()?.num_rows.get_value().copied()
    })
}

/// The statistics of a table in memory visit each of its arrays, which takes milliseconds.
fn rows_in_memory(scan: &Plan) -> Option<usize> {
    let source = scan.downcast_ref::<DataSourceExec>()?.data_source();
    let partitions = source.downcast_ref::<MemorySourceConfig>()?.partitions();
    let batches = partitions.iter().flatten();
    (scan.fetch().is_none()).then(|| batches.map(RecordBatch::num_rows).sum())
}
