//! Rows of a join or a sort that have left the device, packed to the bit: in host memory, or else on disk.

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::execution::{SpillFile, SpillWriter};
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use super::Host;
use super::disk::no_room;
use crate::cache::HostMemory;
use crate::column::{DeviceBatch, HostRows, Layout};
use crate::device::Stream;
use crate::pipeline::{BatchStream, Query, SLACK, optional_bytes, stream_of};

/// The rows that come back in one turn take one part in so many of the device's room, and at most so many bytes.
const ROOM_SHARE: usize = 16;
const MOST_TURN_BYTES: usize = 256 << 20;
/// A slice goes up as whole vectors, with a description.
const SLICE_BYTES: usize = 128;

/// Plain rows of one schema.
pub(crate) struct RowStore {
    /// Its schema is theirs.
    pub query: Query,
    host: Arc<Host>,
    layouts: Vec<Layout>,
    /// What the operator may hold in host memory while it has a disk.
    most_bytes: usize,
    disk: Mutex<Option<Disk>>,
}

struct Disk {
    writer: Box<dyn SpillWriter>,
    file: Arc<File>,
    bytes: u64,
    _owner: Arc<dyn SpillFile>,
}

/// The rows of one morsel.
pub(crate) struct Chunk {
    rows: HostRows,
    host: Arc<Host>,
    held_bytes: usize,
}

/// Some rows of a chunk.
pub(crate) type Slice = (Arc<Chunk>, Range<usize>);

impl Chunk {
    pub fn rows(&self) -> usize {
        self.rows.rows
    }

    /// The device memory that work on these `rows` takes, if each takes `row_bytes` beside its text.
    pub fn working_bytes(&self, rows: &Range<usize>, row_bytes: usize) -> Result<usize> {
        Ok(rows.len() * row_bytes + 2 * self.rows.text_bytes(rows)?)
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        self.host.memory.shrink(self.held_bytes);
    }
}

impl RowStore {
    pub fn new(query: Query, host: &Arc<Host>) -> Arc<Self> {
        let most_bytes = query.gpu.host_cache_limit.of(HostMemory::now().total);
        Arc::new(Self {
            host: Arc::clone(host),
            layouts: Layout::of_schema(&query.schema)
                .into_iter()
                .flatten()
                .collect(),
            most_bytes: most_bytes.min(optional_bytes(query.context.memory_pool())),
            disk: Mutex::default(),
            query,
        })
    }

    /// The device memory that a row takes while it leaves or comes back, beside its text.
    pub fn row_bytes(&self) -> usize {
        let bytes = self
            .layouts
            .iter()
            .map(|layout| 2 * layout.kind.bytes() + 2);
        bytes.sum::<usize>().max(1)
    }

    /// Takes a copy of `rows`, in any encoding.
    pub fn add(&self, stream: &Stream, rows: DeviceBatch) -> Result<Arc<Chunk>> {
        let mut rows = HostRows::download(stream, &rows.plain(stream)?, false)?;
        let (Host { memory, disks, .. }, mut held_bytes) = (&*self.host, rows.bytes);
        let has_room = memory.size() + rows.bytes <= self.most_bytes
            && HostMemory::now().can_spare(rows.bytes);
        if !disks.tmp_files_enabled() {
            memory.try_grow(rows.bytes)?;
        } else if !has_room || memory.try_grow(rows.bytes).is_err() {
            self.write(&mut rows)?;
            held_bytes = 0;
        }
        self.host.moved_bytes.add(rows.bytes);
        Ok(Arc::new(Chunk {
            rows,
            host: Arc::clone(&self.host),
            held_bytes,
        }))
    }

    fn write(&self, rows: &mut HostRows) -> Result<()> {
        let mut guard = self.disk.lock();
        let disk = match &mut *guard {
            Some(disk) => disk,
            none => {
                let (owner, file) = self.host.create_file()?;
                none.insert(Disk {
                    writer: owner.open_writer()?,
                    file: Arc::new(file),
                    bytes: 0,
                    _owner: owner,
                })
            }
        };
        // A write that fails leaves the file's end unknown, so none may follow it.
        let offset = std::mem::replace(&mut disk.bytes, u64::MAX);
        if offset == u64::MAX {
            return Err(no_room(std::io::Error::other("an earlier write failed")));
        }
        let moved = rows.move_to(&mut disk.writer, &disk.file, offset);
        moved.and_then(|()| disk.writer.flush()).map_err(no_room)?;
        disk.bytes = offset + rows.bytes as u64;
        self.host.written.spilled_bytes.add(rows.bytes);
        self.host.written.spilled_rows.add(rows.rows);
        Ok(())
    }

    /// All the `slices`, in one batch.
    pub fn load(&self, stream: &Stream, slices: &[Slice]) -> Result<DeviceBatch> {
        let slices = slices
            .iter()
            .map(|(chunk, rows)| (&chunk.rows, rows.clone()));
        HostRows::upload(stream, &self.layouts, &Vec::from_iter(slices))
    }

    /// The same, in as many turns as they need, for an operator on a device with so much `room`.
    pub fn read(self: &Arc<Self>, slices: Vec<Slice>, room: usize) -> BatchStream {
        let (store, most_bytes) = (Arc::clone(self), (room / ROOM_SHARE).min(MOST_TURN_BYTES));
        let turns = stream::try_unfold(slices, move |mut left| {
            let store = Arc::clone(&store);
            async move {
                if left.is_empty() {
                    return Result::<_>::Ok(None);
                }
                let worker = store.query.worker(0).await?;
                let work = move |stream: &Stream| {
                    let (slices, mut ready) = (store.take(&mut left, most_bytes)?, Vec::new());
                    store
                        .query
                        .pass_on(stream, vec![store.load(stream, &slices)?], &mut ready)?;
                    Ok(Some((stream_of(ready), left)))
                };
                worker.run(SLACK + most_bytes, work).await
            }
        });
        turns.try_flatten().boxed()
    }

    /// Takes at least a row from the end of `left`, and as many as fit in `most_bytes`.
    fn take(&self, left: &mut Vec<Slice>, most_bytes: usize) -> Result<Vec<Slice>> {
        let (mut taken, mut bytes) = (Vec::new(), 0);
        while let Some((chunk, rows)) = left.pop() {
            let more = SLICE_BYTES + chunk.working_bytes(&rows, self.row_bytes())?;
            if bytes + more <= most_bytes || (taken.is_empty() && rows.len() == 1) {
                taken.push((chunk, rows));
                bytes += more;
            } else if taken.is_empty() {
                let middle = rows.start.midpoint(rows.end);
                left.extend(
                    [rows.start..middle, middle..rows.end].map(|half| (Arc::clone(&chunk), half)),
                );
            } else {
                left.push((chunk, rows));
                break;
            }
        }
        Ok(taken)
    }
}
