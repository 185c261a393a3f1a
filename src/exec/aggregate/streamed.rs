//! Aggregates rows from the host. All partitions gather and copy at once, and take turns at one
//! table, for as long as the device can hold it.

use std::sync::{Arc, OnceLock};

use datafusion::common::Result;
use futures::FutureExt;
use parking_lot::Mutex;

use super::Aggregate;
use super::accumulation::Accumulation;
use super::overflow::Overflow;
use crate::column::DeviceBatch;
use crate::device::Stream;
use crate::exec::task::Task;
use crate::exec::worker::{SLACK, unless_full};
use crate::exec::{Batches, Chunks, Job, Worker, Yield, in_parallel};

/// Rows are numbered by partition, then by their place in it, which takes this many bits.
const PARTITION_ROW_BITS: u32 = 44;
/// A table that has no room for so many rows is spilled.
const LEAST_SLICE_ROWS: usize = 1024;
/// A turn brings the memory for so many rows, so that a table of few groups is never spilled. A
/// larger table must find the rest free.
const FEW_GROUPS_ROWS: usize = 4 * LEAST_SLICE_ROWS;

struct Groups {
    operator: Arc<Aggregate>,
    task: Task,
    /// The table's own stream, which waits behind no copy.
    worker: Worker,
    /// The groups so far, until they overflow.
    table: Mutex<Option<Accumulation>>,
    overflow: OnceLock<Arc<Overflow>>,
}

/// Consumes `inputs`, and gives the work that is then left.
pub(super) async fn aggregate(
    operator: Arc<Aggregate>,
    task: Task,
    inputs: Vec<Batches>,
) -> Result<Job> {
    let groups = Arc::new(Groups {
        worker: task.measuring_worker().await?,
        table: Mutex::new(Some(Accumulation::new(&operator.code))),
        overflow: OnceLock::new(),
        operator,
        task,
    });
    let partitions = inputs.len();
    let feed = |(index, input)| Arc::clone(&groups).feed(index, (input, partitions));
    in_parallel(inputs.into_iter().enumerate().map(feed)).await?;
    let table = groups.table.lock().take();
    let result_bytes = |table: &Accumulation| table.groups() * groups.operator.row_bytes();
    Ok(Job {
        wish: SLACK
            + table
                .as_ref()
                .map_or(0, |table| table.folding_bytes() + result_bytes(table)),
        work: Box::new(move || {
            let finish = |table| {
                groups
                    .worker
                    .run_here(|stream| groups.finish(stream, table))
            };
            Ok(match table.map(finish).transpose()?.flatten() {
                Some(batch) => Yield::Device(batch),
                None => Yield::Later(Arc::clone(groups.overflow()).finish().boxed()),
            })
        }),
    })
}

impl Groups {
    fn overflow(&self) -> &Arc<Overflow> {
        let start = || Overflow::new(&self.operator, &self.task.outlet, Vec::new());
        self.overflow.get_or_init(start)
    }

    async fn feed(self: Arc<Self>, index: usize, input: (Batches, usize)) -> Result<()> {
        let (worker, context) = (self.task.worker(index).await?, &self.task.outlet.context);
        let mut chunks = Chunks::new(input, &self.operator.columns, &worker, context)
            .without_other_columns(&self.operator.input_schema);
        let mut first_row = ((self.task.partitions.start + index) as u64) << PARTITION_ROW_BITS;
        while let Some(chunk) = chunks.next(0).await? {
            let (this, rows, room) = (Arc::clone(&self), chunk.rows, worker.account().room());
            let spilling = self
                .overflow
                .get()
                .map(|overflow| overflow.wish(rows, room));
            let wish = chunk.wish + spilling.unwrap_or(self.operator.row_bytes() * FEW_GROUPS_ROWS);
            let add = move |stream: &Stream| {
                chunk.by_halves(
                    &mut { first_row },
                    |_, batches| this.operator.upload(stream, batches),
                    |first_row, batch| {
                        let first = std::mem::replace(first_row, *first_row + batch.rows() as u64);
                        this.add(stream, batch, first)
                    },
                )
            };
            worker.run(wish, add).await?;
            first_row += rows as u64;
        }
        Ok(())
    }

    fn add(&self, stream: &Stream, mut batch: DeviceBatch, mut first_row: u64) -> Result<()> {
        stream.synchronize()?;
        let mut table = self.table.lock();
        if let Some(groups) = &mut *table {
            let own_bytes = stream.account().available();
            while let Some(rows) = sure_rows(stream, groups, batch.rows()) {
                let slice = batch.slice(0, rows);
                self.worker
                    .run_here(|stream| groups.add(stream, &slice, first_row))?;
                (batch, first_row) = (batch.slice(rows, usize::MAX), first_row + rows as u64);
            }
            if batch.rows() == 0 {
                batch = DeviceBatch::default();
                self.worker
                    .run_here(|stream| groups.drop_spare_text(stream))?;
                if stream.account().may_keep() {
                    // The next partition needs the room for growth before this turn has ended.
                    stream.account().release_above(own_bytes);
                    return Ok(());
                }
            }
        }
        let full = table.take();
        drop(table);
        if let Some(full) = full {
            self.worker
                .run_here(|stream| self.overflow().spill(stream, full))?;
        }
        self.overflow().add(stream, &batch, first_row)
    }

    /// The aggregate's rows, unless they had to be spilled.
    fn finish(&self, stream: &Stream, table: Accumulation) -> Result<Option<DeviceBatch>> {
        if !stream.account().secure(table.folding_bytes() + SLACK) {
            return self.overflow().spill(stream, table).map(|()| None);
        }
        let (entries, heaps) = table.fold(stream)?;
        let batch = unless_full(self.operator.columns_of(stream, &entries, &heaps))?;
        match batch.ok().filter(|_| stream.account().may_keep()) {
            Some(batch) => Ok(Some(batch)),
            None => self
                .overflow()
                .add_groups(stream, &entries, &heaps)
                .map(|()| None),
        }
    }
}

/// How many of `rows` rows `groups` is sure to have the memory for. An add cannot be taken back.
fn sure_rows(stream: &Stream, groups: &Accumulation, mut rows: usize) -> Option<usize> {
    let secure = |bytes| stream.account().secure(bytes + SLACK);
    while rows > 0 && !secure(groups.most_bytes(rows)) && !secure(groups.tight_bytes(rows)) {
        rows = if rows > groups.groups().max(LEAST_SLICE_ROWS) {
            rows / 2
        } else {
            0
        };
    }
    (rows > 0).then_some(rows)
}
