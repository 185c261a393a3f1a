//! An order of entries, as both kinds of kernel are told of it.

use super::sorter::Sorter;
use crate::device::{Error, Result};
use crate::primitives::KeyWord;
use crate::primitives::description::Description;
use crate::primitives::keys::{is_plain, order_struct};

/// An order of `Ranked` elements.
#[derive(Clone, Debug)]
pub(crate) struct OrderCode {
    /// CUDA source that defines `Order`, after `ranked.cuh`.
    pub(super) source: String,
    /// The words of an element, up to [`Self::MOST_WORDS`].
    pub words: usize,
    /// The same for sorting, and whether that compares text, which takes much code.
    sorting: (String, bool),
    pub(super) description: Description,
}

impl OrderCode {
    /// A tile must hold an element for each thread of a warp.
    pub const MOST_WORDS: usize = 128;

    pub fn new(words: &[KeyWord]) -> Self {
        let source = format!("#include \"text.cuh\"\n{}", order_struct("Order", words));
        let sorting = match is_plain(words) {
            // All such orders share their kernels.
            true => (format!("typedef WordOrder<{}> Order;", words.len()), false),
            false => (source.clone(), true),
        };
        Self {
            source,
            words: words.len(),
            sorting,
            description: Description::new(words, 0, &[]),
        }
    }

    /// The `Order` that `source` defines. It has no fixed form.
    pub(super) fn written(source: String, words: usize) -> Self {
        Self {
            sorting: (source.clone(), false),
            source,
            words,
            description: Description::new(&[], words, &[]),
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
        let (source, is_long) = &self.sorting;
        Ok(Sorter::new(
            &format!("#include \"ranked.cuh\"\n{source}"),
            ("Ranked<Order::WORDS>", 8 * self.words),
            "ByRank<Order>",
            *is_long,
        ))
    }
}
