//! Says how far a statement is, and where it ran, from the metrics of its own plans.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::statistics::{StatisticsArgs, StatisticsContext};
use datafusion::prelude::SessionContext;
use parking_lot::Mutex;

/// The stock operators that do what the GPU could.
const OPERATORS: [&str; 4] = ["AggregateExec", "JoinExec", "SortExec", "WindowAggExec"];
/// The metrics of a device node whose work stock's operator took over.
const HANDOVERS: [&str; 5] = [
    "strategy_stock",
    "strategy_host_aggregate",
    "strategy_host_join",
    "strategy_host_sort",
    "strategy_host_window",
];

/// Keeps the plans of the running statement, which DataFusion may execute out of our sight, as
/// for `CREATE TABLE AS`.
#[derive(Debug, Default)]
pub struct Work {
    plans: Mutex<Vec<Arc<dyn ExecutionPlan>>>,
    has_pinned: AtomicBool,
}

impl Work {
    /// That of a session of the shell.
    pub fn of(ctx: &SessionContext) -> Arc<Self> {
        ctx.copied_config().get_extension().unwrap_or_default()
    }

    pub fn note_plan(&self, plan: &Arc<dyn ExecutionPlan>) {
        self.plans.lock().push(Arc::clone(plan));
    }

    pub fn note_pin(&self) {
        self.has_pinned.store(true, Relaxed);
    }

    pub fn rows(&self) -> (usize, Option<usize>) {
        scanned_rows(self.plans.lock().clone())
    }

    /// Where the work since the last call ran. It lets go of the plans, which hold their pins.
    pub fn take_place(&self) -> &'static str {
        let (mut on_gpu, mut on_cpu) = (self.has_pinned.swap(false, Relaxed), false);
        let mut unvisited = std::mem::take(&mut *self.plans.lock());
        while let Some(node) = unvisited.pop() {
            let metrics = node.metrics().unwrap_or_default();
            let counted = |name: &str| {
                metrics
                    .sum_by_name(name)
                    .is_some_and(|sum| sum.as_usize() > 0)
            };
            let is_stock = !node.name().starts_with("Cuda")
                && OPERATORS.iter().any(|name| node.name().contains(name));
            on_gpu |= counted("kernel_launches");
            on_cpu |=
                HANDOVERS.into_iter().any(counted) || (is_stock && metrics.output_rows() > Some(0));
            unvisited.extend(node.children().into_iter().cloned());
        }
        match (on_gpu, on_cpu) {
            (true, true) => "the GPU and the CPU",
            (true, false) => "the GPU",
            (false, _) => "the CPU",
        }
    }
}

/// The rows that the scans of some plans have given, and those that they should, if each knows.
pub fn scanned_rows(mut unvisited: Vec<Arc<dyn ExecutionPlan>>) -> (usize, Option<usize>) {
    let (mut given, mut expected) = (0, Some(0_usize));
    while let Some(node) = unvisited.pop() {
        if node.children().is_empty() {
            given += node.metrics().and_then(|it| it.output_rows()).unwrap_or(0);
            let statistics =
                StatisticsContext::new().compute(node.as_ref(), &StatisticsArgs::new());
            let rows = statistics
                .ok()
                .and_then(|it| it.num_rows.get_value().copied());
            expected = expected.zip(rows).map(|(a, b)| a.saturating_add(b));
        }
        unvisited.extend(node.children().into_iter().cloned());
    }
    (given, expected)
}
