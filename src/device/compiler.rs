//! Compiles and loads programs on threads of its own: at most one a core, the most urgent first.

use std::collections::{HashMap, VecDeque};
use std::num::NonZero;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Once, OnceLock};
use std::thread;
use std::time::Instant;

use parking_lot::Mutex;

use super::activity::Counter;
use super::context::Device;
use super::error::{Error, Result};
use super::module::Module;
use super::stream::Stream;
use super::{cache, exit};

/// Beyond so many programs on a card, the quarter that has been unused longest is unloaded.
/// Unloading waits for the whole device, so it must be rare.
const MOST_PROGRAMS: usize = 4096;
/// Compiles that no query waits for take one part in so many of the cores, or of the second while
/// a stock plan stands in for the device.
const BACKGROUND_SHARE: usize = 4;
const STANDING_IN_SHARE: usize = 16;
/// NVRTC recurses over long expressions.
const STACK_BYTES: usize = 16 << 20;

static CORES: LazyLock<usize> =
    LazyLock::new(|| thread::available_parallelism().map_or(1, NonZero::get));
static BACKLOG: Mutex<Backlog<Arc<Program>>> = Mutex::new(Backlog::new());

/// Who needs a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Urgency {
    /// A query that waits for it.
    Now,
    /// A query that is running.
    Soon,
    /// A later query, perhaps.
    Later,
}

/// A card's programs, by source, each with its last use and the greatest urgency that it has had.
#[derive(Default)]
pub(super) struct Programs(Mutex<HashMap<Arc<str>, Requested>>);

type Requested = (Arc<Program>, Instant, Urgency);

struct Program {
    device: Device,
    source: Arc<str>,
    is_started: AtomicBool,
    module: OnceLock<Result<Arc<Module>>>,
}

/// The work that waits, by urgency, and the threads that do it.
struct Backlog<T> {
    waiting: [VecDeque<T>; 3],
    threads: usize,
    stand_ins: usize,
}

impl<T> Backlog<T> {
    const fn new() -> Self {
        Self {
            waiting: [const { VecDeque::new() }; 3],
            threads: 0,
            stand_ins: 0,
        }
    }

    fn most_threads(&self, urgency: Urgency, cores: usize) -> usize {
        match urgency {
            Urgency::Later if self.stand_ins > 0 => cores.div_ceil(STANDING_IN_SHARE),
            Urgency::Later => cores.div_ceil(BACKGROUND_SHARE),
            _ => cores,
        }
    }

    /// Says whether a thread is to start.
    fn push(&mut self, work: T, urgency: Urgency, cores: usize) -> bool {
        self.waiting[urgency as usize].push_back(work);
        let starts = self.threads < self.most_threads(urgency, cores);
        self.threads += usize::from(starts);
        starts
    }

    /// Says how many threads are to start.
    fn end_stand_in(&mut self, cores: usize) -> usize {
        self.stand_ins -= 1;
        let allowed = self.most_threads(Urgency::Later, cores);
        let waiting = self.waiting[Urgency::Later as usize].len();
        let starts = allowed.saturating_sub(self.threads).min(waiting);
        self.threads += starts;
        starts
    }

    /// A thread's next work. With none, the thread is to end.
    fn pop(&mut self, cores: usize) -> Option<T> {
        let work = [Urgency::Now, Urgency::Soon, Urgency::Later]
            .into_iter()
            .find_map(|urgency| {
                let is_allowed = self.threads <= self.most_threads(urgency, cores);
                self.waiting[urgency as usize].pop_front_if(|_| is_allowed)
            });
        self.threads -= usize::from(work.is_none());
        work
    }
}

/// While one lives, compiles that no query waits for leave nearly all cores to a stock plan.
pub(crate) struct StandingIn(());

impl StandingIn {
    pub fn start() -> Self {
        BACKLOG.lock().stand_ins += 1;
        Self(())
    }
}

impl Drop for StandingIn {
    fn drop(&mut self) {
        let starts = BACKLOG.lock().end_stand_in(*CORES);
        (0..starts).for_each(|_| start_thread());
    }
}

fn start_thread() {
    let thread = thread::Builder::new().name("cuda-compiler".into());
    if thread.stack_size(STACK_BYTES).spawn(work).is_err() {
        work();
    }
}

fn work() {
    while let Some(program) = { BACKLOG.lock().pop(*CORES) } {
        // A program that became more urgent is in the backlog twice.
        if !program.is_started.swap(true, Ordering::Relaxed) {
            program.load();
        }
    }
}

impl Program {
    fn load(&self) {
        static WARNED: Once = Once::new();
        let context = self.device.0;
        let compiling = exit::Compiling::start();
        let cubin = match compiling {
            Some(_) => cache::cubin(context.nvrtc, context.architecture, &self.source),
            None => Err(Error::Compile("the program is exiting".into())),
        };
        let module = cubin.and_then(|cubin| Module::load(self.device, &cubin));
        match &module {
            Ok(_) => context.programs.keep_at_most(MOST_PROGRAMS),
            Err(error) => {
                // The next query tries again.
                let failed = context.programs.0.lock().remove(&self.source);
                if failed.is_some_and(|failed| failed.2 == Urgency::Later) && !exit::is_exiting() {
                    WARNED.call_once(|| log::warn!("a query stays on the CPU: {error}"));
                }
            }
        }
        drop(compiling);
        let _ = self.module.set(module.map(Arc::new));
    }
}

impl Programs {
    fn keep_at_most(&self, most: usize) {
        let mut programs = self.0.lock();
        if programs.len() <= most {
            return;
        }
        let mut uses = Vec::from_iter(programs.values().map(|entry| entry.1));
        let oldest_kept = *uses.select_nth_unstable(programs.len() / 4).1;
        let unused =
            programs.extract_if(|_, entry| entry.1 < oldest_kept && entry.0.module.get().is_some());
        let unused = Vec::from_iter(unused);
        drop(programs);
        drop(unused);
    }
}

impl Device {
    fn request(&self, source: &str, urgency: Urgency) -> Arc<Program> {
        let mut programs = self.0.programs.0.lock();
        let program = match programs.get_mut(source) {
            Some((program, used, greatest)) => {
                *used = Instant::now();
                if *greatest <= urgency || program.module.get().is_some() {
                    return Arc::clone(program);
                }
                *greatest = urgency;
                Arc::clone(program)
            }
            None => {
                let program = Arc::new(Program {
                    device: *self,
                    source: source.into(),
                    is_started: false.into(),
                    module: OnceLock::new(),
                });
                let entry = (Arc::clone(&program), Instant::now(), urgency);
                programs.insert(Arc::clone(&program.source), entry);
                program
            }
        };
        drop(programs);
        let starts = BACKLOG.lock().push(Arc::clone(&program), urgency, *CORES);
        if starts {
            start_thread();
        }
        program
    }

    /// Has `source` compiled and loaded ahead of its use, and says whether it is already.
    pub(crate) fn preload(&self, source: &str, urgency: Urgency) -> bool {
        matches!(self.request(source, urgency).module.get(), Some(Ok(_)))
    }
}

impl Stream {
    /// Compiles and loads `source`, or finds it done. It may include the files of `kernels/`.
    pub(crate) fn module(&self, source: &str) -> Result<Arc<Module>> {
        let program = self.device().request(source, Urgency::Now);
        if program.module.get().is_none() {
            let start = Instant::now();
            program.module.wait();
            self.add(Counter::CompileTime, start.elapsed().as_nanos() as u64);
        }
        program
            .module
            .wait()
            .as_ref()
            .cloned()
            .map_err(Error::clone)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::Block;

    #[test]
    fn threads_are_bounded_by_the_cores_and_serve_a_waiting_query_first() {
        let mut backlog = Backlog::new();
        let mut started = |works: std::ops::Range<i32>, urgency| {
            works.filter(|work| backlog.push(*work, urgency, 8)).count()
        };
        assert_eq!(started(200..300, Urgency::Later), 2);
        assert_eq!(started(1..115, Urgency::Soon), 6);
        assert_eq!(started(0..1, Urgency::Now), 0);
        assert!((0..115).all(|work| backlog.pop(8) == Some(work)));
        assert!((0..6).all(|_| backlog.pop(8).is_none()));
        assert_eq!((backlog.pop(8), backlog.threads), (Some(200), 2));
    }

    #[test]
    fn a_stock_plan_that_stands_in_keeps_all_cores_but_one_until_it_ends() {
        let mut backlog = Backlog::new();
        backlog.stand_ins = 2;
        let started = (0..9).filter(|work| backlog.push(*work, Urgency::Later, 16));
        assert_eq!(started.count(), 1);
        assert!(backlog.push(9, Urgency::Now, 16));
        assert_eq!((backlog.pop(16), backlog.pop(16)), (Some(9), None));
        assert_eq!((backlog.end_stand_in(16), backlog.end_stand_in(16)), (0, 3));
    }

    #[test]
    fn an_unused_program_is_unloaded_after_its_last_kernel() {
        let stream = Device::open(0).unwrap().stream().unwrap();
        let source = "extern \"C\" __global__ void seven(int* out) { *out = 7; }";
        let (module, out) = (stream.module(source).unwrap(), stream.zeroed(4).unwrap());
        let kernel = module.kernel(c"seven", Block::of(1)).unwrap();
        // SAFETY: the kernel writes one integer.
        unsafe { stream.launch(&kernel, 1, &[&out.address()]).unwrap() };
        let loaded = Arc::downgrade(&module);
        drop((module, kernel));

        // Among programs of its own, so that other tests keep theirs.
        let (programs, device) = (Programs::default(), stream.device());
        let oldest = device.0.programs.0.lock().remove_entry(source).unwrap();
        programs.0.lock().extend([oldest]);
        for name in ["a", "b", "c"] {
            let program = Arc::new(Program {
                device,
                source: name.into(),
                is_started: true.into(),
                module: OnceLock::new(),
            });
            let entry = (program, Instant::now(), Urgency::Now);
            programs.0.lock().insert(name.into(), entry);
        }
        programs.keep_at_most(3);
        assert!(!programs.0.lock().contains_key(source));
        // The thread that compiled it may not have let go yet.
        let start = Instant::now();
        while loaded.strong_count() > 1 && start.elapsed().as_secs() < 10 {
            std::thread::yield_now();
        }
        assert_eq!(loaded.strong_count(), 1, "the stream holds it");
        assert_eq!(stream.read::<i32>(&out).unwrap(), 7);
        assert_eq!(loaded.strong_count(), 0);
    }
}
