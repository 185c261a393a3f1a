use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use parking_lot::Mutex;

use super::activity::{Activity, Counter};
use super::budget::Account;
use super::context::Device;
use super::current::Current;
use super::driver::{Handle, call, sys};
use super::error::{Result, check};
use super::event::Event;
use super::staging::{Staging, StagingPool};

/// An ordered sequence of work on a [`Device`]. Clones are the same stream.
///
/// Data may pass freely between the streams of one device: each use waits for the last write.
#[derive(Clone)]
pub struct Stream(Arc<Lease>);

/// One use of a pooled queue.
struct Lease {
    home: Arc<Home>,
    staging: Staging,
    activity: Activity,
    /// The work whose time is not counted yet, if this stream times its work.
    spans: Option<Mutex<Vec<Span>>>,
}

/// What a buffer knows of a stream that has used it. The queue goes back to the pool before the buffer is freed.
pub(super) struct Home {
    pub account: Account,
    pub queue: &'static Queue,
    /// What was [`Queue::queued`] when the lease ended.
    ended: AtomicU64,
}

impl Home {
    /// Whether all the stream's work so far is known to be over.
    pub fn is_idle(&self) -> bool {
        let queued = self.queue.queued.load(SeqCst).min(self.ended.load(SeqCst));
        self.queue.has_passed(queued)
    }

    /// Whether it will have no more either.
    pub fn is_over(&self) -> bool {
        self.queue.has_passed(self.ended.load(SeqCst))
    }
}

struct Span {
    counter: Counter,
    start: Event,
    end: Event,
}

/// One of the driver's streams. Queues are pooled and never destroyed.
pub(super) struct Queue {
    pub raw: Handle<sys::CUstream_st>,
    /// The programs and the host memory that work here may still use.
    held: Mutex<Vec<Arc<dyn Send + Sync>>>,
    marker: Mutex<Event>,
    idle_timers: Mutex<Vec<Event>>,
    /// How often work has been queued here, and how much of that a wait has seen end.
    queued: AtomicU64,
    finished: AtomicU64,
}

impl Queue {
    fn new() -> Result<Self> {
        let mut raw = Handle::default();
        // SAFETY: the call writes one handle.
        let status = unsafe {
            call!(cuStreamCreate(
                &mut raw.0,
                sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32
            ))
        };
        check(status, "create a stream")?;
        Ok(Self {
            raw,
            held: Mutex::default(),
            marker: Mutex::new(Event::new(false)?),
            idle_timers: Mutex::default(),
            queued: AtomicU64::new(0),
            finished: AtomicU64::new(0),
        })
    }

    /// Stands for all the work that is queued so far.
    pub fn mark(&self) -> u64 {
        self.queued.load(SeqCst)
    }

    /// Whether the work of `mark` is known to be over.
    pub fn has_passed(&self, mark: u64) -> bool {
        self.finished.load(SeqCst) >= mark
    }

    /// Makes this queue's later work wait for all that `other` has queued so far.
    pub fn follow(&self, other: &Self) -> Result<()> {
        let marker = self.marker.lock();
        marker.record(other)?;
        // SAFETY: both handles live for ever.
        let status = unsafe { call!(cuStreamWaitEvent(self.raw.0, marker.0.0, 0)) };
        self.queued.fetch_add(1, SeqCst);
        check(status, "order two streams")
    }

    /// Keeps `used` until the next wait for this queue.
    pub fn hold<T: Send + Sync + 'static>(&self, used: &Arc<T>) {
        let mut held = self.held.lock();
        let is_it = |held: &Arc<_>| std::ptr::addr_eq(Arc::as_ptr(held), Arc::as_ptr(used));
        if !held.iter().any(is_it) {
            held.push(Arc::clone(used) as _);
        }
    }

    fn timer(&self) -> Result<Event> {
        let idle = self.idle_timers.lock().pop();
        let timer = idle.map_or_else(|| Event::new(true), Ok)?;
        timer.record(self)?;
        Ok(timer)
    }
}

/// A queue whose card is the calling thread's. It counts as queued work once it is dropped.
pub(super) struct BoundQueue {
    queue: &'static Queue,
    _current: Current,
}

impl Drop for BoundQueue {
    fn drop(&mut self) {
        self.queue.queued.fetch_add(1, SeqCst);
    }
}

impl Deref for BoundQueue {
    type Target = Queue;

    fn deref(&self) -> &Queue {
        self.queue
    }
}

impl Stream {
    pub(crate) fn new(account: Account, staging: Staging, timed: bool) -> Result<Self> {
        let device = account.device;
        let idle = device.0.idle_queues.lock().pop();
        let queue = match idle {
            Some(queue) => queue,
            None => {
                let _current = device.bind()?;
                Box::leak(Box::new(Queue::new()?))
            }
        };
        Ok(Self(Arc::new(Lease {
            home: Arc::new(Home {
                account,
                queue,
                ended: u64::MAX.into(),
            }),
            staging,
            activity: Activity::default(),
            spans: timed.then(Mutex::default),
        })))
    }

    /// The device that runs this stream.
    pub fn device(&self) -> Device {
        self.0.home.account.device
    }

    /// Waits for all the work queued so far.
    pub fn synchronize(&self) -> Result<()> {
        let (_current, queue) = (self.device().bind()?, self.queue());
        let _held = std::mem::take(&mut *queue.held.lock());
        let mark = queue.mark();
        // SAFETY: the handle lives for ever.
        let status = unsafe { call!(cuStreamSynchronize(queue.raw.0)) };
        check(status, "finish its work")?;
        queue.finished.fetch_max(mark, SeqCst);
        Ok(())
    }

    /// What `counter` has come to on this stream.
    pub fn count(&self, counter: Counter) -> u64 {
        self.0.activity.get(counter)
    }

    /// Adds one to `counter`.
    pub(crate) fn note(&self, counter: Counter) {
        self.add(counter, 1);
    }

    /// Reads `counter` and resets it. Times cover the work that has finished.
    pub(crate) fn take_count(&self, counter: Counter) -> u64 {
        if matches!(counter, Counter::CopyTime | Counter::KernelTime) {
            self.count_finished_spans();
        }
        self.0.activity.take(counter)
    }

    pub(crate) fn is_timed(&self) -> bool {
        self.0.spans.is_some()
    }

    pub(crate) fn account(&self) -> &Account {
        &self.0.home.account
    }

    pub(super) fn home(&self) -> &Arc<Home> {
        &self.0.home
    }

    pub(super) fn staging(&self) -> &'static StagingPool {
        self.device().0.staging.of(self.0.staging)
    }

    pub(crate) fn add(&self, counter: Counter, amount: u64) {
        self.0.activity.add(counter, amount);
    }

    pub(super) fn note_allocation(&self) {
        let used = self.0.home.account.session.used();
        self.0.activity.raise(Counter::PeakBytes, used as u64);
    }

    pub(super) fn queue(&self) -> &'static Queue {
        self.0.home.queue
    }

    /// Readies the calling thread for driver calls on this stream's queue.
    pub(super) fn bind(&self) -> Result<BoundQueue> {
        Ok(BoundQueue {
            queue: self.0.home.queue,
            _current: self.device().bind()?,
        })
    }

    /// Queues `work`, and counts the device's time for it under `counter`.
    pub(super) fn timed(
        &self,
        counter: Counter,
        work: impl FnOnce(sys::CUstream) -> Result<()>,
    ) -> Result<()> {
        let queue = self.bind()?;
        let Some(spans) = &self.0.spans else {
            return work(queue.raw.0);
        };
        let start = queue.timer()?;
        work(queue.raw.0)?;
        let end = queue.timer()?;
        spans.lock().push(Span {
            counter,
            start,
            end,
        });
        Ok(())
    }

    fn count_finished_spans(&self) {
        let Some(spans) = &self.0.spans else { return };
        let mut spans = spans.lock();
        if spans.is_empty() {
            return;
        }
        let Ok(_current) = self.device().bind() else {
            return;
        };
        let mut finished = 0;
        for span in spans.iter() {
            let Some(time) = span.end.nanoseconds_since(&span.start) else {
                break;
            };
            self.add(span.counter, time);
            finished += 1;
        }
        self.0.recycle(spans.drain(..finished));
    }
}

impl Lease {
    fn recycle(&self, spans: impl Iterator<Item = Span>) {
        let timers = spans.flat_map(|span| [span.start, span.end]);
        self.home.queue.idle_timers.lock().extend(timers);
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(spans) = self.spans.take() {
            self.recycle(spans.into_inner().into_iter());
        }
        let Home {
            account,
            queue,
            ended,
        } = &*self.home;
        ended.store(queue.mark(), SeqCst);
        account.device.0.idle_queues.lock().push(queue);
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stream").field(&self.device()).finish()
    }
}
