//! Launches `kernels/scan/range_fold.cuh`, or its fixed form.

use super::{ROW_THREADS, allocate_items};
use crate::device::{Block, Buffer, Error, Parameter, Stream};
use crate::primitives::description::Description;
use crate::primitives::{Accumulator, GroupCode, tuned};

const FIXED_RANGE_FOLD: &str = "#include \"fixed_range_fold.cuh\"\n";

/// The entries of a block.
const WIDTH: usize = 32;

/// The tree that folds ranges of a group's entries.
#[derive(Debug)]
pub(crate) struct RangeFold {
    source: String,
    /// `None` if the fixed kernels cannot fold it.
    description: Option<Description>,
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
        const WIDEST: usize = tuned("FIXED_FOLD_WORDS");
        let description = Some(group.description.clone());
        Self {
            description: description.filter(|it| it.is_whole() && it.is_simple(WIDEST)),
            source: format!("{}#include \"range_fold.cuh\"\n", group.source),
            entry_bytes: 8 * group.value_words,
        }
    }

    /// The fixed form takes no moments, so the set has the two kernels of a variance as they are generated.
    pub(in crate::primitives) fn fixed_sources() -> [String; 3] {
        let variance = |is_vast| {
            let variables = 1;
            let moments = Accumulator::Moments { variables, is_vast };
            Self::new(&GroupCode::new(&[], None, &[moments])).source
        };
        [FIXED_RANGE_FOLD.into(), variance(false), variance(true)]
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
        let (module, description) = match &self.description {
            None => (stream.module(&self.source)?, None),
            Some(description) => match stream.specialised(&[&self.source], count)? {
                Some(mut modules) => (modules.remove(0), None),
                None => (stream.module(FIXED_RANGE_FOLD)?, Some(description as _)),
            },
        };
        let launch = |name, count, arguments: &[&dyn Parameter]| {
            let kernel = module.kernel(name, Block::of(ROW_THREADS))?;
            let arguments = Vec::from_iter(arguments.iter().copied().chain(description));
            // SAFETY: the tree has room for three arrays on each level, and the result for the
            // fold of each range.
            unsafe { stream.launch(&kernel, kernel.blocks_for(count, 1), &arguments) }
        };
        for count in levels(count) {
            launch(c"fold_blocks", count, &[&level, &count])?;
            level += (3 * count * self.entry_bytes) as u64;
        }
        let folds = allocate_items(stream, count, self.entry_bytes)?;
        let (tree, results) = (tree.address(), folds.address());
        launch(c"fold_ranges", count, &[&tree, &count, &ranges, &results])?;
        Ok((folds, written))
    }
}
