//! The leaf that reads files, or a table in memory, through the cache.

use std::fmt;
use std::sync::{Arc, OnceLock};

use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, Partitioning};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType, SchedulingType};
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};

use super::run::SharedRows;
use super::streamed::{in_parts, pruned};
use super::{DeviceNode, counted, without_unwanted, write_parts};
use crate::codegen::{Expr, InputLayout};
use crate::operators::{Purpose, load_scan};
use crate::pipeline::{
    Effect, Gpu, Opened, Plan, Query, Rows, Wanted, in_parallel, is_store_error, list,
};
use crate::source::{Scan, execute};

/// A scan that a device node reads.
#[derive(Clone, Debug)]
pub(crate) struct ScanPlan {
    pub scan: Arc<Scan>,
    /// Whether all its rows are to be on the device at once, if they fit.
    pub is_resident: bool,
    /// Whether they take so much of the card's room that the operators above may lack some.
    pub is_large: bool,
    /// Whether the cache can hold them. If they are not resident, it gets those that dynamic filters leave.
    pub may_be_cached: bool,
}

#[derive(Debug)]
pub(crate) struct CudaReadExec {
    pub(super) reading: ScanPlan,
    gpu: Gpu,
    name: &'static str,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
    stock: OnceLock<Plan>,
}

impl ScanPlan {
    /// How its rows are expected to lie. That is sure only of those that are cached, or that stream.
    pub fn output_layout(&self) -> InputLayout {
        let (mut layout, statistics) = (
            InputLayout::on_host(&self.scan.schema),
            &self.scan.statistics,
        );
        if self.is_resident {
            for (layout, column) in layout.layouts.iter_mut().zip(&statistics.columns) {
                *layout = column.cached.clone().or(layout.take());
            }
            (layout.most_rows, layout.is_resident) = (Some(statistics.rows), true);
        }
        layout
    }

    async fn open(self, query: Query, wanted: &Wanted) -> Result<Opened> {
        let Scan { table, schema, .. } = &*self.scan;
        let streamed = |rows| Ok(Opened::new(InputLayout::on_host(schema), rows));
        let reader = match Arc::clone(table).open(query.clone()).await {
            Ok(reader) => reader,
            Err(error) if is_store_error(&error) => return Err(error),
            Err(error) => {
                log::debug!("DataFusion reads a scan: {error}");
                query.count("strategy_stock_scan", 1);
                let stock = table.stock()?;
                let partitions = 0..stock.properties().partitioning.partition_count();
                return streamed(Rows::on_host(
                    partitions.map(|partition| execute(&stock, partition, &query.context)),
                ));
            }
        };
        if self.is_resident
            && let Some(all) = load_scan(&query, &self.scan, &reader, Purpose::Whole).await?
        {
            let layout = InputLayout::resident(all.layouts(), Some(all.rows()));
            return Ok(Opened::new(layout, Rows::Resident(all)));
        }
        if self.is_resident || !self.may_be_cached {
            return streamed(in_parts(&self.scan, reader, query, wanted).await?);
        }
        let partitions = query.parallelism();
        let rows = SharedRows::new(
            pruned(Arc::clone(&self.scan), reader, query).boxed(),
            partitions,
        );
        let streams =
            (0..partitions).map(|partition| rows.clone().of_partition(partition, partitions));
        streamed(Rows::Streams(streams.collect()))
    }
}

impl CudaReadExec {
    /// A node with as many `partitions` as the stock scan.
    pub fn new(reading: ScanPlan, gpu: Gpu, partitions: usize) -> Self {
        let properties = PlanProperties::new(
            EquivalenceProperties::new(Arc::clone(&reading.scan.schema)),
            Partitioning::UnknownPartitioning(partitions),
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        Self {
            name: reading.scan.table.name(),
            reading,
            gpu,
            properties: Arc::new(properties.with_scheduling_type(SchedulingType::Cooperative)),
            metrics: ExecutionPlanMetricsSet::new(),
            stock: OnceLock::new(),
        }
    }
}

impl DeviceNode for CudaReadExec {
    fn output_layout(&self) -> Option<InputLayout> {
        Some(self.reading.output_layout())
    }

    fn is_cached(&self) -> bool {
        self.reading.is_resident && self.reading.scan.is_cached()
    }

    fn effect(&self) -> Effect {
        match self.is_cached() {
            true => Effect::None,
            false => Effect::Work,
        }
    }

    fn is_large(&self) -> bool {
        self.reading.is_large
    }

    fn open(
        &self,
        context: Arc<TaskContext>,
        wanted: Wanted,
    ) -> BoxFuture<'static, Result<Opened>> {
        let mut query = Query::new(
            self.gpu.clone(),
            context,
            self.metrics.clone(),
            self.schema(),
        );
        query.input_partitions = query.parallelism();
        let (reading, metrics) = (self.reading.clone(), self.metrics.clone());
        let open = async move {
            without_unwanted(reading.open(query.clone(), &wanted).await?, &wanted, &query).await
        };
        // It runs as a task, since other queries may wait for what it loads.
        in_parallel([open])
            .map_ok(move |mut opened| counted(opened.remove(0), metrics))
            .boxed()
    }
}

impl DisplayAs for CudaReadExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let mut parts = self.reading.scan.table.describe();
        parts.insert(
            0,
            (
                "columns",
                list(self.schema().fields().iter().map(|field| field.name())),
            ),
        );
        write_parts(self.name, &parts, format, f)
    }
}

impl ExecutionPlan for CudaReadExec {
    fn name(&self) -> &str {
        self.name
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        Vec::new()
    }

    fn apply_expressions(
        &self,
        f: &mut dyn FnMut(&Expr) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.reading
            .scan
            .table
            .predicate()
            .as_ref()
            .map_or(Ok(TreeNodeRecursion::Continue), f)
    }

    fn with_new_children(self: Arc<Self>, _: Vec<Plan>) -> Result<Plan> {
        Ok(self)
    }

    fn reset_state(self: Arc<Self>) -> Result<Plan> {
        Ok(Arc::new(Self::new(
            self.reading.clone(),
            self.gpu.clone(),
            self.properties.partitioning.partition_count(),
        )))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    /// Planning leaves it only under a device node, so this serves plans that were changed since.
    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let stock = self.reading.scan.table.stock()?;
        self.stock.get_or_init(|| stock).execute(partition, context)
    }
}
