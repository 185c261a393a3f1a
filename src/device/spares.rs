//! Freed blocks that wait for an allocation of the same size, while several turns run.
//!
//! The driver's allocator serves one thread at a time. On an H100 a call takes 3 µs, but about 80 µs
//! where 16 streams make small morsels.

use std::collections::VecDeque;
use std::ptr;

use parking_lot::Mutex;

use super::context::Device;
use super::driver::call;
use super::error::{Result, check};
use super::stream::Queue;

/// The work on a larger block outweighs its allocation.
const MOST_BLOCK_BYTES: usize = 4 << 20;
const MOST_BLOCKS: usize = 256;

/// The oldest first.
#[derive(Default)]
pub(super) struct Spares(Mutex<VecDeque<Spare>>);

struct Spare {
    address: u64,
    size: usize,
    /// The queue that follows every use of it, and that queue's [mark](Queue::mark) when it was freed.
    queue: &'static Queue,
    mark: u64,
}

impl Spares {
    /// A block of `size` bytes that work on `queue` may use at once.
    pub fn take(&self, size: usize, queue: &Queue) -> Option<u64> {
        let mut spares = self.0.lock();
        let place = spares.iter().rposition(|spare| {
            spare.size == size
                && (ptr::eq(spare.queue, queue) || spare.queue.has_passed(spare.mark))
        })?;
        spares.remove(place).map(|spare| spare.address)
    }
}

impl Device {
    /// Frees a block after all the work on `queue` so far.
    pub(super) fn free(&self, address: u64, size: usize, queue: &'static Queue) -> Result<()> {
        let mut spare = Spare {
            address,
            size,
            queue,
            mark: queue.mark(),
        };
        let mut spares = self.0.spares.0.lock();
        // The last turn to end empties the list, and takes this lock to do so.
        if size <= MOST_BLOCK_BYTES && self.0.budget.turns() > 1 {
            spares.push_back(spare);
            if spares.len() <= MOST_BLOCKS {
                return Ok(());
            }
            spare = spares.pop_front().expect("it is full");
        }
        drop(spares);
        self.return_to_pool(&spare)
    }

    /// Gives spare blocks to the driver's pool until they take at most `bytes`. It says whether it gave any.
    pub(super) fn limit_spares(&self, bytes: usize) -> Result<bool> {
        let mut spares = self.0.spares.0.lock();
        let mut held = 0;
        let kept = spares.iter().rev().take_while(|spare| {
            held += spare.size;
            held <= bytes
        });
        let surplus = spares.len() - kept.count();
        let surplus = Vec::from_iter(spares.drain(..surplus));
        drop(spares);
        surplus
            .iter()
            .try_for_each(|spare| self.return_to_pool(spare))?;
        Ok(!surplus.is_empty())
    }

    fn return_to_pool(&self, spare: &Spare) -> Result<()> {
        let _current = self.bind()?;
        // SAFETY: the queue follows every use of the block, and nothing uses it later.
        let status = unsafe { call!(cuMemFreeAsync(spare.address, spare.queue.raw.0)) };
        check(status, "free memory")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_queue_gets_a_block_only_once_its_work_is_over() {
        let device = Device::open(0).unwrap();
        let (own, other) = (device.stream().unwrap(), device.stream().unwrap());
        let (spares, queue) = (Spares::default(), own.queue());
        let spare = |address| Spare {
            address,
            size: 64,
            queue,
            mark: queue.mark(),
        };
        spares.0.lock().extend([spare(1), spare(2)]);
        assert_eq!(spares.take(64, other.queue()), None);
        assert_eq!(spares.take(48, queue), None);
        assert_eq!(spares.take(64, queue), Some(2));
        own.synchronize().unwrap();
        spares.0.lock().push_back(spare(3));
        assert_eq!(spares.take(64, other.queue()), Some(1));
        assert_eq!(spares.take(64, other.queue()), None);
    }
}
