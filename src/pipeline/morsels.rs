//! Cuts and gathers a stream's batches into morsels that are worth a copy and a launch.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::Schema;
use datafusion::common::Result;
use datafusion::common::utils::memory::RecordBatchMemoryCounter;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use futures::stream::{self, Fuse};
use futures::{FutureExt, StreamExt};

use super::host_memory::optional_bytes;
use super::{Batch, BatchStream, Demand, Query, SLACK};
use crate::column::{DeviceBatch, upload, upload_bytes};
use crate::device::Stream;

/// On an H100, morsels of half this size upload a tenth slower, and larger ones gain little.
const MAX_ROWS: usize = 1 << 21;
/// A morsel uploads no more than this, and holds no more on the host.
const MAX_BYTES: usize = 64 << 20;
const GROWTH: usize = 8;
/// A morsel takes one part in so many of the device's room, so that many streams work at once.
const ROOM_SHARE: usize = 16;
/// The same, for [`Demand::is_large`].
pub(crate) const LARGE_SHARE: usize = 5;
/// An upload holds a column packed and unpacked, and the ends of strings beside their views.
const UPLOAD_COPIES: usize = 2;

/// The rows of one turn.
#[derive(Clone)]
pub(crate) enum Morsel {
    Host(Vec<RecordBatch>),
    Device(DeviceBatch),
}

impl Morsel {
    pub fn rows(&self) -> usize {
        match self {
            Self::Host(batches) => batches.iter().map(RecordBatch::num_rows).sum(),
            Self::Device(batch) => batch.rows(),
        }
    }

    /// Its rows on the device, with at least these `columns` of `schema`.
    pub fn on_device(
        &self,
        stream: &Stream,
        schema: &Schema,
        columns: &[usize],
    ) -> Result<DeviceBatch> {
        match self {
            Self::Host(batches) => upload(stream, schema, batches, columns),
            Self::Device(batch) => Ok(batch.clone()),
        }
    }

    pub fn into_batches(self) -> Vec<Batch> {
        match self {
            Self::Host(batches) => batches.into_iter().map(Batch::Host).collect(),
            Self::Device(batch) => vec![Batch::Device(batch)],
        }
    }

    fn halves_between_batches(self) -> Option<[Self; 2]> {
        let Self::Host(mut first) = self else {
            return None;
        };
        let second = first.split_off(first.len() / 2);
        (!first.is_empty()).then_some([first, second].map(Self::Host))
    }

    /// It is cut between batches, while it has several.
    pub(super) fn halves(self) -> Option<[Self; 2]> {
        let rows = self.rows();
        let halves = [(0, rows / 2), (rows / 2, rows - rows / 2)];
        match &self {
            _ if rows < 2 => None,
            Self::Device(all) => {
                Some(halves.map(|(first, rows)| Self::Device(all.slice(first, rows))))
            }
            Self::Host(all) if all.len() > 1 => self.halves_between_batches(),
            Self::Host(all) => {
                Some(halves.map(|(first, rows)| Self::Host(vec![all[0].slice(first, rows)])))
            }
        }
    }
}

/// A morsel or, last first, the parts that are left of it, and the memory that it takes.
pub(super) struct Gathered {
    pub morsels: Vec<Morsel>,
    pub device_bytes: usize,
    _host_memory: MemoryReservation,
}

pub(super) struct Morsels {
    input: Fuse<BatchStream>,
    /// What has been read and not given, last first.
    unread: Vec<Result<Batch>>,
    /// The rows that a morsel has grown to.
    rows: usize,
    room: usize,
    most_host_bytes: usize,
    memory: MemoryReservation,
    is_eager: bool,
}

impl Morsels {
    pub fn new(query: &Query, input: BatchStream, room: usize) -> Self {
        let pool = Arc::clone(query.context.memory_pool());
        Self {
            input: input.fuse(),
            unread: Vec::new(),
            rows: 1,
            room,
            most_host_bytes: MAX_BYTES.min(optional_bytes(&pool) / query.input_partitions.max(1)),
            memory: MemoryConsumer::new("CudaChunks").register(&pool),
            is_eager: query.is_eager,
        }
    }

    pub fn into_rest(self) -> BatchStream {
        stream::iter(self.unread.into_iter().rev())
            .chain(self.input)
            .boxed()
    }

    pub async fn next(&mut self, demand: &Demand) -> Result<Option<Gathered>> {
        let (host_memory, mut buffers) = (self.memory.new_empty(), RecordBatchMemoryCounter::new());
        let (mut batches, mut rows, mut bytes, mut device_bytes) = (Vec::new(), 0, 0, 0);
        let (most_rows, mut is_full) = (
            if demand.starts_small {
                self.rows
            } else {
                MAX_ROWS
            },
            false,
        );
        let share = if demand.is_large {
            LARGE_SHARE
        } else {
            ROOM_SHARE
        };
        let most_device_bytes = (self.room / share).max(SLACK / 2);
        while rows < demand.least_rows || !is_full {
            let next = match self.unread.pop() {
                None if self.is_eager && rows > 0 => self.input.next().now_or_never().flatten(),
                None => self.input.next().await,
                unread => unread,
            };
            let batch = match next {
                Some(Ok(Batch::Host(batch))) => batch,
                Some(Err(error)) if rows == 0 || !self.is_eager => return Err(error),
                Some(Ok(Batch::Device(all))) if rows == 0 => {
                    let most = demand.most_device_rows.unwrap_or(MAX_ROWS).max(1);
                    self.unread.extend(
                        (all.rows() > most).then(|| Ok(Batch::Device(all.slice(most, usize::MAX)))),
                    );
                    let (morsels, device_bytes) = (
                        vec![Morsel::Device(all.slice(0, most))],
                        all.rows().min(most) * demand.row_bytes,
                    );
                    return Ok(Some(Gathered {
                        morsels,
                        device_bytes,
                        _host_memory: host_memory,
                    }));
                }
                later => {
                    self.unread.extend(later);
                    break;
                }
            };
            let uploaded = demand
                .columns
                .iter()
                .map(|index| upload_bytes(batch.column(*index)));
            let (more_rows, uploaded) = (batch.num_rows(), uploaded.sum::<usize>());
            let more_bytes = UPLOAD_COPIES * uploaded + more_rows * demand.row_bytes;
            let pieces = (more_bytes / most_device_bytes)
                .max(more_rows / MAX_ROWS)
                .min(more_rows);
            if pieces > 1 {
                let piece_rows = more_rows.div_ceil(pieces + 1);
                let piece = |first| {
                    Ok(Batch::Host(
                        batch.slice(first, piece_rows.min(more_rows - first)),
                    ))
                };
                self.unread
                    .extend((0..more_rows).step_by(piece_rows).rev().map(piece));
            } else if more_rows > 0 {
                (rows, bytes, device_bytes) = (
                    rows + more_rows,
                    bytes + uploaded,
                    device_bytes + more_bytes,
                );
                // A slice or a view holds all of its buffers. Any operator holds those of one batch.
                let held = buffers.count_batch(&batch) * usize::from(!batches.is_empty());
                batches.push(batch);
                is_full = host_memory.try_grow(held).is_err()
                    || host_memory.size() >= self.most_host_bytes
                    || device_bytes + more_bytes > most_device_bytes
                    || rows >= most_rows
                    || bytes >= MAX_BYTES;
            }
        }
        self.rows = self.rows.max(rows.saturating_mul(GROWTH)).min(MAX_ROWS);
        let morsels = vec![Morsel::Host(batches)];
        Ok((rows > 0).then_some(Gathered {
            morsels,
            device_bytes,
            _host_memory: host_memory,
        }))
    }
}
