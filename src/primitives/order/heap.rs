//! The memory of `kernels/order/priority_queue.cuh`.

use super::sorter::Sorter;
use crate::device::{Buffer, Result, Stream, Words};
use crate::primitives::scan::allocate_items;
use crate::primitives::tuning::tuned;

const QUEUE_BLOCKS: usize = tuned("QUEUE_BLOCKS");

/// The words of a `QueueState`: full nodes, buffered items, and items popped so far.
pub(super) type State = [u64; 3];

/// An empty or used queue.
#[derive(Debug)]
pub(super) struct Heap {
    /// The owner's header, the queue's state, then the locks.
    pub state: Buffer,
    header_bytes: usize,
    runs: Buffer,
    pub capacity: usize,
}

impl Heap {
    /// An empty queue, whose state follows `header_bytes` of zeros that are the caller's.
    pub fn new(
        stream: &Stream,
        sorter: &Sorter,
        capacity: usize,
        header_bytes: usize,
    ) -> Result<Self> {
        // The buffer counts as node 0.
        let nodes = capacity / sorter.node() + 1;
        let runs = allocate_items(stream, nodes, sorter.node() * sorter.item_bytes)?;
        let locks = 2 * (nodes + 1) * size_of::<u32>();
        Ok(Self {
            state: stream.zeroed(header_bytes + size_of::<State>() + locks)?,
            header_bytes,
            runs,
            capacity,
        })
    }

    /// Takes over the items of a queue that is no larger.
    pub fn copy_from(&mut self, stream: &Stream, old: &Self) -> Result<()> {
        stream.copy((&old.state, 0), (&mut self.state, 0), old.state.len())?;
        stream.copy((&old.runs, 0), (&mut self.runs, 0), old.runs.len())
    }

    /// The `Queue` argument of a kernel on `stream`.
    pub fn view(&mut self, stream: &Stream) -> Result<Words> {
        Ok(Words(vec![
            self.state.write_on(stream)? + self.header_bytes as u64,
            self.runs.write_on(stream)?,
            self.capacity as u64,
        ]))
    }

    /// The blocks to push or pop `count` items with. More would only wait for the root.
    pub fn blocks(sorter: &Sorter, count: usize) -> usize {
        count.div_ceil(sorter.node()).min(QUEUE_BLOCKS)
    }
}
