//! One run of a node, which all its partitions share, and the choice between the device and the stock plan for it.

use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use datafusion::common::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use datafusion::physical_expr::Partitioning;
use datafusion::physical_plan::PlanProperties;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricBuilder};
use futures::future::{self, BoxFuture, Either, Shared};
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::{OnceCell, SetOnce};

use super::{Cost, Position, Scope, partitioned};
use crate::device::{Device, lost};
use crate::pipeline::{
    BatchStream, DOWNLOAD_ROWS, Gpu, HostStream, Plan, Rows, is_device_fault, pause,
};
use crate::source::execute;

const LONGEST_WINDING_DOWN: Duration = Duration::from_secs(1);

/// Streams, each of which one partition takes.
type Streams = Arc<[Mutex<Option<BatchStream>>]>;

/// Gives the partitions of a node one value for each run. It lasts only as long as a partition that has not had it.
pub(super) struct Claims<T>(Mutex<Vec<Option<T>>>);

impl<T> Default for Claims<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Clone> Claims<T> {
    /// A partition that is executed again starts a new run.
    pub fn claim(&self, partition: usize, partitions: usize, start: impl FnOnce() -> T) -> T {
        let mut claims = self.0.lock();
        let unclaimed = claims.get_mut(partition).and_then(Option::take);
        unclaimed.unwrap_or_else(|| {
            let run = start();
            let others = (0..partitions).map(|other| (other != partition).then(|| run.clone()));
            *claims = others.collect();
            run
        })
    }
}

/// Rows that the first of several partitions to ask has made for all.
#[derive(Clone)]
pub(super) struct SharedRows(Shared<BoxFuture<'static, Result<Streams, Arc<DataFusionError>>>>);

impl SharedRows {
    pub fn new(rows: BoxFuture<'static, Result<Rows>>, partitions: usize) -> Self {
        let share = move |rows: Rows| {
            let streams = rows.into_streams(partitions, DOWNLOAD_ROWS);
            streams.into_iter().map(Some).map(Mutex::new).collect()
        };
        Self(rows.map_ok(share).map_err(Arc::new).boxed().shared())
    }

    pub fn of_partition(self, partition: usize, partitions: usize) -> BatchStream {
        let own = move |streams: Streams| {
            let own = streams.iter().skip(partition).step_by(partitions);
            stream::select_all(own.filter_map(|stream| stream.lock().take()))
        };
        let unshare = |error| Arc::try_unwrap(error).unwrap_or_else(DataFusionError::Shared);
        self.0
            .map_ok(own)
            .map_err(unshare)
            .try_flatten_stream()
            .boxed()
    }
}

/// Who gives the rows of a run.
enum Verdict {
    Device,
    /// Each partition of this plan gives the same partition of the node.
    Stock(Plan),
    /// This plan has one partition, which gives all the rows to that of the number. Others may have ended already.
    Gathered(Plan, usize),
}

/// What a node reads.
#[derive(Clone, Copy)]
pub(super) struct Inputs {
    /// Whether all the rows that it starts from are on the device already.
    pub are_cached: bool,
    /// Whether no stock node gives any of them, so that a run of the stock plan leaves them untouched.
    pub are_own: bool,
}

/// Who starts on a run.
#[derive(Clone)]
enum Starter {
    Device,
    Stock,
    /// This plan, until its first row or until the device takes over, for which the future ends.
    Race(Plan, Shared<BoxFuture<'static, ()>>),
}

/// Whether the card, once it is ready, can take on `inputs`.
async fn can_serve(gpu: &Gpu, inputs: Inputs) -> bool {
    let outcome = match Device::ready(gpu.ordinal) {
        Some(outcome) => outcome,
        None => Device::when_ready(gpu.ordinal).await,
    };
    // While anything is cached, the card is measured in the background.
    let has_room = |device| (inputs.are_cached && gpu.had_room(device)) || gpu.has_room(device);
    outcome.inspect_err(Gpu::warn).is_ok_and(has_room)
}

/// Ends if the card gets ready while it is still worth dropping a stock plan that starts now.
async fn takeover(gpu: Gpu, inputs: Inputs, cost: Cost) {
    let start = Instant::now();
    if !(can_serve(&gpu, inputs).await && cost.is_worth_switching(start.elapsed().as_secs_f64())) {
        future::pending().await
    }
}

/// The CPU fallback of one run. The first row that the device gives settles that it will not be needed.
pub(super) struct Guard {
    position: Position,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
    context: Arc<TaskContext>,
    inputs: Inputs,
    starter: OnceCell<Starter>,
    /// Whether the stock plan runs for want of a card, once that is known.
    is_stock: Arc<OnceLock<bool>>,
    verdict: SetOnce<Verdict>,
}

impl Guard {
    pub fn new(
        position: Position,
        properties: Arc<PlanProperties>,
        metrics: ExecutionPlanMetricsSet,
        context: Arc<TaskContext>,
        inputs: Inputs,
    ) -> Arc<Self> {
        let stakes = position.fallback.stakes.as_ref();
        Arc::new(Self {
            is_stock: stakes
                .and_then(|stakes| stakes.is_stock.clone())
                .unwrap_or_default(),
            position,
            properties,
            metrics,
            context,
            inputs,
            starter: OnceCell::new(),
            verdict: SetOnce::new(),
        })
    }

    /// The rows of `partition`: those that the `device` gives, or else the stock plan's.
    pub fn rows(self: Arc<Self>, partition: usize, device: HostStream) -> HostStream {
        stream::once(self.choose(partition, device))
            .try_flatten()
            .boxed()
    }

    /// Settles the verdict, unless another partition has.
    fn settle(&self, verdict: Verdict) -> &Verdict {
        let is_stock = !matches!(verdict, Verdict::Device);
        if self.verdict.set(verdict).is_ok() && is_stock {
            MetricBuilder::new(&self.metrics)
                .counter("strategy_stock", 0)
                .add(1);
        }
        self.verdict.get().expect("it has been set")
    }

    async fn starter(&self) -> Starter {
        let Position {
            gpu,
            fallback,
            inputs,
            ..
        } = &self.position;
        let Some(cost) = fallback.stakes.as_ref().map(|stakes| stakes.cost) else {
            return Starter::Device;
        };
        if Device::ready(gpu.ordinal).is_none() {
            let options = self.context.session_config().options();
            let rival = self
                .inputs
                .are_own
                .then(|| fallback.rival(inputs, &self.properties, options))
                .flatten();
            if !cost.is_worth_waiting(Device::starting_seconds(gpu.ordinal), rival.is_some()) {
                let takeover = takeover(gpu.clone(), self.inputs, cost).boxed().shared();
                return rival.map_or(Starter::Stock, |plan| Starter::Race(plan, takeover));
            }
            super::start(gpu);
            Device::hurry(gpu.ordinal);
        }
        match can_serve(gpu, self.inputs).await {
            true => Starter::Device,
            false => Starter::Stock,
        }
    }

    /// The stock plan's rows of `partition`, if it runs for want of a card.
    async fn without_card(&self, partition: usize) -> Result<Option<HostStream>> {
        let Position {
            fallback, inputs, ..
        } = &self.position;
        let starter = self.starter.get_or_init(|| self.starter()).await;
        let Starter::Race(plan, takeover) = starter else {
            if !*self
                .is_stock
                .get_or_init(|| matches!(starter, Starter::Stock))
            {
                return Ok(None);
            }
            let verdict = self.settle(Verdict::Stock(fallback.plan(inputs, &self.properties)?));
            return Ok(Some(self.stock_rows(verdict, partition)));
        };
        let mut stock = Box::pin(execute(plan, partition, &self.context).peekable());
        let is_stock = match self.is_stock.get() {
            Some(is_stock) => *is_stock,
            None => {
                let first = future::select(stock.as_mut().peek(), takeover.clone()).await;
                *self
                    .is_stock
                    .get_or_init(|| matches!(first, Either::Left(_)))
            }
        };
        Ok(is_stock.then(|| {
            self.settle(Verdict::Stock(Arc::clone(plan)));
            stock as HostStream
        }))
    }

    async fn choose(self: Arc<Self>, partition: usize, device: HostStream) -> Result<HostStream> {
        if let Some(rows) = self.without_card(partition).await? {
            return Ok(rows);
        }
        let pool = self.context.memory_pool();
        let (before, mut device) = (
            pool.reserved(),
            device.try_filter(|batch| future::ready(batch.num_rows() > 0)),
        );
        let overruled = async {
            if let Verdict::Device = self.verdict.wait().await {
                future::pending::<()>().await;
            }
        };
        let first = match future::select(device.next(), pin!(overruled)).await {
            Either::Left((first, _)) => first,
            Either::Right(_) => None,
        };
        let verdict = match &first {
            Some(Err(error)) if self.verdict.get().is_none() => {
                self.settle(self.after(error, partition))
            }
            None if self.position.scope == Scope::Whole && self.verdict.get().is_none() => {
                &Verdict::Device
            }
            _ => self.settle(Verdict::Device),
        };
        if let Verdict::Device = verdict {
            return Ok(match first {
                Some(first) => stream::iter([first]).chain(device).boxed(),
                None => stream::empty().boxed(),
            });
        }
        drop(device);
        // The failed run's other tasks need a moment to give their memory back.
        let deadline = Instant::now() + LONGEST_WINDING_DOWN;
        while first.is_some() && pool.reserved() > before && Instant::now() < deadline {
            pause(Duration::from_millis(2)).await?;
        }
        Ok(self.stock_rows(verdict, partition))
    }

    /// The verdict after `partition` has failed with `error`.
    fn after(&self, error: &DataFusionError, partition: usize) -> Verdict {
        let Position {
            fallback,
            inputs,
            scope,
            may_stop,
            ..
        } = &self.position;
        let again = || {
            let options = self.context.session_config().options();
            let plan = fallback
                .plan_again(inputs, &self.properties, options)
                .ok()??;
            if *scope == Scope::Partition {
                return Some(Verdict::Stock(plan));
            }
            let in_order = self.properties.output_ordering().is_some();
            let gathered = partitioned(plan, &Partitioning::UnknownPartitioning(1), in_order);
            Some(Verdict::Gathered(gathered.ok()?, partition))
        };
        let verdict = fallback.decides(error, *may_stop).then(again).flatten();
        // A lost context has had its warning.
        let level = if is_device_fault(error) && lost().is_none() {
            log::Level::Warn
        } else {
            log::Level::Debug
        };
        verdict
            .inspect(|_| log::log!(level, "an operator starts again on the CPU: {error}"))
            .unwrap_or(Verdict::Device)
    }

    fn stock_rows(&self, verdict: &Verdict, partition: usize) -> HostStream {
        match verdict {
            Verdict::Stock(plan) => execute(plan, partition, &self.context),
            Verdict::Gathered(plan, own) if *own == partition => execute(plan, 0, &self.context),
            _ => stream::empty().boxed(),
        }
    }
}
