//! Stock nodes that give rows the partitioning and the order that a parent relies on.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::physical_expr::Partitioning;
use datafusion::physical_expr::expressions::UnKnownColumn;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::{ExecutionPlanProperties, PlanProperties};

use crate::pipeline::Plan;

/// Whether `partitioning` places rows by keys that are still among their columns.
fn is_by_keys(partitioning: &Partitioning) -> bool {
    match partitioning {
        Partitioning::Hash(keys, _) => !keys.iter().any(|key| key.is::<UnKnownColumn>()),
        Partitioning::Range(_) => true,
        _ => false,
    }
}

/// Whether rows that are spread as `given` serve a parent that was planned for `wanted`.
pub(super) fn serves(given: &Partitioning, wanted: &Partitioning) -> bool {
    given.partition_count() == wanted.partition_count()
        && (wanted.partition_count() == 1 || !is_by_keys(wanted) || given == wanted)
}

/// The rows of `plan`, spread as `wanted`. Each partition keeps its order if `in_order`.
pub(crate) fn partitioned(plan: Plan, wanted: &Partitioning, in_order: bool) -> Result<Plan> {
    if serves(plan.output_partitioning(), wanted) {
        return Ok(plan);
    }
    let order = plan.output_ordering().filter(|_| in_order).cloned();
    let spread = match (wanted.partition_count(), order) {
        (1, Some(order)) => return Ok(Arc::new(SortPreservingMergeExec::new(order, plan))),
        (1, None) => return Ok(Arc::new(CoalescePartitionsExec::new(plan))),
        _ if is_by_keys(wanted) => wanted.clone(),
        (count, _) => Partitioning::RoundRobinBatch(count),
    };
    let exchange = RepartitionExec::try_new(plan, spread)?;
    Ok(Arc::new(match in_order {
        true => exchange.with_preserve_order(),
        false => exchange,
    }))
}

/// The rows of `plan`, with each partition in all the orders of `wanted`.
pub(crate) fn ordered(plan: Plan, wanted: &PlanProperties) -> Result<Plan> {
    let Some(order) = wanted.output_ordering() else {
        return Ok(plan);
    };
    let given = plan.equivalence_properties();
    for alternative in wanted.equivalence_properties().oeq_class().iter() {
        // Some orders by expressions do not satisfy themselves.
        if !given.oeq_class().contains(alternative)
            && !given.ordering_satisfy(alternative.clone())?
        {
            let sort = SortExec::new(order.clone(), plan);
            return Ok(Arc::new(sort.with_preserve_partitioning(true)));
        }
    }
    Ok(plan)
}

/// The rows of `plan`, spread and ordered as `wanted`.
pub(super) fn arranged(plan: Plan, wanted: &PlanProperties) -> Result<Plan> {
    let in_order = wanted.output_ordering().is_some();
    ordered(partitioned(plan, &wanted.partitioning, in_order)?, wanted)
}

/// `plan`, and the nodes below it as far as each is an only child.
pub(crate) fn chain(plan: &Plan) -> impl Iterator<Item = &Plan> {
    std::iter::successors(Some(plan), |node| match node.children()[..] {
        [child] => Some(child),
        _ => None,
    })
}

/// The [`chain`] from `top`, with `new` in the place of its node `bottom`.
pub(crate) fn with_bottom(top: &Plan, bottom: &Plan, new: Plan) -> Result<Plan> {
    let above = Vec::from_iter(chain(top).take_while(|node| !Arc::ptr_eq(node, bottom)));
    let mut above = above.into_iter().rev();
    above.try_fold(new, |plan, node| {
        replace_children_if_necessary(Arc::clone(node), vec![plan])
    })
}
