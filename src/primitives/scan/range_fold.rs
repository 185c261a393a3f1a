//! Launches `kernels/scan/range_fold.cuh`.

use super::{ROW_THREADS, allocate_items};
use crate::device::{Block, Buffer, Error, Stream};
use crate::primitives::GroupCode;

/// The entries of a block.
const WIDTH: usize = 32;

/// The tree that folds ranges of a group's entries.
#[derive(Debug)]
pub(crate) struct RangeFold {
    /// Also defines `fold_range`, for the programs that read the tree.
    pub source: String,
    entry_bytes: usize,
}

/// The entries of each level.
fn levels(count: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(count), |count| {
        (*count > WIDTH).then(|| count.div_ceil(WIDTH))
    })
}

impl RangeFold {
    pub fn new(group: &GroupCode) -> Self {
        Self {
            source: format!("{}#include \"range_fold.cuh\"\n", group.source),
            entry_bytes: 8 * group.value_words,
        }
    }

    /// About the bytes of a tree for each entry.
    pub fn row_bytes(&self) -> usize {
        13 * self.entry_bytes / 4
    }

    /// The tree of `count` entries, which `write` puts at the start of its buffer.
    pub fn build<T, E: From<Error>>(
        &self,
        stream: &Stream,
        count: usize,
        write: impl FnOnce(&Buffer) -> Result<T, E>,
    ) -> Result<(Buffer, T), E> {
        let tree = allocate_items(stream, 3 * levels(count).sum::<usize>(), self.entry_bytes)?;
        let (written, mut level) = (write(&tree)?, tree.address());
        let kernel = stream
            .module(&self.source)?
            .kernel(c"fold_blocks", Block::of(ROW_THREADS))?;
        for count in levels(count) {
            // SAFETY: the tree has room for three arrays on each level.
            unsafe { stream.launch(&kernel, kernel.blocks_for(count, 1), &[&level, &count])? };
            level += (3 * count * self.entry_bytes) as u64;
        }
        Ok((tree, written))
    }
}
