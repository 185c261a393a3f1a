//! What the device's operators share as plan nodes.

use std::fmt;
use std::sync::{Arc, OnceLock};

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, internal_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{Distribution, LexOrdering, OrderingRequirements, Partitioning};
use datafusion::physical_plan::execution_plan::apply_expression_roots;
use datafusion::physical_plan::metrics::{
    BaselineMetrics, ExecutionPlanMetricsSet, MetricBuilder, MetricsSet, RecordOutput,
};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties,
    InputDistributionRequirements, PlanProperties,
};
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt};
use parking_lot::Mutex;

use super::arrange::serves;
use super::fallback::{Fallback, Restart};
use super::output::{Outlet, Output, SharedRun};
use super::task::Task;
use super::{Batches, Gpu, Plan, device_source, execute};
use crate::codegen::{Expr, Hoisted, Input, Lowered, Step};
use crate::column::upload_sources;
use crate::device::Device;

/// From so many rows on, all the programs that a node may need are compiled at once.
const PRELOAD_FROM_ROWS: usize = 1 << 20;

/// Which input rows make up one result.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Scope {
    /// Those of all partitions. The result is spread over the node's partitions in no known way.
    Whole,
    /// Those of the partition with the same number.
    Partition,
}

/// The rows at the bottom of a chain of nodes that hand over on the device.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Origin {
    pub is_pinned: bool,
    /// An estimate.
    pub rows: Option<usize>,
}

/// The work of a node, compiled for its input.
pub(crate) trait Operator: fmt::Debug + Send + Sync + Sized + 'static {
    const NAME: &'static str;
    type Spec: Clone + fmt::Debug + Send + Sync;

    fn new(spec: &Self::Spec, input: Input, is_on_device: bool) -> Lowered<Self>;

    /// What `EXPLAIN` shows.
    fn describe(spec: &Self::Spec) -> Vec<(&'static str, String)>;

    /// The expressions that it evaluates, each with the filter that guards it.
    fn expressions(spec: &Self::Spec) -> Vec<(Expr, Option<Expr>)>;

    /// Why the CPU does this work about as fast as it could copy the input, if it does.
    fn is_light(spec: &Self::Spec) -> Option<&'static str>;

    /// The spec for a plan that runs again.
    fn reset(spec: &Self::Spec) -> Self::Spec {
        spec.clone()
    }

    /// About the time that its kernels take to compile, beyond what any take.
    fn compile_seconds(&self) -> f64;

    /// The input columns that its kernels read.
    fn columns(&self) -> &[usize];

    /// The programs that it may need.
    fn sources(&self, device: Device) -> Vec<String>;

    /// The result of all the task's partitions.
    fn run(self: Arc<Self>, task: Task) -> BoxFuture<'static, Result<Output>>;

    /// The result of the task's one partition, as soon as parts of it are known.
    fn stream(self: Arc<Self>, task: Task) -> Batches {
        all_at_once(self, task)
    }
}

/// The result of the task's one partition, once all of it is known.
pub(super) fn all_at_once(operator: Arc<impl Operator>, task: Task) -> Batches {
    let outlet = task.outlet.clone();
    let batches = operator
        .run(task)
        .map_ok(move |output| outlet.part(&output, 0, 1));
    batches.try_flatten_stream().boxed()
}

/// A node's place in its plan.
#[derive(Clone, Debug)]
pub(crate) struct Frame {
    pub gpu: Gpu,
    pub scope: Scope,
    pub input: Plan,
    pub origin: Origin,
    /// The work that is fused in below the operator.
    pub steps: Vec<Step>,
    pub hoisted: Vec<Hoisted>,
    /// Whether a limit above may have its rows before the input ends.
    pub may_stop: bool,
    pub requirements: Requirements,
    /// Those that it has while its input meets the `requirements`.
    pub properties: Arc<PlanProperties>,
    pub fallback: Option<Fallback>,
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
    fn distribution(&self) -> Distribution {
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

impl Frame {
    /// The node's properties over its present input, which an optimizer may have spread anew.
    fn present_properties(&self) -> Arc<PlanProperties> {
        let given = self.input.output_partitioning();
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

pub(crate) struct CudaExec<O: Operator> {
    pub spec: O::Spec,
    pub frame: Frame,
    pub operator: Arc<O>,
    metrics: ExecutionPlanMetricsSet,
    properties: Arc<PlanProperties>,
    is_ready: OnceLock<bool>,
    /// The fallback's plan, once a partition has run it in the device's place.
    stand_in: Mutex<Option<Plan>>,
    run: SharedRun,
}

impl<O: Operator> CudaExec<O> {
    pub fn new(spec: O::Spec, frame: Frame) -> Lowered<Self> {
        let mut input = Input::on_host(frame.input.schema(), frame.steps.clone());
        input.hoisted = frame.hoisted.clone();
        let source = device_source(&frame.input).filter(|_| frame.scope == Scope::Whole);
        if let Some(source) = source {
            (input.layouts, input.most_rows) = (source.layouts(), source.most_rows());
        }
        let operator = Arc::new(O::new(&spec, input, source.is_some())?);
        Ok(Self::of(spec, frame, operator))
    }

    pub(super) fn of(spec: O::Spec, frame: Frame, operator: Arc<O>) -> Self {
        Self {
            properties: frame.present_properties(),
            stand_in: Mutex::default(),
            spec,
            frame,
            operator,
            metrics: ExecutionPlanMetricsSet::new(),
            is_ready: OnceLock::new(),
            run: SharedRun::default(),
        }
    }

    pub fn is_whole(&self) -> bool {
        self.frame.scope == Scope::Whole
    }

    pub(super) fn task(&self, partition: usize, context: Arc<TaskContext>) -> Task {
        Task {
            outlet: Outlet {
                gpu: self.frame.gpu.clone(),
                context,
                metrics: self.metrics.clone(),
                schema: self.schema(),
            },
            input: Arc::clone(&self.frame.input),
            steps: self.frame.steps.clone(),
            takes_device_input: self.is_whole(),
            may_stop: self.frame.may_stop,
            partitions: match self.frame.scope {
                Scope::Whole => 0..self.frame.input.output_partitioning().partition_count(),
                Scope::Partition => partition..partition + 1,
            },
        }
    }

    /// Gives the programs that the node, and those that feed it on the device, may need.
    pub(super) fn lister(&self) -> impl Fn(Device) -> Vec<String> + Send + use<O> {
        let (operator, input) = (Arc::clone(&self.operator), Arc::clone(&self.frame.input));
        let is_whole = self.is_whole();
        move |device| {
            let below = match device_source(&input).filter(|_| is_whole) {
                Some(source) => source.sources(device),
                None => upload_sources(&input.schema(), operator.columns()),
            };
            [below, operator.sources(device)].concat()
        }
    }

    fn run_whole(&self, task: Task) -> BoxFuture<'static, Result<Output>> {
        let is_large = self.frame.origin.rows >= Some(PRELOAD_FROM_ROWS);
        let (operator, lister) = (Arc::clone(&self.operator), self.lister());
        async move {
            if is_large {
                task.outlet.gpu.preload(lister).await?;
            }
            operator.run(task).await
        }
        .boxed()
    }

    /// The stock plan, if it is to run because the device is not ready.
    fn stand_in(&self) -> Result<Option<Plan>> {
        let Some(
            fallback @ Fallback {
                stands_in: Some(stands_in),
                ..
            },
        ) = &self.frame.fallback
        else {
            return Ok(None);
        };
        // A node that follows another's choice still prepares the device for its next run.
        let is_ready = *self
            .is_ready
            .get_or_init(|| self.frame.gpu.is_ready(self.lister()));
        let mut plan = self.stand_in.lock();
        if *stands_in.get_or_init(|| !is_ready) && plan.is_none() {
            *plan = Some(fallback.plan(&self.frame.input, &self.properties)?);
        }
        Ok(plan.clone())
    }

    /// `batches`, or the stock plan's rows if those lack memory from the start.
    fn or_again(&self, batches: Batches, restart: Restart, context: Arc<TaskContext>) -> Batches {
        let Some(fallback) = self.frame.fallback.clone() else {
            return batches;
        };
        let (input, properties) = (Arc::clone(&self.frame.input), Arc::clone(&self.properties));
        let metrics = self.metrics.clone();
        restart.guard(batches, Arc::clone(context.memory_pool()), move || {
            Ok(fallback.plan_again(&input, &properties)?.map(|plan| {
                MetricBuilder::new(&metrics)
                    .counter("strategy_stock", 0)
                    .add(1);
                execute(&plan, 0, &context)
            }))
        })
    }

    pub(super) fn baseline(&self, partition: usize) -> BaselineMetrics {
        BaselineMetrics::new(&self.metrics, partition)
    }
}

impl<O: Operator> fmt::Debug for CudaExec<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(O::NAME)
            .field("spec", &self.spec)
            .field("input", &self.frame.input)
            .finish()
    }
}

impl<O: Operator> DisplayAs for CudaExec<O> {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let mut parts = O::describe(&self.spec);
        if self.frame.scope == Scope::Partition {
            parts.push(("per_partition", "true".into()));
        }
        if !self.frame.steps.is_empty() {
            parts.push(("fused", list(&self.frame.steps)));
        }
        write_parts(O::NAME, &parts, format, f)
    }
}

/// Items in the form that plans show lists in.
pub(super) fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    format!(
        "[{}]",
        items
            .into_iter()
            .map(|item| item.to_string())
            .collect::<Vec<_>>()
            .join(", ")
    )
}

pub(super) fn write_parts(
    name: &str,
    parts: &[(&str, String)],
    format: DisplayFormatType,
    f: &mut fmt::Formatter,
) -> fmt::Result {
    let parts: Vec<String> = parts
        .iter()
        .map(|(key, value)| format!("{key}={value}"))
        .collect();
    match format {
        DisplayFormatType::TreeRender => write!(f, "{}", parts.join("\n")),
        DisplayFormatType::Default | DisplayFormatType::Verbose => {
            write!(f, "{name}: {}", parts.join(", "))
        }
    }
}

impl<O: Operator> ExecutionPlan for CudaExec<O> {
    fn name(&self) -> &str {
        O::NAME
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.frame.input]
    }

    fn input_distribution_requirements(&self) -> InputDistributionRequirements {
        InputDistributionRequirements::new(vec![self.frame.requirements.distribution()])
    }

    fn required_input_ordering(&self) -> Vec<Option<OrderingRequirements>> {
        vec![self.frame.requirements.order.clone().map(Into::into)]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn apply_expressions(
        &self,
        f: &mut dyn FnMut(&Expr) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        let own = O::expressions(&self.spec);
        let fused = self.frame.steps.iter().flat_map(Step::computations);
        apply_expression_roots(fused.chain(own.iter().map(|own| &own.0)), f)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        let Ok([input]) = <[Plan; 1]>::try_from(children) else {
            return internal_err!("{} takes one child", O::NAME);
        };
        let mut frame = self.frame.clone();
        if !Arc::ptr_eq(&input, &frame.input) {
            (frame.input, frame.fallback) = (input, frame.fallback.map(Fallback::outdated));
        }
        Ok(Arc::new(Self::new(self.spec.clone(), frame)?))
    }

    fn reset_state(self: Arc<Self>) -> Result<Plan> {
        let mut frame = self.frame.clone();
        frame.fallback = frame.fallback.map(Fallback::outdated);
        Ok(Arc::new(Self::new(O::reset(&self.spec), frame)?))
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
                O::NAME
            );
        }
        if let Some(stock) = self.stand_in()? {
            MetricBuilder::new(&self.metrics)
                .counter("strategy_stock", partition)
                .add(1);
            return stock.execute(partition, context);
        }
        let task = self.task(partition, Arc::clone(&context));
        let batches = match self.frame.scope {
            Scope::Whole => {
                let outlet = task.outlet.clone();
                let (output, restart) = self
                    .run
                    .claim(partition, partitions, || self.run_whole(task));
                let part = output.map_ok(move |output| outlet.part(&output, partition, partitions));
                self.or_again(part.try_flatten_stream().boxed(), restart, context)
            }
            Scope::Partition => {
                let batches = Arc::clone(&self.operator).stream(task);
                // Of several partitions, a second run might give one other rows.
                match partitions {
                    1 => self.or_again(batches, Restart::default(), context),
                    _ => batches,
                }
            }
        };
        let baseline = self.baseline(partition);
        let batches = batches.map_ok(move |batch| batch.record_output(&baseline));
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            batches,
        )))
    }
}
