//! Visits the batches of a table in memory, on several threads if it has many.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::catalog::MemTable;
use datafusion::common::Result;
use futures::future::try_join_all;
use tokio::runtime::Handle;

use crate::pipeline::blocking;

/// Each array is a cache miss. From so many on, other threads take them. On 16 cores beside an
/// H100, that halves the time of a pinned `sum` over 73,000 arrays.
pub(crate) const MANY_ARRAYS: usize = 8192;
const MOST_THREADS: usize = 8;

/// What `visit` makes of the number and the batches of each partition. It touches so many `arrays`
/// in all.
pub(crate) async fn map_partitions<T: Send + 'static>(
    table: &MemTable,
    arrays: usize,
    visit: impl Fn(usize, &[RecordBatch]) -> T + Send + Sync + 'static,
) -> Result<Vec<T>> {
    let partitions = Vec::from_iter(table.batches.iter().cloned().enumerate());
    let threads = (arrays / MANY_ARRAYS).min(MOST_THREADS);
    // Stock DataFusion plans without a runtime too.
    if threads == 0 || Handle::try_current().is_err() {
        let mut made = Vec::new();
        for (index, batches) in partitions {
            made.push(visit(index, &batches.read().await));
        }
        return Ok(made);
    }
    let visit = Arc::new(visit);
    let shares = partitions.chunks(partitions.len().div_ceil(threads).max(1));
    let shares = shares.map(|share| {
        let (share, visit) = (Vec::from(share), Arc::clone(&visit));
        blocking(move || {
            let share = share.iter();
            let made = share.map(|(index, batches)| visit(*index, &batches.blocking_read()));
            Ok(Vec::from_iter(made))
        })
    });
    let made = try_join_all(Vec::from_iter(shares)).await?;
    Ok(made.into_iter().flatten().collect())
}
