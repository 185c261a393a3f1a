//! The node that runs a pipeline.

use std::fmt;
use std::sync::{Arc, OnceLock};

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, internal_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::OrderingRequirements;
use datafusion::physical_plan::execution_plan::apply_expression_roots;
use datafusion::physical_plan::metrics::{
    BaselineMetrics, ExecutionPlanMetricsSet, MetricBuilder, MetricsSet, RecordOutput,
};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties,
    InputDistributionRequirements, PlanProperties,
};
use futures::future::{self, BoxFuture};
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt, stream};
use parking_lot::Mutex;

use super::fallback::{Fallback, Restart, StandIn};
use super::readiness::{Loaded, Subtree};
use super::shared_run::SharedRun;
use super::{DeviceNode, Position, Scope, counted, device_input, write_parts};
use crate::codegen::{Expr, Step, Supply};

use crate::device::{Device, StandingIn, Urgency};
use crate::pipeline::{HostStream, Opened, Pipeline, Plan, Query, list};
use crate::source::{execute, open_on_host};

pub(crate) struct CudaExec {
    /// Bound to the layouts that the input is expected to have.
    pipeline: Pipeline,
    position: Position,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
    is_ready: OnceLock<bool>,
    /// The fallback's plan, once a partition has run it in the device's place.
    stand_in: Mutex<Option<Plan>>,
    run: SharedRun,
}

impl CudaExec {
    pub fn new(pipeline: Pipeline, position: Position) -> Self {
        Self {
            properties: position.present_properties(),
            pipeline,
            position,
            metrics: ExecutionPlanMetricsSet::new(),
            is_ready: OnceLock::new(),
            stand_in: Mutex::default(),
            run: SharedRun::default(),
        }
    }

    pub fn is_whole(&self) -> bool {
        self.position.scope == Scope::Whole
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
            ..Query::new(gpu.clone(), context, self.metrics.clone(), self.schema())
        }
    }

    fn subtree(&self) -> Subtree {
        Subtree {
            pipeline: self.pipeline.clone(),
            inputs: self.position.inputs.clone(),
            scope: self.position.scope,
        }
    }

    fn start(&self, query: Query) -> BoxFuture<'static, Result<Opened>> {
        let (subtree, preloads) = (
            self.subtree(),
            self.position.is_large && self.is_whole() && !query.feeds_device,
        );
        async move {
            let _loaded = match preloads {
                true => Some(subtree.preload(&query.gpu, &query.context).await?),
                false => None,
            };
            let Subtree {
                pipeline,
                inputs,
                scope,
            } = subtree;
            let open = |(index, input)| match device_input(input, scope) {
                Some(node) => node.open(Arc::clone(&query.context)),
                None => future::ok(open_on_host(input, &query, &pipeline, index)).boxed(),
            };
            let openings = Vec::from_iter(inputs.iter().enumerate().map(open));
            pipeline
                .run(query, future::try_join_all(openings).await?)
                .await
        }
        .boxed()
    }

    /// The stock plan, if it is to run because the device is not ready.
    fn stand_in(&self, context: &Arc<TaskContext>) -> Result<Option<Plan>> {
        let Some(
            fallback @ Fallback {
                stands_in: Some(StandIn { runs, gain }),
                ..
            },
        ) = &self.position.fallback
        else {
            return Ok(None);
        };
        // A node that follows another's choice still prepares the device for its next run.
        let is_ready = *self.is_ready.get_or_init(|| {
            self.subtree()
                .is_worth_running(&self.position.gpu, context, *gain)
        });
        let mut plan = self.stand_in.lock();
        if *runs.get_or_init(|| !is_ready) && plan.is_none() {
            *plan = Some(fallback.plan(&self.position.inputs, &self.properties)?);
        }
        Ok(plan.clone())
    }

    /// `batches`, or the stock plan's rows if those lack memory from the start.
    fn or_again(
        &self,
        batches: HostStream,
        restart: Option<Restart>,
        context: Arc<TaskContext>,
    ) -> HostStream {
        let (Some(fallback), Some(restart)) = (self.position.fallback.clone(), restart) else {
            return batches;
        };
        let (inputs, properties) = (self.position.inputs.clone(), Arc::clone(&self.properties));
        let metrics = self.metrics.clone();
        restart.guard(batches, Arc::clone(context.memory_pool()), move || {
            Ok(fallback.plan_again(&inputs, &properties)?.map(|plan| {
                MetricBuilder::new(&metrics)
                    .counter("strategy_stock", 0)
                    .add(1);
                execute(&plan, 0, &context)
            }))
        })
    }
}

impl DeviceNode for CudaExec {
    fn supply(&self) -> Option<Supply> {
        self.pipeline.bound.supply().filter(|_| self.is_whole())
    }

    fn programs(&self, device: Device) -> Vec<String> {
        self.subtree().programs(device)
    }

    fn is_settled(&self) -> bool {
        self.subtree().is_settled()
    }

    fn is_cached(&self) -> bool {
        self.subtree().is_cached()
    }

    fn load(
        &self,
        context: &Arc<TaskContext>,
        device: Device,
        urgency: Urgency,
    ) -> BoxFuture<'static, Result<Loaded>> {
        self.subtree().load(context, device, urgency)
    }

    fn open(&self, context: Arc<TaskContext>) -> BoxFuture<'static, Result<Opened>> {
        let rows = BaselineMetrics::new(&self.metrics, 0).output_rows().clone();
        self.start(Query {
            feeds_device: true,
            ..self.query(0, context)
        })
        .map_ok(move |opened| counted(opened, rows))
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
        let own = self.pipeline.operator.expressions();
        let fused = self
            .pipeline
            .inputs
            .iter()
            .flat_map(|input| &input.steps)
            .flat_map(Step::computations);
        apply_expression_roots(fused.chain(own.iter().map(|own| &own.0)), f)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        let mut position = self.position.clone();
        if children.len() != position.inputs.len() {
            return internal_err!("{} takes {} children", self.name(), position.inputs.len());
        }
        let supply = |input: &Plan| {
            let supply = device_input(input, position.scope).and_then(DeviceNode::supply);
            supply.unwrap_or_else(|| Supply::on_host(&input.schema()))
        };
        let pipeline = self.pipeline.over(children.iter().map(supply).collect())?;
        if !children
            .iter()
            .zip(&position.inputs)
            .all(|(new, old)| Arc::ptr_eq(new, old))
        {
            (position.inputs, position.fallback) =
                (children, position.fallback.map(Fallback::outdated));
        }
        Ok(Arc::new(Self::new(pipeline, position)))
    }

    fn reset_state(self: Arc<Self>) -> Result<Plan> {
        let (mut pipeline, mut position) = (self.pipeline.clone(), self.position.clone());
        if let Some(operator) = pipeline.operator.reset() {
            pipeline = Pipeline::bind(operator, pipeline.inputs)?;
        }
        position.fallback = position.fallback.map(Fallback::outdated);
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
        let standing_in = StandingIn::start();
        if let Some(stock) = self.stand_in(&context)? {
            MetricBuilder::new(&self.metrics)
                .counter("strategy_stock", partition)
                .add(1);
            let batches = stock.execute(partition, context)?;
            let schema = batches.schema();
            let end =
                stream::once(async move { drop(standing_in) }).filter_map(|()| async { None });
            return Ok(Box::pin(RecordBatchStreamAdapter::new(
                schema,
                batches.chain(end),
            )));
        }
        drop(standing_in);
        let query = self.query(partition, Arc::clone(&context));
        let (rows, restart) = if self.is_whole() {
            let (rows, restart) = self
                .run
                .claim(partition, partitions, || self.start(query.clone()));
            (rows, Some(restart))
        } else {
            let rows = self
                .start(query.clone())
                .map_ok(|opened| opened.rows.into_stream());
            // Of several partitions, a second run might give one other rows.
            (
                rows.try_flatten_stream().boxed(),
                (partitions == 1).then(Restart::default),
            )
        };
        let index = if self.is_whole() { partition } else { 0 };
        let batches = self.or_again(query.to_host(index, &query.schema, rows), restart, context);
        let baseline = BaselineMetrics::new(&self.metrics, partition);
        let batches = batches.map_ok(move |batch| batch.record_output(&baseline));
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            batches,
        )))
    }
}
