//! The programs of the aggregating kernels, and the sizes that follow from an entry's width.

use std::sync::Arc;

use std::borrow::Cow;

use crate::device::{Module, Result, Stream};
use crate::primitives::rows::RowCode;
use crate::primitives::tuning::tuned;

/// The bits of a shared table's tag that tell keys apart.
const TAG_BITS: u32 = 16;

/// The code that says how entries behave. `kernels/group/entry.cuh` describes its C++ side.
#[derive(Clone, Debug)]
pub(crate) struct GroupCode {
    /// CUDA source, includes and all, that defines `Group`.
    pub source: String,
    pub key_words: usize,
    pub value_words: usize,
    /// A one-word key is known to be below 2 to this power.
    pub key_bits: Option<u32>,
}

/// The threads of a block, and the rows that each loads at a time.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    pub threads: usize,
    pub items: usize,
}

impl GroupCode {
    pub(super) fn words(&self) -> usize {
        self.key_words + self.value_words
    }

    pub(super) fn entry_bytes(&self) -> usize {
        self.words() * 8
    }

    /// The most threads of a block that leave each the registers for an entry and a row.
    pub(super) fn threads(&self, rows: &RowCode) -> usize {
        match self.entry_bytes().max(rows.row_bytes) {
            0..=128 => 1024,
            129..=256 => 512,
            _ => 256,
        }
    }

    /// The most keys that a shared table of `bytes` bytes holds, with the best size of index.
    pub(super) fn shared_keys(&self, bytes: usize) -> usize {
        self.shared_keys_at(bytes, const { tuned("SHARED_LOAD_PERCENT") })
    }

    /// The same, with the index at most `percent` full.
    pub(super) fn shared_keys_at(&self, bytes: usize, percent: usize) -> usize {
        (8..=16)
            .map(|bits| {
                let entries = bytes.saturating_sub(4 << bits) / self.entry_bytes();
                entries.min((percent << bits) / 100)
            })
            .fold(0, usize::max)
    }

    /// A group with the same keys, for kernels that only index entries. One-word keys need no
    /// code, so all groups of one width share it.
    pub(super) fn for_keys(&self) -> Cow<'_, Self> {
        if self.key_words > 1 {
            return Cow::Borrowed(self);
        }
        Cow::Owned(Self {
            source: format!(
                "struct Group {{ static constexpr int KEY_WORDS = 1, VALUE_WORDS = {}; }};",
                self.value_words
            ),
            key_bits: None,
            ..*self
        })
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
