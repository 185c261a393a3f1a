//! Lets the program end while a kernel compiles.
//!
//! `exit` destroys NVRTC's static objects, on which a running compile then crashes. So our exit handler, which runs
//! before NVRTC's, cancels the compiles that are running and waits for them. The program's other handlers all run.

use std::ffi::c_int;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use super::nvrtc::Nvrtc;

/// The compiles that are running, plus [`EXITING`].
static STATE: AtomicUsize = AtomicUsize::new(0);
const EXITING: usize = 1 << (usize::BITS - 1);

/// The process that registered the handler. A forked child has the count, but none of the threads.
static PROCESS: AtomicUsize = AtomicUsize::new(0);

/// A compile that is running.
pub(super) struct Compiling(());

impl Compiling {
    /// There is none once the program is exiting.
    pub fn start() -> Option<Self> {
        let is_exiting = STATE.fetch_add(1, SeqCst) >= EXITING;
        Some(Self(())).filter(|_| !is_exiting)
    }
}

impl Drop for Compiling {
    fn drop(&mut self) {
        STATE.fetch_sub(1, SeqCst);
    }
}

pub(super) fn is_exiting() -> bool {
    STATE.load(SeqCst) >= EXITING
}

/// Handlers run newest first, and NVRTC adds its own during its first compile. So ours is added before one, to cover
/// that, and again after it.
pub(super) fn prepare(nvrtc: &Nvrtc, architecture: i32) {
    unsafe extern "C" {
        safe fn atexit(handler: extern "C" fn()) -> c_int;
    }
    PROCESS.store(std::process::id() as usize, SeqCst);
    atexit(wait_for_compiles);
    let Some(_compiling) = Compiling::start() else {
        return;
    };
    let source = "extern \"C\" __global__ void first(int* out) { *out /= 3; }";
    let options = [format!("--gpu-architecture=sm_{architecture}")];
    if let Err(error) = nvrtc.cubin(source, &[], &options) {
        log::debug!("{error}");
    }
    atexit(wait_for_compiles);
}

extern "C" fn wait_for_compiles() {
    STATE.fetch_or(EXITING, SeqCst);
    while STATE.load(SeqCst) > EXITING && PROCESS.load(SeqCst) == std::process::id() as usize {
        thread::sleep(Duration::from_millis(1));
    }
}
