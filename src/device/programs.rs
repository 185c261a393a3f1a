//! A card's programs: those that are loaded, and those on their way.

use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Once, OnceLock};
use std::time::Instant;

use datafusion::common::HashMap;
use parking_lot::Mutex;

use super::activity::Counter;
use super::back_end::Demand;
use super::backlog::{self, Need};
use super::cache::Kind;
use super::compiler::Unit;
use super::context::Device;
use super::error::Result;
use super::exit;
use super::module::Module;
use super::stream::Stream;

/// Beyond so many programs on a card, the quarter that has been unused longest is unloaded.
/// Unloading waits for the whole device, so it must be rare.
const MOST_PROGRAMS: usize = 4096;

#[derive(Default)]
pub(super) struct Programs {
    /// By source. Each launch hashes one, so the hasher is a fast one.
    known: Mutex<HashMap<Arc<str>, LastUsed>>,
    loaded: AtomicU64,
}

type LastUsed = (Arc<Program>, Instant);

pub(super) struct Program {
    device: Device,
    source: Arc<str>,
    pub demand: Demand,
    /// Whether it is of the fixed set.
    is_fixed: AtomicBool,
    /// A bit for each need for which it has been queued.
    queued: AtomicU8,
    /// One more than the greatest need for which a compile has begun.
    begun: AtomicU8,
    module: OnceLock<Result<Arc<Module>>>,
}

impl Program {
    fn new(device: Device, source: &str) -> Arc<Self> {
        Arc::new(Self {
            device,
            source: source.into(),
            demand: Demand::default(),
            is_fixed: false.into(),
            queued: 0.into(),
            begun: 0.into(),
            module: OnceLock::new(),
        })
    }

    pub fn loaded(&self) -> Option<Arc<Module>> {
        self.module.get()?.as_ref().ok().cloned()
    }

    /// What it is worth to have it before others.
    pub fn worth(&self) -> u64 {
        self.demand.lost_nanoseconds()
    }

    /// Has it prepared in the background, unless it is queued for that need or a greater one.
    pub fn request(self: &Arc<Self>, need: Need) {
        let bit = 1 << need as u8;
        if self.module.get().is_none() && self.queued.fetch_or(bit, Relaxed) < bit {
            backlog::push(self, need);
        }
    }

    /// Waits for a request to be met. After a failure, the next use tries again.
    pub fn wait(&self) -> Result<Arc<Module>> {
        let outcome = self.module.wait().clone();
        if outcome.is_err() {
            let mut known = self.device.0.programs.known.lock();
            let entry = known.get(&self.source);
            if entry.is_some_and(|entry| std::ptr::eq(&*entry.0, self)) {
                known.remove(&self.source);
            }
        }
        outcome
    }

    /// A compile of low priority may get no core, so one that is awaited starts afresh, and cancels it.
    pub fn prepare(&self, need: Need) {
        static WARNED: Once = Once::new();
        let level = need as u8 + 1;
        if self.module.get().is_some() || self.begun.fetch_max(level, Relaxed) >= level {
            return;
        }
        let unit = Unit::new(self.device.0.target, &self.source);
        let is_overtaken = || self.begun.load(Relaxed) > level;
        let kind = match self.is_fixed.load(Relaxed) {
            true => Kind::Fixed,
            false => Kind::Generated,
        };
        let cubin = match (unit.stored(), need) {
            (Some(cubin), _) => Ok(cubin),
            (None, Need::Lookup) => return,
            (None, Need::Awaited) => unit.compile(kind, &is_overtaken),
            (None, _) => backlog::in_spare_time(|| unit.compile(kind, &is_overtaken)),
        };
        match &cubin {
            Err(_) if is_overtaken() => return,
            Err(error) if need == Need::Repays && !exit::is_exiting() => {
                WARNED.call_once(|| log::warn!("a row program stays interpreted: {error}"));
            }
            _ => {}
        }
        self.load(cubin);
    }

    pub fn load(&self, cubin: Result<Vec<u8>>) {
        self.module.get_or_init(|| {
            let module = exit::delaying(|| Module::load(self.device, &cubin?))?;
            self.device.0.programs.loaded.fetch_add(1, Relaxed);
            Ok(Arc::new(module))
        });
    }
}

impl Programs {
    fn keep_at_most(&self, most: usize) {
        let mut known = self.known.lock();
        if known.len() <= most {
            return;
        }
        let mut uses = Vec::from_iter(known.values().map(|entry| entry.1));
        let oldest_kept = *uses.select_nth_unstable(known.len() / 4).1;
        // The fixed set is held by the card's start, and a program that is awaited by its waiter.
        let unused =
            known.extract_if(|_, entry| entry.1 < oldest_kept && Arc::strong_count(&entry.0) == 1);
        let unused = Vec::from_iter(unused);
        drop(known);
        drop(unused);
    }
}

impl Device {
    pub(super) fn program(&self, source: &str) -> Arc<Program> {
        let programs = &self.0.programs;
        let mut known = programs.known.lock();
        if let Some((program, used)) = known.get_mut(source) {
            *used = Instant::now();
            return Arc::clone(program);
        }
        let program = Program::new(*self, source);
        let entry = (Arc::clone(&program), Instant::now());
        known.insert(Arc::clone(&program.source), entry);
        drop(known);
        programs.keep_at_most(MOST_PROGRAMS);
        program
    }

    pub(super) fn fixed_program(&self, source: &str) -> Arc<Program> {
        let program = self.program(source);
        program.is_fixed.store(true, Relaxed);
        program
    }

    /// The programs that this process has compiled for the card, or loaded from the kernel cache.
    pub fn programs_loaded(&self) -> u64 {
        self.0.programs.loaded.load(Relaxed)
    }
}

impl Stream {
    /// Compiles and loads `source`, or finds it done. It may include the files of `kernels/`. It waits, so a query
    /// asks only for the fixed set, and for all else by [`Self::specialised`].
    pub(crate) fn module(&self, source: &str) -> Result<Arc<Module>> {
        Ok(self.wait_for(&[self.device().program(source)])?.remove(0))
    }

    pub(super) fn wait_for(&self, programs: &[Arc<Program>]) -> Result<Vec<Arc<Module>>> {
        if let Some(modules) = programs.iter().map(|program| program.loaded()).collect() {
            return Ok(modules);
        }
        let start = Instant::now();
        for program in programs {
            log::debug!("waiting for this program:\n{}", program.source);
            program.request(Need::Awaited);
        }
        let modules = Vec::from_iter(programs.iter().map(|program| program.wait()));
        self.add(Counter::CompileTime, start.elapsed().as_nanos() as u64);
        modules.into_iter().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::Block;

    #[test]
    fn an_unused_program_is_unloaded_after_its_last_kernel() {
        let stream = Device::open(0).unwrap().stream().unwrap();
        let source = "extern \"C\" __global__ void seven(int* out) { *out = 7; }";
        // Among programs of its own, so that other tests keep theirs.
        let programs = Programs::default();
        let [oldest, held, ..] = [source, "held", "b", "c", "d", "e", "f", "g"].map(|source| {
            let program = Program::new(stream.device(), source);
            let entry = (Arc::clone(&program), Instant::now());
            programs.known.lock().insert(source.into(), entry);
            program
        });
        oldest.prepare(Need::Awaited);
        let (module, out) = (oldest.wait().unwrap(), stream.zeroed(4).unwrap());
        let kernel = module.kernel(c"seven", Block::of(1)).unwrap();
        // SAFETY: the kernel writes one integer.
        unsafe { stream.launch(&kernel, 1, &[&out.address()]).unwrap() };
        let loaded = Arc::downgrade(&module);
        drop((oldest, module, kernel));

        programs.keep_at_most(7);
        assert!(!programs.known.lock().contains_key(source));
        assert!(programs.known.lock().contains_key(&held.source));
        assert_eq!(loaded.strong_count(), 1, "the stream holds it");
        assert_eq!(stream.read::<i32>(&out).unwrap(), 7);
        assert_eq!(loaded.strong_count(), 0);
    }
}
