//! Fails the queries that Ballista's scheduler would leave waiting for ever.
//!
//! If the scheduler meets an error while it plans what follows a stage, it only logs it.

use std::time::Duration;

use ballista_scheduler::state::execution_graph::ExecutionGraphBox;
use ballista_scheduler::state::execution_stage::ExecutionStage;

use crate::failures::{Failures, Scheduler};

const INTERVAL: Duration = Duration::from_secs(1);

/// A stage ends under the same lock as its last task, unless an error comes between.
fn stalled_stage(graph: &ExecutionGraphBox) -> Option<usize> {
    graph.stages().values().find_map(|stage| match stage {
        ExecutionStage::Running(stage) if stage.is_successful() => Some(stage.stage_id),
        _ => None,
    })
}

pub async fn fail_stalled_queries(scheduler: &Scheduler, failures: &Failures) {
    loop {
        tokio::time::sleep(INTERVAL).await;
        for job in scheduler
            .state
            .task_manager
            .get_running_job_cache()
            .values()
        {
            let graph = job.execution_graph.write().await;
            if let Some(stage) = stalled_stage(&graph) {
                let cause = format!(
                    "Ballista could not plan what follows stage {stage}, and the scheduler's log says why. \
                     Try SET ballista.planner.adaptive.enabled = false"
                );
                failures.fail(graph, cause).await;
            }
        }
    }
}
