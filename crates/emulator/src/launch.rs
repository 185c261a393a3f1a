//! Runs a grid: as many blocks in flight as the card claims to hold, in a seeded order.

use std::ffi::c_void;
use std::sync::LazyLock;

use fastrand::Rng;
use parking_lot::{Condvar, Mutex};

use crate::block::{Block, Scheduler, Stack, Trapped};
use crate::card::MULTIPROCESSORS;
use crate::instance::Dimensions;
use crate::module::Function;
use crate::status::{Error, Result, refuse, say};
use crate::watchdog::Watch;

const LARGEST_GRID: Dimensions = [i32::MAX as u32, 65535, 65535];
const LARGEST_BLOCK: Dimensions = [1024, 1024, 64];

/// A kernel needs thousands of stacks, so only this many run at once, each with its own set.
const MOST_RUNNING: usize = 3;
static STACK_SETS: LazyLock<Mutex<Vec<Vec<Stack>>>> =
    LazyLock::new(|| Mutex::new((0..MOST_RUNNING).map(|_| Vec::new()).collect()));
static STACK_SET_RETURNED: Condvar = Condvar::new();

pub struct Launch {
    pub function: &'static Function,
    pub grid_size: Dimensions,
    pub block_size: Dimensions,
    pub shared_bytes: usize,
    /// The address of each of the values.
    arguments: Vec<usize>,
    _values: Vec<Vec<u128>>,
}

impl Launch {
    /// Checks the shape, and copies the arguments.
    ///
    /// # Safety
    /// `arguments` must point to one value for each of the kernel's parameters.
    pub unsafe fn new(
        function: &'static Function,
        grid_size: Dimensions,
        block_size: Dimensions,
        shared_bytes: usize,
        arguments: *const *const u8,
    ) -> Result<Self> {
        for (size, largest) in [(grid_size, LARGEST_GRID), (block_size, LARGEST_BLOCK)] {
            if size
                .iter()
                .zip(largest)
                .any(|(size, most)| !(1..=most).contains(size))
            {
                let why = format!("kernel `{}` cannot have the shape {size:?}", function.name);
                return refuse(Error::InvalidValue, why);
            }
        }
        let copy = |(at, &size): (usize, &u32)| {
            let mut value = vec![0; (size as usize).div_ceil(size_of::<u128>())];
            // SAFETY: the caller vouches for the source, and the target is large enough.
            unsafe { (*arguments.add(at)).copy_to(value.as_mut_ptr().cast(), size as usize) };
            value
        };
        let values: Vec<Vec<u128>> = function
            .argument_sizes
            .iter()
            .enumerate()
            .map(copy)
            .collect();
        let launch = Self {
            function,
            grid_size,
            block_size,
            shared_bytes,
            arguments: values.iter().map(|value| value.as_ptr() as usize).collect(),
            _values: values,
        };
        function.check_block(launch.threads(), shared_bytes)?;
        Ok(launch)
    }

    pub fn threads(&self) -> usize {
        self.block_size.iter().product::<u32>() as usize
    }

    pub fn arguments(&self) -> *const *const c_void {
        self.arguments.as_ptr().cast()
    }

    pub fn run(&self, seed: u64) {
        let mut sets = STACK_SETS.lock();
        STACK_SET_RETURNED.wait_while(&mut sets, |sets| sets.is_empty());
        let mut stacks = sets.pop().unwrap_or_default();
        drop(sets);

        let mut scheduler = Scheduler {
            random: Rng::with_seed(seed),
            stacks: &mut stacks,
            finished_threads: 0,
        };
        let mut in_flight = Vec::new();
        if let Err(Trapped) = self.run_blocks(&mut in_flight, &mut scheduler) {
            say(format_args!(
                "kernel `{}` called __trap",
                self.function.name
            ));
            self.function.card.lose();
        }
        in_flight
            .into_iter()
            .for_each(|block| block.release(&mut stacks));

        STACK_SETS.lock().push(stacks);
        STACK_SET_RETURNED.notify_one();
    }

    fn run_blocks<'a>(
        &'a self,
        in_flight: &mut Vec<Block<'a>>,
        scheduler: &mut Scheduler,
    ) -> std::result::Result<(), Trapped> {
        let watch = Watch::new(&self.function.name);
        let mut waiting = 0..self.grid_size.map(u64::from).iter().product();
        let resident = MULTIPROCESSORS
            * self
                .function
                .resident_blocks(self.threads(), self.shared_bytes);
        in_flight.extend(waiting.by_ref().take(resident).map(|number| {
            let mut block = Block::new(self);
            block.start(number);
            block
        }));
        while !in_flight.is_empty() {
            let chosen = scheduler.random.usize(..in_flight.len());
            if in_flight[chosen].advance(scheduler)? {
                match waiting.next() {
                    Some(number) => in_flight[chosen].start(number),
                    None => in_flight.swap_remove(chosen).release(scheduler.stacks),
                }
            }
            watch.report(scheduler.finished_threads);
        }
        Ok(())
    }
}
