//! Reports a rewritten plan's metrics as those of the stock plan.
//!
//! The scheduler adds up a stage's tasks by position, and drops a task with another number of nodes.

use datafusion::physical_plan::metrics::MetricsSet;

use crate::engine::Plan;

fn stands_for(rewritten: &Plan, stock: &Plan) -> bool {
    let names: &[&str] = match rewritten.name() {
        "CudaAggregateExec" => &["AggregateExec"],
        "CudaTopKExec" => &["SortExec(TopK)", "BoundedWindowAggExec"],
        "CudaJoinExec" => &["HashJoinExec", "NestedLoopJoinExec", "CrossJoinExec"],
        "CudaFilterExec" => &["FilterExec"],
        "CudaSortExec" => &["SortExec"],
        "CudaWindowExec" => &["BoundedWindowAggExec", "WindowAggExec"],
        "CudaParquetExec" | "CudaTextExec" | "CudaMemoryExec" => &["DataSourceExec"],
        name => &[name],
    };
    names.contains(&stock.name()) && rewritten.children().len() == stock.children().len()
}

fn only_child(plan: &Plan) -> Option<&Plan> {
    match plan.children()[..] {
        [child] => Some(child),
        _ => None,
    }
}

/// Appends a set for each node of `stock` that has metrics, parents first. The rule adds and removes
/// only nodes that have one child.
pub fn by_stock_node(stock: &Plan, rewritten: &Plan, sets: &mut Vec<MetricsSet>) {
    if stands_for(rewritten, stock) {
        if let Some(own) = stock.metrics() {
            // The stock node has run if `auto` fell back on it.
            let is_replaced = rewritten.name() != stock.name();
            let mut set = if is_replaced { own } else { MetricsSet::new() };
            let more = rewritten.metrics().unwrap_or_default();
            more.iter().for_each(|metric| set.push(metric.clone()));
            sets.push(set);
        }
        for (stock, rewritten) in stock.children().into_iter().zip(rewritten.children()) {
            by_stock_node(stock, rewritten, sets);
        }
        return;
    }
    let mut below = std::iter::successors(only_child(stock), |node| only_child(node));
    match only_child(rewritten) {
        Some(child) if !below.any(|node| stands_for(rewritten, node)) => {
            by_stock_node(stock, child, sets);
        }
        _ => {
            sets.extend(stock.metrics());
            for child in stock.children() {
                by_stock_node(child, rewritten, sets);
            }
        }
    }
}
