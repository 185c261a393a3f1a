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

use super::RequireOrderExec;
use crate::pipeline::Plan;

/// Whether `partitioning` places rows by keys that are still among their columns.
pub(crate) fn is_by_keys(partitioning: &Partitioning) -> bool {
    match partitioning {
        Partitioning::Hash(keys, _) => !keys.iter().any(|key| key.is::<UnKnownColumn>()),
        Partitioning::Range(_) => true,
        _ => false,
    }
}

/// Whether exchanges made the partitioning by keys that `plan` declares.
#[recursive::recursive]
pub(crate) fn is_by_exchange(plan: &Plan) -> bool {
    let mut by_keys = plan.children();
    by_keys.retain(|child| is_by_keys(child.output_partitioning()));
    plan.is::<RepartitionExec>() || (!by_keys.is_empty() && by_keys.into_iter().all(is_by_exchange))
}

/// Whether rows that are spread as `given` serve a parent that was planned for `wanted`.
pub(crate) fn serves(given: &Partitioning, wanted: &Partitioning) -> bool {
    given.partition_count() == wanted.partition_count()
        && (wanted.partition_count() == 1 || !is_by_keys(wanted) || given == wanted)
}

/// The rows of `plan`, spread as `wanted`. Each partition keeps its order if `in_order`.
pub(crate) fn partitioned(plan: Plan, wanted: &Partitioning, in_order: bool) -> Result<Plan> {
    if serves(plan.output_partitioning(), wanted) {
        return Ok(plan);
    }
    exchanged(plan, wanted, in_order)
}

/// The same, whatever `plan` declares.
pub(super) fn exchanged(plan: Plan, wanted: &Partitioning, in_order: bool) -> Result<Plan> {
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

/// Whether each partition of `plan` is in all the orders of `wanted`, or has been sorted by all their keys.
pub(crate) fn is_in_order(plan: &Plan, wanted: &PlanProperties) -> Result<bool> {
    let top = chain(plan).find(|node| !node.is::<RequireOrderExec>());
    let sort = top.and_then(|top| top.downcast_ref::<SortExec>());
    if wanted
        .output_ordering()
        .is_none_or(|order| sort.is_some_and(|sort| sort.expr() == order))
    {
        return Ok(true);
    }
    let given = plan.equivalence_properties();
    for alternative in wanted.equivalence_properties().oeq_class().iter() {
        // Some orders by expressions do not satisfy themselves.
        if !given.oeq_class().contains(alternative)
            && !given.ordering_satisfy(alternative.clone())?
        {
            return Ok(false);
        }
    }
    Ok(true)
}

/// The rows of `plan`, with each partition in all the orders of `wanted`.
pub(crate) fn ordered(plan: Plan, wanted: &PlanProperties) -> Result<Plan> {
    match wanted.output_ordering() {
        Some(order) if !is_in_order(&plan, wanted)? => Ok(Arc::new(
            SortExec::new(order.clone(), plan).with_preserve_partitioning(true),
        )),
        _ => Ok(plan),
    }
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
