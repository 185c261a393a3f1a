//! The code that depends only on an item and its order, and the launches of the merge sort.

use std::ffi::CStr;
use std::sync::Arc;

use super::{Comparator, OrderCode};
use crate::device::{Block, Buffer, Kernel, Module, Parameter, Result, Stream};
use crate::primitives::Element;
use crate::primitives::description::Description;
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
    /// The items that a block sorts or merges, and its shared memory.
    tile: usize,
    shared_bytes: usize,
    /// What the fixed kernels take in place of a source.
    description: Option<Description>,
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
            tile: (threads - 1) * per_thread,
            shared_bytes: threads * per_thread * item_bytes,
            description: None,
        }
    }

    /// The sorter of `kernels/order/fixed_sort.cuh`.
    pub fn fixed(order: &OrderCode) -> Self {
        const ITEMS: usize = tuned("FIXED_SORT_ITEMS");
        const BYTES: usize = tuned("FIXED_SORT_BYTES");
        let item_bytes = 8 * order.words;
        let tile = (BYTES / item_bytes).min((SORT_THREADS - 1) * ITEMS);
        Self {
            source: String::new(),
            item_bytes,
            threads: SORT_THREADS,
            per_thread: ITEMS,
            tile,
            shared_bytes: SORT_THREADS * ITEMS * size_of::<u32>() + tile * item_bytes,
            description: Some(order.description.clone()),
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

    /// The kernel called `name` in `code`, which is compiled first if need be.
    pub fn kernel(&self, stream: &Stream, code: &str, name: &'static CStr) -> Result<Kernel> {
        self.kernel_of(&stream.module(&self.source_of(code))?, name)
    }

    /// A kernel with a tile of shared memory.
    pub fn kernel_of(&self, module: &Arc<Module>, name: &'static CStr) -> Result<Kernel> {
        let block = Block {
            threads: self.threads,
            shared_bytes: self.shared_bytes,
        };
        module.kernel(name, block)
    }

    pub fn source_of(&self, code: &str) -> String {
        format!("{}{code}\n", self.source)
    }

    /// Sorts `count` items from the address `input`, stably. The result is `output` or a new buffer.
    ///
    /// # Safety
    /// `input` and `output`, which may be the same, must each hold `count` items for `stream`, and
    /// `module` must be this sorter's merge sort.
    pub unsafe fn sort(
        &self,
        stream: &Stream,
        module: &Arc<Module>,
        input: u64,
        count: usize,
        mut output: Buffer,
    ) -> Result<Buffer> {
        if count == 0 {
            return Ok(output);
        }
        let launch = |name, blocks, arguments: &[&dyn Parameter]| {
            let mut arguments = arguments.to_vec();
            if let Some(description) = &self.description {
                arguments.extend([&self.tile as &dyn Parameter, description]);
            }
            // SAFETY: the caller vouches for both arrays. The spare one is as large, and there is a
            // cut for each tile.
            unsafe { stream.launch(&self.kernel_of(module, name)?, blocks, &arguments) }
        };
        let (mut run, tiles) = (self.tile, count.div_ceil(self.tile));
        launch(c"sort_tiles", tiles, &[&input, &count, &output.address()])?;
        if tiles == 1 {
            return Ok(output);
        }
        let mut spare = allocate_items(stream, count, self.item_bytes)?;
        let cuts = allocate_items(stream, tiles, WAYS * size_of::<u64>())?;
        while run < count {
            let (from, cuts, to) = (output.address(), cuts.address(), spare.address());
            let blocks = tiles.div_ceil(self.threads);
            launch(c"cut_runs", blocks, &[&from, &count, &run, &cuts])?;
            launch(c"merge_runs", tiles, &[&from, &count, &run, &cuts, &to])?;
            std::mem::swap(&mut output, &mut spare);
            run *= WAYS;
        }
        Ok(output)
    }
}
