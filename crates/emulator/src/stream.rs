//! Streams and events, in the least forgiving order that CUDA allows.
//!
//! Work runs as late as it can, on the thread that waits for it, and memory is freed as early as it
//! can be. So a missing wait gives a wrong answer every time.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::card::Card;
use crate::memory::Allocation;
use crate::status::{Error, Result, refuse};

/// As on a card, a call blocks when this many steps are waiting.
const QUEUE_DEPTH: u64 = 1024;

enum Step {
    Work(Box<dyn FnOnce() + Send>),
    Await(Mark),
    Free(Arc<Allocation>),
    ReadClock(Arc<OnceLock<Duration>>),
}

pub struct Stream {
    pub card: &'static Card,
    queue: Mutex<Queue>,
    advanced: Condvar,
}

#[derive(Default)]
struct Queue {
    steps: VecDeque<Step>,
    queued: u64,
    finished: u64,
    /// The time spent on the finished steps.
    clock: Duration,
}

impl Queue {
    fn is_running(&self) -> bool {
        self.queued - self.finished > self.steps.len() as u64
    }
}

impl Stream {
    pub fn new(card: &'static Card) -> Self {
        Self {
            card,
            queue: Mutex::default(),
            advanced: Condvar::new(),
        }
    }

    /// How many steps have ever been queued.
    pub fn position(&self) -> u64 {
        self.queue.lock().queued
    }

    pub fn submit(&self, work: impl FnOnce() + Send + 'static) {
        self.push(Step::Work(Box::new(work)));
    }

    pub fn free(&self, allocation: Arc<Allocation>) {
        self.push(Step::Free(allocation));
    }

    pub fn follow(&self, event: &Event) {
        if let Some(mark) = event.mark().filter(|mark| !mark.is_reached()) {
            self.push(Step::Await(mark));
        }
    }

    pub fn synchronize(&self) -> Result {
        self.run_to(self.position());
        self.card.check()
    }

    fn push(&self, step: Step) -> u64 {
        let mut queue = self.queue.lock();
        queue.steps.push_back(step);
        queue.queued += 1;
        let position = queue.queued;
        drop(queue);
        self.run_to(position.saturating_sub(QUEUE_DEPTH));
        position
    }

    /// Finishes the first `position` steps, and any after them that are no work.
    fn run_to(&self, position: u64) {
        let mut queue = self.queue.lock();
        loop {
            let needed = queue.finished < position;
            if queue.is_running() {
                if !needed {
                    return;
                }
                self.advanced.wait(&mut queue);
                continue;
            }
            let due =
                |step: &mut Step| needed || matches!(step, Step::Free(_) | Step::ReadClock(_));
            let Some(step) = queue.steps.pop_front_if(due) else {
                return;
            };
            let (start, clock) = (Instant::now(), queue.clock);
            MutexGuard::unlocked(&mut queue, || match step {
                Step::Work(_) if self.card.check().is_err() => {}
                Step::Work(work) => work(),
                Step::Await(mark) => mark.stream.run_to(mark.position),
                Step::Free(allocation) => allocation.retire(),
                Step::ReadClock(time) => drop(time.set(clock)),
            });
            queue.clock += start.elapsed();
            queue.finished += 1;
            self.advanced.notify_all();
        }
    }
}

/// Where an event was last recorded.
#[derive(Clone)]
struct Mark {
    stream: &'static Stream,
    position: u64,
    time: Arc<OnceLock<Duration>>,
}

impl Mark {
    fn is_reached(&self) -> bool {
        self.stream.queue.lock().finished >= self.position
    }
}

pub struct Event {
    pub card: &'static Card,
    timed: bool,
    mark: Mutex<Option<Mark>>,
}

impl Event {
    pub fn new(card: &'static Card, timed: bool) -> Self {
        Self {
            card,
            timed,
            mark: Mutex::default(),
        }
    }

    fn mark(&self) -> Option<Mark> {
        self.mark.lock().clone()
    }

    pub fn record(&self, stream: &'static Stream) {
        let time = Arc::default();
        let position = stream.push(Step::ReadClock(Arc::clone(&time)));
        *self.mark.lock() = Some(Mark {
            stream,
            position,
            time,
        });
    }

    pub fn synchronize(&self) -> Result {
        if let Some(mark) = self.mark() {
            mark.stream.run_to(mark.position);
        }
        self.card.check()
    }

    /// Each answer of "not ready" moves the stream on by a step, so that polling comes to an end.
    pub fn query(&self) -> Result {
        let Some(Mark { stream, .. }) = self.mark().filter(|mark| !mark.is_reached()) else {
            return self.card.check();
        };
        let finished = stream.queue.lock().finished;
        stream.run_to(finished + 1);
        Err(Error::NotReady)
    }

    pub fn time(&self) -> Result<Duration> {
        match self.mark() {
            Some(mark) if self.timed => mark.time.get().copied().ok_or(Error::NotReady),
            _ => refuse(
                Error::InvalidHandle,
                "the event is untimed or was never recorded",
            ),
        }
    }
}
