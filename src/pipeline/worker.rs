//! Runs device work off Tokio's workers, and counts it.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{DataFusionError, Result, exec_datafusion_err};

use datafusion::physical_plan::metrics::{
    Count, ExecutionPlanMetricsSet, Gauge, MetricBuilder, MetricType, MetricValue, Time,
};
use futures::TryStreamExt;
use parking_lot::Mutex;

use super::Query;
use super::host_memory::StagingShare;
use crate::cancel::Waiter;
use crate::device::{Account, Counter, Stream};

const COUNTS: [(Counter, &str); 25] = [
    (Counter::KernelLaunches, "kernel_launches"),
    (Counter::BytesToDevice, "bytes_to_device"),
    (Counter::BytesUnstaged, "bytes_from_locked_memory"),
    (Counter::BytesToHost, "bytes_to_host"),
    (Counter::Reduce, "strategy_reduce"),
    (Counter::ReduceByKey, "strategy_reduce_by_key"),
    (Counter::SharedTable, "strategy_shared_table"),
    (Counter::GlobalTable, "strategy_global_table"),
    (Counter::Array, "strategy_array"),
    (Counter::Private, "strategy_private"),
    (Counter::Partitioned, "strategy_partitioned"),
    (Counter::Ungrouped, "strategy_ungrouped"),
    (Counter::PriorityQueue, "strategy_priority_queue"),
    (Counter::Sort, "strategy_sort"),
    (Counter::DenseJoin, "strategy_dense_join"),
    (Counter::HashedJoin, "strategy_hashed_join"),
    (Counter::KeyBitmap, "strategy_key_bitmap"),
    (Counter::RepeatedKeys, "strategy_repeated_keys"),
    (Counter::BandJoin, "strategy_band_join"),
    (Counter::RadixSort, "strategy_radix_sort"),
    (Counter::BoundedRanks, "strategy_bounded_ranks"),
    (Counter::HostValues, "host_values"),
    (Counter::TableGrowths, "table_growths"),
    (Counter::Interpreted, "back_end_interpreted"),
    (Counter::Specialised, "back_end_specialised"),
];
const TIMES: [(Counter, &str); 3] = [
    (Counter::CopyTime, "copy_time"),
    (Counter::CompileTime, "compile_time"),
    (Counter::KernelTime, "kernel_time"),
];

/// The device memory that any turn may need for small buffers.
pub(crate) const SLACK: usize = 256 << 10;
/// The reservation of a turn that waits until it is alone, and then has all that is free.
pub(crate) const ALONE: usize = usize::MAX;

/// The outcome of work that can be tried again.
pub(crate) enum Attempt<T> {
    Done(T),
    /// It lacked memory, and changed nothing.
    Full(DataFusionError),
}

impl<T> Attempt<T> {
    /// Goes on with work that cannot be tried again.
    pub fn and_then<U>(self, work: impl FnOnce(T) -> Result<U>) -> Result<Attempt<U>> {
        match self {
            Self::Done(done) => work(done).map(Attempt::Done),
            Self::Full(full) => Ok(Attempt::Full(full)),
        }
    }
}

pub(crate) fn attempt<T>(result: Result<T>) -> Result<Attempt<T>> {
    match result {
        Err(full @ DataFusionError::ResourcesExhausted(_)) => Ok(Attempt::Full(full)),
        result => result.map(Attempt::Done),
    }
}

/// What some work made, unless it lacked memory.
pub(crate) fn if_room<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(DataFusionError::ResourcesExhausted(_)) => Ok(None),
        result => result.map(Some),
    }
}

/// A stream, for one partition's work.
#[derive(Clone)]
pub(crate) struct Worker {
    stream: Stream,
    metrics: Arc<Metrics>,
    _staging: Arc<StagingShare>,
}

/// A metric appears once it is not 0, so a plan lists only the strategies that it took.
struct Metrics {
    set: ExecutionPlanMetricsSet,
    partition: usize,
    counts: [OnceLock<Count>; COUNTS.len()],
    times: [OnceLock<Time>; TIMES.len()],
    peak: Gauge,
}

impl Worker {
    pub(super) async fn new(query: &Query, partition: usize) -> Result<Self> {
        let Query {
            gpu,
            context,
            metrics,
            ..
        } = query;
        let account = gpu.account(gpu.open().await?);
        let share = StagingShare::of(context.memory_pool(), gpu.ordinal);
        let stream = Stream::new(account, share.staging, gpu.is_timed)?;
        let metrics = Metrics {
            set: metrics.clone(),
            partition,
            counts: Default::default(),
            times: Default::default(),
            peak: query.peak.clone(),
        };
        Ok(Self {
            stream,
            metrics: Arc::new(metrics),
            _staging: share,
        })
    }

    pub fn account(&self) -> &Account {
        self.stream.account()
    }

    /// Waits for a turn with `reservation` bytes of device memory, runs `job` in it on a blocking thread,
    /// and waits for the work that it queued.
    pub async fn run<T: Send + 'static>(
        &self,
        reservation: usize,
        job: impl FnOnce(&Stream) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (worker, account) = (self.clone(), self.account().clone());
        let job = move |turn| worker.account().run(turn, || worker.finish(job));
        if let Some(turn) = account.turn_now(reservation) {
            return blocking(move || job(turn)).await;
        }
        // A task of its own moves up the queue even if nothing polls this future.
        joined(SpawnedTask::spawn(async move {
            let turn = account.turn(reservation).await;
            blocking(move || job(turn)).await
        }))
        .await
    }

    /// Runs `job` in the turn that `other` is in, and waits for the work that it queued.
    pub fn run_beside<T>(
        &self,
        other: &Stream,
        job: impl FnOnce(&Stream) -> Result<T>,
    ) -> Result<T> {
        self.account()
            .run_beside(other.account(), || self.finish(job))
    }

    fn finish<T>(&self, job: impl FnOnce(&Stream) -> Result<T>) -> Result<T> {
        let result = job(&self.stream);
        let finished = self.stream.synchronize();
        self.metrics.take_from(&self.stream);
        result.and_then(|result| Ok(finished.map(|()| result)?))
    }
}

fn summary(metrics: &ExecutionPlanMetricsSet) -> MetricBuilder<'_> {
    MetricBuilder::new(metrics).with_type(MetricType::Summary)
}

/// A node has one, as DataFusion would add up those of its partitions.
pub(super) fn peak_of(metrics: &ExecutionPlanMetricsSet) -> Gauge {
    const PEAK: &str = "peak_device_bytes";
    static REGISTERING: Mutex<()> = Mutex::new(());
    let _alone = REGISTERING.lock();
    let known = metrics
        .clone_inner()
        .iter()
        .find_map(|metric| match metric.value() {
            MetricValue::Gauge { name, gauge } if name == PEAK => Some(gauge.clone()),
            _ => None,
        });
    known.unwrap_or_else(|| summary(metrics).gauge(PEAK, 0))
}

impl Metrics {
    fn take_from(&self, stream: &Stream) {
        self.peak
            .set_max(stream.take_count(Counter::PeakBytes) as usize);
        for ((counter, name), count) in COUNTS.into_iter().zip(&self.counts) {
            let amount = stream.take_count(counter) as usize;
            if amount > 0 || matches!(counter, Counter::BytesToDevice | Counter::BytesToHost) {
                count
                    .get_or_init(|| summary(&self.set).counter(name, self.partition))
                    .add(amount);
            }
        }
        for ((counter, name), time) in TIMES.into_iter().zip(&self.times) {
            let nanoseconds = stream.take_count(counter);
            if nanoseconds > 0 || stream.is_timed() {
                time.get_or_init(|| summary(&self.set).subset_time(name, self.partition))
                    .add_duration(Duration::from_nanos(nanoseconds));
            }
        }
    }
}

pub(crate) async fn blocking<T: Send + 'static>(
    job: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let waiter = Waiter::default();
    let token = waiter.token();
    joined(SpawnedTask::spawn_blocking(|| token.run(job))).await
}

/// Waits, on a runtime that need not have a timer.
pub(crate) async fn pause(time: Duration) -> Result<()> {
    blocking(move || {
        std::thread::sleep(time);
        Ok(())
    })
    .await
}

pub(crate) async fn joined<T: 'static>(task: SpawnedTask<Result<T>>) -> Result<T> {
    task.join_unwind()
        .await
        .map_err(|error| exec_datafusion_err!("GPU work was cancelled: {error}"))?
}

/// Runs each future as a task. The first error, or a drop, cancels them all.
pub(crate) async fn in_parallel<T, F>(futures: impl IntoIterator<Item = F>) -> Result<Vec<T>>
where
    T: Send + 'static,
    F: Future<Output = Result<T>> + Send + 'static,
{
    let tasks: Vec<_> = futures.into_iter().map(SpawnedTask::spawn).collect();
    // Unlike `try_join_all`, this sees an error at once, whichever task has it.
    let numbered = tasks
        .into_iter()
        .enumerate()
        .map(|(index, task)| async move { Ok((index, joined(task).await?)) });
    let results: Result<Vec<_>> = numbered
        .collect::<futures::stream::FuturesUnordered<_>>()
        .try_collect()
        .await;
    let mut results = results?;
    results.sort_by_key(|result| result.0);
    Ok(results.into_iter().map(|result| result.1).collect())
}
