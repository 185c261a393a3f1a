//! Gathers an input's batches into chunks that are worth a copy and a launch.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, NullArray, RecordBatch, RecordBatchOptions};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::utils::memory::RecordBatchMemoryCounter;
use datafusion::common::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::physical_plan::coop::make_cooperative;
use futures::stream::{self, Fuse};
use futures::{FutureExt, StreamExt, TryStreamExt};

use super::host::optional_bytes;
use super::worker::{SLACK, Worker};
use super::{Batches, Plan};
use crate::column::upload_bytes;

/// On an H100, chunks of half this size upload a tenth slower, and larger ones gain little.
const MAX_ROWS: usize = 1 << 21;
/// A chunk uploads no more than this, and holds no more on the host.
const MAX_BYTES: usize = 64 << 20;
const GROWTH: usize = 8;
/// A chunk takes one part in so many of the device's room, so that many partitions work at once.
const ROOM_SHARE: usize = 32;
/// An upload holds a column packed and unpacked, and the ends of strings beside their views.
const UPLOAD_COPIES: usize = 2;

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
    /// device memory are tried again in halves, so it must change nothing. So are those with a row
    /// that fails, until all batches before that row's are committed.
    pub fn by_halves<S, T>(
        self,
        state: &mut S,
        attempt: impl Fn(&S, &[RecordBatch]) -> Result<T>,
        mut commit: impl FnMut(&mut S, T) -> Result<()>,
    ) -> Result<()> {
        let mut left = vec![self.batches];
        while let Some(mut first) = left.pop() {
            let second = match (attempt(state, &first), &mut first[..]) {
                (Ok(made), _) => {
                    commit(state, made)?;
                    continue;
                }
                (Err(fault @ DataFusionError::External(_)), _) => return Err(fault),
                (Err(error), [batch])
                    if batch.num_rows() == 1
                        || !matches!(error, DataFusionError::ResourcesExhausted(_)) =>
                {
                    return Err(error);
                }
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
    is_eager: bool,
    /// The error that came after the last chunk's batches.
    error: Option<DataFusionError>,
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
            most_host_bytes: MAX_BYTES.min(optional_bytes(pool) / partitions.max(1)),
            memory: MemoryConsumer::new("CudaChunks").register(pool),
            is_eager: false,
            error: None,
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

    /// Has no batch wait for an input that is not ready. That may pause for ever if it is unbounded,
    /// and need never end under a limit.
    pub fn eager(self, is_eager: bool) -> Self {
        Self { is_eager, ..self }
    }

    /// Lets go of the columns of `schema` that are not uploaded.
    pub fn without_other_columns(mut self, schema: &Schema) -> Self {
        if self.columns.len() == schema.fields().len() {
            return self;
        }
        let (columns, nulls) = (
            Arc::clone(&self.columns),
            Arc::new(Field::new("", DataType::Null, true)),
        );
        let fields = schema.fields().iter().enumerate();
        let fields = fields.map(|(index, field)| {
            Arc::clone(if columns.contains(&index) {
                field
            } else {
                &nulls
            })
        });
        let schema: SchemaRef = Arc::new(Schema::new(Vec::from_iter(fields)));
        let blank = move |batch: Result<RecordBatch>| {
            let (_, mut arrays, rows) = batch?.into_parts();
            let nulls: ArrayRef = Arc::new(NullArray::new(rows));
            for (index, array) in arrays.iter_mut().enumerate() {
                if !columns.contains(&index) {
                    *array = Arc::clone(&nulls);
                }
            }
            let options = RecordBatchOptions::new().with_row_count(Some(rows));
            Ok(RecordBatch::try_new_with_options(
                Arc::clone(&schema),
                arrays,
                &options,
            )?)
        };
        self.input = self.input.map(blank).boxed().fuse();
        self
    }

    /// The rows that no chunk has had.
    pub fn into_rest(self) -> Batches {
        let pieces = self.pieces.into_iter().rev().map(Ok);
        stream::iter(pieces.chain(self.error.map(Err)))
            .chain(self.input)
            .boxed()
    }

    /// The next chunk, which has `least_rows` rows or more unless it is the last.
    pub async fn next(&mut self, least_rows: usize) -> Result<Option<Chunk>> {
        self.error.take().map_or(Ok(()), Err)?;
        let mut chunk = Chunk {
            batches: Vec::new(),
            rows: 0,
            wish: 0,
            held: self.memory.new_empty(),
        };
        let (mut bytes, mut is_full, mut buffers) = (0, false, RecordBatchMemoryCounter::new());
        while chunk.rows < least_rows || !is_full {
            let next = match self.pieces.pop() {
                Some(piece) => Some(Ok(piece)),
                None if self.is_eager && chunk.rows > 0 => {
                    self.input.next().now_or_never().flatten()
                }
                None => self.input.next().await,
            };
            let batch = match next {
                Some(Ok(batch)) => batch,
                Some(Err(error)) if chunk.rows > 0 && self.is_eager => {
                    self.error = Some(error);
                    break;
                }
                Some(Err(error)) => return Err(error),
                None => break,
            };
            let uploaded = self
                .columns
                .iter()
                .map(|index| upload_bytes(batch.column(*index)));
            let (rows, uploaded) = (batch.num_rows(), uploaded.sum::<usize>());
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
                // A slice or a view holds all of its buffers. Any operator holds those of one batch.
                let more = buffers.count_batch(&batch) * usize::from(!chunk.batches.is_empty());
                chunk.batches.push(batch);
                is_full = chunk.held.try_grow(more).is_err()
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
}
