//! Readies a stock plan to run from the start, after a run that read part of its input.

use std::any::Any;
use std::collections::HashSet;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::physical_plan::FileScanConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::physical_expr::expressions::{DynamicFilterPhysicalExpr, lit};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::filter_pushdown::FilterPushdown;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::execution_plan::reset_plan_states;
use datafusion::physical_plan::memory::LazyMemoryExec;
use datafusion::physical_plan::placeholder_row::PlaceholderRowExec;
use datafusion::physical_plan::recursive_query::RecursiveQueryExec;
use datafusion::physical_plan::work_table::WorkTableExec;

use super::{CudaReadExec, CudaScanExec};
use crate::codegen::Expr;
use crate::pipeline::Plan;
use crate::source::{MemorySource, with_predicate};

/// Whether every leaf of `plan` gives all its rows again.
pub(crate) fn can_run_again(plan: &Plan) -> bool {
    let mut unvisited = vec![(plan, false)];
    while let Some((node, mut is_in_recursion)) = unvisited.pop() {
        let repeats = match node.downcast_ref().map(DataSourceExec::data_source) {
            Some(source) => {
                source.is::<FileScanConfig>()
                    || source.is::<MemorySourceConfig>()
                    || source.is::<MemorySource>()
            }
            None => {
                !node.children().is_empty()
                    || node.is::<CudaScanExec>()
                    || node.is::<CudaReadExec>()
                    || node.is::<LazyMemoryExec>()
                    || node.is::<EmptyExec>()
                    || node.is::<PlaceholderRowExec>()
                    || (node.is::<WorkTableExec>() && is_in_recursion)
            }
        };
        if !repeats || node.boundedness().is_unbounded() {
            return false;
        }
        is_in_recursion |= node.is::<RecursiveQueryExec>();
        unvisited.extend(
            node.children()
                .into_iter()
                .map(|child| (child, is_in_recursion)),
        );
    }
    true
}

/// `plan` in a fresh state, with new dynamic filters in the place of those that the nodes of `first` produce. Those
/// hold the bounds of the first run, which may still be tightening them. There is none if a scan cannot be freed of one.
pub(super) fn rerun(plan: Plan, first: &Plan, options: &ConfigOptions) -> Result<Option<Plan>> {
    let mut old = HashSet::new();
    first.apply(|node| {
        for filter in node.dynamic_expressions_produced() {
            old.extend(filter.expression_id());
            // The plugin's own scans keep the filter.
            if let Some(filter) = (&*filter as &dyn Any).downcast_ref::<DynamicFilterPhysicalExpr>()
            {
                filter.update(lit(true))?;
            }
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    let is_old = |part: &Expr| part.expression_id().is_some_and(|id| old.contains(&id));
    let mut is_free = true;
    let freed = reset_plan_states(plan)?.transform_up(|node| {
        let source = node.downcast_ref().map(DataSourceExec::data_source);
        let files = source.and_then(|source| source.downcast_ref::<FileScanConfig>());
        let Some((files, predicate)) =
            files.and_then(|files| Some((files, files.file_source.filter()?)))
        else {
            return Ok(Transformed::no(node));
        };
        let predicate = predicate.transform_down(|part| match is_old(&part) {
            true => Ok(Transformed::yes(lit(true))),
            false => Ok(Transformed::no(part)),
        })?;
        let scan = predicate
            .transformed
            .then(|| with_predicate(files, predicate.data));
        is_free &= !matches!(scan, Some(None));
        Ok(scan
            .flatten()
            .map_or(Transformed::no(node), Transformed::yes))
    });
    // An aggregate keeps its filter, and the bounds in it, when it is reset.
    let (freed, mut options) = (freed.data()?, options.clone());
    options.optimizer.enable_aggregate_dynamic_filter_pushdown = false;
    let linked = match old.is_empty() {
        true => freed,
        false => FilterPushdown::new_post_optimization().optimize(freed, &options)?,
    };
    Ok(is_free.then_some(linked))
}
