//! Hands an operator's result to a parent: on the device, or to its partitions on the host.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use futures::future::{BoxFuture, Shared};
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt, stream};
use parking_lot::Mutex;

use super::Batches;
use super::fallback::Restart;
use super::gpu::Gpu;
use super::worker::{SLACK, Worker, unless_full};
use crate::codegen::{Input, Materialize};
use crate::column::{DeviceBatch, download};
use crate::device::Stream;

/// The rows that one turn downloads. A result of fewer goes to the first partition alone.
const DOWNLOAD_ROWS: usize = 1 << 17;
/// The device memory that a download wishes for each row, if it must decode or gather text.
const DOWNLOAD_ROW_BYTES: usize = 256;

/// Work that blocks. Nodes hand these to their parents, so a chain of them takes one turn.
pub(crate) struct Job {
    /// The device memory that the turn should have.
    pub wish: usize,
    pub work: Box<dyn FnOnce() -> Result<Yield> + Send>,
}

/// What a [`Job`] comes to.
pub(crate) enum Yield {
    /// All the rows, which may outlast the turn.
    Device(DeviceBatch),
    /// The device lacked the memory for that. This does the work piece by piece.
    Later(BoxFuture<'static, Result<Vec<Batches>>>),
}

/// An operator's result.
pub(crate) enum Output {
    /// Plain columns.
    Device(DeviceBatch),
    /// Streams, each of which one partition takes.
    Host(Vec<Mutex<Option<Batches>>>),
}

impl Output {
    pub fn of_streams(streams: Vec<Batches>) -> Self {
        Self::Host(streams.into_iter().map(Some).map(Mutex::new).collect())
    }

    pub fn of_batches(batches: Vec<RecordBatch>) -> Self {
        Self::of_streams(vec![stream::iter(batches.into_iter().map(Ok)).boxed()])
    }
}

/// Where a node runs, and what it gives.
#[derive(Clone)]
pub(crate) struct Outlet {
    pub gpu: Gpu,
    pub context: Arc<TaskContext>,
    pub metrics: ExecutionPlanMetricsSet,
    pub schema: SchemaRef,
}

impl Outlet {
    pub async fn worker(&self, partition: usize) -> Result<Worker> {
        Worker::new(&self.gpu, &self.context, &self.metrics, partition).await
    }

    /// How many streams work on the rows that the device could not hold at once.
    pub fn parallelism(&self) -> usize {
        self.context.session_config().target_partitions().max(1)
    }

    pub fn batch_rows(&self) -> usize {
        self.context.session_config().batch_size()
    }

    /// Runs the `job` that gives the node's result.
    pub async fn output(&self, job: Job) -> Result<Output> {
        let this = self.clone();
        let work = move |stream: &Stream| match (job.work)()? {
            Yield::Device(batch) => this.deliver(stream, batch).map(Ok),
            Yield::Later(streams) => Ok(Err(streams)),
        };
        match self.worker(0).await?.run(job.wish, work).await? {
            Ok(output) => Ok(output),
            Err(later) => later.await.map(Output::of_streams),
        }
    }

    /// Leaves a large result on the device if it may stay. Any other comes to the host at once.
    pub fn deliver(&self, stream: &Stream, batch: DeviceBatch) -> Result<Output> {
        match batch.rows() > DOWNLOAD_ROWS && stream.account().may_keep() {
            true => Ok(Output::Device(batch)),
            false => self.download(stream, &batch, None).map(Output::of_batches),
        }
    }

    /// The rows of `batch`, which is plain unless there is a program to `decode` it.
    pub fn download(
        &self,
        stream: &Stream,
        batch: &DeviceBatch,
        decode: Option<&Materialize>,
    ) -> Result<Vec<RecordBatch>> {
        let plain = decode.map_or_else(|| Ok(batch.clone()), |code| code.run(stream, batch, None));
        let all = plain.and_then(|plain| download(stream, &plain, &self.schema, self.batch_rows()));
        match (unless_full(all)?, batch.rows()) {
            (Err(_), rows @ 2..) => {
                let half = |first, rows| self.download(stream, &batch.slice(first, rows), decode);
                Ok([half(0, rows / 2)?, half(rows / 2, rows)?].concat())
            }
            (all, _) => all,
        }
    }

    /// The rows of `output` that go to one of `partitions`. They follow each other.
    pub fn part(&self, output: &Output, partition: usize, partitions: usize) -> Batches {
        match output {
            Output::Device(batch) => {
                let rows = batch.rows().div_ceil(partitions).max(DOWNLOAD_ROWS);
                self.pieces(batch.slice(partition * rows, rows), partition, None)
            }
            Output::Host(streams) => {
                let own = streams.iter().skip(partition).step_by(partitions);
                let own = Vec::from_iter(own.filter_map(|stream| stream.lock().take()));
                stream::iter(own).flatten().boxed()
            }
        }
    }

    /// The rows of `batch`, in any encoding.
    pub fn decoded(&self, batch: DeviceBatch, partition: usize) -> Result<Batches> {
        let input = Input {
            layouts: batch.layouts(),
            ..Input::on_host(Arc::clone(&self.schema), Vec::new())
        };
        let decode = Materialize::columns(&input, 0..self.schema.fields().len())?;
        Ok(self.pieces(batch, partition, Some(Arc::new(decode))))
    }

    fn pieces(
        &self,
        batch: DeviceBatch,
        partition: usize,
        decode: Option<Arc<Materialize>>,
    ) -> Batches {
        if batch.rows() == 0 {
            return stream::empty().boxed();
        }
        let this = self.clone();
        let start = async move {
            let worker = this.worker(partition).await?;
            let wish = match decode.is_some() || !batch.heaps.is_empty() {
                true => (DOWNLOAD_ROWS * DOWNLOAD_ROW_BYTES).min(worker.account().room() / 8),
                false => 0,
            };
            let firsts = stream::iter((0..batch.rows()).step_by(DOWNLOAD_ROWS));
            Result::<_>::Ok(firsts.then(move |first| {
                let (this, worker, decode) = (this.clone(), worker.clone(), decode.clone());
                let piece = batch.slice(first, DOWNLOAD_ROWS);
                let download =
                    move |stream: &Stream| this.download(stream, &piece, decode.as_deref());
                async move { worker.run(wish + SLACK, download).await }
            }))
        };
        let pieces = start.try_flatten_stream();
        let batches = pieces.map_ok(|batches| stream::iter(batches.into_iter().map(Ok)));
        batches.try_flatten().boxed()
    }
}

type Claim = Shared<BoxFuture<'static, Result<Arc<Output>, Arc<DataFusionError>>>>;

/// One run of an operator, whose result all its partitions share. The run and its memory last only
/// as long as a partition that has not had its part.
#[derive(Default)]
pub(super) struct SharedRun(Mutex<Vec<Option<(Claim, Restart)>>>);

impl SharedRun {
    /// The result, for `partition`. A partition that is executed again starts a new run.
    pub fn claim(
        &self,
        partition: usize,
        partitions: usize,
        start: impl FnOnce() -> BoxFuture<'static, Result<Output>>,
    ) -> (BoxFuture<'static, Result<Arc<Output>>>, Restart) {
        let mut claims = self.0.lock();
        let (claim, restart) = claims
            .get_mut(partition)
            .and_then(Option::take)
            .unwrap_or_else(|| {
                let claim = start().map_ok(Arc::new).map_err(Arc::new).boxed().shared();
                let claim = (claim, Restart::default());
                *claims = (0..partitions)
                    .map(|other| (other != partition).then(|| claim.clone()))
                    .collect();
                claim
            });
        let unshare = |error| Arc::try_unwrap(error).unwrap_or_else(DataFusionError::Shared);
        (claim.map_err(unshare).boxed(), restart)
    }
}
