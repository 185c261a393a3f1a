//! Rewrites each task's stage on the executor, so the scheduler and the shuffle see only stock plans.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use ballista_core::JobId;
use ballista_core::client_pool::BallistaClientPool;
use ballista_core::execution_plans::{
    PartitionedBoundedWindowAggExec, RangeShuffleReaderExec, RuntimeStatsExec, ShuffleReaderExec,
    ShuffleWriterExec, SortShuffleWriterExec, compute_global_output_partition_ids,
};
use ballista_core::object_store::runtime_env_with_s3_support;
use ballista_core::serde::protobuf::{ShuffleWritePartition, TaskColumnStats};
use ballista_executor::execution_engine::{
    DefaultExecutionEngine, DefaultQueryStageExec, ExecutionEngine, QueryStageExecutor,
    ShuffleWriterVariant,
};
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::prelude::SessionConfig;
use datafusion_cuda::distributed::StageRewriter;

use crate::connections::Connections;
use crate::metrics::by_stock_node;
use crate::partitions::keeps_partitions;

pub type Plan = Arc<dyn ExecutionPlan>;

pub struct CudaEngine {
    rewriter: StageRewriter,
    /// The settings that no client can change.
    own_settings: Vec<(&'static str, String)>,
    connections: Arc<dyn BallistaClientPool>,
}

impl CudaEngine {
    pub fn new(own_settings: Vec<(&'static str, String)>, connections: Connections) -> Self {
        Self {
            rewriter: StageRewriter::default(),
            own_settings,
            connections: Arc::new(connections),
        }
    }

    /// What lies below the writer of `stage`, before and after rewriting, if that changes it.
    fn rewrite(
        &self,
        stage: &Plan,
        work_dir: &str,
        config: &SessionConfig,
    ) -> Result<Option<(Plan, Plan)>> {
        // Ballista's parallel windows collect state by walking a plan that they expect to be stock.
        let is_parallel_window = |node: &Plan| {
            Ok(node.is::<RuntimeStatsExec>()
                || node.is::<PartitionedBoundedWindowAggExec>()
                || node.is::<RangeShuffleReaderExec>())
        };
        let has_plain_writer =
            stage.is::<ShuffleWriterExec>() || stage.is::<SortShuffleWriterExec>();
        if !has_plain_writer || stage.exists(is_parallel_window)? {
            return Ok(None);
        }
        // A device node that is given a new child loses the stock plan that `auto` falls back on.
        let stock = Arc::clone(stage.children()[0]).transform_up(|node| {
            Ok(match node.downcast_ref::<ShuffleReaderExec>() {
                Some(reader) => {
                    let reader = reader.with_work_dir(work_dir.to_owned());
                    let reader = reader.with_client_pool(Arc::clone(&self.connections));
                    Transformed::yes(Arc::new(reader) as Plan)
                }
                None => Transformed::no(node),
            })
        })?;
        let mut options = config.options().as_ref().clone();
        for (key, value) in &self.own_settings {
            options.set(key, value)?;
        }
        // The task's own runtime is not at hand yet. This one finds the same stores.
        let runtime = runtime_env_with_s3_support(config)?;
        let (plan, keeps_partitions) = (Arc::clone(&stock.data), keeps_partitions(stage)?);
        let rewritten = self
            .rewriter
            .rewrite(plan, keeps_partitions, &options, runtime)?;
        Ok((!Arc::ptr_eq(&rewritten, &stock.data)).then_some((stock.data, rewritten)))
    }
}

impl ExecutionEngine for CudaEngine {
    fn create_query_stage_exec(
        &self,
        job: JobId,
        stage_id: usize,
        task: usize,
        partitions: Vec<usize>,
        stage: Plan,
        work_dir: &str,
        config: &SessionConfig,
    ) -> Result<Arc<dyn QueryStageExecutor>> {
        if let Some((stock, rewritten)) = self.rewrite(&stage, work_dir, config)? {
            let (job, input, folder) = (job.clone(), Arc::clone(&rewritten), work_dir.to_owned());
            let writer = match stage.downcast_ref::<SortShuffleWriterExec>() {
                Some(planned) => {
                    let hash = planned.shuffle_output_partitioning().clone();
                    let tuning = planned.config().clone();
                    let writer =
                        SortShuffleWriterExec::try_new(job, stage_id, input, folder, hash, tuning)?
                            .with_task_id(task)
                            .with_global_output_partition_ids(partitions.clone());
                    Some(ShuffleWriterVariant::Sort(writer))
                }
                None => {
                    let writer = ShuffleWriterExec::try_new(job, stage_id, input, folder)?
                        .with_task_id(task)
                        .with_global_output_partition_ids(partitions.clone());
                    // This writer numbers its files by the exchanges that it finds below it.
                    let plan: Plan = Arc::new(writer.clone());
                    (compute_global_output_partition_ids(&plan, &partitions) == partitions)
                        .then_some(ShuffleWriterVariant::Passthrough(writer))
                }
            };
            if let Some(writer) = writer {
                return Ok(Arc::new(CudaStage {
                    writer: DefaultQueryStageExec::new(writer),
                    stock,
                    rewritten,
                }));
            }
        }
        DefaultExecutionEngine::with_client_pool(Arc::clone(&self.connections))
            .create_query_stage_exec(job, stage_id, task, partitions, stage, work_dir, config)
    }
}

#[derive(Debug)]
struct CudaStage {
    writer: DefaultQueryStageExec,
    stock: Plan,
    rewritten: Plan,
}

impl fmt::Display for CudaStage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.writer.fmt(f)
    }
}

#[async_trait]
impl QueryStageExecutor for CudaStage {
    async fn execute_query_stage(
        &self,
        task: usize,
        context: Arc<TaskContext>,
    ) -> Result<Vec<ShuffleWritePartition>> {
        self.writer.execute_query_stage(task, context).await
    }

    fn collect_plan_metrics(&self) -> Vec<MetricsSet> {
        let mut metrics = self.writer.collect_plan_metrics();
        metrics.truncate(1);
        by_stock_node(&self.stock, &self.rewritten, &mut metrics);
        metrics
    }

    fn collect_column_stats(&self) -> Vec<TaskColumnStats> {
        self.writer.collect_column_stats()
    }
}
