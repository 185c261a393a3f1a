//! For engines that cut a plan into stages and run them in other processes, as Ballista does.

use std::sync::Arc;

use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::prelude::SessionConfig;

use crate::planner::{CudaRule, Extent};
use crate::settings::CudaOptions;

/// Registers the `cuda.*` settings and nothing else, for a process that only passes them on, or
/// that hands them to [`stage_rule`].
pub fn with_settings(mut config: SessionConfig) -> SessionConfig {
    CudaOptions::register(config.options_mut());
    config
}

/// A rule that moves the aggregates and top-k of one planned stage to the GPU.
///
/// Each partition of the stage keeps its rows and their order, so a task may hold any of the
/// stage's partitions. Partial aggregates give DataFusion's own states, and Final ones take them.
/// All the plans from one rule share `cuda.memory_limit`.
pub fn stage_rule() -> Arc<dyn PhysicalOptimizerRule + Send + Sync> {
    Arc::new(CudaRule::new(Arc::default(), Extent::Stage))
}
