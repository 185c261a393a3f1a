//! All the spilled entries of some keys.

use std::borrow::Cow;
use std::sync::Arc;

use datafusion::common::{Result, internal_err};
use datafusion::execution::memory_pool::MemoryReservation;

use super::disk::Written;
use super::{Host, Shape, Store};
use crate::codegen::Entries;
use crate::column::{EntryPacking, HostEntries};
use crate::device::{Buffer, Stream};

/// Entries on the device, and the heaps of their text.
type Loaded = (Entries, Vec<Arc<Buffer>>);

pub(super) struct Block {
    pub packing: Arc<EntryPacking>,
    pub place: Place,
}

pub(super) enum Place {
    InMemory(HostEntries),
    OnDisk {
        offset: u64,
        words: usize,
        text: usize,
    },
}

impl Block {
    /// Its words, and its bytes of text.
    fn size(&self) -> (usize, usize) {
        match &self.place {
            Place::InMemory(entries) => (entries.words.len(), entries.text.len()),
            Place::OnDisk { words, text, .. } => (*words, *text),
        }
    }

    /// What it takes on the device.
    fn bytes(&self) -> usize {
        self.packing.whole_bytes(self.size().0) + self.size().1
    }
}

pub(crate) struct Part {
    host: Arc<Host>,
    pub(super) shape: Arc<Shape>,
    pub(super) level: u64,
    blocks: Vec<Block>,
    bytes: usize,
    file: Option<Arc<Written>>,
    held: Vec<MemoryReservation>,
    /// If not 0: the entries stand for a group of so many values, as `middle.rs` chose them.
    pub group_rows: u64,
}

impl Part {
    pub(super) fn new(
        store: &Store,
        blocks: Vec<Block>,
        file: Option<Arc<Written>>,
        held: MemoryReservation,
    ) -> Self {
        Self {
            host: Arc::clone(&store.host),
            shape: Arc::clone(&store.shape),
            level: store.level,
            bytes: blocks.iter().map(Block::bytes).sum(),
            blocks,
            file,
            held: vec![held],
            group_rows: 0,
        }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Adds another part of the same store.
    pub(super) fn join(&mut self, other: Self) {
        self.bytes += other.bytes;
        self.blocks.extend(other.blocks);
        self.held.extend(other.held);
    }

    /// Puts blocks that are packed alike side by side, so that they go up together.
    pub(super) fn arrange(&mut self) {
        self.blocks.sort_by_cached_key(|block| block.packing.bits());
    }

    /// A part of just `entries`, which stand for `group_rows`.
    pub(super) fn standing_for(&self, entries: HostEntries, group_rows: u64) -> Self {
        let blocks = vec![Block {
            packing: EntryPacking::none(&self.shape.layout),
            place: Place::InMemory(entries),
        }];
        Self {
            group_rows,
            ..Self::new(
                &self.next_store(),
                blocks,
                None,
                self.host.memory.new_empty(),
            )
        }
    }

    /// An empty store that splits this part's keys.
    pub(super) fn next_store(&self) -> Store {
        Store::new(&self.host, Arc::clone(&self.shape), self.level + 1)
    }

    fn read<'a>(&self, block: &'a Block) -> Result<Cow<'a, HostEntries>> {
        match (&block.place, &self.file) {
            (Place::InMemory(entries), _) => Ok(Cow::Borrowed(entries)),
            (
                &Place::OnDisk {
                    offset,
                    words,
                    text,
                },
                Some(file),
            ) => file.read(offset, words, text).map(Cow::Owned),
            (Place::OnDisk { .. }, None) => internal_err!("a spilled part lacks its file"),
        }
    }

    /// Its blocks, which are packed unless they are those of a percentile.
    pub(super) fn on_host(&self) -> impl Iterator<Item = Result<Cow<'_, HostEntries>>> {
        self.blocks.iter().map(|block| self.read(block))
    }

    fn upload(&self, stream: &Stream, blocks: &[Block]) -> Result<Loaded> {
        let whole_bytes = |block: &Block| block.packing.whole_bytes(block.size().0);
        let mut whole = stream.allocate(blocks.iter().map(whole_bytes).sum())?;
        let (mut heaps, mut bytes) = (Vec::new(), 0);
        for alike in blocks.chunk_by(|a, b| Arc::ptr_eq(&a.packing, &b.packing)) {
            let (packing, sizes) = (&alike[0].packing, alike.iter().map(Block::size));
            let (words, text) = sizes.fold((0, 0), |all, size| (all.0 + size.0, all.1 + size.1));
            let read = || alike.iter().map(|block| self.read(block));
            let (packed, own) = packing.layout.upload(stream, (words, text), read)?;
            packing.unpack(stream, (&packed, words), (&mut whole, bytes))?;
            heaps.extend(own);
            bytes += packing.whole_bytes(words);
        }
        Ok(((whole, bytes / 8 / self.shape.layout.words).into(), heaps))
    }

    pub fn load(&self, stream: &Stream) -> Result<Loaded> {
        self.upload(stream, &self.blocks)
    }

    /// Loads the entries in slices, each of which leaves most of the turn's memory to the caller.
    pub fn load_slices(&self, stream: &Stream) -> impl Iterator<Item = Result<Loaded>> {
        let (mut left, most_bytes) = (&self.blocks[..], stream.account().available() / 4);
        std::iter::from_fn(move || {
            let mut bytes = left.first()?.bytes();
            let more = left[1..].iter().take_while(|block| {
                bytes += block.bytes();
                bytes <= most_bytes
            });
            Some(self.upload(stream, left.split_off(..1 + more.count())?))
        })
    }
}
