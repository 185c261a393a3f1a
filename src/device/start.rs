//! Gets a card ready in the background: its context, its fixed kernels, and what a first query would pay for.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread;
use std::time::Instant;

use parking_lot::{Condvar, Mutex};
use tokio::sync::Notify;

use super::backlog::{CORES, Need};
use super::context::{Card, Device};
use super::error::{Error, Result, lost};
use super::fixed::{self, FixedSet};
use super::programs::Program;
use super::{exit, libraries};

/// The seconds that a start takes with the fixed set on disk, and without.
const LOADING_SECONDS: f64 = 0.4;
const COMPILING_SECONDS: f64 = 10.;
/// One that is overdue is expected to take this part of its time so far again.
const OVERDUE_SHARE: f64 = 0.25;
const MOST_WARM_STREAMS: usize = 32;

static STARTS: Mutex<BTreeMap<usize, Start>> = Mutex::new(BTreeMap::new());
static ENDED: Notify = Notify::const_new();
static ENDED_FOR_THREADS: Condvar = Condvar::new();

/// Lists the sources of the fixed set.
pub(crate) type Sources = fn() -> Vec<String>;

struct Start {
    sources: Sources,
    /// When the attempt that is under way began.
    began: Option<Instant>,
    /// That of the last attempt.
    outcome: Option<Result<Device>>,
    /// Whether the set has to be compiled, once that is known.
    compiles: Option<bool>,
    is_hurried: bool,
    /// Holding them keeps them loaded.
    programs: Vec<Arc<Program>>,
}

impl Start {
    fn ended(&self) -> Option<Result<Device>> {
        let outcome = self.outcome.clone().filter(|_| self.began.is_none())?;
        Some(lost().map_or(outcome, Err))
    }

    /// Begins an attempt, unless one is under way or has settled it. A card that is full or busy may be free later.
    fn attempt(&mut self, ordinal: usize) {
        if self.began.is_some() || matches!(self.outcome, Some(Ok(_) | Err(Error::Unavailable(_))))
        {
            return;
        }
        let sources = self.sources;
        let work = move || {
            let outcome = std::panic::catch_unwind(|| run(ordinal, sources))
                .unwrap_or_else(|_| Err(Error::Unavailable("its start panicked".into())));
            change(ordinal, |start| {
                (start.began, start.is_hurried, start.outcome) = (None, false, Some(outcome));
            });
            ENDED.notify_waiters();
            ENDED_FOR_THREADS.notify_all();
        };
        match thread::Builder::new().name("cuda-start".into()).spawn(work) {
            Ok(_) => self.began = Some(Instant::now()),
            Err(error) => {
                self.outcome = Some(Err(Error::Driver(format!("get a thread ({error})"))));
                ENDED.notify_waiters();
            }
        }
    }
}

fn change<T>(ordinal: usize, change: impl FnOnce(&mut Start) -> T) -> Option<T> {
    STARTS.lock().get_mut(&ordinal).map(change)
}

impl Device {
    /// Has the card opened and its fixed kernels loaded. Any compiles give way to the program's other work.
    pub(crate) fn start(ordinal: usize, sources: Sources) {
        let mut starts = STARTS.lock();
        let start = starts.entry(ordinal).or_insert(Start {
            sources,
            began: None,
            outcome: None,
            compiles: None,
            is_hurried: false,
            programs: Vec::new(),
        });
        start.attempt(ordinal);
    }

    /// Has a start that is under way compile on all cores, for a caller that can do nothing until it is over.
    pub(crate) fn hurry(ordinal: usize) {
        let programs = change(ordinal, |start| {
            start.is_hurried = start.began.is_some();
            start.is_hurried.then(|| start.programs.clone())
        });
        for program in programs.flatten().into_iter().flatten() {
            program.request(Need::Awaited);
        }
    }

    /// How the card's start went, if it is over. After a failure that may pass, it is tried again.
    pub(crate) fn ready(ordinal: usize) -> Option<Result<Self>> {
        lost().map(Err).or_else(|| {
            change(ordinal, |start| {
                start.attempt(ordinal);
                start.outcome.clone()
            })?
        })
    }

    /// Waits until the card has been started, and that is over.
    pub(crate) async fn when_ready(ordinal: usize) -> Result<Self> {
        loop {
            let ended = ENDED.notified();
            match change(ordinal, |start| start.ended()).flatten() {
                Some(outcome) => return outcome,
                None => ended.await,
            }
        }
    }

    /// Starts the card, and blocks until it is ready.
    pub(super) fn start_now(ordinal: usize, sources: Sources) -> Result<Self> {
        Self::start(ordinal, sources);
        Self::hurry(ordinal);
        let mut starts = STARTS.lock();
        loop {
            match starts.get(&ordinal).and_then(Start::ended) {
                Some(outcome) => return outcome,
                None => ENDED_FOR_THREADS.wait(&mut starts),
            }
        }
    }

    /// About how long it will be until the card is ready, if it is started now at the latest.
    pub(crate) fn starting_seconds(ordinal: usize) -> f64 {
        let state = change(ordinal, |start| {
            (start.ended().is_some(), start.began, start.compiles)
        });
        let (is_over, began, compiles) = state.unwrap_or_default();
        if is_over {
            return 0.;
        }
        let whole = match compiles.unwrap_or_else(|| !fixed::seems_stored()) {
            true => COMPILING_SECONDS,
            false => LOADING_SECONDS,
        };
        let spent = began.map_or(0., |began| began.elapsed().as_secs_f64());
        (whole - spent).max(spent * OVERDUE_SHARE)
    }

    /// Makes the streams, pages and pool memory that any query uses.
    fn warm(&self) -> Result<()> {
        self.find_rates()?;
        let streams =
            (0..MOST_WARM_STREAMS.min(*CORES + 1)).map(|_| exit::delaying(|| self.stream()));
        let streams = streams.collect::<Result<Vec<_>>>()?;
        exit::delaying(|| streams[0].zeroed(1).and_then(|_| streams[0].synchronize()))?;
        (0..2 * *CORES).try_for_each(|_| exit::delaying(|| streams[0].add_page()))
    }
}

/// Runs `main` on this thread and `other` beside it.
fn both<A, B: Send>(main: impl FnOnce() -> A, other: impl Fn() -> B + Sync) -> (A, B) {
    thread::scope(|scope| {
        let thread = thread::Builder::new().spawn_scoped(scope, &other);
        let first = main();
        let second = thread.ok().and_then(|thread| thread.join().ok());
        (first, second.unwrap_or_else(&other))
    })
}

fn run(ordinal: usize, sources: Sources) -> Result<Device> {
    // Each step is one that exit waits for, so they are short.
    let (driver, (sources, nvrtc)) = both(
        || exit::delaying(|| libraries::driver_version().and_then(|_| Card::count())),
        || (sources(), exit::delaying(libraries::load)),
    );
    nvrtc.and(driver)?;
    let target = exit::delaying(|| Card::find(ordinal)?.target())?;
    let (device, (set, stored)) = both(
        || exit::delaying(|| Device::open(ordinal)),
        || {
            let set = FixedSet::new(target, &sources);
            let stored = set.stored();
            change(ordinal, |start| {
                start.compiles = Some(stored.contains(&None))
            });
            if stored.contains(&None) {
                set.note_compiling();
            }
            (set, stored)
        },
    );
    let outcome = device.and_then(|device| {
        let programs = Vec::from_iter(sources.iter().map(|source| device.fixed_program(source)));
        let ((), warmed) = both(|| request(ordinal, &programs, stored), || device.warm());
        if let Err(error) = warmed
            && !exit::is_exiting()
        {
            log::debug!("{error}");
        }
        // All are waited for, so that each that failed is tried again.
        let loaded = programs.iter().map(|program| {
            let module = program.wait()?;
            exit::delaying(|| module.load_kernels())
        });
        let loaded = Vec::from_iter(loaded);
        set.keep();
        loaded.into_iter().collect::<Result<()>>().map(|()| device)
    });
    if !exit::is_exiting() {
        fixed::note_finished();
    }
    outcome
}

/// Loads those of `programs` that are `stored`, and has the others compiled.
fn request(ordinal: usize, programs: &[Arc<Program>], stored: Vec<Option<Vec<u8>>>) {
    let is_hurried = change(ordinal, |start| {
        start.programs = programs.to_vec();
        start.is_hurried
    });
    for (program, cubin) in programs.iter().zip(stored) {
        match cubin {
            Some(cubin) => program.load(Ok(cubin)),
            None if is_hurried == Some(true) => program.request(Need::Awaited),
            None => program.request(Need::Fixed),
        }
    }
}
