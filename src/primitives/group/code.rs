//! The programs of the aggregating kernels, and the sizes that follow from an entry's width.

use std::sync::Arc;

use crate::device::{Module, Result, Stream};
use crate::primitives::accumulator::{Accumulator, group_source};
use crate::primitives::description::Description;
use crate::primitives::keys::KeyWord;
use crate::primitives::rows::RowCode;
use crate::primitives::tuning::tuned;

/// The bits of a shared table's tag that tell keys apart.
const TAG_BITS: u32 = 16;

/// How entries behave. `kernels/group/entry.cuh` describes its C++ side.
#[derive(Clone, Debug)]
pub(crate) struct GroupCode {
    /// CUDA source, includes and all, that defines `Group`.
    pub(in crate::primitives) source: String,
    pub key_words: usize,
    pub value_words: usize,
    /// A one-word key is known to be below 2 to this power.
    pub key_bits: Option<u32>,
    pub(in crate::primitives) description: Description,
}

/// The threads of a block, and the rows that each loads at a time.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    pub threads: usize,
    pub items: usize,
}

impl GroupCode {
    /// `key_bits` says that a one-word key is below 2 to that power.
    pub fn new(keys: &[KeyWord], key_bits: Option<u32>, accumulators: &[Accumulator]) -> Self {
        let value_words = accumulators.iter().map(Accumulator::words).sum();
        Self {
            source: group_source(keys, accumulators),
            key_words: keys.len(),
            value_words,
            key_bits: key_bits.filter(|bits| *bits < u64::BITS),
            description: Description::new(keys, value_words, accumulators),
        }
    }

    /// The `Group` that `source` defines, whose keys are hashed and compared as plain words are.
    pub(in crate::primitives) fn written(
        source: String,
        (key_words, key_bits): (usize, Option<u32>),
        value_words: usize,
    ) -> Self {
        Self {
            source,
            key_words,
            value_words,
            key_bits,
            description: Description::new(&vec![KeyWord::Bits; key_words], value_words, &[]),
        }
    }

    pub(in crate::primitives) fn words(&self) -> usize {
        self.key_words + self.value_words
    }

    pub(in crate::primitives) fn entry_bytes(&self) -> usize {
        self.words() * 8
    }

    /// The most threads of a block that leave each the registers for an entry and a row.
    pub(super) fn threads(&self, rows: &RowCode) -> usize {
        match self.entry_bytes().max(rows.row_bytes()) {
            0..=128 => 1024,
            129..=256 => 512,
            _ => 256,
        }
    }

    /// The most keys that a shared table of `bytes` bytes holds, with the best size of index.
    pub(super) fn shared_keys(&self, bytes: usize) -> usize {
        self.shared_keys_at(bytes, const { tuned("SHARED_LOAD_PERCENT") })
    }

    /// The `SharedSize` of such a table.
    pub(super) fn shared_size(&self, bytes: usize) -> [u32; 2] {
        [bytes, self.shared_keys(bytes)].map(|size| size as u32)
    }

    /// The most keys with the index at most `percent` full.
    pub(super) fn shared_keys_at(&self, bytes: usize, percent: usize) -> usize {
        (8..=16)
            .map(|bits| {
                let entries = bytes.saturating_sub(4 << bits) / self.entry_bytes();
                entries.min((percent << bits) / 100)
            })
            .fold(0, usize::max)
    }

    /// Compiles the kernels of `header` for this group, after the `more` that they need defined.
    pub(super) fn module(&self, stream: &Stream, more: &str, header: &str) -> Result<Arc<Module>> {
        stream.module(&self.program(more, header))
    }

    /// The source of [`Self::module`].
    pub(super) fn program(&self, more: &str, header: &str) -> String {
        let tagged = self.key_words == 1 && self.key_bits.is_some_and(|bits| bits <= TAG_BITS);
        format!(
            "{}\n{more}\nconstexpr bool KEYS_FIT_IN_TAGS = {tagged};\n#include \"{header}\"\n",
            self.source
        )
    }
}

impl Shape {
    /// `source`, followed by this shape's constants.
    pub fn after(self, source: &str) -> String {
        let Self { threads, items } = self;
        format!("{source}\nconstexpr int THREADS = {threads}, ITEMS = {items};")
    }
}
