//! Halts DataFusion's tasks when Python exits. One that called a Python function during or after the
//! interpreter's teardown would crash the process.

use std::any::Any;
use std::fs::{self, DirEntry};
use std::future::poll_fn;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::task::Poll;
use std::thread;
use std::time::{Duration, Instant};

use datafusion::common::runtime::{JoinSetTracer, set_join_set_tracer};
use datafusion_python_util::get_tokio_runtime;
use futures::FutureExt;
use futures::future::BoxFuture;
use pyo3::prelude::*;

/// How long the tasks of closed streams get to end by themselves, and all others to pause.
const TO_END: Duration = Duration::from_millis(200);
const TO_PAUSE: Duration = Duration::from_secs(10);

/// A task runs only in the epoch of its start, so that later exit handlers can still run queries.
static EPOCH: AtomicUsize = AtomicUsize::new(0);
static RUNNING: AtomicUsize = AtomicUsize::new(0);
pub static HAS_STARTED_CARD: AtomicBool = AtomicBool::new(false);

type Output = Box<dyn Any + Send>;
type Job = Box<dyn FnOnce() -> Output + Send>;

struct Running;

impl Running {
    fn in_epoch(epoch: usize) -> Option<Self> {
        RUNNING.fetch_add(1, SeqCst);
        Some(Self).filter(|_| EPOCH.load(SeqCst) == epoch)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        RUNNING.fetch_sub(1, SeqCst);
    }
}

struct Gate;

impl JoinSetTracer for Gate {
    fn trace_future(&self, mut task: BoxFuture<'static, Output>) -> BoxFuture<'static, Output> {
        let epoch = EPOCH.load(SeqCst);
        poll_fn(move |context| match Running::in_epoch(epoch) {
            Some(_running) => task.poll_unpin(context),
            None => Poll::Pending,
        })
        .boxed()
    }

    fn trace_block(&self, job: Job) -> Job {
        let epoch = EPOCH.load(SeqCst);
        Box::new(move || match Running::in_epoch(epoch) {
            Some(_running) => job(),
            None => loop {
                thread::park();
            },
        })
    }
}

pub fn watch_tasks() {
    // It fails only if the module is initialised again, and then the gate is there.
    let _ = set_join_set_tracer(&Gate);
}

/// Whether a query or the card has started, whose threads a fork would lose. DataFusion's runtime does not say that.
#[pyfunction]
pub fn has_threads() -> bool {
    let is_runtimes = |thread: DirEntry| {
        fs::read(thread.path().join("comm")).is_ok_and(|name| name.starts_with(b"tokio"))
    };
    HAS_STARTED_CARD.load(SeqCst)
        || fs::read_dir("/proc/self/task").map_or(true, |all| all.flatten().any(is_runtimes))
}

fn wait_until(longest: Duration, holds: impl Fn() -> bool) {
    let start = Instant::now();
    while !holds() && start.elapsed() < longest {
        thread::sleep(Duration::from_millis(2));
    }
}

#[pyfunction]
pub fn halt_tasks(py: Python) {
    py.detach(|| {
        let metrics = get_tokio_runtime().metrics();
        wait_until(TO_END, || metrics.num_alive_tasks() == 0);
        // A task that is running may start another before it pauses.
        wait_until(TO_PAUSE, || {
            EPOCH.fetch_add(1, SeqCst);
            RUNNING.load(SeqCst) == 0
        });
    });
}
