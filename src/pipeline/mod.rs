//! What every operator runs on: a source's rows, the steps that are fused in, a sink, and one driver.
//!
//! An operator is [bound](Pipeline) to the layouts of its input, which gives it its row programs. It
//! then takes an [`Opened`] input and gives an [`Opened`] result, so that rows stay on the device
//! from one operator to the next. [`Driver`] feeds its [`Sink`] a [`Morsel`] at a time.

mod bind;
mod collect;
mod dependencies;
mod download;
mod driver;
mod gpu;
mod host_memory;
mod morsels;
mod opened;
mod peek;
mod twins;
mod wanted;
mod worker;

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{DataFusionError, Result, resources_err};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::metrics::{
    ExecutionPlanMetricsSet, Gauge, MetricBuilder, MetricType,
};
use futures::future::BoxFuture;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use crate::codegen::Step;
use crate::column::{DeviceBatch, Dictionaries};
use crate::device::{Error, Stream};

pub(crate) use bind::{BoundOperator, DeviceOperator, Pipeline, list};
pub(crate) use collect::{Kept, collect};
pub(crate) use dependencies::Dependencies;
pub(crate) use download::DOWNLOAD_ROWS;
pub(crate) use driver::{Demand, Driver, Sink, drain_all, output_of};
pub(crate) use gpu::Gpu;
pub(crate) use host_memory::optional_bytes;
pub(crate) use morsels::{LARGE_SHARE, Morsel};
pub(crate) use opened::{Fusion, Opened, Resident};
pub(crate) use twins::Twins;
pub(crate) use wanted::{Wanted, WantedKeys};
pub(crate) use worker::{
    ALONE, Attempt, SLACK, Worker, attempt, blocking, if_room, in_parallel, joined, pause,
};

pub(crate) type Plan = Arc<dyn ExecutionPlan>;
pub(crate) type HostStream = BoxStream<'static, Result<RecordBatch>>;
pub(crate) type BatchStream = BoxStream<'static, Result<Batch>>;

/// Some rows, wherever they are.
pub(crate) enum Batch {
    Host(RecordBatch),
    Device(DeviceBatch),
}

/// The rows of a source, or of an operator.
pub(crate) enum Rows {
    /// All of them, on the device.
    Resident(DeviceBatch),
    /// Streams that can be read at the same time.
    Streams(Vec<BatchStream>),
}

/// An input that is yet to be opened.
pub(crate) struct Opening {
    /// It takes the keys that the operator wants, among the columns after the input's steps.
    pub open: Box<dyn FnOnce(Option<WantedKeys>) -> BoxFuture<'static, Result<Opened>> + Send>,
    pub effect: Effect,
    /// Whether a scan below it is large beside the card's room.
    pub is_large: bool,
}

/// What opening an input does.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Effect {
    /// Next to nothing: its rows are on the device, or are read only when they are polled.
    None,
    /// It works on cached columns alone, and so soon ends.
    Brief,
    /// It works on scans that the plugin reads itself. That can be dropped, and nothing else sees it.
    Work,
    /// It polls stock nodes, which may never end, or call the user's code.
    Reads,
}

/// One run of one node.
#[derive(Clone)]
pub(crate) struct Query {
    pub gpu: Gpu,
    pub context: Arc<TaskContext>,
    pub metrics: ExecutionPlanMetricsSet,
    pub peak: Gauge,
    /// That of the node's rows.
    pub schema: SchemaRef,
    /// The one partition of its input that it reads, unless it reads all, and the most that an input has.
    pub partition: Option<usize>,
    pub input_partitions: usize,
    /// Whether the input may pause for ever, or a limit may need no more of it.
    pub is_eager: bool,
    /// Whether a limit above may be content with its first rows.
    pub is_limited: bool,
    /// Whether the parent takes the rows on the device.
    pub feeds_device: bool,
    /// Whether the parent takes them as those of fused joins too.
    pub may_fuse: bool,
    /// Whether it loads a pin, and so may keep nearly all the memory.
    pub is_pin: bool,
    /// What its parent does first with its rows.
    pub next_step: Option<Step>,
    /// Those of the batches that it downloads.
    pub dictionaries: Arc<Dictionaries>,
}

pub(crate) fn stream_of<T: Send + 'static>(items: Vec<T>) -> BoxStream<'static, Result<T>> {
    stream::iter(items.into_iter().map(Ok)).boxed()
}

impl Batch {
    pub fn rows(&self) -> usize {
        match self {
            Self::Host(batch) => batch.num_rows(),
            Self::Device(batch) => batch.rows(),
        }
    }
}

impl Rows {
    pub fn on_host(streams: impl IntoIterator<Item = HostStream>) -> Self {
        let streams = streams
            .into_iter()
            .map(|rows| rows.map_ok(Batch::Host).boxed());
        Self::Streams(streams.collect())
    }

    /// Its streams. Resident rows make `count` of them, which follow each other. None has fewer than
    /// `least_rows`, but for the last.
    pub fn into_streams(self, count: usize, least_rows: usize) -> Vec<BatchStream> {
        match self {
            Self::Streams(streams) => streams,
            Self::Resident(all) => {
                let rows = all.rows().div_ceil(count).max(least_rows).max(1);
                let slice = |first| stream_of(vec![Batch::Device(all.slice(first, rows))]);
                (0..all.rows()).step_by(rows).map(slice).collect()
            }
        }
    }

    /// The same, with what `filter` makes of each batch on the host. Each stream has a copy of it.
    pub fn filtered_on_host(
        self,
        filter: impl FnMut(RecordBatch) -> Result<RecordBatch> + Clone + Send + 'static,
    ) -> Self {
        let Self::Streams(streams) = self else {
            return self;
        };
        let filtered = |rows: BatchStream| {
            let mut filter = filter.clone();
            let filter = move |batch| match batch? {
                Batch::Host(rows) => filter(rows).map(Batch::Host),
                on_device => Ok(on_device),
            };
            rows.map(filter).boxed()
        };
        Self::Streams(streams.into_iter().map(filtered).collect())
    }

    pub fn into_stream(self) -> BatchStream {
        stream::iter(self.into_streams(1, 0)).flatten().boxed()
    }
}

impl Query {
    /// A run over all partitions, whose rows go to the host.
    pub fn new(
        gpu: Gpu,
        context: Arc<TaskContext>,
        metrics: ExecutionPlanMetricsSet,
        schema: SchemaRef,
    ) -> Self {
        Self {
            gpu,
            context,
            peak: worker::peak_of(&metrics),
            metrics,
            schema,
            partition: None,
            input_partitions: 1,
            is_eager: false,
            is_limited: false,
            feeds_device: false,
            may_fuse: false,
            is_pin: false,
            next_step: None,
            dictionaries: Arc::default(),
        }
    }

    /// The worker for the run's stream number `index`.
    pub async fn worker(&self, index: usize) -> Result<Worker> {
        Worker::new(self, self.partition.unwrap_or(0) + index).await
    }

    /// The first worker of work that cannot start again, and so must know what the card has free.
    pub async fn measuring_worker(&self) -> Result<Worker> {
        let worker = self.worker(0).await?;
        worker.account().device.measure_memory()?;
        Ok(worker)
    }

    /// Lets the columns that a turn has loaded outlast it, if that leaves queries the room that they need.
    pub fn keep_loaded(&self, stream: &Stream) -> Result<()> {
        match self.is_pin {
            true => Ok(stream.account().keep_for_pin()?),
            false if stream.account().try_keep() => Ok(()),
            false => resources_err!("a scan's rows cannot all stay on the GPU"),
        }
    }

    /// How many streams work on the rows that the device could not hold at once.
    pub fn parallelism(&self) -> usize {
        self.context.session_config().target_partitions().max(1)
    }

    /// Adds `amount` to the node's metric `name`.
    pub fn count(&self, name: &'static str, amount: usize) {
        if amount > 0 {
            MetricBuilder::new(&self.metrics)
                .with_type(MetricType::Summary)
                .counter(name, 0)
                .add(amount);
        }
    }

    pub fn batch_rows(&self) -> usize {
        self.context.session_config().batch_size()
    }
}

impl From<Error> for DataFusionError {
    fn from(error: Error) -> Self {
        match error {
            Error::OutOfMemory(_) => Self::ResourcesExhausted(error.to_string()),
            _ => Self::External(Box::new(error)),
        }
    }
}

/// Whether the card, the driver or the compiler has failed, and not a row or an allocation.
pub(crate) fn is_device_fault(error: &DataFusionError) -> bool {
    matches!(error.find_root(), DataFusionError::External(cause) if cause.is::<Error>())
}

/// What some work made that another way can do too, unless it failed. A fault of the device would fail that as well.
pub(crate) fn unless_failed<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if !is_device_fault(&error) => {
            log::debug!("an operator takes its plain way: {error}");
            Ok(None)
        }
        result => result.map(Some),
    }
}

/// Input that DataFusion's own reader must not be given, as it would do harm. The error is the last word.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct HarmfulInput(pub String);

/// Whether an object store has refused a request, or failed it.
pub(crate) fn is_store_error(error: &DataFusionError) -> bool {
    let mut causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| {
        error.source()
    });
    matches!(error.find_root(), DataFusionError::ObjectStore(_))
        || causes.any(|cause| cause.is::<datafusion::object_store::Error>())
}
