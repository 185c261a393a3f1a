//! Launches `kernels/scan/range_fold.cuh`.

use super::{ROW_THREADS, allocate_items};
use crate::device::{Block, Buffer, Error, Stream};
use crate::primitives::GroupCode;

/// The entries of a block.
const WIDTH: usize = 32;

/// The tree that folds ranges of a group's entries.
#[derive(Debug)]
pub(crate) struct RangeFold {
    source: String,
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

    /// About the bytes of the tree and the result for each entry.
    pub fn row_bytes(&self) -> usize {
        17 * self.entry_bytes / 4
    }

    /// The fold of each of `count` ranges of as many entries, which `write` puts at the start of its
    /// buffer. The word of a range, from the address `ranges` on, is `start | end << 32`.
    pub fn run<T, E: From<Error>>(
        &self,
        stream: &Stream,
        count: usize,
        ranges: u64,
        write: impl FnOnce(&Buffer) -> Result<T, E>,
    ) -> Result<(Buffer, T), E> {
        let tree = allocate_items(stream, 3 * levels(count).sum::<usize>(), self.entry_bytes)?;
        let (written, mut level) = (write(&tree)?, tree.address());
        let module = stream.module(&self.source)?;
        let kernel = module.kernel(c"fold_blocks", Block::of(ROW_THREADS))?;
        for count in levels(count) {
            // SAFETY: the tree has room for three arrays on each level.
            unsafe { stream.launch(&kernel, kernel.blocks_for(count, 1), &[&level, &count])? };
            level += (3 * count * self.entry_bytes) as u64;
        }
        let folds = allocate_items(stream, count, self.entry_bytes)?;
        let kernel = module.kernel(c"fold_ranges", Block::of(ROW_THREADS))?;
        let (tree, blocks) = (tree.address(), kernel.blocks_for(count, 1));
        // SAFETY: there is room for the fold of each range.
        unsafe { stream.launch(&kernel, blocks, &[&tree, &count, &ranges, &folds.address()])? };
        Ok((folds, written))
    }
}
