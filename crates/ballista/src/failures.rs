//! Fails a running query with a cause, for which Ballista's scheduler has no public call.

use std::sync::{Arc, OnceLock};

use ballista_scheduler::cluster::JobState;
use ballista_scheduler::scheduler_server::SchedulerServer;
use ballista_scheduler::state::execution_graph::ExecutionGraphBox;
use datafusion_proto::protobuf::{LogicalPlanNode, PhysicalPlanNode};
use tokio::sync::RwLockWriteGuard;

pub type Scheduler = SchedulerServer<LogicalPlanNode, PhysicalPlanNode>;

pub struct Failures {
    pub jobs: Arc<dyn JobState>,
    /// The scheduler is built from parts that hold this, so it comes later, but before any query.
    pub scheduler: OnceLock<Scheduler>,
}

impl Failures {
    pub async fn fail(&self, mut graph: RwLockWriteGuard<'_, ExecutionGraphBox>, cause: String) {
        let id = graph.job_id().clone();
        log::error!("Job {id} failed: {cause}");
        // This gives the client the cause. Cancelling ends the tasks, but names none.
        graph.fail_job(cause);
        let mut outcome = self.jobs.save_job(&id, &graph).await;
        drop(graph);
        if let Some(scheduler) = self.scheduler.get() {
            outcome = outcome.and(scheduler.cancel_job(id.clone()).await);
        }
        if let Err(error) = outcome {
            log::error!("Job {id} could not be ended: {error}");
        }
    }
}
