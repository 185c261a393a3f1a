//! The global hash table's memory. `kernels/group/hash_table.cuh` describes its layout.

use std::sync::OnceLock;

use super::FIXED_KEYS;
use super::code::GroupCode;
use crate::device::{Block, Buffer, Counter, Result, Stream, Words};

/// The groups so far, and the index that finds them.
#[derive(Debug)]
pub(super) struct Table {
    pub entries: Buffer,
    pub len: usize,
    pub capacity: usize,
    /// Built when it is first needed: the result of partitioning is seldom searched.
    index: OnceLock<Buffer>,
    /// Whether each key has a place of its own. There is then no index, and `len` stays 0.
    pub is_array: bool,
}

fn slots(capacity: usize) -> usize {
    (capacity + capacity.div_ceil(2)).next_power_of_two()
}

/// The most bytes that a table takes for each entry that it has room for.
pub(super) fn most_bytes_per_entry(group: &GroupCode) -> usize {
    group.entry_bytes() + 3 * 8
}

/// The greatest capacity up to `reservation`, and from `least`, that leaves room for other work.
fn affordable(stream: &Stream, group: &GroupCode, least: usize, reservation: usize) -> usize {
    let bytes = |capacity| capacity * group.entry_bytes() + slots(capacity) * 8;
    let mut capacity = reservation;
    while capacity > least && bytes(capacity) > stream.account().available() / 2 {
        capacity -= capacity.div_ceil(4);
    }
    capacity.max(least)
}

impl Table {
    /// An empty table, with room for `capacity` entries.
    pub fn new(stream: &Stream, group: &GroupCode, capacity: usize) -> Result<Self> {
        let entries = stream.allocate(capacity * group.entry_bytes())?;
        Ok(Self::of_entries(group, entries, 0))
    }

    /// One whose first `len` entries have distinct keys.
    pub fn of_entries(group: &GroupCode, entries: Buffer, len: usize) -> Self {
        Self {
            capacity: entries.len() / group.entry_bytes().max(1),
            entries,
            len,
            index: OnceLock::new(),
            is_array: false,
        }
    }

    /// An empty array, for a group whose keys have few [bits](GroupCode::key_bits).
    pub fn array(stream: &Stream, group: &GroupCode) -> Result<Self> {
        let entries = stream.zeroed(group.entry_bytes() << group.key_bits.unwrap_or(0))?;
        Ok(Self {
            is_array: true,
            ..Self::of_entries(group, entries, 0)
        })
    }

    /// An empty table, with room for `reservation` entries if memory is plentiful.
    pub fn with_about(stream: &Stream, group: &GroupCode, reservation: usize) -> Result<Self> {
        Self::new(stream, group, affordable(stream, group, 32, reservation))
    }

    /// The table of a reduction: one entry, with no key.
    pub fn of_identity(stream: &Stream, group: &GroupCode) -> Result<Self> {
        let mut table = Self::new(stream, group, 1)?;
        stream.fill(&mut table.entries, 0, group.entry_bytes(), 0)?;
        table.len = 1;
        Ok(table)
    }

    pub fn is_indexed(&self) -> bool {
        self.index.get().is_some()
    }

    /// The bytes that it holds.
    pub fn bytes(&self) -> usize {
        self.entries.len() + self.index.get().map_or(0, Buffer::len)
    }

    /// Makes room for `more` new entries, and at least doubles, if memory is plentiful.
    pub fn grow(&mut self, stream: &Stream, group: &GroupCode, more: usize) -> Result<()> {
        self.index.take();
        let least = self.capacity + self.capacity.div_ceil(8);
        let reservation = (self.len + more).max(2 * self.capacity);
        let mut grown = Self::new(stream, group, affordable(stream, group, least, reservation))?;
        let bytes = self.len * group.entry_bytes();
        stream.copy((&self.entries, 0), (&mut grown.entries, 0), bytes)?;
        grown.len = self.len;
        *self = grown;
        stream.note(Counter::TableGrowths);
        Ok(())
    }

    /// The kernel argument for searching the table.
    pub fn view(&self, stream: &Stream, group: &GroupCode) -> Result<Words> {
        let index = match self.index.get() {
            _ if self.is_array => return self.view_with(stream, 0),
            Some(index) => index,
            None => {
                let built = self.build_index(stream, group)?;
                self.index.get_or_init(|| built)
            }
        };
        self.view_with(stream, index.read_on(stream)?)
    }

    /// The kernel argument for changing the table. The kernel counts its claims at `added`.
    pub fn view_mut(&mut self, stream: &Stream, group: &GroupCode, added: u64) -> Result<Words> {
        self.entries.write_on(stream)?;
        if let Some(index) = self.index.get_mut() {
            index.write_on(stream)?;
        }
        let mut view = self.view(stream, group)?;
        view.0[5] = added;
        Ok(view)
    }

    fn view_with(&self, stream: &Stream, index: u64) -> Result<Words> {
        Ok(Words(vec![
            index,
            slots(self.capacity) as u64 - 1,
            self.entries.read_on(stream)?,
            self.capacity as u64,
            self.len as u64,
            0,
        ]))
    }

    fn build_index(&self, stream: &Stream, group: &GroupCode) -> Result<Buffer> {
        let index = stream.zeroed(slots(self.capacity) * 8)?;
        if self.len > 0 {
            let module = stream.module(FIXED_KEYS)?;
            let kernel = module.kernel(c"build_index", Block::of(256))?;
            let view = self.view_with(stream, index.address())?;
            let blocks = kernel.blocks_for(self.len, 1);
            // SAFETY: the index is clear, and has more slots than there are entries.
            unsafe { stream.launch(&kernel, blocks, &[&view, &group.description])? };
        }
        Ok(index)
    }
}
