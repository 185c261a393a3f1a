//! The node that runs a pipeline.

use std::fmt;
use std::sync::Arc;

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, internal_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::OrderingRequirements;
use datafusion::physical_plan::execution_plan::apply_expression_roots;
use datafusion::physical_plan::metrics::{
    BaselineMetrics, ExecutionPlanMetricsSet, MetricsSet, RecordOutput,
};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties,
    InputDistributionRequirements, PlanProperties,
};
use futures::future::{self, BoxFuture};
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt};

use super::run::{Claims, Guard, Inputs, SharedRows};
use super::{DeviceNode, Position, Scope, counted, device_input, write_parts};
use crate::codegen::{Expr, Input, InputLayout, Step};
use crate::column::Dictionaries;
use crate::pipeline::{
    Effect, Opened, Opening, Pipeline, Plan, Query, Twins, Wanted, WantedKeys, list,
};
use crate::source::{Prefilter, open_on_host};

pub(crate) struct CudaExec {
    /// Bound to the layouts that the input is expected to have.
    pipeline: Pipeline,
    position: Position,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
    dictionaries: Arc<Dictionaries>,
    guards: Claims<Arc<Guard>>,
    shared_rows: Claims<SharedRows>,
}

impl CudaExec {
    pub fn new(pipeline: Pipeline, position: Position) -> Self {
        Self {
            properties: position.present_properties(),
            pipeline,
            position,
            metrics: ExecutionPlanMetricsSet::new(),
            dictionaries: Arc::default(),
            guards: Claims::default(),
            shared_rows: Claims::default(),
        }
    }

    pub fn is_whole(&self) -> bool {
        self.position.scope == Scope::Whole
    }

    /// A node for another run, over new `inputs` that lie as its own do. `renew` replaces what it shares with other nodes.
    pub(super) fn renewed(&self, inputs: Vec<Plan>, renew: impl FnOnce(&mut Position)) -> Self {
        let mut position = self.position.clone();
        (position.inputs, position.fallback) = (inputs, position.fallback.outdated());
        renew(&mut position);
        Self::new(self.pipeline.clone(), position)
    }

    pub fn twins(&self) -> Option<&Arc<Twins>> {
        self.position.twins.as_ref()
    }

    /// See [`crate::pipeline::DeviceOperator::fetch`].
    pub fn own_fetch(&self) -> Option<usize> {
        self.pipeline.operator.fetch()
    }

    /// A run for `partition`, or for all if the node takes its input whole.
    fn query(&self, partition: usize, context: Arc<TaskContext>) -> Query {
        let Position {
            gpu,
            inputs,
            may_stop,
            ..
        } = &self.position;
        let partitions = inputs
            .iter()
            .map(|input| input.output_partitioning().partition_count());
        Query {
            partition: (!self.is_whole()).then_some(partition),
            input_partitions: partitions.max().unwrap_or(1),
            is_eager: *may_stop
                || inputs
                    .iter()
                    .any(|input| input.boundedness().is_unbounded()),
            is_limited: self.position.is_limited,
            dictionaries: Arc::clone(&self.dictionaries),
            ..Query::new(gpu.clone(), context, self.metrics.clone(), self.schema())
        }
    }

    /// `wanted` are keys among the node's own columns.
    fn start(&self, query: Query, wanted: Vec<WantedKeys>) -> BoxFuture<'static, Result<Opened>> {
        let Position { inputs, scope, .. } = &self.position;
        let (pipeline, inputs, scope) = (self.pipeline.clone(), inputs.clone(), *scope);
        let (twins, may_fuse) = (
            self.position.twins.clone(),
            pipeline.operator.fuses() && !query.is_eager,
        );
        async move {
            let open = |(index, input)| {
                let Some(node) = device_input(input, scope) else {
                    let opened = open_on_host(input, &query, &pipeline, index);
                    return Opening {
                        open: Box::new(|_| future::ok(opened).boxed()),
                        effect: Effect::None,
                        is_large: false,
                    };
                };
                let (input, context) = (Plan::clone(input), Arc::clone(&query.context));
                let mut keys = Vec::from_iter(
                    wanted
                        .iter()
                        .filter_map(|keys| passed_on(keys, &pipeline, index)),
                );
                let Input { schema, steps, .. } = &pipeline.inputs[index];
                // Rows of a large scan may come from the host.
                let prefilter = node
                    .is_large()
                    .then(|| Prefilter::new(steps, schema, pipeline.bound.columns(index)))
                    .flatten();
                let steps = steps.clone();
                let open = move |own: Option<WantedKeys>| {
                    async move {
                        keys.extend(own);
                        let keys = keys.iter().filter_map(|keys| {
                            keys.below(|column| Step::source_of(&steps, column))
                        });
                        let node = device_input(&input, scope).expect("it is a device node");
                        let keys = keys.collect();
                        let mut opened = node
                            .open(
                                context,
                                Wanted {
                                    steps,
                                    keys,
                                    may_fuse,
                                },
                            )
                            .await?;
                        if let Some(mut prefilter) = prefilter {
                            opened.rows = opened
                                .rows
                                .filtered_on_host(move |rows| prefilter.apply(rows));
                        }
                        Ok(opened)
                    }
                    .boxed()
                };
                Opening {
                    open: Box::new(open),
                    effect: node.effect(),
                    is_large: node.is_large(),
                }
            };
            let openings = Vec::from_iter(inputs.iter().enumerate().map(open));
            drop(wanted);
            pipeline.run(query, openings, twins).await
        }
        .boxed()
    }
}

/// `keys` of the columns of `pipeline`, as keys of those of its `input`, if that has them all.
fn passed_on(keys: &WantedKeys, pipeline: &Pipeline, input: usize) -> Option<WantedKeys> {
    let mut is_held = keys.is_held;
    let keys = keys.below(|column| {
        let (source, column, holds) = pipeline.operator.source_of(column)?;
        is_held |= holds;
        (source == input).then_some(column)
    })?;
    Some(WantedKeys { is_held, ..keys })
}

impl DeviceNode for CudaExec {
    fn output_layout(&self) -> Option<InputLayout> {
        self.pipeline
            .bound
            .output_layout()
            .filter(|_| self.is_whole())
    }

    fn is_cached(&self) -> bool {
        let is_cached =
            |input| device_input(input, self.position.scope).is_some_and(DeviceNode::is_cached);
        self.position.inputs.iter().all(is_cached)
    }

    fn effect(&self) -> Effect {
        let inputs = self.position.inputs.iter();
        let effects = inputs.map(|input| {
            device_input(input, self.position.scope).map_or(Effect::Reads, DeviceNode::effect)
        });
        effects.fold(Effect::Brief, Effect::max)
    }

    fn is_large(&self) -> bool {
        let is_large =
            |input| device_input(input, self.position.scope).is_some_and(DeviceNode::is_large);
        self.position.inputs.iter().any(is_large)
    }

    fn open(
        &self,
        context: Arc<TaskContext>,
        wanted: Wanted,
    ) -> BoxFuture<'static, Result<Opened>> {
        let metrics = self.metrics.clone();
        self.start(
            Query {
                feeds_device: true,
                may_fuse: wanted.may_fuse,
                next_step: wanted.steps.into_iter().next(),
                ..self.query(0, context)
            },
            wanted.keys,
        )
        .map_ok(move |opened| counted(opened, metrics))
        .boxed()
    }
}

impl fmt::Debug for CudaExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(self.name())
            .field("operator", &self.pipeline.operator)
            .field("inputs", &self.position.inputs)
            .finish()
    }
}

impl DisplayAs for CudaExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let (mut parts, inputs) = (self.pipeline.operator.describe(), &self.pipeline.inputs);
        if !self.is_whole() {
            parts.push(("per_partition", "true".into()));
        }
        let steps = inputs.iter().map(|input| list(&input.steps));
        if inputs.iter().any(|input| !input.steps.is_empty()) {
            // There is a list for each input.
            parts.push(("fused", Vec::from_iter(steps).join(" ")));
        }
        write_parts(self.name(), &parts, format, f)
    }
}

impl ExecutionPlan for CudaExec {
    fn name(&self) -> &str {
        self.pipeline.operator.names().0
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        self.position.inputs.iter().collect()
    }

    fn input_distribution_requirements(&self) -> InputDistributionRequirements {
        InputDistributionRequirements::new(vec![
            self.position.requirements.distribution();
            self.position.inputs.len()
        ])
    }

    fn required_input_ordering(&self) -> Vec<Option<OrderingRequirements>> {
        vec![self.position.requirements.order.clone().map(Into::into); self.position.inputs.len()]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false; self.position.inputs.len()]
    }

    fn apply_expressions(
        &self,
        f: &mut dyn FnMut(&Expr) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        apply_expression_roots(&self.pipeline.expressions(), f)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        let mut position = self.position.clone();
        if children.len() != position.inputs.len() {
            return internal_err!("{} takes {} children", self.name(), position.inputs.len());
        }
        let layout = |input: &Plan| {
            let layout = device_input(input, position.scope).and_then(DeviceNode::output_layout);
            layout.unwrap_or_else(|| InputLayout::on_host(&input.schema()))
        };
        let pipeline = self.pipeline.over(children.iter().map(layout).collect())?;
        if !children
            .iter()
            .zip(&position.inputs)
            .all(|(new, old)| Arc::ptr_eq(new, old))
        {
            (position.inputs, position.fallback) = (children, position.fallback.outdated());
        }
        Ok(Arc::new(Self::new(pipeline, position)))
    }

    fn reset_state(self: Arc<Self>) -> Result<Plan> {
        let (mut pipeline, mut position) = (self.pipeline.clone(), self.position.clone());
        if let Some(operator) = pipeline.operator.reset() {
            pipeline = Pipeline::bind(operator, pipeline.inputs)?;
        }
        position.fallback = position.fallback.outdated();
        Ok(Arc::new(Self::new(pipeline, position)))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let partitions = self.properties.partitioning.partition_count();
        if partition >= partitions {
            return internal_err!(
                "{} has {partitions} partitions, and was asked for number {partition}",
                self.name()
            );
        }
        let guard = self.guards.claim(partition, partitions, || {
            let (position, properties) = (self.position.clone(), Arc::clone(&self.properties));
            Guard::new(
                position,
                properties,
                self.metrics.clone(),
                Arc::clone(&context),
                Inputs {
                    are_cached: self.is_cached(),
                    are_own: self.effect() < Effect::Reads,
                },
            )
        });
        let query = self.query(partition, context);
        let (rows, index) = if self.is_whole() {
            let start = || {
                let rows = self
                    .start(query.clone(), Vec::new())
                    .map_ok(|opened| opened.rows);
                SharedRows::new(rows.boxed(), partitions)
            };
            let rows = self.shared_rows.claim(partition, partitions, start);
            (rows.of_partition(partition, partitions), partition)
        } else {
            let rows = self
                .start(query.clone(), Vec::new())
                .map_ok(|opened| opened.rows.into_stream());
            (rows.try_flatten_stream().boxed(), 0)
        };
        let rows = match partitions {
            1 => query.all_to_host(rows),
            _ => query.to_host(index, &query.schema, rows),
        };
        let batches = guard.rows(partition, rows);
        let baseline = BaselineMetrics::new(&self.metrics, partition);
        let batches = batches.map_ok(move |batch| batch.record_output(&baseline));
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            batches,
        )))
    }
}
