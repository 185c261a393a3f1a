//! Reads what a physical plan holds, and what it did.

use std::sync::Arc;

use datafusion::physical_plan::ExecutionPlan;

/// All nodes of `plan`, each before its children.
pub fn nodes(plan: &Arc<dyn ExecutionPlan>) -> Vec<&Arc<dyn ExecutionPlan>> {
    let below = plan.children().into_iter().flat_map(nodes);
    std::iter::once(plan).chain(below).collect()
}

/// The total of the metric `name` over the device nodes of a plan that has run.
pub fn metric(plan: &Arc<dyn ExecutionPlan>, name: &str) -> usize {
    nodes(plan)
        .into_iter()
        .filter(|node| node.name().starts_with("Cuda"))
        .filter_map(|node| node.metrics()?.sum(|metric| metric.value().name() == name))
        .map(|value| value.as_usize())
        .sum()
}
