//! Hands an operator's result to the partitions of a parent on the host.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{DataFusionError, Result};
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use futures::future::{BoxFuture, Shared};
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt};
use parking_lot::Mutex;

use super::gpu::Gpu;
use super::worker::Worker;
use crate::column::{DeviceBatch, download};

/// The rows that one job downloads. A result of fewer goes to the first partition alone.
pub(super) const DOWNLOAD_ROWS: usize = 1 << 17;

/// Some of an operator's result.
#[derive(Clone, Debug)]
pub(crate) enum Output {
    /// Plain columns.
    Device(DeviceBatch),
    Host(Vec<RecordBatch>),
}

impl Output {
    /// The part that goes to one of `partitions`: rows that follow each other.
    pub fn part(&self, partition: usize, partitions: usize) -> Self {
        match self {
            Self::Device(batch) => {
                let rows = batch.rows().div_ceil(partitions).max(DOWNLOAD_ROWS);
                Self::Device(batch.slice(partition * rows, rows))
            }
            Self::Host(batches) => Self::Host(if partition == 0 {
                batches.clone()
            } else {
                Vec::new()
            }),
        }
    }
}

/// Where one partition's output goes.
#[derive(Clone)]
pub(super) struct Downloader {
    pub gpu: Gpu,
    pub metrics: ExecutionPlanMetricsSet,
    pub partition: usize,
    pub schema: SchemaRef,
    pub batch_rows: usize,
}

impl Downloader {
    pub fn batches(
        self,
        outputs: BoxStream<'static, Result<Output>>,
    ) -> BoxStream<'static, Result<RecordBatch>> {
        let pieces = outputs.map_ok(|output| match output {
            Output::Device(batch) => {
                let pieces = (0..batch.rows()).step_by(DOWNLOAD_ROWS);
                stream::iter(
                    pieces.map(move |first| Ok(Output::Device(batch.slice(first, DOWNLOAD_ROWS)))),
                )
                .boxed()
            }
            host => stream::iter([Ok::<_, DataFusionError>(host)]).boxed(),
        });
        let batches = stream::try_unfold(
            (self, pieces.try_flatten(), None),
            async |(this, mut pieces, mut worker)| {
                let batches = match pieces.try_next().await? {
                    None => return Ok::<_, DataFusionError>(None),
                    Some(Output::Host(batches)) => batches,
                    Some(Output::Device(batch)) => {
                        let worker = match &mut worker {
                            Some(worker) => worker,
                            none => none.insert(
                                Worker::new(&this.gpu, &this.metrics, this.partition).await?,
                            ),
                        };
                        let (schema, rows) = (Arc::clone(&this.schema), this.batch_rows);
                        Worker::run(worker, move |stream| {
                            download(stream, &batch, &schema, rows)
                        })
                        .await?
                    }
                };
                Ok(Some((
                    stream::iter(batches.into_iter().map(Ok)),
                    (this, pieces, worker),
                )))
            },
        );
        batches.try_flatten().boxed()
    }
}

type Claim = Shared<BoxFuture<'static, Result<Arc<Output>, Arc<DataFusionError>>>>;

/// One run of an operator, whose result all its partitions share. The run and its memory last only
/// as long as a partition that has not had its part.
#[derive(Default)]
pub(super) struct SharedRun(Mutex<Vec<Option<Claim>>>);

impl SharedRun {
    /// The part of the result for `partition`. A partition that is executed again starts a new run.
    pub fn part(
        &self,
        partition: usize,
        partitions: usize,
        start: impl FnOnce() -> BoxFuture<'static, Result<Output>>,
    ) -> BoxStream<'static, Result<Output>> {
        let mut claims = self.0.lock();
        let claim = claims
            .get_mut(partition)
            .and_then(Option::take)
            .unwrap_or_else(|| {
                let claim = start().map_ok(Arc::new).map_err(Arc::new).boxed().shared();
                *claims = (0..partitions)
                    .map(|other| (other != partition).then(|| claim.clone()))
                    .collect();
                claim
            });
        let part = claim.map_ok(move |output| output.part(partition, partitions));
        part.map_err(|error| Arc::try_unwrap(error).unwrap_or_else(DataFusionError::Shared))
            .into_stream()
            .boxed()
    }
}
