//! Makes DataFusion's writes of files all or nothing.
//!
//! Its sinks finish their files when their input fails, so a part of the rows would replace a whole file.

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
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, InputDistributionRequirements, PlanProperties,
};
use futures::TryStreamExt;

use self::store::Write;
use crate::codegen::{Expr, type_name_of};
use crate::pipeline::Plan;

/// Other sinks may have a protocol of their own, which reads what it has written.
const FILE_SINKS: [&str; 4] = ["ArrowFileSink", "CsvSink", "JsonSink", "ParquetSink"];

/// Stands for a [`DataSinkExec`], also when it is downcast or serialized, but runs its sink in a [`Write`].
#[derive(Clone, Debug)]
struct WholeWrite(DataSinkExec);

/// `plan`, whose write of files leaves none if it fails or is dropped.
pub(crate) fn with_whole_write(plan: Plan) -> Result<Plan> {
    let writes_files = |exec: &&DataSinkExec| FILE_SINKS.contains(&&*type_name_of(&exec.sink()));
    let whole = plan.transform_up(|node| {
        Ok(match node.downcast_ref().filter(writes_files) {
            Some(exec) => Transformed::yes(Arc::new(WholeWrite(exec.clone())) as Plan),
            None => Transformed::no(node),
        })
    });
    whole.data()
}

impl DisplayAs for WholeWrite {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt_as(format, f)
    }
}

impl ExecutionPlan for WholeWrite {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn downcast_delegate(&self) -> Option<&dyn ExecutionPlan> {
        Some(&self.0)
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.0.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        self.0.children()
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        self.0.benefits_from_input_partitioning()
    }

    fn input_distribution_requirements(&self) -> InputDistributionRequirements {
        self.0.input_distribution_requirements()
    }

    fn required_input_ordering(&self) -> Vec<Option<OrderingRequirements>> {
        self.0.required_input_ordering()
    }

    fn maintains_input_order(&self) -> Vec<bool> {
        self.0.maintains_input_order()
    }

    fn apply_expressions(
        &self,
        f: &mut dyn FnMut(&Expr) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.0.apply_expressions(f)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        with_whole_write(replace_children_if_necessary(
            Arc::new(self.0.clone()),
            children,
        )?)
    }

    fn metrics(&self) -> Option<MetricsSet> {
        self.0.metrics()
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let (input, order) = (Arc::clone(self.0.input()), self.0.sort_order().clone());
        DataSinkExec::new(input, Arc::new(self.clone()), order).execute(partition, context)
    }
}

#[async_trait]
impl DataSink for WholeWrite {
    fn schema(&self) -> &SchemaRef {
        self.0.sink().schema()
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
            let count = self.0.sink().write_all(Box::pin(rows), &context).await?;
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
