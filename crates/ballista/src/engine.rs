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
use datafusion_cuda::distributed::{StageRewriter, padded_constants_rule};

use crate::connections::Connections;
use crate::metrics::by_stock_node;
use crate::partitions::keeps_partitions;
use crate::text::compact_text;

pub type Plan = Arc<dyn ExecutionPlan>;

/// The settings of an executor that no client can change.
pub type Settings = Vec<(&'static str, String)>;

pub struct Engine {
    /// None with `--stock`.
    gpu: Option<(StageRewriter, Settings)>,
    connections: Arc<dyn BallistaClientPool>,
}

impl Engine {
    pub fn new(gpu: Option<Settings>, connections: Connections) -> Self {
        Self {
            gpu: gpu.map(|settings| (StageRewriter::default(), settings)),
            connections: Arc::new(connections),
        }
    }

    fn with_readers_bound(&self, plan: &Plan, work_dir: &str) -> Result<Plan> {
        let bound = Arc::clone(plan).transform_up(|node| {
            let (folder, pool) = (work_dir.to_owned(), Arc::clone(&self.connections));
            let reader: Plan = if let Some(reader) = node.downcast_ref::<ShuffleReaderExec>() {
                Arc::new(reader.with_work_dir(folder).with_client_pool(pool))
            } else if let Some(reader) = node.downcast_ref::<RangeShuffleReaderExec>() {
                Arc::new(reader.with_work_dir(folder).with_client_pool(pool))
            } else {
                return Ok(Transformed::no(node));
            };
            Ok(Transformed::yes(reader))
        })?;
        Ok(bound.data)
    }

    /// What lies below the writer of `stage`, before and after rewriting, unless Ballista must run it as planned.
    fn rewrite(
        &self,
        stage: &Plan,
        work_dir: &str,
        config: &SessionConfig,
    ) -> Result<Option<(Plan, Plan)>> {
        // Ballista's parallel windows collect state by walking a plan that they expect to be stock.
        let is_parallel_window = |node: &Plan| {
            Ok(node.is::<RuntimeStatsExec>() || node.is::<PartitionedBoundedWindowAggExec>())
        };
        let has_plain_writer =
            stage.is::<ShuffleWriterExec>() || stage.is::<SortShuffleWriterExec>();
        if !has_plain_writer || stage.exists(is_parallel_window)? {
            return Ok(None);
        }
        // A device node that is given a new child loses the stock plan that `auto` falls back on.
        let stock = self.with_readers_bound(stage.children()[0], work_dir)?;
        let merges = stock.exists(|node| Ok(node.is::<RangeShuffleReaderExec>()))?;
        let Some((rewriter, own_settings)) = self.gpu.as_ref().filter(|_| !merges) else {
            return Ok(Some((Arc::clone(&stock), stock)));
        };
        let mut options = config.options().as_ref().clone();
        for (key, value) in own_settings {
            options.set(key, value)?;
        }
        // The task's own runtime is not at hand yet. This one finds the same stores.
        let runtime = runtime_env_with_s3_support(config)?;
        let (plan, keeps_partitions) = (Arc::clone(&stock), keeps_partitions(stage)?);
        let rewritten = rewriter.rewrite(plan, keeps_partitions, &options, runtime)?;
        Ok(Some((stock, rewritten)))
    }
}

impl ExecutionEngine for Engine {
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
        let stage = padded_constants_rule().optimize(stage, config.options())?;
        let Some((stock, mut rewritten)) = self.rewrite(&stage, work_dir, config)? else {
            return DefaultExecutionEngine::with_client_pool(Arc::clone(&self.connections))
                .create_query_stage_exec(job, stage_id, task, partitions, stage, work_dir, config);
        };
        let writer = if let Some(planned) = stage.downcast_ref::<SortShuffleWriterExec>() {
            let (input, folder) = (Arc::clone(&rewritten), work_dir.to_owned());
            let hash = planned.shuffle_output_partitioning().clone();
            let tuning = planned.config().clone();
            let writer =
                SortShuffleWriterExec::try_new(job, stage_id, input, folder, hash, tuning)?;
            ShuffleWriterVariant::Sort(
                writer
                    .with_task_id(task)
                    .with_global_output_partition_ids(partitions),
            )
        } else {
            let writer_of = |input: &Plan| -> Result<ShuffleWriterExec> {
                let input = compact_text(Arc::clone(input))?;
                let writer =
                    ShuffleWriterExec::try_new(job.clone(), stage_id, input, work_dir.to_owned())?;
                Ok(writer
                    .with_task_id(task)
                    .with_global_output_partition_ids(partitions.clone()))
            };
            let mut writer = writer_of(&rewritten)?;
            // This writer numbers its files by the exchanges that it finds below it.
            let plan: Plan = Arc::new(writer.clone());
            if compute_global_output_partition_ids(&plan, &partitions) != partitions {
                (writer, rewritten) = (writer_of(&stock)?, Arc::clone(&stock));
            }
            ShuffleWriterVariant::Passthrough(writer)
        };
        Ok(Arc::new(Stage {
            writer: DefaultQueryStageExec::new(writer),
            stock,
            rewritten,
        }))
    }
}

#[derive(Debug)]
struct Stage {
    writer: DefaultQueryStageExec,
    stock: Plan,
    rewritten: Plan,
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.writer.fmt(f)
    }
}

#[async_trait]
impl QueryStageExecutor for Stage {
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
