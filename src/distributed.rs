//! For engines that cut a plan into stages and run them in other processes, as Ballista does.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::SessionConfig;

use crate::planner::{CudaRule, Extent, HideConstants};
use crate::settings::CudaOptions;

/// Registers the `cuda.*` settings and nothing else, for a process that only passes them on, or
/// that hands them to [`stage_rule`].
pub fn with_settings(mut config: SessionConfig) -> SessionConfig {
    CudaOptions::default().register(config.options_mut());
    config
}

/// A rule that keeps DataFusion from taking a column for a constant after an outer join or a grouping set has added
/// nulls to it. Run it before DataFusion's own rules, and again on each stage that was deserialized.
pub fn padded_constants_rule() -> Arc<dyn PhysicalOptimizerRule + Send + Sync> {
    Arc::new(HideConstants)
}

/// A rule that moves what it can of one planned stage to the GPU.
///
/// Each partition of the stage keeps its rows and their order, so a task may hold any of the
/// stage's partitions. Partial aggregates give DataFusion's own states, and Final ones take them.
/// All the plans from one rule share `cuda.memory_limit`. A [`StageRewriter`] can move more.
pub fn stage_rule() -> Arc<dyn PhysicalOptimizerRule + Send + Sync> {
    Arc::new(StageRewriter::default().0)
}

/// As [`stage_rule`], for an engine that knows what reads a stage's rows.
///
/// Joins, sorts, windows, and Parquet scans with their filters take all of a task's partitions at once. So they move
/// only where no later node relies on which partition a row is in.
#[derive(Clone, Debug)]
pub struct StageRewriter(CudaRule);

impl Default for StageRewriter {
    fn default() -> Self {
        let keeps_partitions = true;
        Self(CudaRule::new(
            Arc::default(),
            Extent::Stage { keeps_partitions },
        ))
    }
}

impl StageRewriter {
    /// One task's `stage`, for the `runtime` that will run it. Unless it `keeps_partitions`, a row may come
    /// out of any of its partitions, of which there are as many as before, each in its declared order.
    pub fn rewrite(
        &self,
        stage: Arc<dyn ExecutionPlan>,
        keeps_partitions: bool,
        config: &ConfigOptions,
        runtime: Arc<RuntimeEnv>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let rule = self.0.for_stage(keeps_partitions, runtime);
        rule.optimize(stage, config)
    }
}
