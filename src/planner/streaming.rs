//! Keeps on the CPU what stock DataFusion streams from sorted input, and the device would gather.
//!
//! Stock needs little memory for that, and stops reading when a limit above it has its rows.

use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::execution_plan::EmissionType;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::{ExecutionPlanProperties, InputOrderMode};

use super::needs::Needs;
use crate::pipeline::Plan;

/// How the rows of a stock node are read.
#[derive(Clone, Copy, Default)]
pub(super) struct Reading {
    pub in_order: bool,
    /// Whether a limit may have its rows before the node has given all.
    pub may_stop: bool,
}

/// Whether `node` gives rows before it has read all its input.
pub(super) fn streams(node: &Plan) -> bool {
    node.pipeline_behavior() != EmissionType::Final
}

fn reads_all(node: &Plan) -> bool {
    if let Some(sort) = node.downcast_ref::<SortExec>() {
        return sort.input().output_ordering().is_none()
            || (sort.fetch().is_none() && !streams(node));
    }
    node.downcast_ref::<AggregateExec>()
        .is_some_and(|aggregate| {
            *aggregate.input_order_mode() == InputOrderMode::Linear
                && aggregate.limit_options().is_none()
        })
}

impl Reading {
    /// How `node` is read within the stock plan `root`, which must meet `needs`.
    pub fn of(node: &Plan, root: &Plan, needs: Needs) -> Self {
        let (mut reading, mut unvisited) = (Self::default(), vec![(root, needs, false)]);
        while let Some((parent, needs, may_stop)) = unvisited.pop() {
            if std::sync::Arc::ptr_eq(parent, node) {
                reading.in_order |= needs.order;
                reading.may_stop |= may_stop;
                continue;
            }
            let is_limit = parent.fetch().is_some()
                || parent
                    .downcast_ref::<AggregateExec>()
                    .is_some_and(|distinct| distinct.limit_options().is_some());
            let may_stop = (may_stop || is_limit) && !reads_all(parent);
            let children = parent.children().into_iter().zip(needs.of_children(parent));
            unvisited.extend(children.map(|(child, needs)| (child, needs, may_stop)));
        }
        reading
    }
}
