//! What a device node has from the plan around it, and what it asks of that plan.

use std::sync::Arc;

use datafusion::physical_expr::{Distribution, LexOrdering, Partitioning};
use datafusion::physical_plan::{ExecutionPlanProperties, PlanProperties};

use super::Fallback;
use super::arrange::serves;
use crate::pipeline::{Gpu, Plan, Twins};

/// Which input rows make up one result.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Scope {
    /// Those of all partitions. The result is spread over the node's partitions in no known way.
    Whole,
    /// Those of the partition with the same number.
    Partition,
}

/// A node's place in its plan.
#[derive(Clone, Debug)]
pub(crate) struct Position {
    pub gpu: Gpu,
    pub scope: Scope,
    pub inputs: Vec<Plan>,
    /// Whether a limit above may have its rows before the input ends.
    pub may_stop: bool,
    /// Whether it may have them before the node has given all.
    pub is_limited: bool,
    pub requirements: Requirements,
    /// Those that it has while its input meets the `requirements`.
    pub properties: Arc<PlanProperties>,
    pub fallback: Fallback,
    pub twins: Option<Arc<Twins>>,
}

/// What a node that works partition by partition relies on.
#[derive(Clone, Debug)]
pub(crate) struct Requirements {
    /// That of the input, when the node was planned.
    pub partitioning: Partitioning,
    /// Whether a group must lie in one partition.
    pub has_whole_groups: bool,
    pub order: Option<LexOrdering>,
}

impl Requirements {
    pub(super) fn distribution(&self) -> Distribution {
        match &self.partitioning {
            _ if !self.has_whole_groups => Distribution::UnspecifiedDistribution,
            one if one.partition_count() == 1 => Distribution::SinglePartition,
            Partitioning::Hash(keys, _) => Distribution::KeyPartitioned(keys.clone()),
            Partitioning::Range(ranges) => Distribution::KeyPartitioned(
                ranges
                    .ordering()
                    .iter()
                    .map(|key| Arc::clone(&key.expr))
                    .collect(),
            ),
            // The leaves of a stage need not declare the partitioning that they have.
            _ => Distribution::UnspecifiedDistribution,
        }
    }
}

impl Position {
    /// The node's properties over its present input, which an optimizer may have spread anew.
    pub(super) fn present_properties(&self) -> Arc<PlanProperties> {
        let given = self.inputs[0].output_partitioning();
        if self.scope == Scope::Whole || serves(given, &self.requirements.partitioning) {
            return Arc::clone(&self.properties);
        }
        let mut equivalences = self.properties.eq_properties.clone();
        equivalences.clear_per_partition_constants();
        let properties = PlanProperties::clone(&self.properties).with_eq_properties(equivalences);
        Arc::new(
            properties
                .with_partitioning(Partitioning::UnknownPartitioning(given.partition_count())),
        )
    }
}
