use super::driver::{self, Handle, call, sys};
use super::error::{Result, Status, check};
use super::stream::Queue;

/// A point in a stream's work. Events are pooled and never destroyed; the calling thread must
/// have their device bound.
pub(super) struct Event(pub Handle<sys::CUevent_st>);

impl Event {
    pub fn new(timed: bool) -> Result<Self> {
        let flags = if timed {
            0
        } else {
            sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32
        };
        let mut raw = Handle::default();
        // SAFETY: the call writes one handle.
        let status = unsafe { call!(cuEventCreate(&mut raw.0, flags)) };
        check(status, "create an event")?;
        Ok(Self(raw))
    }

    /// Moves the event to the end of the work queued so far.
    pub fn record(&self, queue: &Queue) -> Result<()> {
        // SAFETY: both handles live for ever.
        check(
            unsafe { call!(cuEventRecord(self.0.0, queue.raw.0)) },
            "record an event",
        )
    }

    /// Whether [`Self::wait`] would return at once, with or without an error.
    pub fn is_over(&self) -> bool {
        // SAFETY: the handle lives for ever.
        unsafe { call!(cuEventQuery(self.0.0)) != Status::NOT_READY }
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the handle lives for ever.
        check(
            unsafe { call!(cuEventSynchronize(self.0.0)) },
            "finish a copy",
        )
    }

    /// The time from `start` to this event, once both are over.
    pub fn nanoseconds_since(&self, start: &Self) -> Option<u64> {
        driver::milliseconds_between([start.0, self.0]).map(|time| (time * 1e6) as u64)
    }
}
