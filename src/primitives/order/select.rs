//! Top-k and sorting of row programs.
//!
//! One pass gathers the candidates: the rows that pass, less those beyond a bound from a sample.
//! The priority queue then finishes a small k, and sorting a large one.

use super::code::OrderCode;
use super::heap::Heap;
use super::sample::Sample;
use super::sorter::{MERGE_SORT, Sorter};
use crate::device::{Block, Buffer, Counter, Result, Stream};
use crate::primitives::scan::{ROW_THREADS, allocate_items, row_kernel, rows_held};
use crate::primitives::tuning::tuned;
use crate::primitives::{RowCode, Rows};

const SELECT_QUEUE_K: usize = tuned("SELECT_QUEUE_K");

const SELECT_QUEUE: &str = "#include \"select_queue.cuh\"";

/// The words of a `Selection` of `kernels/order/ranked.cuh`.
type Progress = [u64; 4];

/// The least `k` rows that pass, or all if there are fewer, sorted; and their number.
/// No two rows may be equal in the order.
pub(crate) fn select(
    stream: &Stream,
    order: &OrderCode,
    code: &RowCode,
    rows: &Rows,
    k: usize,
) -> Result<(Buffer, usize)> {
    Selection::new(stream, order.sorter()?, &order.source, code, rows).least(k)
}

/// All rows that pass, sorted, and their number. Equal rows come in any order.
pub(crate) fn sort(
    stream: &Stream,
    order: &OrderCode,
    code: &RowCode,
    rows: &Rows,
) -> Result<(Buffer, usize)> {
    let selection = Selection::new(stream, order.sorter()?, &order.source, code, rows);
    selection.finish(Counter::Sort, rows.count(), None)
}

fn ordered(order: &str, code: &RowCode) -> RowCode {
    RowCode {
        source: format!("#include \"ranked.cuh\"\n{order}\n{}", code.source),
        row_bytes: code.row_bytes,
    }
}

fn gather_source(code: &RowCode, sorter: &Sorter) -> String {
    row_kernel(
        code,
        rows_held(code, sorter.item_bytes),
        "select_gather.cuh",
    )
}

fn sample_source(code: &RowCode) -> String {
    format!("{}\n#include \"select_sample.cuh\"\n", code.source)
}

/// The input of a selection, and its code.
pub(super) struct Selection<'a> {
    stream: &'a Stream,
    sorter: Sorter,
    /// Defines both `Order` and `Rows`.
    code: RowCode,
    rows: &'a Rows,
}

impl<'a> Selection<'a> {
    pub fn new(
        stream: &'a Stream,
        sorter: Sorter,
        order: &str,
        code: &RowCode,
        rows: &'a Rows,
    ) -> Self {
        Self {
            stream,
            sorter,
            code: ordered(order, code),
            rows,
        }
    }

    pub fn least(&self, k: usize) -> Result<(Buffer, usize)> {
        let strategy = match k <= SELECT_QUEUE_K {
            true => Counter::PriorityQueue,
            false => Counter::Sort,
        };
        let k = k.min(self.rows.count());
        let sample = (k > 0).then(|| Sample::plan(self.rows.count(), k));
        self.finish(strategy, k, sample.flatten())
    }

    /// Selects by `strategy`. A sample that misleads costs another pass over the rows.
    pub fn finish(
        &self,
        strategy: Counter,
        k: usize,
        mut sample: Option<Sample>,
    ) -> Result<(Buffer, usize)> {
        let (stream, count) = (self.stream, self.rows.count());
        stream.note(strategy);
        if k == 0 {
            return Ok((stream.allocate(0)?, 0));
        }
        let room = |sample: Option<Sample>| sample.map_or(count, |sample| sample.room);
        let mut capacity = room(sample);
        loop {
            let (items, [found, bound, ..]) = match strategy {
                Counter::PriorityQueue => self.through_queue(sample, capacity, k)?,
                _ => {
                    let progress = stream.zeroed(size_of::<Progress>())?;
                    let candidates = self.gather(&progress, sample, capacity)?;
                    (candidates, stream.read(&progress)?)
                }
            };
            let found = found as usize;
            if found > capacity {
                capacity = found;
            } else if found < k && bound > 0 {
                sample = sample.and_then(|sample| sample.loosened(count));
                capacity = room(sample);
            } else if strategy == Counter::PriorityQueue {
                return Ok((items, k.min(found)));
            } else {
                // SAFETY: the buffer holds the `found` candidates.
                let sorted = unsafe { self.sorter.sort(stream, items.address(), found, items)? };
                return Ok((sorted, k.min(found)));
            }
        }
    }

    /// The least `k` candidates, if they all found room.
    fn through_queue(
        &self,
        sample: Option<Sample>,
        capacity: usize,
        k: usize,
    ) -> Result<(Buffer, Progress)> {
        let (stream, sorter) = (self.stream, &self.sorter);
        let kernel = sorter.kernel(stream, SELECT_QUEUE, c"select_least")?;
        let mut heap = Heap::new(stream, sorter, capacity, size_of::<Progress>())?;
        let candidates = self.gather(&heap.state, sample, capacity)?;
        let output = allocate_items(stream, k, sorter.item_bytes)?;
        let queue = heap.view(stream)?;
        // SAFETY: the candidates and the queue have room for `capacity` items, and the output for k.
        unsafe {
            stream.launch(
                &kernel,
                Heap::blocks(sorter, capacity),
                &[
                    &heap.state.address(),
                    &candidates.address(),
                    &capacity,
                    &queue,
                    &k,
                    &output.address(),
                ],
            )?;
        }
        Ok((output, stream.read(&heap.state)?))
    }

    /// Up to `capacity` candidates. `progress` starts with a cleared [`Progress`].
    fn gather(&self, progress: &Buffer, sample: Option<Sample>, capacity: usize) -> Result<Buffer> {
        let (stream, count, bytes) = (self.stream, self.rows.count(), self.sorter.item_bytes);
        let per_thread = rows_held(&self.code, bytes);
        let module = stream.module(&gather_source(&self.code, &self.sorter))?;
        let kernel = module.kernel(c"gather", Block::of(ROW_THREADS))?;
        let minima = sample.map(|sample| self.find_bound(progress, sample));
        let minima = minima.transpose()?;
        let candidates = allocate_items(stream, capacity, bytes)?;
        // SAFETY: the kernel keeps to `capacity`, and reads the minima only if there is a bound.
        unsafe {
            stream.launch(
                &kernel,
                kernel.blocks_for(count, per_thread),
                &[
                    self.rows.arguments(),
                    &count,
                    &progress.address(),
                    &minima.as_ref().map_or(0, Buffer::address),
                    &candidates.address(),
                    &capacity,
                ],
            )?;
        }
        Ok(candidates)
    }

    /// The sample's minima. `progress` is told which of them is the bound.
    fn find_bound(&self, progress: &Buffer, sample: Sample) -> Result<Buffer> {
        let stream = self.stream;
        let module = stream.module(&sample_source(&self.code))?;
        let kernel = |name| module.kernel(name, Block::of(ROW_THREADS));
        let minima = allocate_items(stream, sample.groups, self.sorter.item_bytes)?;
        let (progress, address) = (progress.address(), minima.address());
        let blocks = sample.groups.div_ceil(ROW_THREADS / 32);
        // SAFETY: there is room for each group's minimum, and the sample is no larger than the input.
        unsafe {
            stream.launch(
                &kernel(c"sample_minima")?,
                blocks,
                &[
                    self.rows.arguments(),
                    &self.rows.count(),
                    &(sample.groups as u32),
                    &(sample.group_rows as u32),
                    &progress,
                    &address,
                ],
            )?;
            let rank = sample.rank as u32;
            stream.launch(
                &kernel(c"choose_bound")?,
                blocks,
                &[&address, &rank, &progress],
            )?;
        }
        Ok(minima)
    }
}
