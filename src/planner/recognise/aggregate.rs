//! Recognises aggregates.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::physical_plan::aggregates::{
    AggregateExec, AggregateInputMode, AggregateMode, AggregateOutputMode,
};

use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::{
    ExecutionPlan, ExecutionPlanProperties, InputOrderMode, Partitioning, PlanProperties,
};

use super::fuse::{below_exchange, without_arranging};
use super::{Found, Recogniser};
use crate::codegen::{AggregationSpec, sums_floats};
use crate::operators::Aggregate;
use crate::pipeline::Plan;
use crate::plan::Scope;
use crate::planner::Extent;
use crate::planner::needs::whole_properties;

/// The stages of the aggregate that `last` ends, last first, if they reach down to its rows.
fn stages(last: &Plan) -> Option<Vec<&Plan>> {
    let mut stages = vec![last];
    let mut stage = last.downcast_ref::<AggregateExec>()?;
    if stage.mode().output_mode() != AggregateOutputMode::Final {
        return None;
    }
    while stage.mode().input_mode() == AggregateInputMode::Partial {
        let mut below = without_arranging(stage.input());
        while let Some(child) = below_exchange(below) {
            below = child;
        }
        let earlier = below.downcast_ref::<AggregateExec>()?;
        let names = |stage: &AggregateExec| {
            Vec::from_iter(
                stage
                    .aggr_expr()
                    .iter()
                    .map(|call| call.field().data_type().clone()),
            )
        };
        if earlier.mode().output_mode() != AggregateOutputMode::Partial
            || names(earlier) != names(stage)
        {
            return None;
        }
        stages.push(below);
        stage = earlier;
    }
    Some(stages)
}

/// The aggregate that takes what `first` takes, and gives what `last` gives.
fn spec(
    first: &AggregateExec,
    last: &AggregateExec,
    is_sorted: bool,
    repeatable_sums: bool,
) -> Aggregate {
    let aggregation = AggregationSpec {
        group_by: first.group_expr().clone(),
        calls: first.aggr_expr().to_vec(),
        filters: first.filter_expr().to_vec(),
        reads_state: first.mode().input_mode() == AggregateInputMode::Partial,
        writes_state: last.mode().output_mode() == AggregateOutputMode::Partial,
        repeatable_sums,
        schema: last.schema(),
    };
    Aggregate {
        aggregation,
        is_sorted,
        having: Vec::new(),
    }
}

/// Whether the stage gives each group as soon as its rows end, and the device can too.
fn streams(stage: &AggregateExec) -> bool {
    *stage.input_order_mode() == InputOrderMode::Sorted
        && stage.group_expr().is_single()
        && !stage.group_expr().is_empty()
        && stage.input().output_ordering().is_some()
}

/// The rows of `first` in the partitions of `last`, if there they can be sorted by their keys still.
fn keys_together(first: &AggregateExec, last: &AggregateExec) -> Result<Option<Plan>> {
    let (rows, keys) = (Arc::clone(first.input()), first.group_expr().input_exprs());
    let together: Plan = match (
        last.properties().output_partitioning(),
        rows.output_ordering().cloned(),
    ) {
        (one, Some(order)) if one.partition_count() == 1 => {
            Arc::new(SortPreservingMergeExec::new(order, rows))
        }
        (Partitioning::Hash(_, partitions), Some(_)) => {
            let exchange = RepartitionExec::try_new(rows, Partitioning::Hash(keys, *partitions))?;
            Arc::new(exchange.with_preserve_order())
        }
        _ => return Ok(None),
    };
    let alone = AggregateExec::try_new(
        AggregateMode::SinglePartitioned,
        first.group_expr().clone(),
        first.aggr_expr().to_vec(),
        first.filter_expr().to_vec(),
        Arc::clone(&together),
        first.input_schema(),
    )?;
    let is_alike = streams(&alone)
        && alone.properties().output_ordering() == last.properties().output_ordering()
        && alone.properties().output_partitioning().to_string()
            == last.properties().output_partitioning().to_string();
    Ok(is_alike.then_some(together))
}

impl Recogniser {
    pub(super) fn aggregate(self, node: &Plan, may_mix: bool) -> Result<Option<Found>> {
        let Some(last) = node.downcast_ref::<AggregateExec>() else {
            return Ok(None);
        };
        let repeatable_sums = self.repeatable_sums;
        let spec = |first, last, is_sorted| Arc::new(spec(first, last, is_sorted, repeatable_sums));
        let limit = last
            .limit_options()
            .filter(|limit| limit.descending().is_none() && last.aggr_expr().is_empty());
        let mut found = Found {
            operator: spec(last, last, streams(last)),
            node: Arc::clone(node),
            stock: Arc::clone(node),
            inputs: vec![Arc::clone(last.input())],
            scope: Scope::Partition,
            properties: Arc::clone(node.properties()),
            is_sorted: streams(last),
            stops_early: limit
                .filter(|_| !streams(last))
                .map(|_| "it is a DISTINCT under a LIMIT, which the CPU stops early"),
        };
        if may_mix
            && let Some(stages) = stages(node)
            && let Some(first) = stages[stages.len() - 1].downcast_ref::<AggregateExec>()
        {
            // Sorted stages stay apart, so that each streams, if the device has their states.
            let is_single = matches!(
                last.mode(),
                AggregateMode::Single | AggregateMode::SinglePartitioned
            );
            if streams(first)
                && streams(last)
                && spec(first, last, true).aggregation.can_stream(!is_single)
            {
                // A state holds a rounded sum, which would depend on how the rows are partitioned.
                if is_single
                    || !repeatable_sums
                    || !first.aggr_expr().iter().any(|call| sums_floats(call))
                {
                    return Ok(Some(found));
                }
                if let Some(input) = keys_together(first, last)? {
                    return Ok(Some(Found {
                        operator: spec(first, last, true),
                        inputs: vec![input],
                        ..found
                    }));
                }
            }
            // The device orders the rows of a call with ORDER BY itself.
            let is_sorted_for_calls = first
                .aggr_expr()
                .iter()
                .any(|call| !call.order_bys().is_empty());
            found = Found {
                operator: spec(first, last, false),
                inputs: vec![Arc::clone(if is_sorted_for_calls {
                    without_arranging(first.input())
                } else {
                    first.input()
                })],
                scope: Scope::Whole,
                properties: whole_properties(node, &[]),
                is_sorted: false,
                ..found
            };
        } else if *last.input_order_mode() == InputOrderMode::Linear {
            // Its other stages run in other tasks.
            if may_mix && self.extent != Extent::Query {
                (found.scope, found.properties) = (Scope::Whole, whole_properties(node, &[]));
            }
        } else if !streams(last) {
            // A stage that must keep an order, and cannot stream, has that order restored.
            let mut properties = PlanProperties::clone(node.properties());
            let mut equivalences = properties.eq_properties.clone();
            equivalences.clear_orderings();
            properties = properties.with_eq_properties(equivalences);
            found.properties = Arc::new(properties);
        }
        Ok(Some(found))
    }
}
