//! Entries that have left the device, by hash part and packed to the bit: in host memory, or on disk when DataFusion's
//! memory pool refuses them.

mod disk;
mod leaving;
mod middle;
mod part;
mod queue;
mod rows;

use std::ops::Range;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::execution::disk_manager::DiskManager;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::physical_plan::metrics::{Count, MetricBuilder, MetricType, SpillMetrics};
use parking_lot::Mutex;

use self::disk::Disk;
use self::part::{Block, Place};
use crate::codegen::Entries;
use crate::column::{EntryLayout, EntryPacking, HostEntries};
use crate::device::{Buffer, Stream};
use crate::pipeline::{Attempt, Query, attempt};
use crate::primitives::{GroupCode, SPLIT_PARTS, split};

pub(super) use leaving::Leaving;
pub(super) use part::Part;
pub(super) use queue::Queue;
pub(super) use rows::{Chunk, RowStore, Slice};

/// The entries that leave the device at a time, and the text of each of their views.
const PIECE_BYTES: usize = 4 << 20;
/// Entries come back in whole blocks, so a few must fit in the least turn.
const BLOCK_BYTES: usize = 32 << 10;

/// What the stores of one operator share.
#[derive(Debug)]
pub(crate) struct Host {
    memory: MemoryReservation,
    disks: Arc<DiskManager>,
    moved_bytes: Count,
    written: SpillMetrics,
}

impl Host {
    pub fn new(query: &Query, operator: &str) -> Arc<Self> {
        let consumer = MemoryConsumer::new(operator).with_can_spill(true);
        let metric = MetricBuilder::new(&query.metrics).with_type(MetricType::Summary);
        Arc::new(Self {
            memory: consumer.register(query.context.memory_pool()),
            disks: Arc::clone(&query.context.runtime_env().disk_manager),
            moved_bytes: metric.counter("spilled_to_host_bytes", 0),
            written: SpillMetrics::new(&query.metrics, 0),
        })
    }
}

/// The entries of a store.
pub(super) struct Shape {
    pub layout: EntryLayout,
    /// They start with a key of this group, whose hash splits them.
    pub group: GroupCode,
    /// If they are sorted and not merged: the percentiles that are wanted of each key's values.
    pub shares: Option<Vec<f64>>,
}

pub(super) struct Store {
    host: Arc<Host>,
    shape: Arc<Shape>,
    /// How often these keys have been split before.
    level: u64,
    /// That of the last entries. Percentiles are not packed, as the host may have to read them.
    packing: Mutex<Option<Arc<EntryPacking>>>,
    state: Mutex<State>,
}

struct State {
    parts: Vec<Blocks>,
    held: MemoryReservation,
    disk: Option<Disk>,
}

/// The blocks of one part.
#[derive(Default)]
struct Blocks {
    in_memory: Vec<(Arc<EntryPacking>, HostEntries)>,
    on_disk: Vec<Block>,
}

fn held_bytes(entries: &HostEntries) -> usize {
    size_of::<Block>() + size_of_val(&entries.words[..]) + entries.text.len()
}

impl State {
    fn new(host: &Host) -> Self {
        Self {
            parts: (0..SPLIT_PARTS).map(|_| Blocks::default()).collect(),
            held: host.memory.new_empty(),
            disk: None,
        }
    }
}

impl Store {
    pub fn new(host: &Arc<Host>, shape: Arc<Shape>, level: u64) -> Self {
        Self {
            host: Arc::clone(host),
            packing: Mutex::new(
                shape
                    .shares
                    .as_ref()
                    .map(|_| EntryPacking::none(&shape.layout)),
            ),
            shape,
            level,
            state: Mutex::new(State::new(host)),
        }
    }

    /// Takes a copy of `entries`, whose text lies in `heaps`. It makes do with little device memory.
    /// After an error, it has some of them.
    pub fn add(&self, stream: &Stream, entries: &Entries, heaps: &[Arc<Buffer>]) -> Result<()> {
        self.add_range(stream, (&entries.buffer, 0..entries.count), heaps)
    }

    fn add_range(
        &self,
        stream: &Stream,
        (entries, Range { start, end }): (&Buffer, Range<usize>),
        heaps: &[Arc<Buffer>],
    ) -> Result<()> {
        let Shape { layout, group, .. } = &*self.shape;
        let bytes = PIECE_BYTES.min(stream.account().available());
        let (mut first, mut most) = (start, bytes / (8 * layout.words));
        while first < end {
            let count = most.clamp(1, end - first);
            let piece = (entries, first..first + count);
            let fetch = || {
                let (ordered, sizes) = split(stream, (group, layout.words), piece, self.level)?;
                let packing =
                    EntryPacking::covering(stream, &self.packing, layout, (&ordered, count))?;
                let packed = packing.pack(stream, ordered, count)?;
                let fetched = packing
                    .layout
                    .fetch(stream, (&packed, count), heaps, PIECE_BYTES)?;
                let Some(mut fetched) = fetched else {
                    return Ok(None);
                };
                let (mut blocks, most) = (Vec::new(), BLOCK_BYTES.div_ceil(8 * layout.words));
                for (part, size) in sizes.into_iter().enumerate() {
                    let mut left = size as usize;
                    while left > 0 {
                        let block = fetched.take(left.min(most), BLOCK_BYTES);
                        left -= block.words.len() / packing.layout.words;
                        blocks.push((part, block));
                    }
                }
                Ok(Some((packing, blocks)))
            };
            match attempt(fetch())? {
                Attempt::Done(Some((packing, blocks))) => {
                    self.insert(&packing, blocks)?;
                    first += count;
                }
                Attempt::Full(full) if count == 1 => return Err(full),
                _ => most = count / 2,
            }
        }
        Ok(())
    }

    fn insert(&self, packing: &Arc<EntryPacking>, blocks: Vec<(usize, HostEntries)>) -> Result<()> {
        let bytes = blocks.iter().map(|block| held_bytes(&block.1)).sum();
        self.host.moved_bytes.add(bytes);
        let State { parts, held, disk } = &mut *self.state.lock();
        for (part, block) in blocks {
            parts[part].in_memory.push((Arc::clone(packing), block));
        }
        if held.try_grow(bytes).is_ok() {
            return Ok(());
        }
        let disk = match disk {
            Some(disk) => disk,
            none => none.insert(Disk::new(&self.host)?),
        };
        for Blocks { in_memory, on_disk } in parts {
            disk.write(&std::mem::take(in_memory), on_disk)?;
        }
        held.free();
        Ok(())
    }

    /// Empties the store. Parts are joined for as long as they stay within `most_bytes`.
    pub fn take_parts(&self, most_bytes: usize) -> Result<Vec<Part>> {
        let state = std::mem::replace(&mut *self.state.lock(), State::new(&self.host));
        let file = state.disk.map(Disk::finish).transpose()?;
        let mut parts: Vec<Part> = Vec::new();
        for Blocks { in_memory, on_disk } in state.parts {
            let held = state
                .held
                .split(in_memory.iter().map(|block| held_bytes(&block.1)).sum());
            let blocks = in_memory.into_iter().map(|(packing, entries)| Block {
                packing,
                place: Place::InMemory(entries),
            });
            let part = Part::new(self, blocks.chain(on_disk).collect(), file.clone(), held);
            match parts.last_mut() {
                _ if part.bytes() == 0 => {}
                Some(last) if last.bytes() + part.bytes() <= most_bytes => last.join(part),
                _ => parts.push(part),
            }
        }
        parts.iter_mut().for_each(Part::arrange);
        Ok(parts)
    }
}
