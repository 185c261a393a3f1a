//! Names the kernel that hangs or crashes.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{mem, ptr, thread};

use parking_lot::Mutex;

use crate::settings::SETTINGS;
use crate::status::fatal;

const SIGNALS: [(c_int, &str); 5] = [
    (libc::SIGSEGV, "used a bad address, or overflowed its stack"),
    (libc::SIGBUS, "used a bad address"),
    (
        libc::SIGFPE,
        "divided an integer by zero, or the least one by -1",
    ),
    (libc::SIGILL, "used a misaligned address"),
    (libc::SIGTRAP, "used a misaligned address"),
];

/// The handlers that were there before, in the order of `SIGNALS`.
static HANDLERS: OnceLock<[libc::sigaction; SIGNALS.len()]> = OnceLock::new();
static RUNNING: Mutex<Vec<Arc<Progress>>> = Mutex::new(Vec::new());

thread_local! {
    static KERNEL: Cell<Option<&'static str>> = const { Cell::new(None) };
}

struct Progress {
    kernel: &'static str,
    finished_threads: AtomicU64,
    idle_seconds: AtomicU64,
}

/// Watches the kernel that the calling thread runs, until it is dropped.
pub struct Watch(Arc<Progress>);

impl Watch {
    pub fn new(kernel: &'static str) -> Self {
        HANDLERS.get_or_init(|| {
            thread::spawn(look_for_hangs);
            SIGNALS.map(|(signal, _)| catch(signal))
        });
        let progress = Arc::new(Progress {
            kernel,
            finished_threads: 0.into(),
            idle_seconds: 0.into(),
        });
        RUNNING.lock().push(Arc::clone(&progress));
        KERNEL.set(Some(kernel));
        Self(progress)
    }

    pub fn report(&self, finished_threads: u64) {
        if self.0.finished_threads.load(Relaxed) != finished_threads {
            self.0.finished_threads.store(finished_threads, Relaxed);
            self.0.idle_seconds.store(0, Relaxed);
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        KERNEL.set(None);
        RUNNING.lock().retain(|other| !Arc::ptr_eq(other, &self.0));
    }
}

fn look_for_hangs() {
    let limit = SETTINGS.timeout_seconds;
    loop {
        thread::sleep(Duration::from_secs(1));
        for progress in RUNNING.lock().iter() {
            if progress.idle_seconds.fetch_add(1, Relaxed) >= limit {
                fatal(format_args!(
                    "no thread of kernel `{}` has finished for {limit} s. It waits for something \
                     that never comes, or spins without __nanosleep. If it is only slow, raise \
                     CUDA_EMULATOR_TIMEOUT",
                    progress.kernel
                ));
            }
        }
    }
}

fn catch(signal: c_int) -> libc::sigaction {
    // SAFETY: zero is a valid value of every field, and the handler has the type for these flags.
    unsafe {
        let (mut action, mut previous): (libc::sigaction, _) = (mem::zeroed(), mem::zeroed());
        action.sa_sigaction = on_signal as extern "C" fn(c_int) as usize;
        action.sa_flags = libc::SA_ONSTACK;
        libc::sigaction(signal, &action, &mut previous);
        previous
    }
}

extern "C" fn on_signal(signal: c_int) {
    let at = SIGNALS
        .iter()
        .position(|known| known.0 == signal)
        .unwrap_or(0);
    // A kernel holds no lock of the allocator or of the standard library, so this may use both.
    if let Some(kernel) = KERNEL.get() {
        fatal(format_args!("kernel `{kernel}` {}", SIGNALS[at].1));
    }
    if let Some(handlers) = HANDLERS.get() {
        // SAFETY: this puts back the former handler, for which the instruction then faults again.
        unsafe { libc::sigaction(signal, &handlers[at], ptr::null_mut()) };
    }
}
