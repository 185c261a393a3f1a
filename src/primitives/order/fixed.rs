//! Top-k and sorting by the fixed kernels.
//!
//! A selection keeps candidates from chunk to chunk, and the k-th of them bounds the later rows. A
//! sample of each chunk goes first, so the bound is close whatever the order of the input.

use std::sync::Arc;

use super::code::OrderCode;
use super::sample::Sample;
use super::sorter::Sorter;
use crate::device::{Block, Buffer, Counter, Module, Result, Stream};
use crate::primitives::back_end::{Chunk, Chunks, all_entries};
use crate::primitives::scan::{ROW_THREADS, allocate_items};
use crate::primitives::{RowCode, Rows};

pub(in crate::primitives) const FIXED_ORDER: &str =
    "#include \"fixed_select.cuh\"\n#include \"fixed_sort.cuh\"\n";

/// As [`super::select`], for a `k` from 1 to the number of rows.
pub(super) fn least(
    stream: &Stream,
    order: &OrderCode,
    input: (&RowCode, &Rows),
    k: usize,
) -> Result<(Buffer, usize)> {
    stream.note(Counter::Sort);
    let (module, sorter) = (stream.module(FIXED_ORDER)?, Sorter::fixed(order));
    if !Sample::pays(input.1.count(), k) {
        let (entries, count) = all_entries(stream, input, order.words)?;
        // SAFETY: the buffer holds so many entries.
        let sorted = unsafe { sorter.sort(stream, &module, entries.address(), count, entries)? };
        return Ok((sorted, k.min(count)));
    }
    // The candidates are held once, and twice more while they are sorted.
    let needs = |rows: usize| 3 * (2 * k + rows) * 8 * order.words;
    let mut chunks = Chunks::new(stream, input, order.words);
    let mut candidates = Candidates {
        stream,
        order,
        module,
        sorter,
        k,
        entries: stream.allocate(0)?,
        len: 0,
        is_bounded: false,
    };
    while let Some(chunk) = chunks.next(needs)? {
        candidates.take(&chunk)?;
    }
    Ok((candidates.sorted()?, k.min(candidates.len)))
}

/// Entries among which are the least `k` so far.
struct Candidates<'a> {
    stream: &'a Stream,
    order: &'a OrderCode,
    module: Arc<Module>,
    sorter: Sorter,
    k: usize,
    entries: Buffer,
    len: usize,
    /// Whether the first `k` are sorted.
    is_bounded: bool,
}

impl Candidates<'_> {
    fn take(&mut self, chunk: &Chunk) -> Result<()> {
        let (stream, bytes) = (self.stream, self.sorter.item_bytes);
        if self.len >= 2 * self.k {
            self.prune()?;
        }
        if self.entries.len() < (self.len + chunk.count) * bytes {
            let room = chunk.count + (2 * self.len).min(2 * self.k);
            let mut grown = allocate_items(stream, room, bytes)?;
            stream.copy((&self.entries, 0), (&mut grown, 0), self.len * bytes)?;
            self.entries = grown;
        }
        if !Sample::pays(chunk.count, self.k) {
            return self.keep(chunk, chunk.count + 1, false);
        }
        // The sample is then about as large as what its bound lets through.
        let stretch = (chunk.count / self.k).isqrt();
        self.keep(chunk, stretch, true)?;
        if self.len > self.k {
            self.prune()?;
        }
        self.keep(chunk, stretch, false)
    }

    /// Appends the entries before the bound: of the sample of a row for each `stretch`, or of the rest.
    fn keep(&mut self, chunk: &Chunk, stretch: usize, takes_sample: bool) -> Result<()> {
        let stream = self.stream;
        let kernel = self.module.kernel(c"keep_before", Block::of(ROW_THREADS))?;
        let at = |index: usize| self.entries.address() + (index * self.sorter.item_bytes) as u64;
        let bound = if self.is_bounded { at(self.k - 1) } else { 0 };
        let items = chunk.count / if takes_sample { stretch } else { 1 };
        let total = stream.zeroed(size_of::<u64>())?;
        // SAFETY: there is room for all of the chunk that has not been kept yet.
        unsafe {
            stream.launch(
                &kernel,
                kernel.blocks_for(items, 1),
                &[
                    &chunk.view(),
                    &(chunk.count as u32),
                    &(stretch as u32),
                    &u32::from(takes_sample),
                    &bound,
                    &at(self.len),
                    &total.address(),
                    &self.order.description,
                ],
            )?;
        }
        self.len += stream.read::<usize>(&total)?;
        Ok(())
    }

    /// Keeps the least `k`, of at least so many.
    fn prune(&mut self) -> Result<()> {
        let (sorted, bytes) = (self.sorted()?, self.k * self.sorter.item_bytes);
        (self.len, self.is_bounded) = (self.k, true);
        self.stream
            .copy((&sorted, 0), (&mut self.entries, 0), bytes)
    }

    fn sorted(&self) -> Result<Buffer> {
        let output = allocate_items(self.stream, self.len, self.sorter.item_bytes)?;
        let (stream, input) = (self.stream, self.entries.address());
        // SAFETY: both buffers hold so many entries.
        unsafe { (self.sorter).sort(stream, &self.module, input, self.len, output) }
    }
}
