//! Gives a device node's parent the partitioning and the order that the stock node gave it.

use std::sync::Arc;

use datafusion::common::Result;

use datafusion::datasource::sink::DataSinkExec;

use datafusion::physical_expr::{Distribution, Partitioning, PhysicalSortExpr};
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::analyze::AnalyzeExec;
use datafusion::physical_plan::buffer::BufferExec;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::execution_plan::{EmissionType, SchedulingType};
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::{
    CrossJoinExec, HashJoinExec, NestedLoopJoinExec, SortMergeJoinExec,
};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::scalar_subquery::ScalarSubqueryExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::union::{InterleaveExec, UnionExec};
use datafusion::physical_plan::unnest::UnnestExec;
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};
use datafusion::physical_plan::{ExecutionPlanProperties, PlanProperties};

use crate::pipeline::Plan;
use crate::plan::{RequireOrderExec, ordered, partitioned, takes_device_input};

/// What the nodes above rely on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Needs {
    pub partitioning: bool,
    /// The order that the node declares.
    pub order: bool,
    /// Any order that its rows have, which a limit or the query's result takes as it comes.
    pub hidden_order: bool,
}

impl Needs {
    pub const ALL: Self = Self {
        partitioning: true,
        order: true,
        hidden_order: false,
    };

    /// Only one partition can be in the order of an `ORDER BY`.
    pub fn of_root(root: &Plan, may_be_sorted: bool) -> Self {
        let order = may_be_sorted && root.output_partitioning().partition_count() == 1;
        Self {
            partitioning: false,
            order,
            hidden_order: order,
        }
    }

    /// What is needed of each child of `node`, of which `self` is needed.
    pub fn of_children(self, node: &Plan) -> Vec<Self> {
        if let Some(analyze) = node.downcast_ref::<AnalyzeExec>() {
            return vec![Self::of_root(analyze.input(), self.order)];
        }
        // A limit takes the first rows. Any node may pass an order on without saying so.
        let relies_on_order = node.fetch().is_some() || !declares_its_needs(node);
        let passes_order = node.output_ordering().is_some() && !node.is::<SortExec>();
        let moves_rows = node.is::<RepartitionExec>()
            || node.is::<CoalescePartitionsExec>()
            || node.is::<SortPreservingMergeExec>();
        let takes_first_rows = node.fetch().is_some() && !node.is::<SortExec>();
        let inherited = (self.partitioning && !moves_rows) || node.is::<InterleaveExec>();
        let requirements = node.input_distribution_requirements();
        let children = requirements
            .per_child_distributions()
            .zip(node.required_input_ordering())
            .zip(node.maintains_input_order());
        let needs = children.map(|((distribution, ordering), keeps_order)| Self {
            partitioning: inherited
                || !matches!(
                    distribution,
                    Distribution::UnspecifiedDistribution | Distribution::SinglePartition
                ),
            order: relies_on_order
                || ordering.is_some()
                || (self.order && (keeps_order || passes_order)),
            // No projection that drops a key passes a node that requires an order.
            hidden_order: ordering.is_none()
                && (takes_first_rows
                    || (self.hidden_order && (keeps_order || !declares_its_needs(node)))),
        });
        needs.collect()
    }
}

/// Whether `node` is known to use no order of its input but one that it requires or passes on.
fn declares_its_needs(node: &Plan) -> bool {
    macro_rules! is_any {
        ($($kind:ty),*) => { $(node.is::<$kind>())||* };
    }
    if let Some(aggregate) = node.downcast_ref::<AggregateExec>() {
        // A call skips its own sort if it was planned over input in that order.
        return aggregate
            .aggr_expr()
            .iter()
            .all(|call| call.order_bys().is_empty());
    }
    takes_device_input(node)
        || is_any!(
            BoundedWindowAggExec,
            BufferExec,
            CoalescePartitionsExec,
            CooperativeExec,
            CrossJoinExec,
            DataSinkExec,
            FilterExec,
            HashJoinExec,
            InterleaveExec,
            NestedLoopJoinExec,
            ProjectionExec,
            RepartitionExec,
            ScalarSubqueryExec,
            SortExec,
            SortMergeJoinExec,
            UnionExec,
            UnnestExec,
            WindowAggExec
        )
}

/// The properties of a node that gives the rows of `stock`, in each of `orders`, spread in no known way.
pub(super) fn whole_properties(
    stock: &Plan,
    orders: &[&[PhysicalSortExpr]],
) -> Arc<PlanProperties> {
    let mut equivalences = stock.equivalence_properties().clone();
    equivalences.clear_orderings();
    equivalences.clear_per_partition_constants();
    equivalences.add_orderings(orders.iter().map(|order| order.to_vec()));
    let partitioning = match stock.output_partitioning().partition_count() {
        1 => stock.output_partitioning().clone(),
        count => Partitioning::UnknownPartitioning(count),
    };
    let properties = PlanProperties::new(
        equivalences,
        partitioning,
        EmissionType::Final,
        stock.boundedness(),
    );
    Arc::new(properties.with_scheduling_type(SchedulingType::Cooperative))
}

pub(super) fn restore(device: Plan, stock: &Plan, needs: Needs) -> Result<Plan> {
    let mut plan = Arc::clone(&device);
    if needs.partitioning
        && matches!(
            plan.output_partitioning(),
            Partitioning::UnknownPartitioning(_)
        )
    {
        plan = partitioned(plan, stock.output_partitioning(), needs.order)?;
    }
    let Some(order) = stock.output_ordering().filter(|_| needs.order).cloned() else {
        return Ok(plan);
    };
    let input = ordered(plan, stock.properties())?;
    // Some orders by expressions do not satisfy themselves, and DataFusion refuses a plan that requires one.
    let can_be_required = || {
        input
            .equivalence_properties()
            .ordering_satisfy(order.clone())
    };
    if Arc::ptr_eq(&input, &device) || !can_be_required()? {
        return Ok(input);
    }
    Ok(Arc::new(RequireOrderExec {
        input,
        order: Some(order),
    }))
}
