//! Opens a join's right input only if its left one has a row that counts, as stock DataFusion does.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use datafusion::common::{Result, internal_err};
use futures::channel::oneshot::Sender;
use futures::future::{self, Either, try_join};
use futures::{FutureExt, StreamExt};

use super::build::{ROOM_SHARE, peeked_bytes};
use super::sieve::Left;
use super::{BoundJoin, LEFT, RIGHT};
use crate::codegen::{Input, Step};
use crate::column::DeviceBatch;
use crate::device::Stream;
use crate::pipeline::{
    Batch, Demand, Effect, Morsel, Opened, Opening, Query, Rows, Sink, drain_all, stream_of,
};

/// The rows on the device that are searched at a time. A row that counts is nearly always among the first.
const SEARCHED_ROWS: usize = 1 << 20;

/// Drops the morsels of one stream of the left input until any stream has a row that counts.
struct Search {
    join: Arc<BoundJoin>,
    has_row: Arc<AtomicBool>,
    kept: Vec<Batch>,
}

impl Sink for Search {
    type Prepared = Option<Morsel>;

    fn demand(&self, room: usize) -> Demand {
        let side = &self.join.sides[LEFT];
        Demand {
            columns: Arc::clone(&side.columns),
            row_bytes: 2 * side.row_bytes(),
            most_device_rows: Some(SEARCHED_ROWS.min(room / ROOM_SHARE / side.row_bytes())),
            starts_small: true,
            is_met: self.has_row.load(Relaxed),
            ..Demand::default()
        }
    }

    fn prepare(&self, stream: &Stream, morsel: &Morsel) -> Result<Self::Prepared> {
        let rows = self
            .join
            .read(stream, LEFT, morsel, None, self.join.keep_to_build(LEFT))?;
        Ok((rows.rows() > 0).then(|| morsel.clone()))
    }

    fn commit(&mut self, _: &Stream, morsel: Self::Prepared) -> Result<()> {
        self.has_row.fetch_or(morsel.is_some(), Relaxed);
        self.kept
            .extend(morsel.into_iter().flat_map(Morsel::into_batches));
        Ok(())
    }
}

impl BoundJoin {
    pub(super) async fn open_inputs(
        self: Arc<Self>,
        query: Query,
        inputs: Vec<Opening>,
    ) -> Result<Vec<Opened>> {
        let Ok([left, right]) = <[Opening; 2]>::try_from(inputs) else {
            return internal_err!("a join takes two inputs");
        };
        // Only a scan is sure to be left unread until the table is built.
        let is_idle = right.effect == Effect::None && self.spec.is_scan[RIGHT];
        if is_idle || self.spec.needs_unmatched(RIGHT) {
            let both = try_join((left.open)(None), (right.open)(None));
            return Ok(<[Opened; 2]>::from(both.await?).into());
        }
        let (keys, sender) = right
            .is_large
            .then(|| self.wanted_keys(&query))
            .flatten()
            .unzip();
        let (effect, left, right) = (right.effect, (left.open)(None), (right.open)(keys));
        let (left, right) = match effect <= Effect::Brief && sender.is_none() {
            // Rows that are all there cost nothing more, so it does not matter whether they are needed.
            true => match try_join(left, right.map(Ok)).await? {
                (left, Ok(right)) if matches!(right.rows, Rows::Resident(_)) => {
                    return Ok(vec![left, right]);
                }
                (left, right) => (future::ok(left).boxed(), future::ready(right).boxed()),
            },
            false => (left, right),
        };
        let searched = pin!(async {
            self.search(&query, left.await?.written().await?, sender)
                .await
        });
        // Work that nothing else sees may start meanwhile. Its error counts only if its rows are needed.
        let ((left, has_row), right) = match effect {
            Effect::Reads => (searched.await?, right),
            _ => match future::select(searched, right).await {
                Either::Left((left, right)) => (left?, right),
                Either::Right((right, left)) => (left.await?, Box::pin(future::ready(right)) as _),
            },
        };
        let right = match has_row {
            true => right.await?,
            false => Opened::new(
                self.sides[RIGHT].input.layout.clone().streamed(),
                Rows::Streams(Vec::new()),
            ),
        };
        Ok(vec![left, right])
    }

    /// Whether each of these `rows` of the left input is sure to count: no filter drops it, and no key is null.
    fn counts_all(&self, rows: &DeviceBatch) -> bool {
        let steps = &self.sides[LEFT].input.steps;
        let is_valid = |key: &usize| {
            let column = Step::source_of(steps, *key).and_then(|column| rows.column(column).ok());
            column.is_some_and(|column| {
                column.validity.is_none() && !column.layout.data_type.is_null()
            })
        };
        self.bands.is_none()
            && !steps.iter().any(|step| matches!(step, Step::Filter(_)))
            && self.spec.keys[LEFT].iter().all(is_valid)
    }

    /// The rows of `left` that count, perhaps with others, and whether there are any. If they are few, `sender` gets them too.
    async fn search(
        self: &Arc<Self>,
        query: &Query,
        left: Opened,
        sender: Option<Sender<Left>>,
    ) -> Result<(Opened, bool)> {
        let mut inputs = self.sides.each_ref().map(|side| Input {
            steps: side.input.steps[..side.input.steps.len() - 1].to_vec(),
            ..side.input.clone()
        });
        let join =
            match std::mem::replace(&mut inputs[LEFT].layout, left.layout.clone()) == left.layout {
                true => Arc::clone(self),
                false => Arc::new(Self::new(&self.spec, &inputs)?),
            };
        let resident = match &left.rows {
            Rows::Resident(all) => Some(Rows::Resident(all.clone())),
            Rows::Streams(_) => None,
        };
        let is_sure =
            matches!(&left.rows, Rows::Resident(all) if all.rows() > 0 && join.counts_all(all));
        let has_row = Arc::new(AtomicBool::new(is_sure));
        let search = |_| Search {
            join: Arc::clone(&join),
            has_row: Arc::clone(&has_row),
            kept: Vec::new(),
        };
        let searched = if is_sure {
            Vec::new()
        } else {
            left.rows.into_streams(1, 0)
        };
        let drivers = drain_all(query, searched, search).await?;
        let streams = drivers.into_iter().map(|driver| {
            let kept = std::mem::take(&mut driver.sink().kept);
            stream_of(kept).chain(driver.into_rest()).boxed()
        });
        let mut rows = resident.unwrap_or(Rows::Streams(streams.collect()));
        if let Some(sender) = sender.filter(|sender| !sender.is_canceled()) {
            let room = query.gpu.room();
            if let (_, Some(all)) = rows.peek(peeked_bytes(room), usize::MAX).await? {
                let _ = sender.send((join, all));
            }
        }
        Ok((Opened { rows, ..left }, has_row.load(Relaxed)))
    }
}
