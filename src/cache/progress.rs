//! Tells a session's watchers how far its pins and its queries have come.

use std::fmt;
use std::sync::{Arc, OnceLock, Weak};

use datafusion::physical_plan::ExecutionPlan;
use parking_lot::Mutex;

use crate::pipeline::Plan;

/// How far the copy of a table to the device has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PinProgress<'a> {
    /// The name by which the table is being pinned.
    pub table: &'a str,
    /// The rows that are on the device.
    pub rows: usize,
    /// The rows that the table is thought to have.
    pub expected_rows: Option<usize>,
    /// Whether this is the last report, because the pin is made, has failed or was cancelled.
    pub is_over: bool,
}

#[derive(Clone)]
pub(crate) struct Watcher(pub Arc<dyn Fn(PinProgress) + Send + Sync>);

impl fmt::Debug for Watcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Watcher")
    }
}

/// Reports on one pin, and for the last time when it is dropped.
pub(crate) struct Reporter {
    watcher: Watcher,
    table: String,
    expected_rows: Option<usize>,
    rows: Mutex<usize>,
}

impl Reporter {
    pub fn start(watcher: Watcher, table: &str, expected_rows: Option<usize>) -> Self {
        let reporter = Self {
            watcher,
            table: table.to_owned(),
            expected_rows,
            rows: Mutex::new(0),
        };
        reporter.add(0);
        reporter
    }

    pub fn add(&self, rows: usize) {
        self.report(rows, false);
    }

    /// Says that it has all its `rows`, some of which the cache may have had.
    pub fn reach(&self, rows: usize) {
        let more = rows.saturating_sub(*self.rows.lock());
        if more > 0 {
            self.add(more);
        }
    }

    fn report(&self, more_rows: usize, is_over: bool) {
        let mut rows = self.rows.lock();
        *rows += more_rows;
        (self.watcher.0)(PinProgress {
            table: &self.table,
            rows: *rows,
            expected_rows: self.expected_rows,
            is_over,
        });
    }
}

impl Drop for Reporter {
    fn drop(&mut self) {
        self.report(0, true);
    }
}

/// The physical plans that a session has made, from whose metrics others tell how far its queries are.
#[derive(Default)]
pub(crate) struct Planned {
    pub plans: Mutex<Vec<Weak<dyn ExecutionPlan>>>,
    pub watcher: OnceLock<PlanWatcher>,
}

type PlanWatcher = Box<dyn Fn(&Plan) + Send + Sync>;

impl Planned {
    pub fn note(&self, plan: &Plan) {
        self.watcher.get().inspect(|watcher| watcher(plan));
        let mut plans = self.plans.lock();
        plans.retain(|plan| plan.strong_count() > 0);
        plans.push(Arc::downgrade(plan));
    }
}

impl fmt::Debug for Planned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Planned")
    }
}
