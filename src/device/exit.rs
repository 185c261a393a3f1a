//! Lets the program end while the card starts or a kernel compiles.
//!
//! `exit` destroys the static objects of NVRTC and the driver, on which a call that is running then crashes. So our
//! exit handler, which runs before theirs, cancels the compiles, lets no more calls begin, and waits for those that
//! have. The program's other handlers all run.

use std::io::{self, Write};
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;
use std::{process, thread};

use super::error::{Error, Result};
use super::fixed;

/// The calls that are running, plus [`EXITING`].
static STATE: AtomicUsize = AtomicUsize::new(0);
const EXITING: usize = 1 << (usize::BITS - 1);

/// The process that made those calls. A forked child has the count, but none of the threads.
static PROCESS: AtomicU32 = AtomicU32::new(0);

/// Runs `work`, which calls NVRTC or the driver in the background, unless the program is exiting. It should
/// not log: Python's logger never returns once the interpreter has ended.
pub(super) fn delaying<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    struct Running;
    impl Drop for Running {
        fn drop(&mut self) {
            STATE.fetch_sub(1, SeqCst);
        }
    }
    PROCESS.store(process::id(), SeqCst);
    let (state, _running) = (STATE.fetch_add(1, SeqCst), Running);
    if state >= EXITING {
        return Err(Error::Driver("go on, as the program is exiting".into()));
    }
    // Handlers run newest first, and either library may have added one since the last call.
    // SAFETY: the handler may run at any time, and any number of times.
    unsafe { libc::atexit(on_exit) };
    work()
}

pub(super) fn is_exiting() -> bool {
    STATE.load(SeqCst) >= EXITING
}

/// A library also adds handlers during a call, which would run before ours. But `exit` first of all destroys its
/// thread's own variables. So the main thread is given one that runs our handler, when the program is loaded.
#[used]
// SAFETY: the section lists functions for the loader to call, and this one needs nothing that `main` sets up.
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = watch_for_exit;

extern "C" fn watch_for_exit() {
    struct Watch;
    impl Drop for Watch {
        fn drop(&mut self) {
            // The program's handlers may run queries, unless something has to be stopped.
            if is_own_process() && (STATE.load(SeqCst) > 0 || fixed::is_unfinished()) {
                on_exit();
            }
        }
    }
    thread_local!(static WATCH: Watch = const { Watch });
    // SAFETY: the call takes no memory.
    if unsafe { libc::syscall(libc::SYS_gettid) } == process::id() as libc::c_long {
        WATCH.with(|_| ());
    }
}

/// Ends the process, as [`process::exit`] does. Where that would wait for the card's start or for a generated kernel's
/// compile, this does not, and **runs no exit handler**. It suits a program that has none of its own.
pub fn exit_at_once(status: u8) -> ! {
    if is_own_process() && STATE.load(SeqCst) > 0 && !fixed::is_unfinished() {
        let _ = io::stdout().flush();
        // SAFETY: the call takes no memory.
        unsafe { libc::_exit(status.into()) }
    }
    process::exit(status.into())
}

fn is_own_process() -> bool {
    PROCESS.load(SeqCst) == process::id()
}

extern "C" fn on_exit() {
    if !is_own_process() {
        return;
    }
    let is_first = STATE.fetch_or(EXITING, SeqCst) < EXITING;
    while STATE.load(SeqCst) > EXITING {
        thread::sleep(Duration::from_micros(200));
    }
    if is_first {
        fixed::bequeath();
    }
}
