//! Guesses the size of a stock plan's result.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::stats::Precision;
use datafusion::common::{Result, Statistics};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfig};
use datafusion::datasource::source::DataSourceExec;
use datafusion::physical_plan::statistics::{ChildStats, StatisticsArgs, StatisticsContext};

use crate::pipeline::Plan;

/// A field of CSV or JSON takes about so many bytes, and a compressed file so many times fewer.
pub(super) const FIELD_BYTES: u64 = 8;
const COMPRESSION: u64 = 4;

pub(crate) fn estimated_rows(plan: &Plan) -> Option<usize> {
    rows(plan, |_| None)
}

/// The same, but files that have no statistics count by their size.
pub(crate) fn guessed_rows(plan: &Plan) -> Option<usize> {
    rows(plan, rows_in_files)
}

fn rows(plan: &Plan, guess: fn(&Plan) -> Option<usize>) -> Option<usize> {
    statistics(plan, guess).ok()?.num_rows.get_value().copied()
}

/// The rows of a scan of files, by their size.
fn rows_in_files(scan: &Plan) -> Option<usize> {
    let config = scan
        .downcast_ref::<DataSourceExec>()?
        .data_source()
        .downcast_ref::<FileScanConfig>()?;
    let files = config.file_groups.iter().flat_map(FileGroup::iter);
    let bytes = text_bytes(config, files);
    let rows = bytes / FIELD_BYTES / config.file_schema().fields().len().max(1) as u64;
    Some(scan.fetch().unwrap_or(usize::MAX).min(rows as usize))
}

/// About the bytes that some `files` of a scan have once they are inflated.
pub(super) fn text_bytes<'a>(
    config: &FileScanConfig,
    files: impl Iterator<Item = &'a PartitionedFile>,
) -> u64 {
    let stored: u64 = files.map(PartitionedFile::effective_size).sum();
    match config.file_compression_type.is_compressed() {
        true => COMPRESSION * stored,
        false => stored,
    }
}

/// DataFusion's statistics, but only the row count of a table in memory. The rest of those visit
/// each of its arrays, which takes milliseconds.
#[recursive::recursive]
fn statistics(plan: &Plan, guess: fn(&Plan) -> Option<usize>) -> Result<Arc<Statistics>> {
    let unknown = |plan: &Plan| Statistics::new_unknown(&plan.schema());
    if let Some(rows) = rows_in_memory(plan) {
        return Ok(unknown(plan).with_num_rows(Precision::Exact(rows)).into());
    }
    let requests = plan.child_stats_requests(None);
    let of_child = |(child, request): (&Plan, ChildStats)| match request {
        ChildStats::Skip => Ok(unknown(child).into()),
        ChildStats::At(None) => statistics(child, guess),
        ChildStats::At(partition) => StatisticsContext::new().compute(
            child.as_ref(),
            &StatisticsArgs::new().with_partition(partition),
        ),
    };
    let children = plan.children().into_iter().zip(requests).map(of_child);
    let own = plan.statistics_from_inputs(
        &children.collect::<Result<Vec<_>>>()?,
        &StatisticsArgs::new(),
    )?;
    Ok(
        match (own.num_rows == Precision::Absent)
            .then(|| guess(plan))
            .flatten()
        {
            Some(rows) => unknown(plan).with_num_rows(Precision::Inexact(rows)).into(),
            None => own,
        },
    )
}

fn rows_in_memory(scan: &Plan) -> Option<usize> {
    let source = scan.downcast_ref::<DataSourceExec>()?.data_source();
    let partitions = source.downcast_ref::<MemorySourceConfig>()?.partitions();
    let batches = partitions.iter().flatten();
    (scan.fetch().is_none()).then(|| batches.map(RecordBatch::num_rows).sum())
}
