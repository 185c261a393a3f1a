//! Fails the queries of a lost executor before Ballista 55 can run their stages again. Its adaptive
//! planner never ends such a query, and its static one can count rows twice.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use async_trait::async_trait;
use ballista_core::JobId;
use ballista_core::error::Result;
use ballista_core::serde::protobuf::ExecutorHeartbeat;
use ballista_core::serde::protobuf::task_status::Status;
use ballista_core::serde::scheduler::{ExecutorData, ExecutorMetadata};
use ballista_scheduler::cluster::memory::InMemoryClusterState;
use ballista_scheduler::cluster::{BoundTask, ClusterState, ClusterStateEventStream, ExecutorSlot};
use ballista_scheduler::config::TaskDistributionPolicy;
use ballista_scheduler::state::execution_graph::ExecutionGraphBox;
use ballista_scheduler::state::task_manager::JobInfoCache;

use crate::failures::{Failures, Scheduler};

/// Ballista's list of executors, whose removal of one fails the queries that had a task on it.
pub struct Watch {
    pub executors: InMemoryClusterState,
    pub failures: Arc<Failures>,
}

impl Watch {
    async fn fail_queries_of(&self, scheduler: &Scheduler, executor: &str) {
        for job in scheduler
            .state
            .task_manager
            .get_running_job_cache()
            .values()
        {
            let graph = job.execution_graph.write().await;
            if has_task_on(&graph, executor) {
                let cause = format!("the executor {executor} was lost. Run the query again");
                self.failures.fail(graph, cause).await;
            }
        }
    }
}

fn has_task_on(graph: &ExecutionGraphBox, executor: &str) -> bool {
    let stages = graph.stages().values();
    let mut tasks = stages.filter_map(|stage| stage.task_infos()).flatten();
    tasks.any(|task| match &task.task_status {
        Status::Running(task) => task.executor_id == executor,
        Status::Successful(task) => task.executor_id == executor,
        Status::Failed(_) => false,
    })
}

#[async_trait]
impl ClusterState for Watch {
    /// Ballista queues its recovery after this returns, and so behind the cancellations.
    async fn remove_executor(&self, executor: &str) -> Result<()> {
        self.executors.remove_executor(executor).await?;
        if let Some(scheduler) = self.failures.scheduler.get() {
            self.fail_queries_of(scheduler, executor).await;
        }
        Ok(())
    }

    async fn init(&self) -> Result<()> {
        self.executors.init().await
    }

    async fn bind_schedulable_tasks(
        &self,
        policy: TaskDistributionPolicy,
        jobs: Arc<HashMap<JobId, JobInfoCache>>,
        among: Option<HashSet<String>>,
    ) -> Result<Vec<BoundTask>> {
        let bound = self.executors.bind_schedulable_tasks(policy, jobs, among);
        bound.await
    }

    async fn unbind_tasks(&self, slots: Vec<ExecutorSlot>) -> Result<()> {
        self.executors.unbind_tasks(slots).await
    }

    async fn register_executor(&self, about: ExecutorMetadata, cores: ExecutorData) -> Result<()> {
        self.executors.register_executor(about, cores).await
    }

    async fn save_executor_metadata(&self, about: ExecutorMetadata) -> Result<()> {
        self.executors.save_executor_metadata(about).await
    }

    async fn get_executor_metadata(&self, executor: &str) -> Result<ExecutorMetadata> {
        self.executors.get_executor_metadata(executor).await
    }

    async fn registered_executor_metadata(&self) -> Vec<ExecutorMetadata> {
        self.executors.registered_executor_metadata().await
    }

    async fn save_executor_heartbeat(&self, heartbeat: ExecutorHeartbeat) -> Result<()> {
        self.executors.save_executor_heartbeat(heartbeat).await
    }

    fn executor_heartbeats(&self) -> HashMap<String, ExecutorHeartbeat> {
        self.executors.executor_heartbeats()
    }

    fn get_executor_heartbeat(&self, executor: &str) -> Option<ExecutorHeartbeat> {
        self.executors.get_executor_heartbeat(executor)
    }

    async fn cluster_state_events(&self) -> Result<ClusterStateEventStream> {
        self.executors.cluster_state_events().await
    }
}
