//! Feeds a sink from one stream: a morsel at a time, each in a turn of its own.

use std::sync::Arc;

use datafusion::common::{DataFusionError, Result};
use futures::{StreamExt, TryFutureExt, stream};
use parking_lot::{Mutex, MutexGuard};

use super::morsels::{Gathered, Morsel, Morsels};
use super::{Batch, BatchStream, Query, SLACK, Worker, in_parallel, stream_of};
use crate::device::Stream;

/// What a sink asks of its next morsel.
#[derive(Default)]
pub(crate) struct Demand {
    /// The columns that it uploads.
    pub columns: Arc<[usize]>,
    /// The device memory that a row takes beside its upload.
    pub row_bytes: usize,
    /// The rows from the host that make a turn worth while, and the most rows on the device that it takes.
    pub least_rows: usize,
    pub most_device_rows: Option<usize>,
    /// Whether early results matter, so that morsels start with one batch and grow from there.
    pub starts_small: bool,
    /// Whether each turn has so many launches and waits that a few large ones beat many at once.
    pub is_large: bool,
    /// Whether it takes no more.
    pub is_met: bool,
}

/// What one stream's rows go into. Sinks that work together share their state.
pub(crate) trait Sink: Send + 'static {
    type Prepared;

    /// Whether [`Self::flush`] has work to do.
    const FLUSHES: bool = false;

    /// `room` is the device memory that pins leave to queries.
    fn demand(&self, room: usize) -> Demand;

    /// The device memory that a turn on so many `rows` needs, beside what the demand says.
    fn reservation(&self, _rows: usize, _room: usize) -> usize {
        0
    }

    /// The work that changes nothing, and so is tried again on halves if it fails.
    fn prepare(&self, stream: &Stream, morsel: &Morsel) -> Result<Self::Prepared>;

    /// The work that cannot be taken back.
    fn commit(&mut self, stream: &Stream, prepared: Self::Prepared) -> Result<()>;

    /// The work after the last morsel.
    fn flush(&mut self, _: &Stream) -> Result<()> {
        Ok(())
    }

    /// Whether the last commit left some of its morsel undone, so that it wants that one again.
    fn is_amid_morsel(&self) -> bool {
        false
    }

    /// The rows that it has ready, if it gives any before its input ends.
    fn output(&mut self) -> Option<&mut Vec<Batch>> {
        None
    }

    /// Has stock's operator take the `rest` of the input, after a row for which the device has no memory. Rows may
    /// have gone out already, so the query cannot start again.
    fn hand_over(&mut self, _rest: BatchStream) -> Option<Result<BatchStream>> {
        None
    }
}

/// Gives `sink` the morsels that are `left`, last first, in as small parts as memory needs, until it has
/// output. If a row fails, that sink gets all the rows before it, which a limit may be content with. The morsel that
/// could not be prepared stays in `left`, and its error is the result.
fn push(
    sink: &mut impl Sink,
    stream: &Stream,
    left: &mut Vec<Morsel>,
) -> Result<Option<DataFusionError>> {
    while let Some(morsel) = left.pop() {
        let error = match sink.prepare(stream, &morsel) {
            Ok(prepared) => {
                // Only a sink with output can want a morsel again.
                let morsel = sink.output().is_some().then_some(morsel);
                sink.commit(stream, prepared)?;
                left.extend(morsel.filter(|_| sink.is_amid_morsel()));
                if sink.output().is_some() {
                    break;
                }
                continue;
            }
            Err(error) => error,
        };
        let may_halve = match error {
            _ if sink.is_amid_morsel() => false,
            DataFusionError::External(_) => false,
            DataFusionError::ResourcesExhausted(_) => true,
            _ => sink.output().is_some(),
        };
        match may_halve.then(|| morsel.clone().halves()).flatten() {
            Some(halves) => left.extend(halves.into_iter().rev()),
            None => {
                left.push(morsel);
                return Ok(Some(error));
            }
        }
    }
    Ok(None)
}

/// Gives `sink` all of `morsel`, in the turn that `stream` is in.
pub(super) fn push_all(sink: &mut impl Sink, stream: &Stream, morsel: Morsel) -> Result<()> {
    let mut left = vec![morsel];
    while !left.is_empty() {
        push(sink, stream, &mut left)?.map_or(Ok(()), Err)?;
    }
    Ok(())
}

/// Feeds each of `streams` to the `sink` for its number, all at once, until it ends or that sink's demand is met.
pub(crate) async fn drain_all<S: Sink>(
    query: &Query,
    streams: Vec<BatchStream>,
    sink: impl Fn(usize) -> S,
) -> Result<Vec<Driver<S>>> {
    let drain = |(index, input)| {
        let (query, sink) = (query.clone(), sink(index));
        async move { Driver::new(&query, index, input, sink).await?.drain().await }
    };
    in_parallel(Vec::from_iter(streams.into_iter().enumerate().map(drain))).await
}

/// What `sink` makes of `input`, as the query's stream number `index`. Nothing starts until that is polled.
pub(crate) fn output_of(
    query: Query,
    index: usize,
    input: BatchStream,
    sink: impl Sink,
) -> BatchStream {
    let driver = async move { Driver::new(&query, index, input, sink).await };
    driver
        .map_ok(Driver::into_output)
        .try_flatten_stream()
        .boxed()
}

pub(crate) struct Driver<S> {
    sink: Arc<Mutex<S>>,
    worker: Worker,
    morsels: Morsels,
    /// What is left of the last morsel.
    begun: Option<Gathered>,
    /// Whether the last turn failed before it had changed anything, so that `begun` starts with its rows.
    is_intact: bool,
}

impl<S: Sink> Driver<S> {
    /// A driver for `input`, which is number `index` of the query's streams.
    pub async fn new(query: &Query, index: usize, input: BatchStream, sink: S) -> Result<Self> {
        let worker = query.worker(index).await?;
        let morsels = Morsels::new(query, input, worker.account().room());
        Ok(Self {
            sink: Arc::new(Mutex::new(sink)),
            worker,
            morsels,
            begun: None,
            is_intact: false,
        })
    }

    pub fn sink(&self) -> MutexGuard<'_, S> {
        self.sink.lock()
    }

    /// Takes one turn, and says whether there may be more.
    async fn step(&mut self) -> Result<bool> {
        let (room, sink) = (self.worker.account().room(), Arc::clone(&self.sink));
        let demand = self.sink().demand(room);
        if demand.is_met {
            return Ok(false);
        }
        let next = match self.begun.take() {
            None => self.morsels.next(&demand).await?,
            begun => begun,
        };
        let Some(mut next) = next else {
            if S::FLUSHES {
                self.worker
                    .run(SLACK, move |stream| sink.lock().flush(stream))
                    .await?;
            }
            return Ok(false);
        };
        let rows = next.morsels.last().map_or(0, Morsel::rows);
        let bytes = SLACK + next.device_bytes + self.sink().reservation(rows, room);
        let work = move |stream: &Stream| {
            let failure = push(&mut *sink.lock(), stream, &mut next.morsels)?;
            Ok(((!next.morsels.is_empty()).then_some(next), failure))
        };
        let failure;
        (self.begun, failure) = self.worker.run(bytes, work).await?;
        self.is_intact = failure.is_some() && !self.sink().is_amid_morsel();
        failure.map_or(Ok(true), Err)
    }

    /// Feeds the sink until the input ends, or its demand is met.
    pub async fn drain(mut self) -> Result<Self> {
        while self.step().await? {}
        Ok(self)
    }

    /// The same, up to a morsel for which memory runs out. It says whether there was none.
    pub async fn drain_while_room(mut self) -> Result<(Self, bool)> {
        loop {
            match self.step().await {
                Ok(true) => {}
                Ok(false) => return Ok((self, true)),
                Err(DataFusionError::ResourcesExhausted(_)) if self.is_intact => {
                    return Ok((self, false));
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// The rows that the sink has not had.
    pub fn into_rest(self) -> BatchStream {
        let begun = self
            .begun
            .into_iter()
            .flat_map(|begun| begun.morsels.into_iter().rev());
        stream_of(begun.flat_map(Morsel::into_batches).collect())
            .chain(self.morsels.into_rest())
            .boxed()
    }

    /// What follows the sink's output once a turn has failed with `error`.
    fn after(self, error: DataFusionError) -> BatchStream {
        let sink = Arc::clone(&self.sink);
        let lacks_memory =
            self.is_intact && matches!(error, DataFusionError::ResourcesExhausted(_));
        let rest = lacks_memory
            .then(|| sink.lock().hand_over(self.into_rest()))
            .flatten();
        rest.unwrap_or(Err(error))
            .unwrap_or_else(|error| stream::iter([Err(error)]).boxed())
    }

    /// The sink's output, for which it is fed. A limit may be content with what comes before an error.
    pub fn into_output(self) -> BatchStream {
        let turns = stream::unfold(Some(self), |driver| async {
            let mut driver = driver?;
            let outcome = driver.step().await;
            let ready = driver
                .sink()
                .output()
                .map(std::mem::take)
                .into_iter()
                .flatten()
                .map(Ok);
            let (rest, driver) = match outcome {
                Ok(has_more) => (stream::empty().boxed(), has_more.then_some(driver)),
                Err(error) => (driver.after(error), None),
            };
            Some((stream::iter(ready).chain(rest), driver))
        });
        turns.flatten().boxed()
    }
}
