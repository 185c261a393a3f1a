//! The leaf that reads a pinned table.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::config::ConfigOptions;
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, Statistics};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, Partitioning};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType, SchedulingType};
use datafusion::physical_plan::metrics::{
    BaselineMetrics, ExecutionPlanMetricsSet, MetricsSet, RecordOutput,
};
use datafusion::physical_plan::statistics::StatisticsArgs;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::future::BoxFuture;
use futures::{FutureExt, TryStreamExt};

use super::{DeviceNode, without_unwanted, write_parts};
use crate::codegen::{Expr, InputLayout};
use crate::column::DeviceBatch;
use crate::pipeline::{Effect, Gpu, Opened, Plan, Query, Rows, Wanted, list};

#[derive(Debug)]
pub(crate) struct CudaScanExec {
    /// Tells the scans of one query apart.
    pub id: usize,
    pub table: String,
    gpu: Gpu,
    batch: DeviceBatch,
    can_split: bool,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

impl CudaScanExec {
    pub fn new(
        id: usize,
        table: String,
        gpu: Gpu,
        schema: SchemaRef,
        batch: DeviceBatch,
        partitions: usize,
        can_split: bool,
    ) -> Self {
        let properties = PlanProperties::new(
            EquivalenceProperties::new(schema),
            Partitioning::UnknownPartitioning(partitions),
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        let properties = Arc::new(properties.with_scheduling_type(SchedulingType::Cooperative));
        Self {
            id,
            table,
            gpu,
            batch,
            can_split,
            properties,
            metrics: ExecutionPlanMetricsSet::new(),
        }
    }

    pub fn rows(&self) -> usize {
        self.batch.rows()
    }

    pub fn resident(&self) -> InputLayout {
        InputLayout::resident(self.batch.layouts(), Some(self.batch.rows()))
    }

    fn part(&self, partition: usize) -> DeviceBatch {
        let rows = self
            .batch
            .rows()
            .div_ceil(self.properties.partitioning.partition_count());
        self.batch.slice(partition.saturating_mul(rows), rows)
    }
}

impl DeviceNode for CudaScanExec {
    fn output_layout(&self) -> Option<InputLayout> {
        Some(self.resident())
    }

    fn effect(&self) -> Effect {
        Effect::None
    }

    fn open(
        &self,
        context: Arc<TaskContext>,
        wanted: Wanted,
    ) -> BoxFuture<'static, Result<Opened>> {
        BaselineMetrics::new(&self.metrics, 0).record_output(self.batch.rows());
        let opened = Opened::new(self.resident(), Rows::Resident(self.batch.clone()));
        let query = Query::new(
            self.gpu.clone(),
            context,
            self.metrics.clone(),
            self.schema(),
        );
        async move { without_unwanted(opened, &wanted, &query).await }.boxed()
    }
}

impl DisplayAs for CudaScanExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let columns = list(self.schema().fields().iter().map(|field| field.name()));
        let parts = [
            ("table", self.table.clone()),
            ("columns", columns),
            ("rows", self.batch.rows().to_string()),
        ];
        write_parts(self.name(), &parts, format, f)
    }
}

impl ExecutionPlan for CudaScanExec {
    fn name(&self) -> &str {
        "CudaScanExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        Vec::new()
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Expr) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, _: Vec<Plan>) -> Result<Plan> {
        Ok(self)
    }

    fn repartitioned(&self, partitions: usize, _: &ConfigOptions) -> Result<Option<Plan>> {
        let splits = self.can_split && partitions > self.properties.partitioning.partition_count();
        let split = || {
            Self::new(
                self.id,
                self.table.clone(),
                self.gpu.clone(),
                self.schema(),
                self.batch.clone(),
                partitions,
                true,
            )
        };
        Ok(splits.then(|| Arc::new(split()) as Plan))
    }

    fn statistics_from_inputs(
        &self,
        _: &[Arc<Statistics>],
        arguments: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        let rows = arguments
            .partition()
            .map_or(self.batch.rows(), |partition| self.part(partition).rows());
        let mut statistics =
            Statistics::new_unknown(&self.schema()).with_num_rows(Precision::Exact(rows));
        statistics.calculate_total_byte_size(&self.schema());
        Ok(Arc::new(statistics))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    /// Planning leaves a scan only under a device node, so this serves plans that were changed since.
    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let query = Query::new(
            self.gpu.clone(),
            context,
            self.metrics.clone(),
            self.schema(),
        );
        let baseline = BaselineMetrics::new(&self.metrics, partition);
        let batches = query.to_host(
            partition,
            &query.schema,
            Rows::Resident(self.part(partition)).into_stream(),
        );
        let batches = batches.map_ok(move |batch| batch.record_output(&baseline));
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            batches,
        )))
    }
}
