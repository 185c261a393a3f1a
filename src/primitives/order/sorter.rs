//! The code that depends only on an item and its order, and the launches of the merge sort.

use std::ffi::CStr;

use super::Comparator;
use crate::device::{Block, Buffer, Kernel, Result, Stream};
use crate::primitives::Element;
use crate::primitives::scan::{allocate_items, definitions, odd_share};
use crate::primitives::tuning::tuned;

const SORT_THREADS: usize = tuned("SORT_THREADS");
const SORT_TILE_BYTES: usize = tuned("SORT_TILE_BYTES");
const SORT_ITEMS: usize = tuned("SORT_ITEMS");
const SORT_ITEMS_LONG_COMPARATOR: usize = tuned("SORT_ITEMS_LONG_COMPARATOR");

pub(super) const MERGE_SORT: &str = "#include \"merge_sort.cuh\"";
/// The runs that a pass of `kernels/order/merge_sort.cuh` merges into one.
const WAYS: usize = 4;

/// What `kernels/order/block_sort.cuh` needs to know.
#[derive(Debug)]
pub(super) struct Sorter {
    source: String,
    pub item_bytes: usize,
    threads: usize,
    per_thread: usize,
}

impl Sorter {
    /// `definitions` defines the types `item` and `comparator`. A tile must hold a warp's items.
    pub fn new(
        definitions: &str,
        (item, item_bytes): (&str, usize),
        comparator: &str,
        long_comparator: bool,
    ) -> Self {
        let threads = SORT_THREADS.min(1 << (SORT_TILE_BYTES / item_bytes).ilog2());
        let most = match long_comparator {
            true => SORT_ITEMS_LONG_COMPARATOR,
            false => SORT_ITEMS,
        };
        let per_thread = odd_share(SORT_TILE_BYTES, threads, item_bytes, most);
        Self {
            source: format!(
                "{definitions}\nnamespace sorting {{\ntypedef {item} Item;\n\
                 typedef {comparator} Comparator;\n\
                 constexpr int THREADS = {threads}, ITEMS = {per_thread};\n}}\n"
            ),
            item_bytes,
            threads,
            per_thread,
        }
    }

    pub fn of<T: Element, C: Comparator<T>>() -> Result<Self> {
        let definitions = definitions::<T>(&[C::DEFINITION])?;
        let item = (T::NAME, size_of::<T>());
        Ok(Self::new(&definitions, item, C::NAME, false))
    }

    /// The items of a node of the priority queue.
    pub fn node(&self) -> usize {
        self.threads * self.per_thread / 2
    }

    /// The kernel called `name` in `code`, with a tile of shared memory.
    pub fn kernel(&self, stream: &Stream, code: &str, name: &'static CStr) -> Result<Kernel> {
        let block = Block {
            threads: self.threads,
            shared_bytes: self.threads * self.per_thread * self.item_bytes,
        };
        stream.module(&self.source_of(code))?.kernel(name, block)
    }

    pub fn source_of(&self, code: &str) -> String {
        format!("{}{code}\n", self.source)
    }

    /// Sorts `count` items from the address `input`, stably. The result is `output` or a new buffer.
    ///
    /// # Safety
    /// `input` and `output`, which may be the same, must each hold `count` items for `stream`.
    pub unsafe fn sort(
        &self,
        stream: &Stream,
        input: u64,
        count: usize,
        mut output: Buffer,
    ) -> Result<Buffer> {
        if count == 0 {
            return Ok(output);
        }
        let kernel = |name| self.kernel(stream, MERGE_SORT, name);
        let mut run = (self.threads - 1) * self.per_thread;
        let tiles = count.div_ceil(run);
        // SAFETY: the caller vouches for both arrays.
        unsafe {
            let arguments = [&input, &(count as u64), &output.address()];
            stream.launch(&kernel(c"sort_tiles")?, tiles, &arguments.map(|a| a as _))?;
        }
        if tiles == 1 {
            return Ok(output);
        }
        let (cut, merge) = (kernel(c"cut_runs")?, kernel(c"merge_runs")?);
        let mut spare = allocate_items(stream, count, self.item_bytes)?;
        let cuts = allocate_items(stream, tiles, WAYS * size_of::<u64>())?;
        while run < count {
            let (from, cuts, to) = (output.address(), cuts.address(), spare.address());
            // SAFETY: both arrays hold `count` items, and there is a cut for each tile.
            unsafe {
                let blocks = tiles.div_ceil(self.threads);
                stream.launch(&cut, blocks, &[&from, &count, &run, &cuts])?;
                stream.launch(&merge, tiles, &[&from, &count, &run, &cuts, &to])?;
            }
            std::mem::swap(&mut output, &mut spare);
            run *= WAYS;
        }
        Ok(output)
    }
}
