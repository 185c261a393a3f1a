use std::marker::PhantomData;

use super::Comparator;
use super::heap::{Heap, State};
use super::sorter::Sorter;
use crate::device::{Error, Result, Stream};
use crate::primitives::scan::allocate_items;
use crate::primitives::{DeviceVec, Element};

const BULK: &str = "#include \"queue_bulk.cuh\"";

/// A priority queue in device memory, which many blocks push to and pop from at once.
///
/// Elements leave in the order of `C`: [`Ascending`](super::Ascending) makes a min-queue, and
/// [`Descending`](super::Descending) a max-queue. Equal elements leave in any order.
///
/// ```no_run
/// use datafusion_cuda::primitives::{Descending, Device, DeviceVec, PriorityQueue};
///
/// let stream = Device::open(0)?.stream()?;
/// let mut queue = PriorityQueue::new(&stream, Descending)?;
/// queue.push(&stream, &DeviceVec::from_slice(&stream, &[3, 9, 4])?)?;
/// assert_eq!(queue.pop(&stream, 2)?.to_vec(&stream)?, [9, 4]);
/// # Ok::<(), datafusion_cuda::primitives::Error>(())
/// ```
#[derive(Debug)]
pub struct PriorityQueue<T, C> {
    sorter: Sorter,
    heap: Heap,
    len: usize,
    popped: u64,
    types: PhantomData<(T, C)>,
}

impl<T: Element, C: Comparator<T>> PriorityQueue<T, C> {
    /// An empty queue.
    pub fn new(stream: &Stream, _comparator: C) -> Result<Self> {
        let sorter = Sorter::of::<T, C>()?;
        Ok(Self {
            heap: Heap::new(stream, &sorter, 0, 0)?,
            sorter,
            len: 0,
            popped: 0,
            types: PhantomData,
        })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Makes room for at least `additional` more elements.
    pub fn reserve(&mut self, stream: &Stream, additional: usize) -> Result<()> {
        let needed = self.len.saturating_add(additional);
        if needed > self.heap.capacity {
            let capacity = needed.max(2 * self.heap.capacity);
            let mut grown = Heap::new(stream, &self.sorter, capacity, 0)?;
            grown.copy_from(stream, &self.heap)?;
            self.heap = grown;
        }
        Ok(())
    }

    /// Adds `elements`, growing if it must.
    pub fn push(&mut self, stream: &Stream, elements: &DeviceVec<T>) -> Result<()> {
        let count = elements.len();
        self.reserve(stream, count)?;
        let kernel = self.sorter.kernel(stream, BULK, c"push")?;
        let (queue, items) = (self.heap.view(stream)?, elements.buffer.read_on(stream)?);
        let blocks = Heap::blocks(&self.sorter, count);
        // SAFETY: the array holds `count` elements, and the queue checks its own capacity.
        unsafe { stream.launch(&kernel, blocks, &[&queue, &items, &count])? };
        self.len += count;
        Ok(())
    }

    /// Removes the first `count` elements, or all if there are fewer, and returns them in order.
    pub fn pop(&mut self, stream: &Stream, count: usize) -> Result<DeviceVec<T>> {
        let count = count.min(self.len);
        let output = allocate_items(stream, count, size_of::<T>())?;
        let kernel = self.sorter.kernel(stream, BULK, c"pop")?;
        let (queue, items) = (self.heap.view(stream)?, output.address());
        let blocks = Heap::blocks(&self.sorter, count);
        // SAFETY: the output holds `count` elements, and `popped` is the queue's own number.
        unsafe { stream.launch(&kernel, blocks, &[&queue, &items, &count, &self.popped])? };
        self.len -= count;
        self.popped += count as u64;
        Ok(DeviceVec::from_buffer(output, count))
    }

    /// Runs `blocks` blocks of your own kernel on the queue, and waits for them.
    ///
    /// `source` is CUDA C++ that defines this function, which every thread calls with `data`:
    ///
    /// ```cpp
    /// __device__ void run(sorting::Queue queue, sorting::Item* data, u64 count);
    /// ```
    ///
    /// | Member of `sorting::Queue` | Meaning |
    /// |---|---|
    /// | `NODE` | The most elements that one call takes or gives: at least 64. |
    /// | `bool push(const Item*, int count)` | Adds all, or none if there is no room: see [`Self::reserve`]. |
    /// | `int pop(Item*, int count)` | Removes the first elements, in order, and returns how many there were. |
    /// | `int top(Item*, int count)` | The same, without removing them. |
    ///
    /// Each call takes effect at one instant.
    ///
    /// # Safety
    /// All threads of a block must make each call together, with the same arguments and a count
    /// from 0 to `NODE`. The code must touch no memory but `data` and its own, and must leave the
    /// dynamic shared memory to the queue.
    pub unsafe fn launch(
        &mut self,
        stream: &Stream,
        source: &str,
        blocks: usize,
        data: &mut DeviceVec<T>,
    ) -> Result<()> {
        if i32::try_from(blocks).is_err() {
            return Err(Error::InvalidInput(format!(
                "a launch has at most {} blocks, not {blocks}",
                i32::MAX
            )));
        }
        let code =
            format!("#include \"priority_queue.cuh\"\n{source}\n#include \"queue_program.cuh\"");
        let kernel = self.sorter.kernel(stream, &code, c"run_program")?;
        let (queue, items) = (self.heap.view(stream)?, data.buffer.write_on(stream)?);
        // SAFETY: the arguments are those of `run_program`, and the caller vouches for `run`.
        unsafe { stream.launch(&kernel, blocks, &[&queue, &items, &data.len()])? };
        let [nodes, buffered, popped]: State = stream.read(&self.heap.state)?;
        self.len = nodes as usize * self.sorter.node() + buffered as usize;
        self.popped = popped;
        Ok(())
    }
}
