//! Top-k and sorting of row programs.
//!
//! One pass gathers the candidates: the rows that pass, less those beyond a bound from a sample.
//! The priority queue then finishes a small k, and sorting a large one. Until those kernels are
//! compiled, `fixed.rs` does the work.
//!
//! Ties are broken by position, so neither they nor the order of the input change the work. If the bound lets too
//! few rows through, or more than there is room for, the pass runs again with that put right.

use std::sync::Arc;

use super::code::OrderCode;
use super::fixed;
use super::heap::Heap;
use super::sample::Sample;
use super::sorter::{MERGE_SORT, Sorter};
use crate::device::{Block, Buffer, Counter, Module, Result, Stream};
use crate::primitives::back_end::specialised;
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
    Selection::new(stream, order, code, rows)?.least(k)
}

/// All rows that pass, sorted, and their number. Equal rows come in any order.
pub(crate) fn sort(
    stream: &Stream,
    order: &OrderCode,
    code: &RowCode,
    rows: &Rows,
) -> Result<(Buffer, usize)> {
    Selection::new(stream, order, code, rows)?.finish(Counter::Sort, rows.count(), None)
}

/// The input of a selection, and its code.
pub(super) struct Selection<'a> {
    stream: &'a Stream,
    sorter: Sorter,
    order: &'a OrderCode,
    code: &'a RowCode,
    rows: &'a Rows,
}

/// The generated programs of a selection.
struct Modules {
    /// Finishes it, by the queue or by sorting.
    last: Arc<Module>,
    gather: Arc<Module>,
    sample: Option<Arc<Module>>,
}

impl<'a> Selection<'a> {
    pub fn new(
        stream: &'a Stream,
        order: &'a OrderCode,
        code: &'a RowCode,
        rows: &'a Rows,
    ) -> Result<Self> {
        Ok(Self {
            stream,
            sorter: order.sorter()?,
            order,
            code,
            rows,
        })
    }

    pub fn least(&self, k: usize) -> Result<(Buffer, usize)> {
        let strategy = match k <= SELECT_QUEUE_K {
            true => Counter::PriorityQueue,
            false => Counter::Sort,
        };
        let k = k.min(self.rows.count());
        self.finish(strategy, k, Sample::plan(self.rows.count(), k))
    }

    fn rows_per_thread(&self) -> usize {
        rows_held(self.code, self.sorter.item_bytes)
    }

    fn modules(&self, strategy: Counter, samples: bool) -> Result<Option<Modules>> {
        let last = self.sorter.source_of(match strategy {
            Counter::PriorityQueue => SELECT_QUEUE,
            _ => MERGE_SORT,
        });
        let order = format!("#include \"ranked.cuh\"\n{}\n", self.order.source);
        let gather = row_kernel(self.code, self.rows_per_thread(), "select_gather.cuh");
        let sample = format!("{}\n#include \"select_sample.cuh\"\n", self.code.source());
        let sources = [order.clone() + &gather, last, order + &sample];
        let sources = &sources.each_ref().map(String::as_str)[..2 + usize::from(samples)];
        let description = &self.order.description;
        let modules = specialised(
            self.stream,
            (self.code, description),
            sources,
            self.rows.count(),
        )?;
        Ok(modules.map(|modules| Modules {
            gather: Arc::clone(&modules[0]),
            last: Arc::clone(&modules[1]),
            sample: modules.get(2).cloned(),
        }))
    }

    /// Selects by `strategy`. A sample that misleads costs another pass over the rows.
    pub fn finish(
        &self,
        strategy: Counter,
        k: usize,
        mut sample: Option<Sample>,
    ) -> Result<(Buffer, usize)> {
        let (stream, count) = (self.stream, self.rows.count());
        if k == 0 {
            stream.note(strategy);
            return Ok((stream.allocate(0)?, 0));
        }
        let Some(modules) = &self.modules(strategy, sample.is_some())? else {
            return fixed::least(stream, self.order, (self.code, self.rows), k);
        };
        stream.note(strategy);
        let room = |sample: Option<Sample>| sample.map_or(count, |sample| sample.room);
        let mut capacity = room(sample);
        loop {
            let (items, [found, bound, ..]) = match strategy {
                Counter::PriorityQueue => self.through_queue(modules, sample, capacity, k)?,
                _ => {
                    let progress = stream.zeroed(size_of::<Progress>())?;
                    let candidates = self.gather(modules, &progress, sample, capacity)?;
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
                let (sorter, input) = (&self.sorter, items.address());
                // SAFETY: the buffer holds the `found` candidates.
                let sorted = unsafe { sorter.sort(stream, &modules.last, input, found, items)? };
                return Ok((sorted, k.min(found)));
            }
        }
    }

    /// The least `k` candidates, if they all found room.
    fn through_queue(
        &self,
        modules: &Modules,
        sample: Option<Sample>,
        capacity: usize,
        k: usize,
    ) -> Result<(Buffer, Progress)> {
        let (stream, sorter) = (self.stream, &self.sorter);
        let kernel = sorter.kernel_of(&modules.last, c"select_least")?;
        let mut heap = Heap::new(stream, sorter, capacity, size_of::<Progress>())?;
        let candidates = self.gather(modules, &heap.state, sample, capacity)?;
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
    fn gather(
        &self,
        modules: &Modules,
        progress: &Buffer,
        sample: Option<Sample>,
        capacity: usize,
    ) -> Result<Buffer> {
        let (stream, count, bytes) = (self.stream, self.rows.count(), self.sorter.item_bytes);
        let kernel = modules.gather.kernel(c"gather", Block::of(ROW_THREADS))?;
        let sample = modules.sample.as_ref().zip(sample);
        let minima = sample.map(|(module, sample)| self.find_bound(module, progress, sample));
        let minima = minima.transpose()?;
        let candidates = allocate_items(stream, capacity, bytes)?;
        // SAFETY: the kernel keeps to `capacity`, and reads the minima only if there is a bound.
        unsafe {
            stream.launch(
                &kernel,
                kernel.blocks_for(count, self.rows_per_thread()),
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
    fn find_bound(
        &self,
        module: &Arc<Module>,
        progress: &Buffer,
        sample: Sample,
    ) -> Result<Buffer> {
        let stream = self.stream;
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
