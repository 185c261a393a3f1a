//! Cuts stages into tasks and gives them to executors.
//!
//! This takes the place of Ballista's two policies, and spreads tasks as they do. A policy is the only
//! hook that sees a stage of either planner after its last optimisation and before its first task.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use ballista_core::JobId;
use ballista_core::extension::SessionConfigExt;
use ballista_core::serde::protobuf::AvailableVcores;
use ballista_core::serde::scheduler::TaskKey;
use ballista_scheduler::cluster::{BoundTask, DistributionPolicy};
use ballista_scheduler::state::execution_graph::{
    ExecutionGraphBox, TaskDescription, create_task_info,
};
use ballista_scheduler::state::execution_stage::{ExecutionStage, RunningStage};
use ballista_scheduler::state::task_manager::JobInfoCache;
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{Result, exec_err};
use datafusion::datasource::sink::DataSinkExec;

use crate::failures::Failures;
use crate::order::{Finished, restore_order};
use crate::replanning::without_root;
use crate::slices::{can_be_sliced, with_sliceable_leaves};

pub struct Tasks {
    /// Whether executors take tasks in turn. Otherwise each is filled before the next.
    pub take_turns: bool,
    pub failures: Arc<Failures>,
}

impl fmt::Debug for Tasks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[async_trait]
impl DistributionPolicy for Tasks {
    async fn bind_tasks(
        &self,
        mut executors: Vec<&mut AvailableVcores>,
        jobs: Arc<HashMap<JobId, JobInfoCache>>,
    ) -> Result<Vec<BoundTask>> {
        executors.retain(|executor| executor.vcores > 0);
        executors.sort_by_key(|executor| Reverse(executor.vcores));
        let mut bound = Vec::new();
        for job in jobs.values() {
            let mut graph = job.execution_graph.write().await;
            while let Some(executor) = executors.first_mut() {
                match next_task(&mut graph, executor) {
                    Ok(Some(task)) => bound.push((executor.executor_id.clone(), task)),
                    Ok(None) => break,
                    Err(error) => {
                        self.failures.fail(graph, error.to_string()).await;
                        break;
                    }
                }
                if executor.vcores == 0 {
                    executors.remove(0);
                } else if self.take_turns {
                    executors.rotate_left(1);
                }
            }
        }
        Ok(bound)
    }

    fn name(&self) -> &str {
        "Tasks"
    }
}

fn finished_stages(graph: &ExecutionGraphBox) -> Finished {
    let finished = graph.stages().iter().filter_map(|(id, stage)| match stage {
        ExecutionStage::Successful(stage) => Some((*id, Arc::clone(&stage.plan))),
        _ => None,
    });
    finished.collect()
}

/// Takes a task from a stage of `graph` that has partitions left, and its cores from `executor`.
fn next_task(
    graph: &mut ExecutionGraphBox,
    executor: &mut AvailableVcores,
) -> Result<Option<TaskDescription>> {
    let (job_id, session_id) = (graph.job_id().clone(), graph.session_id().to_owned());
    let finished = finished_stages(graph);
    let Some(stage) = graph.fetch_running_stage(&[]) else {
        return Ok(None);
    };
    let task_id = stage.task_infos.len();
    if task_id == 0 {
        let plan = with_sliceable_leaves(&without_root(&stage.plan)?)?;
        stage.plan = restore_order(&plan, &finished)?;
    } else {
        refuse_second_write(stage)?;
    }
    let partitions = stage.pending.next_slice(slice_size(stage, executor.vcores));
    let attempts = partitions.iter().map(|&p| stage.task_failure_numbers[p]);
    let task_attempt = attempts.max().unwrap_or(0);
    let cores = executor.vcores.min(partitions.len() as u32);
    executor.vcores -= cores;

    let mut info = create_task_info(executor.executor_id.clone(), task_id);
    info.global_input_partition_ids = partitions.clone();
    info.vcores_consumed = cores;
    stage.task_infos.push(info);
    Ok(Some(TaskDescription {
        session_id,
        key: TaskKey {
            job_id,
            stage_id: stage.stage_id,
            task_id,
        },
        stage_attempt_num: stage.stage_attempt_num,
        task_attempt,
        global_input_partition_ids: partitions,
        vcores_consumed: cores,
        plan: Arc::clone(&stage.plan),
        session_config: Arc::clone(&stage.session_config),
    }))
}

/// The most partitions of `stage` for one task on so many `cores`.
fn slice_size(stage: &RunningStage, cores: u32) -> usize {
    if !can_be_sliced(&stage.plan) {
        return stage.partitions;
    }
    let settings = stage.session_config.ballista_config();
    match settings.max_partitions_per_task() {
        0 => cores as usize,
        most => most.min(cores as usize),
    }
}

/// A task that failed can run again, because no stage reads its shuffle files. But the files that
/// it wrote for an `INSERT` or a `COPY` stay. Such a stage has one partition, so a second task is a retry.
fn refuse_second_write(stage: &RunningStage) -> Result<()> {
    match stage.plan.exists(|node| Ok(node.is::<DataSinkExec>()))? {
        true => exec_err!(
            "a task failed while it wrote files, and another attempt could write its rows twice. \
             The executor's log has the cause"
        ),
        false => Ok(()),
    }
}
