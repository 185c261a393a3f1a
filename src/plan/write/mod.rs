//! Makes DataFusion's writes of files all or nothing.
//!
//! Its sinks finish their files when their input fails, so a part of the rows would replace a whole file.

#[cfg(feature = "parquet")]
mod parquet;
mod store;

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::datasource::sink::{DataSink, DataSinkExec};
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::OrderingRequirements;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, InputDistributionRequirements, PlanProperties,
};
use futures::TryStreamExt;

use self::store::Write;
use crate::codegen::Expr;
use crate::pipeline::Plan;
use crate::printed::type_name_of;

/// Other sinks may have a protocol of their own, which reads what it has written.
const FILE_SINKS: [&str; 4] = ["ArrowFileSink", "CsvSink", "JsonSink", "ParquetSink"];

/// Stands for a [`DataSinkExec`], also when it is downcast or serialized, but runs its sink in a [`Write`].
#[derive(Clone, Debug)]
struct WholeWrite {
    stock: DataSinkExec,
    /// Those of a sink of the plugin's own, if that ran.
    metrics: ExecutionPlanMetricsSet,
}

/// `plan`, whose write of files leaves none if it fails or is dropped.
pub(crate) fn with_whole_write(plan: Plan) -> Result<Plan> {
    let writes_files = |exec: &&DataSinkExec| FILE_SINKS.contains(&&*type_name_of(&exec.sink()));
    let whole = plan.transform_up(|node| {
        Ok(match node.downcast_ref().filter(writes_files) {
            Some(exec) => Transformed::yes(Arc::new(WholeWrite {
                stock: exec.clone(),
                metrics: ExecutionPlanMetricsSet::new(),
            }) as Plan),
            None => Transformed::no(node),
        })
    });
    whole.data()
}

impl WholeWrite {
    /// One that keeps up with the device, if that makes the rows.
    #[cfg(feature = "parquet")]
    fn faster_sink(&self, context: &TaskContext) -> Option<Box<dyn DataSink>> {
        let uses_device = self
            .stock
            .input()
            .exists(|node| Ok(node.is::<super::CudaExec>()))
            .ok()?;
        let sink = parquet::ParallelSink::of(&self.stock, context, &self.metrics);
        Some(Box::new(sink.filter(|_| uses_device)?))
    }

    #[cfg(not(feature = "parquet"))]
    fn faster_sink(&self, _: &TaskContext) -> Option<Box<dyn DataSink>> {
        None
    }
}

impl DisplayAs for WholeWrite {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        self.stock.fmt_as(format, f)
    }
}

impl ExecutionPlan for WholeWrite {
    fn name(&self) -> &str {
        self.stock.name()
    }

    fn downcast_delegate(&self) -> Option<&dyn ExecutionPlan> {
        Some(&self.stock)
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.stock.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        self.stock.children()
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        self.stock.benefits_from_input_partitioning()
    }

    fn input_distribution_requirements(&self) -> InputDistributionRequirements {
        self.stock.input_distribution_requirements()
    }

    fn required_input_ordering(&self) -> Vec<Option<OrderingRequirements>> {
        self.stock.required_input_ordering()
    }

    fn maintains_input_order(&self) -> Vec<bool> {
        self.stock.maintains_input_order()
    }

    fn apply_expressions(
        &self,
        f: &mut dyn FnMut(&Expr) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.stock.apply_expressions(f)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        with_whole_write(replace_children_if_necessary(
            Arc::new(self.stock.clone()),
            children,
        )?)
    }

    fn metrics(&self) -> Option<MetricsSet> {
        let own = self.metrics.clone_inner();
        own.iter()
            .next()
            .map_or_else(|| self.stock.metrics(), |_| Some(own.clone()))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let (input, order) = (
            Arc::clone(self.stock.input()),
            self.stock.sort_order().clone(),
        );
        DataSinkExec::new(input, Arc::new(self.clone()), order).execute(partition, context)
    }
}

#[async_trait]
impl DataSink for WholeWrite {
    fn schema(&self) -> &SchemaRef {
        self.stock.sink().schema()
    }

    async fn write_all(
        &self,
        rows: SendableRecordBatchStream,
        context: &Arc<TaskContext>,
    ) -> Result<u64> {
        let mut runtime = RuntimeEnv::clone(&context.runtime_env());
        let write = Write::new(runtime.object_store_registry);
        runtime.object_store_registry = write.stores();
        let context = Arc::new(TaskContext::new(
            context.task_id(),
            context.session_id(),
            context.session_config().clone(),
            context.scalar_functions().clone(),
            context.higher_order_functions().clone(),
            context.aggregate_functions().clone(),
            context.window_functions().clone(),
            Arc::new(runtime),
        ));
        let stop = write.stopper();
        let rows = RecordBatchStreamAdapter::new(rows.schema(), rows.inspect_err(move |_| stop()));
        let written = async {
            let faster = self.faster_sink(&context);
            let sink = faster.as_deref().unwrap_or(self.stock.sink());
            let count = sink.write_all(Box::pin(rows), &context).await?;
            let is_whole = write.finish().await?;
            is_whole
                .then_some(count)
                .ok_or_else(|| internal_datafusion_err!("a sink hid its input's error"))
        };
        let written = written.await;
        write.undo().await;
        written
    }
}
