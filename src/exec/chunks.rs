//! Gathers an input's batches into chunks that are worth a copy and a launch.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::DataType::{BinaryView, Utf8View};
use datafusion::common::Result;
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::physical_plan::coop::make_cooperative;
use futures::stream::{self, Fuse};
use futures::{FutureExt, StreamExt, TryStreamExt};

use super::host::optional_bytes;
use super::worker::{SLACK, Worker, unless_full};
use super::{Batches, Plan};
use crate::column::upload_bytes;

/// On an H100, chunks of half this size upload a tenth slower, and larger ones gain little.
const MAX_ROWS: usize = 1 << 21;
const MAX_BYTES: usize = 64 << 20;
const GROWTH: usize = 8;
/// A chunk takes one part in so many of the device's room, so that many partitions work at once.
const ROOM_SHARE: usize = 32;
/// An upload holds a column packed and unpacked, and the ends of strings beside their views.
const UPLOAD_COPIES: usize = 2;
const SAMPLE_ROWS: usize = 64;

/// One partition of `plan`, which starts when it is first polled.
pub(crate) fn execute(plan: &Plan, partition: usize, context: &Arc<TaskContext>) -> Batches {
    let (plan, context) = (Arc::clone(plan), Arc::clone(context));
    let start = async move { plan.execute(partition, context).map(make_cooperative) };
    stream::once(start).try_flatten().boxed()
}

pub(crate) struct Chunk {
    pub batches: Vec<RecordBatch>,
    pub rows: usize,
    /// The device memory that its turn should have.
    pub wish: usize,
    held: MemoryReservation,
}

impl Chunk {
    /// Gives `commit` what `attempt` makes of the rows, in order. Rows for which `attempt` lacks the
    /// device memory are tried again in halves, so it must change nothing.
    pub fn by_halves<S, T>(
        self,
        state: &mut S,
        attempt: impl Fn(&S, &[RecordBatch]) -> Result<T>,
        mut commit: impl FnMut(&mut S, T) -> Result<()>,
    ) -> Result<()> {
        let mut left = vec![self.batches];
        while let Some(mut first) = left.pop() {
            let second = match (unless_full(attempt(state, &first))?, &mut first[..]) {
                (Ok(made), _) => {
                    commit(state, made)?;
                    continue;
                }
                (Err(full), [batch]) if batch.num_rows() == 1 => return Err(full),
                (Err(_), [batch]) => {
                    let half = batch.num_rows() / 2;
                    let second = batch.slice(half, batch.num_rows() - half);
                    *batch = batch.slice(0, half);
                    vec![second]
                }
                (Err(_), _) => first.split_off(first.len() / 2),
            };
            left.extend([second, first]);
        }
        Ok(())
    }
}

pub(crate) struct Chunks {
    input: Fuse<Batches>,
    /// What is left of a batch that was too large, last piece first.
    pieces: Vec<RecordBatch>,
    columns: Arc<[usize]>,
    rows: usize,
    /// The device memory that each row takes beside its upload.
    row_bytes: usize,
    most_device_bytes: usize,
    most_host_bytes: usize,
    memory: MemoryReservation,
    is_unbounded: bool,
}

impl Chunks {
    /// The chunks of `input`, one of so many `partitions`, of which `worker` uploads `columns`.
    pub fn new(
        (input, partitions): (Batches, usize),
        columns: &Arc<[usize]>,
        worker: &Worker,
        context: &TaskContext,
    ) -> Self {
        let pool = context.memory_pool();
        Self {
            input: input.fuse(),
            pieces: Vec::new(),
            columns: Arc::clone(columns),
            rows: MAX_ROWS,
            row_bytes: 0,
            most_device_bytes: (worker.account().room() / ROOM_SHARE).max(SLACK / 2),
            most_host_bytes: optional_bytes(pool) / partitions.max(1),
            memory: MemoryConsumer::new("CudaChunks").register(pool),
            is_unbounded: false,
        }
    }

    /// Leaves room for work that takes `row_bytes` of device memory for each row.
    pub fn working_with(self, row_bytes: usize) -> Self {
        Self { row_bytes, ..self }
    }

    /// Starts with one batch and grows from there, for an operator whose early results matter.
    pub fn starting_small(self) -> Self {
        Self { rows: 1, ..self }
    }

    /// An unbounded input may pause for ever, so what it has given must not wait for more.
    pub fn unbounded(self, is_unbounded: bool) -> Self {
        Self {
            is_unbounded,
            ..self
        }
    }

    /// The rows that no chunk has had.
    pub fn into_rest(self) -> Batches {
        let pieces = self.pieces.into_iter().rev().map(Ok);
        stream::iter(pieces).chain(self.input).boxed()
    }

    /// The next chunk, which has `least_rows` rows or more unless it is the last.
    pub async fn next(&mut self, least_rows: usize) -> Result<Option<Chunk>> {
        let mut chunk = Chunk {
            batches: Vec::new(),
            rows: 0,
            wish: 0,
            held: self.memory.new_empty(),
        };
        let (mut bytes, mut is_full) = (0, false);
        while chunk.rows < least_rows || !is_full {
            let next = match self.pieces.pop() {
                Some(piece) => Some(Ok(piece)),
                None if self.is_unbounded && chunk.rows > 0 => {
                    self.input.next().now_or_never().flatten()
                }
                None => self.input.next().await,
            };
            let Some(batch) = next.transpose()? else {
                break;
            };
            let (rows, (uploaded, on_host)) = (batch.num_rows(), self.sizes(&batch));
            let wish = UPLOAD_COPIES * uploaded + rows * self.row_bytes;
            let pieces = (wish / self.most_device_bytes)
                .max(rows / MAX_ROWS)
                .min(rows);
            if pieces > 1 {
                let piece_rows = rows.div_ceil(pieces + 1);
                let piece = |first| batch.slice(first, piece_rows.min(rows - first));
                self.pieces
                    .extend((0..rows).step_by(piece_rows).rev().map(piece));
            } else if rows > 0 {
                (chunk.rows, chunk.wish) = (chunk.rows + rows, chunk.wish + wish);
                bytes += uploaded;
                chunk.batches.push(batch);
                // The batch is here already, as one is in any operator. The next need not be.
                is_full = chunk.held.try_grow(on_host).is_err()
                    || chunk.held.size() >= self.most_host_bytes
                    || chunk.wish + wish > self.most_device_bytes
                    || chunk.rows >= self.rows
                    || bytes >= MAX_BYTES;
            }
        }
        chunk.wish += SLACK;
        self.rows = self
            .rows
            .max(chunk.rows.saturating_mul(GROWTH))
            .min(MAX_ROWS);
        Ok((chunk.rows > 0).then_some(chunk))
    }

    /// About the bytes of the columns that are uploaded, and those of all columns.
    fn sizes(&self, batch: &RecordBatch) -> (usize, usize) {
        let (mut uploaded, mut all) = (0, 0);
        for (index, column) in batch.columns().iter().enumerate() {
            let is_uploaded = self.columns.contains(&index);
            let bytes = match column.data_type() {
                // Measuring all the views would take longer than the query does with them.
                Utf8View | BinaryView if !is_uploaded && column.len() > SAMPLE_ROWS => {
                    upload_bytes(&column.slice(0, SAMPLE_ROWS)) * column.len() / SAMPLE_ROWS
                }
                _ => upload_bytes(column),
            };
            uploaded += bytes * usize::from(is_uploaded);
            all += if bytes > 0 {
                bytes
            } else {
                column.get_buffer_memory_size()
            };
        }
        (uploaded, all)
    }
}
