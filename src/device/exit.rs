//! Lets the program end while a kernel compiles.
//!
//! `exit` destroys NVRTC's static objects, on which a running compile then crashes, and NVRTC cannot
//! be stopped while it assembles. So if a compile is running when `exit` reaches our handler, that
//! flushes C's streams and ends the process with its status. Older handlers then do not run.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::nvrtc::Nvrtc;

/// The compiles that are running, plus [`EXITING`].
static STATE: AtomicUsize = AtomicUsize::new(0);
const EXITING: usize = 1 << (usize::BITS - 1);

/// A compile that is running.
pub(super) struct Compiling(());

impl Compiling {
    /// Never returns once the program is exiting.
    pub fn start() -> Self {
        let is_exiting = STATE.fetch_add(1, Ordering::SeqCst) >= EXITING;
        if is_exiting {
            STATE.fetch_sub(1, Ordering::SeqCst);
            loop {
                std::thread::park();
            }
        }
        Self(())
    }
}

impl Drop for Compiling {
    fn drop(&mut self) {
        STATE.fetch_sub(1, Ordering::SeqCst);
    }
}

/// Handlers run newest first, and NVRTC adds its own during its first compile. So ours follows one.
pub(super) fn prepare(nvrtc: &Nvrtc, architecture: i32) {
    let source = "extern \"C\" __global__ void first(int* out) { *out /= 3; }";
    let options = [format!("--gpu-architecture=sm_{architecture}")];
    if let Err(error) = nvrtc.cubin(source, &[], &options) {
        log::debug!("{error}");
    }
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    add_handler();
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn add_handler() {
    use std::ffi::{c_int, c_void};
    use std::ptr::null_mut;

    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
        fn fflush(stream: *mut c_void) -> c_int;
        safe fn _exit(status: c_int) -> !;
    }

    extern "C" fn handler(status: c_int, _: *mut c_void) {
        if STATE.fetch_or(EXITING, Ordering::SeqCst) & !EXITING > 0 {
            // SAFETY: null stands for all streams.
            unsafe { fflush(null_mut()) };
            _exit(status);
        }
    }

    // SAFETY: the handler ignores its argument.
    unsafe { on_exit(handler, null_mut()) };
}
