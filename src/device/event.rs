use super::driver::{self, Handle};
use super::error::{Result, Status, check};
use super::stream::Queue;

/// A point in a stream's work. Events are pooled and never destroyed; the calling thread must
/// have their device bound.
pub(super) struct Event(pub Handle);

impl Event {
    pub fn new(timed: bool) -> Result<Self> {
        let flags = if timed {
            0
        } else {
            driver::EVENT_WITHOUT_TIMING
        };
        let mut raw = Handle::default();
        // SAFETY: the call writes one handle.
        let status = unsafe { driver::cuEventCreate(&mut raw, flags) };
        check(status, "create an event")?;
        Ok(Self(raw))
    }

    /// Moves the event to the end of the work queued so far.
    pub fn record(&self, queue: &Queue) -> Result<()> {
        // SAFETY: both handles live for ever.
        check(
            unsafe { driver::cuEventRecord(self.0, queue.raw) },
            "record an event",
        )
    }

    /// Whether [`Self::wait`] would return at once, with or without an error.
    pub fn is_over(&self) -> bool {
        // SAFETY: the handle lives for ever.
        unsafe { driver::cuEventQuery(self.0) != Status::NOT_READY }
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the handle lives for ever.
        check(
            unsafe { driver::cuEventSynchronize(self.0) },
            "finish a copy",
        )
    }

    /// The time from `start` to this event, once both are over.
    pub fn nanoseconds_since(&self, start: &Self) -> Option<u64> {
        let mut milliseconds = 0.0;
        // SAFETY: both handles live for ever, and the call writes one float.
        let status = unsafe { driver::cuEventElapsedTime(&mut milliseconds, start.0, self.0) };
        (status == Status::SUCCESS).then_some((milliseconds * 1e6) as u64)
    }
}
