//! Keeps on the CPU what stock DataFusion streams from sorted input, and the device would gather.
//!
//! Stock needs little memory for that, and stops reading when a limit above it has its rows.

use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::execution_plan::EmissionType;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::unnest::UnnestExec;
use datafusion::physical_plan::{ExecutionPlanProperties, InputOrderMode};

use super::needs::Needs;
use crate::pipeline::Plan;

/// How the rows of a stock node are read.
#[derive(Clone, Copy, Default)]
pub(super) struct Reading {
    pub needs: Needs,
    /// Whether a limit may have its rows before the node has given all.
    pub may_stop: bool,
}

/// Whether `node` gives rows before it has read all its input, where the device would gather them.
pub(super) fn streams(node: &Plan) -> bool {
    node.pipeline_behavior() != EmissionType::Final
        && !is_sorted_by_constants(node)
        && !(node.is::<FilterExec>() || node.is::<ProjectionExec>() || node.is::<UnnestExec>())
}

/// Whether `node` is an aggregate that DataFusion calls sorted, as a filter has left one value of some keys.
fn is_sorted_by_constants(node: &Plan) -> bool {
    node.downcast_ref::<AggregateExec>()
        .is_some_and(|aggregate| {
            *aggregate.input_order_mode() != InputOrderMode::Linear
                && aggregate
                    .input()
                    .equivalence_properties()
                    .output_ordering()
                    .is_none()
        })
}

fn reads_all(node: &Plan) -> bool {
    if let Some(sort) = node.downcast_ref::<SortExec>() {
        // A top-k stops early only if its input is sorted by its first key.
        let input = sort.input().equivalence_properties();
        let has_prefix = || {
            let common = input.extract_common_sort_prefix(sort.expr().clone());
            !common.is_ok_and(|(prefix, is_sorted)| prefix.is_empty() && !is_sorted)
        };
        return sort.input().output_ordering().is_none()
            || !has_prefix()
            || (sort.fetch().is_none() && !streams(node));
    }
    node.downcast_ref::<AggregateExec>()
        .is_some_and(|aggregate| {
            (*aggregate.input_order_mode() == InputOrderMode::Linear
                || is_sorted_by_constants(node))
                && aggregate.limit_options().is_none()
        })
}

impl Reading {
    /// How each child of `node` is read.
    pub fn of_children(self, node: &Plan) -> impl Iterator<Item = Self> {
        let limit = node.downcast_ref().and_then(AggregateExec::limit_options);
        let may_stop =
            (self.may_stop || node.fetch().is_some() || limit.is_some()) && !reads_all(node);
        let needs = self.needs.of_children(node).into_iter();
        needs.map(move |needs| Self { needs, may_stop })
    }
}
