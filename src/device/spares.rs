//! Freed blocks that wait for an allocation of the same size, while morsels stream.
//!
//! The driver's allocator serves one thread at a time. On an H100 a call takes 3 µs, but 80 µs or more where 16 streams
//! make small morsels, and milliseconds where it has to map memory again.

use std::collections::BTreeMap;
use std::ptr;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::context::Device;
use super::driver::call;
use super::error::{Result, check};
use super::exit::delaying;
use super::stream::Queue;

/// The work on a larger block outweighs its allocation.
const MOST_BLOCK_BYTES: usize = 128 << 20;
const MOST_BLOCKS: usize = 4096;
const MOST_BYTES: usize = 4 << 30;
/// Sizes are rounded up to so many leading bits, so that similar morsels share their blocks.
const SIZE_BITS: u32 = 4;
/// Morsels stream for so long after several turns ran at once. Then a thread gives back all that is unused.
const PAUSE: Duration = Duration::from_millis(100);
/// Until then the pool may pass its limit by one part in so many, or by so many bytes.
const MARGIN_SHARE: usize = 8;
const LEAST_MARGIN: usize = 128 << 20;

#[derive(Default)]
pub(super) struct Spares(Mutex<State>);

#[derive(Default)]
struct State {
    /// By size, and then by their numbers, which `sizes` has in order of age.
    blocks: BTreeMap<(usize, u64), Spare>,
    sizes: BTreeMap<u64, usize>,
    count: u64,
    bytes: usize,
    /// When several turns last ran at once, unless the thread has ended that.
    streamed: Option<Instant>,
    /// What the pool may hold then, if there is a limit.
    most_pooled: Option<usize>,
}

struct Spare {
    address: u64,
    /// The queue that follows every use of it, and that queue's [mark](Queue::mark) when it was freed, unless all are over.
    queue: &'static Queue,
    mark: Option<u64>,
}

impl State {
    fn remove(&mut self, size: usize, number: u64) -> Option<Spare> {
        self.sizes.remove(&number);
        self.bytes -= size;
        self.blocks.remove(&(size, number))
    }

    /// Takes the oldest, until the others have at most so many `bytes`.
    fn surplus(&mut self, bytes: usize) -> Vec<Spare> {
        let mut surplus = Vec::new();
        while (self.bytes > bytes || self.blocks.len() > MOST_BLOCKS)
            && let Some((number, size)) = self.sizes.pop_first()
        {
            surplus.extend(self.remove(size, number));
        }
        surplus
    }
}

impl Spares {
    /// The size of a block for `size` bytes, and a spare one that work on `queue` may use at once.
    pub fn take(&self, size: usize, queue: &Queue) -> (usize, Option<u64>) {
        let mut state = self.0.lock();
        if state.streamed.is_none() || size > MOST_BLOCK_BYTES {
            return (size, None);
        }
        let size = size.next_multiple_of(1 << (size.ilog2() + 1).saturating_sub(SIZE_BITS));
        let is_free = |spare: &Spare| {
            ptr::eq(spare.queue, queue)
                || spare.mark.is_none_or(|mark| spare.queue.has_passed(mark))
        };
        let mut alike = state.blocks.range((size, 0)..=(size, u64::MAX)).rev();
        let number = alike
            .find(|(_, spare)| is_free(spare))
            .map(|(key, _)| key.1);
        (
            size,
            number
                .and_then(|number| state.remove(size, number))
                .map(|spare| spare.address),
        )
    }
}

impl Device {
    /// Notes that several turns run at once.
    pub(super) fn note_streaming(&self) {
        let mut state = self.0.spares.0.lock();
        if state.streamed.replace(Instant::now()).is_none() {
            let (device, thread) = (*self, thread::Builder::new().name("cuda-spares".into()));
            let spawned = thread.spawn(move || device.end_streaming());
            state.streamed.take_if(|_| spawned.is_err());
        }
    }

    fn end_streaming(self) {
        let most_pooled = loop {
            thread::sleep(PAUSE);
            let mut state = self.0.spares.0.lock();
            if self.0.budget.turns() == 0
                && state
                    .streamed
                    .take_if(|last| last.elapsed() >= PAUSE)
                    .is_some()
            {
                break state.most_pooled.take();
            }
        };
        let _ = delaying(|| match most_pooled {
            Some(bytes) => self.release(bytes),
            None => self.limit_spares(0),
        });
    }

    /// Trims the pool to `bytes`. While morsels stream, which would only map the memory again, it allows a margin.
    pub(super) fn trim_in_a_pause(&self, mut bytes: usize) -> Result<()> {
        let mut state = self.0.spares.0.lock();
        if state.streamed.is_some() {
            state.most_pooled = Some(bytes);
            drop(state);
            bytes += (bytes / MARGIN_SHARE).max(LEAST_MARGIN);
            if self.pooled()? <= bytes {
                return Ok(());
            }
            self.limit_spares(0)?;
        } else {
            drop(state);
        }
        self.trim_to(bytes)
    }

    /// Frees a block after all the work on `queue` so far, which `is_over` if no use of the block can still be running.
    pub(super) fn free(
        &self,
        (address, size): (u64, usize),
        queue: &'static Queue,
        is_over: bool,
    ) -> Result<()> {
        let mark = (!is_over).then(|| queue.mark());
        let (spare, mut state) = (
            Spare {
                address,
                queue,
                mark,
            },
            self.0.spares.0.lock(),
        );
        if state.streamed.is_none() || size > MOST_BLOCK_BYTES {
            drop(state);
            return self.return_to_pool(&spare);
        }
        let number = state.count;
        (state.count, state.bytes) = (number + 1, state.bytes + size);
        state.blocks.insert((size, number), spare);
        state.sizes.insert(number, size);
        let surplus = state.surplus(MOST_BYTES);
        drop(state);
        surplus
            .iter()
            .try_for_each(|spare| self.return_to_pool(spare))
    }

    /// Gives spare blocks to the driver's pool until they take at most `bytes`.
    pub(super) fn limit_spares(&self, bytes: usize) -> Result<()> {
        let surplus = self.0.spares.0.lock().surplus(bytes);
        surplus
            .iter()
            .try_for_each(|spare| self.return_to_pool(spare))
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
        let add = |address, mark| {
            let mut state = spares.0.lock();
            state.blocks.insert(
                (1152, address),
                Spare {
                    address,
                    queue,
                    mark,
                },
            );
            (state.streamed, state.bytes) = (Some(Instant::now()), state.bytes + 1152);
        };
        let _first = own.zeroed(1).unwrap();
        add(1, None);
        add(2, Some(queue.mark()));
        add(3, Some(queue.mark()));
        assert_eq!(spares.take(1040, other.queue()), (1152, Some(1)));
        assert_eq!(spares.take(1152, other.queue()), (1152, None));
        assert_eq!(spares.take(1024, queue), (1024, None));
        assert_eq!(spares.take(1152, queue), (1152, Some(3)));
        own.synchronize().unwrap();
        let _second = own.zeroed(1).unwrap();
        add(4, Some(queue.mark()));
        assert_eq!(spares.take(1152, other.queue()).1, Some(2));
        assert_eq!(spares.take(1152, other.queue()).1, None);
    }
}
