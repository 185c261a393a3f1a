//! One run of an operator, and its input.

use std::ops::Range;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::physical_plan::ExecutionPlanProperties;
use futures::future::BoxFuture;
use futures::{StreamExt, stream};

use super::chunks::execute;
use super::output::{Job, Outlet};
use super::sieve::Sieve;
use super::worker::Worker;
use super::{Batches, Plan, device_source};
use crate::codegen::Step;

#[derive(Clone)]
pub(crate) struct Task {
    pub outlet: Outlet,
    pub input: Plan,
    pub steps: Vec<Step>,
    pub takes_device_input: bool,
    /// Whether a limit above may have its rows before the input ends.
    pub may_stop: bool,
    /// The partitions of the input that it reads.
    pub partitions: Range<usize>,
}

impl Task {
    /// All the input, if it is on the device.
    pub fn device_input(&self) -> Option<BoxFuture<'static, Result<Job>>> {
        let source = device_source(&self.input).filter(|_| self.takes_device_input)?;
        Some(source.produce(Arc::clone(&self.outlet.context)))
    }

    /// The input's partitions on the host, of which `columns` are to be uploaded.
    pub fn host_input(&self, columns: &[usize]) -> Vec<Batches> {
        let sieve = Sieve::new(&self.steps, &self.input.schema(), columns);
        let partition = |partition| {
            let batches = execute(&self.input, partition, &self.outlet.context);
            match sieve.clone() {
                Some(mut sieve) => batches.map(move |batch| sieve.apply(batch?)).boxed(),
                None => batches,
            }
        };
        self.partitions.clone().map(partition).collect()
    }

    /// The same, as one stream.
    pub fn host_stream(&self, columns: &[usize]) -> Batches {
        stream::iter(self.host_input(columns)).flatten().boxed()
    }

    /// The worker for the task's share number `index`.
    pub async fn worker(&self, index: usize) -> Result<Worker> {
        self.outlet.worker(self.partitions.start + index).await
    }

    /// The first worker of work that cannot start again, and so must know what the card has free.
    pub async fn measuring_worker(&self) -> Result<Worker> {
        let worker = self.worker(0).await?;
        worker.account().device.measure_memory()?;
        Ok(worker)
    }

    /// Whether the task reads every partition of its input.
    pub fn covers_input(&self) -> bool {
        self.partitions.len() == self.input.output_partitioning().partition_count()
    }
}
