//! The plan nodes that run on the device.
//!
//! | Stock plan | Node |
//! |---|---|
//! | An aggregate, with all its stages and the `HAVING` above it | `CudaAggregateExec` |
//! | A sort with a limit, with its merge; a bounded `row_number()` or `rank()` | `CudaTopKExec` |
//!
//! Both are a [`CudaExec`], which holds what they share: the input, the partitions and the metrics.

mod aggregate;
mod arrange;
mod chunks;
mod estimate;
mod fallback;
mod gpu;
mod host;
mod memory_source;
mod memory_table;
mod node;
mod output;
mod scan;
mod sieve;
mod spill;
mod task;
mod top_k;
mod worker;

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::ExecutionPlan;
use futures::future::BoxFuture;
use futures::stream::BoxStream;

use crate::column::Layout;
use crate::device::{Device, Error};

pub(crate) use aggregate::{Accumulation, Aggregate, AggregateSpec};
pub(crate) use arrange::{ordered, partitioned};
pub(crate) use chunks::{Chunks, execute};
pub(crate) use estimate::estimated_rows;
pub(crate) use fallback::Fallback;
pub(crate) use gpu::Gpu;
pub(crate) use memory_source::MemorySource;
pub(crate) use memory_table::{MANY_ARRAYS, map_partitions};
pub(crate) use node::{CudaExec, Frame, Operator, Origin, Requirements, Scope};
pub(crate) use output::{Job, Yield};
pub(crate) use scan::CudaScanExec;
pub(crate) use top_k::{TopK, TopKSpec, keep_best};
pub(crate) use worker::{SLACK, Worker, in_parallel};

pub(crate) type Plan = Arc<dyn ExecutionPlan>;
pub(crate) type Batches = BoxStream<'static, Result<RecordBatch>>;

/// A node that can hand all its rows to a parent without leaving the device.
pub(crate) trait DeviceSource {
    fn layouts(&self) -> Vec<Option<Layout>>;

    /// The most rows that it can give, if that is known.
    fn most_rows(&self) -> Option<usize>;

    fn origin(&self) -> Origin;

    /// The programs that it, and the nodes that feed it on the device, may need.
    fn sources(&self, device: Device) -> Vec<String>;

    /// Consumes any input on the host, and gives the work that is then left.
    fn produce(&self, context: Arc<TaskContext>) -> BoxFuture<'static, Result<Job>>;
}

pub(crate) fn device_source(plan: &Plan) -> Option<&dyn DeviceSource> {
    if let Some(scan) = plan.downcast_ref::<CudaScanExec>() {
        return Some(scan);
    }
    let aggregate = plan.downcast_ref::<CudaExec<Aggregate>>()?;
    aggregate.is_whole().then_some(aggregate)
}

/// Whether `plan` takes its input on the device, if that input offers it.
pub(crate) fn takes_device_input(plan: &Plan) -> bool {
    plan.downcast_ref::<CudaExec<Aggregate>>()
        .is_some_and(CudaExec::is_whole)
        || plan
            .downcast_ref::<CudaExec<TopK>>()
            .is_some_and(CudaExec::is_whole)
}

impl From<Error> for DataFusionError {
    fn from(error: Error) -> Self {
        match error {
            Error::OutOfMemory(_) => Self::ResourcesExhausted(error.to_string()),
            _ => Self::External(Box::new(error)),
        }
    }
}
