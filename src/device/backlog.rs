//! The threads that compile and load programs. Each kind of need has a queue and a few threads of its own.

use std::num::NonZero;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, Weak};
use std::thread;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use super::programs::Program;
use crate::copies::COPIED;

/// NVRTC recurses over long expressions.
const STACK_BYTES: usize = 16 << 20;
/// Compiles that nothing waits for take at most so many threads.
const MOST_IN_BACKGROUND: usize = 4;
/// Beside a thread of normal priority, one of this niceness gets 4% of the core.
const NICENESS: i32 = 14;
/// The cores are busy with copies if they make so many bytes in so long.
const BUSY_BYTES: u64 = 16 << 20;
const WATCHED_TIME: Duration = Duration::from_millis(60);

pub(super) static CORES: LazyLock<usize> =
    LazyLock::new(|| thread::available_parallelism().map_or(1, NonZero::get));
static LANES: [Mutex<Lane<Weak<Program>>>; 4] = [const { Mutex::new(Lane::new()) }; 4];

/// Why a program is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Need {
    /// It is generated, and worth loading if it is on disk.
    Lookup,
    /// It is generated, and worth a compile.
    Repays,
    /// It is of the fixed set, for lack of which queries run on the CPU.
    Fixed,
    /// Something waits for it.
    Awaited,
}

impl Need {
    pub fn most_threads(self, cores: usize) -> usize {
        match self {
            // A load holds up launches, so those that nothing needs go one at a time.
            Self::Lookup => 1,
            Self::Repays => (cores / 4).clamp(1, MOST_IN_BACKGROUND),
            Self::Fixed => cores.min(MOST_IN_BACKGROUND),
            Self::Awaited => cores,
        }
    }
}

/// The work that waits, and the threads that do it.
struct Lane<T> {
    waiting: Vec<T>,
    threads: usize,
}

impl<T> Lane<T> {
    const fn new() -> Self {
        Self {
            waiting: Vec::new(),
            threads: 0,
        }
    }

    /// Says whether a thread is to start.
    fn push(&mut self, work: T, most_threads: usize) -> bool {
        self.waiting.push(work);
        let starts = self.threads < most_threads;
        self.threads += usize::from(starts);
        starts
    }

    /// A thread's next work: the oldest of the greatest `worth`. With none, the thread is to end.
    fn pop(&mut self, worth: impl Fn(&T) -> u64) -> Option<T> {
        let places = (0..self.waiting.len()).rev();
        let best = places.max_by_key(|place| worth(&self.waiting[*place]));
        self.threads -= usize::from(best.is_none());
        best.map(|place| self.waiting.remove(place))
    }
}

/// A query that reads or stages keeps the host's cores busy, and NVRTC slows it even at a low priority. So this waits
/// until copies pause, or until it is the only compile that goes on beside them.
fn beside_copies() -> Option<MutexGuard<'static, ()>> {
    static BESIDE_COPIES: Mutex<()> = Mutex::new(());
    loop {
        if let Some(alone) = BESIDE_COPIES.try_lock() {
            return Some(alone);
        }
        let before = COPIED.load(Relaxed);
        thread::sleep(WATCHED_TIME);
        if COPIED.load(Relaxed) - before < BUSY_BYTES {
            return None;
        }
    }
}

pub(super) fn push(program: &Arc<Program>, need: Need) {
    let lane = &LANES[need as usize];
    let work = move || {
        let worth = |program: &Weak<Program>| program.upgrade().map_or(u64::MAX, |it| it.worth());
        while let Some(program) = { lane.lock().pop(worth) } {
            let _alone = (need == Need::Repays).then(beside_copies);
            if let Some(program) = program.upgrade() {
                program.prepare(need);
            }
        }
    };
    let starts = (lane.lock()).push(Arc::downgrade(program), need.most_threads(*CORES));
    if starts && compiler_thread().spawn(work).is_err() {
        work();
    }
}

pub(super) fn compiler_thread() -> thread::Builder {
    let thread = thread::Builder::new().name("cuda-compiler".into());
    thread.stack_size(STACK_BYTES)
}

/// Lowers the calling thread's priority for good.
pub(super) fn give_way() {
    // SAFETY: the call takes no memory. On Linux it concerns one thread.
    unsafe { libc::nice(NICENESS) };
}

/// Runs `work` at low priority. It must not call the driver, whose locks it could hold while it has no core.
pub(super) fn in_spare_time<T: Send>(work: impl Fn() -> T + Sync) -> T {
    thread::scope(|scope| {
        let thread = compiler_thread().spawn_scoped(scope, || {
            give_way();
            work()
        });
        match thread {
            Ok(thread) => thread
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            Err(_) => work(),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lane_has_few_threads_and_serves_the_most_valuable_first() {
        let (mut lane, most) = (Lane::new(), Need::Repays.most_threads(8));
        let works = [(1, 'a'), (9, 'b'), (1, 'c'), (9, 'd'), (5, 'e')];
        let started = works.into_iter().filter(|work| lane.push(*work, most));
        assert_eq!(started.count(), 2);
        let order = std::iter::from_fn(|| lane.pop(|work| work.0));
        assert_eq!(String::from_iter(order.map(|work| work.1)), "bdeac");
        assert_eq!(lane.threads, 1);
    }

    #[test]
    fn only_the_work_in_spare_time_has_a_low_priority() {
        // SAFETY: the call takes no memory.
        let niceness = || unsafe { libc::nice(0) };
        let own = niceness();
        assert_eq!(in_spare_time(niceness), (own + NICENESS).min(19));
        assert_eq!(niceness(), own);
    }
}
