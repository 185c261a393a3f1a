//! Runs the threads of one block as fibers, a warp at a time.

use corosensei::stack::{self, DefaultStack, StackPointer};
use corosensei::{Coroutine, CoroutineResult};
use fastrand::Rng;

use crate::instance::{Dimensions, Instance, State};
use crate::launch::Launch;
use crate::status::fatal;
use crate::warp::{self, Fiber, LANES, Operation, Request, Warp, lanes};

const STACK_BYTES: usize = 256 << 10;
/// At most this many chances to preempt a thread pass between two that are taken.
const PREEMPTION_INTERVAL: u32 = 24;
/// At most this many warp operations complete before another warp has its turn.
const MEETINGS_A_TURN: u32 = 64;

/// A fiber's stack. Its top is set back by `stagger`, or all tops would share a few cache sets.
pub struct Stack {
    memory: DefaultStack,
    stagger: usize,
}

impl Stack {
    fn new(thread: usize) -> Self {
        Self {
            memory: DefaultStack::new(STACK_BYTES)
                .unwrap_or_else(|error| fatal(format_args!("no stack for a thread: {error}"))),
            stagger: thread * 7 % 64 * 64,
        }
    }
}

// SAFETY: this is a part of a sound stack, with the same guard page and alignment.
unsafe impl stack::Stack for Stack {
    fn base(&self) -> StackPointer {
        StackPointer::new(self.memory.base().get() - self.stagger).unwrap_or(self.memory.base())
    }

    fn limit(&self) -> StackPointer {
        self.memory.limit()
    }
}

/// What the blocks of a launch draw on.
pub struct Scheduler<'a> {
    pub random: Rng,
    pub stacks: &'a mut Vec<Stack>,
    pub finished_threads: u64,
}

/// A thread called `__trap`.
pub struct Trapped;

struct Thread {
    index: Dimensions,
    /// Made on the first turn, so that threads which never wait share one warm stack.
    fiber: Option<Coroutine<u64, Request, (), Stack>>,
}

pub struct Block<'a> {
    launch: &'a Launch,
    instance: Instance,
    number: u64,
    threads: Vec<Thread>,
    warps: Vec<Warp>,
    live: u64,
    /// The threads at the barrier whose predicate is false, and those whose predicate is true.
    at_barrier: [u64; 2],
}

impl<'a> Block<'a> {
    /// A place for blocks of `launch` to run, one after another.
    pub fn new(launch: &'a Launch) -> Self {
        let thread = |number| Thread {
            index: coordinates(number as u64, launch.block_size),
            fiber: None,
        };
        Self {
            launch,
            instance: Instance::of(&launch.function.object),
            number: 0,
            threads: (0..launch.threads()).map(thread).collect(),
            warps: Vec::new(),
            live: 0,
            at_barrier: [0; 2],
        }
    }

    pub fn start(&mut self, number: u64) {
        self.instance.poison_shared(self.launch.shared_bytes);
        let state = State {
            thread: [0; 3],
            block: coordinates(number, self.launch.grid_size),
            block_size: self.launch.block_size,
            grid_size: self.launch.grid_size,
            lane: 0,
            until_preemption: 1,
            fiber: std::ptr::null(),
            suspend: warp::suspend,
        };
        // SAFETY: the instance is this block's alone, and none of its threads is running.
        unsafe { self.instance.state().write(state) };
        (self.number, self.live) = (number, self.threads.len() as u64);
        self.warps.clear();
        self.warps.extend(self.threads.chunks(LANES).map(|threads| {
            let live = u32::MAX >> (LANES - threads.len());
            Warp {
                live,
                ready: live,
                ..Warp::default()
            }
        }));
    }

    /// Gives some of the warps a turn, and says whether the block has finished.
    pub fn advance(&mut self, scheduler: &mut Scheduler) -> Result<bool, Trapped> {
        let count = self.warps.len();
        for _ in 0..scheduler.random.usize(1..=count) {
            let first = scheduler.random.usize(..count);
            let ready = (first..count)
                .chain(0..first)
                .find(|&warp| self.warps[warp].ready != 0);
            self.run_warp(ready.unwrap_or_else(|| self.report_deadlock()), scheduler)?;
            if self.live == 0 {
                if !self.instance.stayed_within_shared(self.launch.shared_bytes) {
                    self.fault("wrote past the end of its dynamic shared memory");
                }
                return Ok(true);
            }
            self.open_barrier();
        }
        Ok(false)
    }

    /// Gives back the copy of the program, and the stacks of any threads that a trap cut short.
    pub fn release(self, stacks: &mut Vec<Stack>) {
        for mut fiber in self.threads.into_iter().filter_map(|thread| thread.fiber) {
            // SAFETY: nothing on a kernel's stack has a destructor that matters.
            unsafe { fiber.force_reset() };
            stacks.push(fiber.into_stack());
        }
        self.instance.release();
    }

    fn run_warp(&mut self, warp: usize, scheduler: &mut Scheduler) -> Result<(), Trapped> {
        let mut running = std::mem::take(&mut self.warps[warp].ready);
        for _ in 0..scheduler.random.u32(1..=MEETINGS_A_TURN) {
            // Lanes do not run in step, nor in order.
            let first = scheduler.random.u32(..LANES as u32);
            for offset in lanes(running.rotate_right(first)) {
                self.run_thread(warp, (first as usize + offset) % LANES, scheduler)?;
            }
            running = self.warps[warp].complete_meetings();
            if running == 0 {
                break;
            }
        }
        self.warps[warp].ready |= running;
        Ok(())
    }

    fn run_thread(
        &mut self,
        warp: usize,
        lane: usize,
        scheduler: &mut Scheduler,
    ) -> Result<(), Trapped> {
        let number = warp * LANES + lane;
        let (thread, warp, bit) = (&mut self.threads[number], &mut self.warps[warp], 1 << lane);
        let state = self.instance.state();
        // SAFETY: the instance is this block's alone, and none of its threads is running.
        unsafe {
            ((*state).thread, (*state).lane) = (thread.index, lane as u32);
            if (*state).until_preemption == 0 {
                (*state).until_preemption = scheduler.random.u32(1..=PREEMPTION_INTERVAL);
            }
        }
        let fiber = thread.fiber.get_or_insert_with(|| {
            let run = self.instance.kernels()[self.launch.function.index].run;
            let arguments = self.launch.arguments();
            let stack = scheduler.stacks.pop().unwrap_or_else(|| Stack::new(number));
            // SAFETY: the instance and the arguments outlive the fiber, and the arguments have the
            // sizes that the kernel declares.
            Coroutine::with_stack(stack, move |fiber: &Fiber, _| unsafe {
                (*state).fiber = fiber;
                run(arguments);
            })
        });
        let CoroutineResult::Yield(request) = fiber.resume(warp.results[lane]) else {
            scheduler
                .stacks
                .extend(thread.fiber.take().map(Coroutine::into_stack));
            scheduler.finished_threads += 1;
            warp.live &= !bit;
            self.live -= 1;
            return Ok(());
        };
        match request.operation {
            Operation::Yield => warp.ready |= bit,
            Operation::Trap => return Err(Trapped),
            Operation::Barrier => self.at_barrier[usize::from(request.value != 0)] += 1,
            operation if operation == Operation::Active || request.mask & bit != 0 => {
                warp.requests[lane] = request;
                warp.meeting |= bit;
            }
            operation => self.fault(&format!(
                "has thread {number} in a {operation:?} whose mask {:#x} leaves it out",
                request.mask
            )),
        }
        Ok(())
    }

    /// Lets the threads past the barrier if all that have not exited are there.
    fn open_barrier(&mut self) {
        let [fails, holds] = self.at_barrier;
        if fails + holds == self.live {
            self.at_barrier = [0; 2];
            for warp in &mut self.warps {
                warp.ready = warp.live;
                warp.results = [fails << 32 | holds; LANES];
            }
        }
    }

    fn report_deadlock(&self) -> ! {
        let at_barrier: u64 = self.at_barrier.iter().sum();
        let mut what = format!("is deadlocked: {at_barrier} threads are at __syncthreads");
        let mut warps = self.warps.iter().enumerate();
        if let Some((number, warp)) = warps.find(|(_, warp)| warp.meeting != 0) {
            let Request {
                operation, mask, ..
            } = warp.requests[warp.meeting.ilog2() as usize];
            what += &format!(
                ", and lanes {:#x} of warp {number} wait, the last in a {operation:?} \
                 with mask {mask:#x}",
                warp.meeting
            );
        }
        self.fault(&what)
    }

    fn fault(&self, what: &str) -> ! {
        let name = &self.launch.function.name;
        fatal(format_args!(
            "block {} of kernel `{name}` {what}",
            self.number
        ))
    }
}

fn coordinates(number: u64, size: Dimensions) -> Dimensions {
    let [x, y, _] = size.map(u64::from);
    [number % x, number / x % y, number / x / y].map(|value| value as u32)
}
