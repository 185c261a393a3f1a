//! The fixed set of kernels on disk. A process that ends before it has compiled them leaves the rest to a child.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::{panic, thread};

use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use super::backlog::{self, CORES, Need};
use super::cache::{self, Cache, Kind};
use super::compiler::{Target, Unit};
use super::error::Result;
use super::headers::HEADERS;
use super::libraries;

/// A child that is still there after so many seconds has hung, and is ended.
const LONGEST_SECONDS: u32 = 600;

/// The set that is being compiled.
static UNFINISHED: Mutex<Option<Arc<FixedSet>>> = Mutex::new(None);

/// The name of an entry that says that this version has stored its set, for some card.
static MARK: LazyLock<String> = LazyLock::new(|| {
    let mut hasher = DefaultHasher::new();
    (env!("CARGO_PKG_VERSION"), HEADERS).hash(&mut hasher);
    cache::name_of(Sha256::new_with_prefix(hasher.finish().to_le_bytes()))
});

/// A guess that needs neither the driver nor NVRTC.
pub(super) fn seems_stored() -> bool {
    cache::read_fixed(&MARK).is_some()
}

/// Compiles `sources` into `folder`, for each of the `architectures` that NVRTC knows. It needs no driver.
pub(crate) fn compile_into(folder: &Path, architectures: &[i32], sources: &[String]) -> Result<()> {
    let (nvrtc, folder) = (
        libraries::without_driver()?,
        Cache::in_folder(folder.into(), 0),
    );
    let known = architectures
        .iter()
        .filter(|it| nvrtc.architectures.contains(it));
    let units = Vec::from_iter(known.flat_map(|&architecture| {
        sources.iter().map(move |source| {
            Unit::new(
                Target {
                    nvrtc,
                    architecture,
                },
                source,
            )
        })
    }));
    compile_each(&units, *CORES, |unit| unit.compile_into(&folder))?;
    // Without the mark, a first query only expects a longer start.
    let _ = folder.store(&MARK, Kind::Fixed, &[]);
    Ok(())
}

/// Shares `units` among so many `threads`, each of which ends at its first error.
fn compile_each(
    units: &[Unit],
    threads: usize,
    compile: impl Fn(&Unit) -> Result<()> + Sync,
) -> Result<()> {
    let next = AtomicUsize::new(0);
    let work =
        || std::iter::from_fn(|| units.get(next.fetch_add(1, Relaxed))).try_for_each(&compile);
    thread::scope(|scope| {
        let threads =
            (0..threads).flat_map(|_| backlog::compiler_thread().spawn_scoped(scope, work));
        Vec::from_iter(threads).into_iter().try_for_each(|thread| {
            thread
                .join()
                .unwrap_or_else(|panic| panic::resume_unwind(panic))
        })
    })?;
    // Some are left if no thread could start.
    work()
}

pub(super) struct FixedSet(Vec<Unit>);

impl FixedSet {
    pub fn new(target: Target, sources: &[String]) -> Arc<Self> {
        let units = sources.iter().map(|source| Unit::new(target, source));
        Arc::new(Self(units.collect()))
    }

    /// The machine code of each source, where it is on disk.
    pub fn stored(&self) -> Vec<Option<Vec<u8>>> {
        self.0.iter().map(Unit::stored).collect()
    }

    pub fn note_compiling(self: &Arc<Self>) {
        *UNFINISHED.lock() = Some(Arc::clone(self));
    }

    /// Keeps what is on disk there, and notes if that is all.
    pub fn keep(&self) {
        let lacking = self.0.iter().filter(|unit| !unit.keep_as_fixed()).count();
        if let Some(cache) = cache::get().filter(|_| lacking == 0 && !seems_stored()) {
            cache.write(&MARK, Kind::Fixed, &[]);
        }
    }

    /// Compiles what is not on disk, unless another process's child is doing so.
    fn finish(&self, cache: &Cache) {
        let lock = File::create(cache.folder.join("lock"));
        let Some(_lock) = lock.ok().filter(|file| file.try_lock().is_ok()) else {
            return;
        };
        let is_gone = || !cache.folder.exists();
        let compile = |unit: &Unit| match unit.stored() {
            None if !is_gone() => unit.compile_until(Kind::Fixed, &is_gone).map(drop),
            _ => Ok(()),
        };
        let _ = compile_each(&self.0, Need::Fixed.most_threads(*CORES), compile);
        self.keep();
    }
}

pub(super) fn is_unfinished() -> bool {
    UNFINISHED.lock().is_some()
}

/// Notes that the set needs no more compiles, or cannot be compiled.
pub(super) fn note_finished() {
    *UNFINISHED.lock() = None;
}

/// Called at exit, once no thread is in NVRTC. Otherwise a program that always ends sooner than the longest
/// compile would never get its kernels.
pub(super) fn bequeath() {
    let Some(set) = UNFINISHED.lock().take() else {
        return;
    };
    let Some(cache) = cache::get() else { return };
    // SAFETY: the child uses only NVRTC, the allocator and files of its own, and runs none of the program's code or
    // exit handlers. If another thread held a lock that it needs, the alarm ends it.
    unsafe {
        if libc::fork() != 0 {
            return;
        }
        log::set_max_level(log::LevelFilter::Off);
        let mut none = std::mem::zeroed();
        libc::sigemptyset(&mut none);
        libc::sigprocmask(libc::SIG_SETMASK, &none, std::ptr::null_mut());
        for signal in [libc::SIGALRM, libc::SIGTERM, libc::SIGCHLD] {
            libc::signal(signal, libc::SIG_DFL);
        }
        libc::alarm(LONGEST_SECONDS);
        libc::setsid();
        // Whoever reads the program's output, or waits for its ports and locks, must not wait for this.
        let files = fs::read_dir("/proc/self/fd")
            .into_iter()
            .flatten()
            .flatten();
        let files = files.filter_map(|file| file.file_name().to_str()?.parse().ok());
        for file in Vec::from_iter(files) {
            libc::close(file);
        }
        for _standard in 0..3 {
            libc::open(c"/dev/null".as_ptr(), libc::O_RDWR);
        }
        backlog::give_way();
        let _ = panic::catch_unwind(panic::AssertUnwindSafe(|| set.finish(cache)));
        libc::_exit(0);
    }
}
