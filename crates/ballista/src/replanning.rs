//! Two rules for the adaptive planner, which otherwise cannot finish some queries.
//!
//! The planner takes no rules from a session. But it rebuilds the root of the plan after each rule of its own
//! that changes anything, so a node there can apply them.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use ballista_core::execution_plans::ShuffleReaderExec;
use ballista_core::extension::SessionConfigExt;
use datafusion::catalog::Session;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, internal_err};
use datafusion::execution::context::QueryPlanner;
use datafusion::execution::{
    SendableRecordBatchStream, SessionState, SessionStateBuilder, TaskContext,
};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, Partitioning,
    PlanProperties,
};
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};
use datafusion_cuda::distributed::padded_constants_rule;

use crate::engine::Plan;
use crate::order::sort;

/// The stage of a reader that has no files. No query has so many stages.
const NO_STAGE: usize = u32::MAX as usize;

/// DataFusion's planner, with one rule before the session's, and a root that [`without_root`] must take out of the last stage.
#[derive(Debug)]
pub struct Planner;

#[async_trait]
impl QueryPlanner for Planner {
    async fn create_physical_plan(
        &self,
        query: &LogicalPlan,
        session: &dyn Session,
    ) -> Result<Plan> {
        let Some(state) = session.as_any().downcast_ref::<SessionState>() else {
            return internal_err!("the scheduler plans in a SessionState");
        };
        let rules = [&[padded_constants_rule()], state.physical_optimizers()].concat();
        let state = SessionStateBuilder::from(state.clone()).with_physical_optimizer_rules(rules);
        let stock = DefaultPhysicalPlanner::default();
        let plan = stock.create_physical_plan(query, &state.build()).await?;
        let is_adaptive = session.config().ballista_adaptive_query_planner_enabled();
        // Ballista knows an `EXPLAIN` by its root.
        Ok(
            match is_adaptive && !matches!(query, LogicalPlan::Explain(_)) {
                true => Arc::new(RootExec(plan)),
                false => plan,
            },
        )
    }
}

pub fn without_root(stage: &Plan) -> Result<Plan> {
    let plan = Arc::clone(stage).transform_down(|node| match node.downcast_ref() {
        Some(RootExec(input)) => Ok(Transformed::yes(Arc::clone(input))),
        None => Ok(Transformed::no(node)),
    })?;
    Ok(plan.data)
}

fn has_no_rows(node: &Plan) -> bool {
    let below = node.downcast_ref().map(SortExec::input);
    node.is::<EmptyExec>() || below.is_some_and(has_no_rows)
}

/// Replaces a shuffle of no rows by a reader of no files, which declares the shuffle's keys.
///
/// After each stage, the planner turns such a shuffle into an `EmptyExec`, which is not partitioned by any key.
/// A window above it needs an input that is, and would get a new shuffle of no rows, for ever.
fn skip_empty_shuffle(node: Plan) -> Result<Transformed<Plan>> {
    let shuffle = node.downcast_ref::<RepartitionExec>();
    let shuffle = shuffle.filter(|shuffle| has_no_rows(shuffle.input()));
    let Some(keys @ Partitioning::Hash(_, count)) = shuffle.map(RepartitionExec::partitioning)
    else {
        return Ok(Transformed::no(node));
    };
    let no_files = vec![Vec::new(); *count];
    let reader = ShuffleReaderExec::try_new(NO_STAGE, no_files, node.schema(), keys.clone())?;
    Ok(Transformed::yes(match node.output_ordering() {
        Some(order) => Arc::new(sort(order.clone(), Arc::new(reader))),
        None => Arc::new(reader),
    }))
}

/// Replaces a merge by a sort, if its keys are in order only because each partition has its own constant.
///
/// The planner drops the sorts of such keys, as in `SELECT 1 UNION ALL SELECT 2 ORDER BY 1`. Its exchange
/// then forgets the constants, and it refuses its own plan.
fn sort_constant_keys(node: Plan) -> Result<Transformed<Plan>> {
    // Ballista does not export the exchange's type.
    let merge = node.downcast_ref::<SortPreservingMergeExec>();
    let Some(merge) = merge.filter(|merge| merge.input().name() == "ExchangeExec") else {
        return Ok(Transformed::no(node));
    };
    let (exchange, keys) = (merge.input(), merge.expr());
    let is_in_order = |plan: &Plan| plan.equivalence_properties().ordering_satisfy(keys.clone());
    if is_in_order(exchange)? || !is_in_order(exchange.children()[0])? {
        return Ok(Transformed::no(node));
    }
    let gathered = Arc::new(CoalescePartitionsExec::new(Arc::clone(exchange)));
    let sorted = SortExec::new(keys.clone(), gathered).with_fetch(merge.fetch());
    Ok(Transformed::yes(Arc::new(sorted)))
}

#[derive(Debug)]
struct RootExec(Plan);

impl DisplayAs for RootExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for RootExec {
    fn name(&self) -> &str {
        "RootExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.0.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.0]
    }

    fn maintains_input_order(&self) -> Vec<bool> {
        vec![true]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Plan>) -> Result<Plan> {
        let input = children.swap_remove(0).transform_up(skip_empty_shuffle)?;
        Ok(Arc::new(Self(
            input.data.transform_up(sort_constant_keys)?.data,
        )))
    }

    fn execute(&self, _: usize, _: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        internal_err!("the scheduler left a RootExec in a stage")
    }
}
