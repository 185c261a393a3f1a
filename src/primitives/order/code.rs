//! An order of entries, as both kinds of kernel are told of it.

use super::sorter::Sorter;
use crate::device::{Error, Result};
use crate::primitives::KeyWord;
use crate::primitives::description::Description;
use crate::primitives::keys::{is_plain, order_struct};

/// An order of `Ranked` elements.
#[derive(Clone, Debug)]
pub(crate) struct OrderCode {
    /// CUDA source, includes and all, that defines `Order`.
    pub(super) source: String,
    /// The words of an element, up to [`Self::MOST_WORDS`].
    pub words: usize,
    /// Whether the order is that of the words, unsigned. All such orders share their kernels.
    plain: bool,
    pub(super) description: Description,
}

impl OrderCode {
    /// A tile must hold an element for each thread of a warp.
    pub const MOST_WORDS: usize = 128;

    pub fn new(words: &[KeyWord]) -> Self {
        let order = order_struct("Order", words);
        Self {
            source: format!("#include \"ranked.cuh\"\n#include \"text.cuh\"\n{order}"),
            words: words.len(),
            plain: is_plain(words),
            description: Description::new(words, 0, &[]),
        }
    }

    pub(super) fn sorter(&self) -> Result<Sorter> {
        if !(1..=Self::MOST_WORDS).contains(&self.words) {
            return Err(Error::InvalidInput(format!(
                "sort keys take {} words, and must take 1 to {}",
                self.words,
                Self::MOST_WORDS
            )));
        }
        let plain = format!("typedef WordOrder<{}> Order;", self.words);
        let source = if self.plain { &plain } else { &self.source };
        Ok(ranked_sorter(source, self.words, !self.plain))
    }
}

/// The sorter of the elements of the `Order` that `source` defines.
pub(super) fn ranked_sorter(source: &str, words: usize, long_comparator: bool) -> Sorter {
    Sorter::new(
        &format!("#include \"ranked.cuh\"\n{source}"),
        ("Ranked<Order::WORDS>", 8 * words),
        "ByRank<Order>",
        long_comparator,
    )
}
