use std::ptr;

use cudarc::driver::sys::{self, CUevent_flags, CUresult};

use super::context::Handle;
use super::error::{Result, check};
use super::stream::Queue;

/// A point in a stream's work. Events are pooled and never destroyed; the calling thread must
/// have their device bound.
pub(super) struct Event(pub Handle<sys::CUevent_st>);

impl Event {
    pub fn new(timed: bool) -> Result<Self> {
        let flags = match timed {
            true => CUevent_flags::CU_EVENT_DEFAULT,
            false => CUevent_flags::CU_EVENT_DISABLE_TIMING,
        };
        let mut raw = ptr::null_mut();
        // SAFETY: the call writes one handle.
        let status = unsafe { sys::cuEventCreate(&mut raw, flags as u32) };
        check(status, "create an event")?;
        Ok(Self(Handle(raw)))
    }

    /// Moves the event to the end of the work queued so far.
    pub fn record(&self, queue: &Queue) -> Result<()> {
        // SAFETY: both handles live for ever.
        check(
            unsafe { sys::cuEventRecord(self.0.0, queue.raw.0) },
            "record an event",
        )
    }

    /// Whether [`Self::wait`] would return at once, with or without an error.
    pub fn is_over(&self) -> bool {
        // SAFETY: the handle lives for ever.
        unsafe { sys::cuEventQuery(self.0.0) != CUresult::CUDA_ERROR_NOT_READY }
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the handle lives for ever.
        check(
            unsafe { sys::cuEventSynchronize(self.0.0) },
            "finish a copy",
        )
    }

    /// The time from `start` to this event, once both are over.
    pub fn nanoseconds_since(&self, start: &Self) -> Option<u64> {
        // cudarc binds a later version of this function, which drivers before CUDA 12.8 lack.
        type Elapsed = unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> CUresult;
        static ELAPSED: std::sync::LazyLock<Option<Elapsed>> = std::sync::LazyLock::new(|| {
            // SAFETY: this is the function's documented type, and the library is never unloaded.
            unsafe {
                sys::culib()
                    .get("cuEventElapsedTime")
                    .ok()
                    .map(|symbol| *symbol)
            }
        });
        let mut milliseconds = 0.0;
        // SAFETY: both handles live for ever, and the call writes one float.
        let status = unsafe { (*ELAPSED)?(&mut milliseconds, start.0.0, self.0.0) };
        (status == CUresult::CUDA_SUCCESS).then_some((milliseconds * 1e6) as u64)
    }
}
