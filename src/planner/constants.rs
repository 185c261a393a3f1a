//! Keeps DataFusion 55 from taking a column for a constant where nulls have been added to it.
//!
//! It carries the constants of an input through an outer join, and through grouping sets. Sorts above then lose those
//! keys, and windows and aggregates take their input to be in order. So such an input is shown without its constants.

use std::fmt;
use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::common::{JoinType, Result, Statistics};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_expr::expressions::{Column, Literal};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::execution_plan::CardinalityEffect;
use datafusion::physical_plan::filter_pushdown::{FilterDescription, FilterPushdownPhase};
use datafusion::physical_plan::joins::{HashJoinExec, NestedLoopJoinExec, SortMergeJoinExec};
use datafusion::physical_plan::statistics::{ChildStats, StatisticsArgs};
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties,
};

use crate::codegen::Expr;
use crate::pipeline::Plan;

#[derive(Debug)]
pub(crate) struct HideConstants;

/// Whether `node` adds nulls to the columns of its first input, and to those of its second.
fn adds_nulls(node: &Plan) -> [bool; 2] {
    let join_type = None
        .or(node.downcast_ref().map(HashJoinExec::join_type).copied())
        .or(node
            .downcast_ref()
            .map(NestedLoopJoinExec::join_type)
            .copied())
        .or(node.downcast_ref().map(SortMergeJoinExec::join_type));
    let groups = node.downcast_ref().map(AggregateExec::group_expr);
    match join_type {
        Some(JoinType::Left) => [false, true],
        Some(JoinType::Right) => [true, false],
        Some(JoinType::Full) => [true, true],
        _ => [
            groups.is_some_and(|groups| groups.has_grouping_set()),
            false,
        ],
    }
}

fn has_constants(plan: &Plan) -> bool {
    let constants = plan.equivalence_properties().constants();
    constants
        .iter()
        .any(|constant| !constant.expr.is::<Literal>())
}

impl PhysicalOptimizerRule for HideConstants {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        let change = |node: Plan| {
            let gets_nulls = adds_nulls(&node);
            if gets_nulls == [false; 2] {
                return Ok(Transformed::no(node));
            }
            let mut gets_nulls = gets_nulls.into_iter();
            node.map_children(|child| {
                match gets_nulls.next() == Some(true) && has_constants(&child) {
                    true => HideConstantsExec::over(child).map(Transformed::yes),
                    false => Ok(Transformed::no(child)),
                }
            })
        };
        plan.transform_up(change).data()
    }

    fn name(&self) -> &str {
        "cuda_constants"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// Passes the rows of its input on. It does not say that it keeps their order, so no sort moves below it and loses keys there.
#[derive(Debug)]
struct HideConstantsExec {
    /// The stock node that it is downcast to, and so fused and serialized as.
    stock: CooperativeExec,
    properties: Arc<PlanProperties>,
}

impl HideConstantsExec {
    fn over(input: Plan) -> Result<Plan> {
        let known = input.equivalence_properties();
        let orders = known.oeq_class().iter().cloned();
        let mut shown = EquivalenceProperties::new_with_orderings(input.schema(), orders);
        for class in known.eq_group().iter() {
            let columns = Vec::from_iter(class.iter().filter(|expr| expr.is::<Column>()));
            for pair in columns.windows(2) {
                shown.add_equal_conditions(Arc::clone(pair[0]), Arc::clone(pair[1]))?;
            }
        }
        let properties = PlanProperties::clone(input.properties()).with_eq_properties(shown);
        Ok(Arc::new(Self {
            stock: CooperativeExec::new(input),
            properties: Arc::new(properties),
        }))
    }
}

impl DisplayAs for HideConstantsExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        match format {
            DisplayFormatType::TreeRender => Ok(()),
            _ => f.write_str(self.name()),
        }
    }
}

impl ExecutionPlan for HideConstantsExec {
    fn name(&self) -> &str {
        "HideConstantsExec"
    }

    fn downcast_delegate(&self) -> Option<&dyn ExecutionPlan> {
        Some(&self.stock)
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        self.stock.children()
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn cardinality_effect(&self) -> CardinalityEffect {
        CardinalityEffect::Equal
    }

    fn child_stats_requests(&self, partition: Option<usize>) -> Vec<ChildStats> {
        self.stock.child_stats_requests(partition)
    }

    fn statistics_from_inputs(
        &self,
        inputs: &[Arc<Statistics>],
        arguments: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        self.stock.statistics_from_inputs(inputs, arguments)
    }

    fn gather_filters_for_pushdown(
        &self,
        phase: FilterPushdownPhase,
        filters: Vec<Expr>,
        options: &ConfigOptions,
    ) -> Result<FilterDescription> {
        self.stock
            .gather_filters_for_pushdown(phase, filters, options)
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Expr) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Plan>) -> Result<Plan> {
        Self::over(children.swap_remove(0))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        self.stock.input().execute(partition, context)
    }
}
