//! Collects the side that builds, and makes its table.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use datafusion::common::{Result, internal_err};

use super::band::SortedTable;
use super::{BoundJoin, LEFT, RIGHT, Singles};
use crate::codegen::{Bindings, Keep};
use crate::column::{DeviceBatch, DeviceColumn, Kind};
use crate::device::Stream;
use crate::pipeline::{Morsel, Query, Rows, SLACK, collect, if_room};
use crate::primitives::{BuildRows, JoinIndex};

/// A morsel of rows on the device takes one part in so many of the device's room.
pub(super) const ROOM_SHARE: usize = 16;
/// Beyond so many rows that build, one turn would reserve too much for those that a filter drops.
const MOST_ONE_TURN_ROWS: usize = 1 << 24;

/// The right side builds in place of a large left one if all its rows come within one part in so many of the room.
const RIVAL_SHARE: usize = 4;

/// The most bytes of the left side that a join looks at before it builds.
pub(super) fn peeked_bytes(room: usize) -> usize {
    (room / ROOM_SHARE).min(256 << 20)
}

/// The side that builds, and its index.
pub(super) struct Built {
    pub join: Arc<BoundJoin>,
    pub side: usize,
    pub rows: DeviceBatch,
    pub index: Arc<JoinIndex>,
    pub sorted: Option<SortedTable>,
    /// Whether each row has matched, if the join asks.
    pub flags: Option<Arc<DeviceColumn>>,
    /// What `NOT IN` must know: whether the other side has had a row, and one with no key.
    pub has_probe_row: AtomicBool,
    pub has_probe_null: AtomicBool,
}

impl BoundJoin {
    /// Runs the program of `side`. It probes `index`, if there is one.
    pub(super) fn read(
        &self,
        stream: &Stream,
        side: usize,
        morsel: &Morsel,
        index: Option<&JoinIndex>,
        keep: Keep,
    ) -> Result<DeviceBatch> {
        let side = &self.sides[side];
        let batch = morsel.on_device(stream, &side.input.schema, &side.columns)?;
        let join_view = index
            .map(|index| index.view(stream))
            .transpose()?
            .unwrap_or_default();
        side.program.run_with(
            stream,
            &batch,
            Bindings {
                join_view,
                keep,
                ..Bindings::default()
            },
        )
    }

    /// The rows of `side` that count if that builds.
    pub(super) fn keep_to_build(&self, side: usize) -> Keep {
        match self.spec.needs_unmatched(side) {
            true => Keep::All,
            false => Keep::WithKey,
        }
    }

    /// What the program of `side` writes if that builds.
    pub(super) fn read_to_build(
        &self,
        stream: &Stream,
        side: usize,
        morsel: &Morsel,
    ) -> Result<DeviceBatch> {
        let rows = self.read(stream, side, morsel, None, self.keep_to_build(side))?;
        Ok(DeviceBatch::concatenate(
            stream,
            &self.sides[side].layouts,
            &[rows],
        )?)
    }

    /// The side with fewer rows, as far as a look at the first of those on the device can tell.
    async fn side_that_builds(
        &self,
        query: &Query,
        [left, right]: &mut [Rows; 2],
    ) -> Result<usize> {
        let size = |rows: &Rows| match rows {
            Rows::Resident(all) => Some(all.rows()),
            Rows::Streams(_) => None,
        };
        if self.swaps([size(left), size(right)]) {
            return Ok(RIGHT);
        } else if query.is_eager || self.spec.is_null_aware || size(left).and(size(right)).is_some()
        {
            return Ok(LEFT);
        }
        let room = query.gpu.room();
        let left_rows = match size(left).or(self.spec.left_rows) {
            Some(rows) => rows,
            None => left.peek(peeked_bytes(room), usize::MAX).await?.0,
        };
        // DataFusion knows a scan's rows, and any table will do that is small.
        let is_large =
            left_rows * (self.sides[LEFT].row_bytes() + JoinIndex::ROW_BYTES) > room / ROOM_SHARE;
        let looks = size(right).is_some() || (is_large && !self.spec.is_scan[RIGHT]);
        let swaps = looks
            && matches!(right.peek(room / RIVAL_SHARE, left_rows / 2).await?, (rows, Some(_)) if rows < left_rows);
        Ok(if swaps { RIGHT } else { LEFT })
    }

    pub(super) fn complete_key_filter(&self) {
        if let Some(keys) = &self.spec.key_filter {
            keys.filter.mark_complete();
        }
    }

    /// A query whose rows are the projected ones of `side`.
    pub(super) fn query_of(&self, query: &Query, side: usize) -> Query {
        Query {
            schema: self.sides[side].input.output_schema(),
            ..query.clone()
        }
    }
}

fn keys_of(stream: &Stream, rows: &DeviceBatch, word: usize) -> Result<BuildRows> {
    assert_eq!(rows.column(word)?.layout.stored(), Kind::U64);
    Ok(BuildRows {
        keys: rows.values(stream, word)?,
        values: 0,
        valid: rows.validity(stream, word)?,
        count: rows.rows(),
    })
}

/// The numbers of `rows`, by their column at `word`.
pub(super) fn index_of(stream: &Stream, rows: &DeviceBatch, word: usize) -> Result<JoinIndex> {
    // SAFETY: the word is a column of `u64` in a batch of so many rows.
    Ok(unsafe { JoinIndex::new::<u64, u64>(stream, keys_of(stream, rows, word)?)? })
}

pub(super) fn without_word(mut batch: DeviceBatch) -> DeviceBatch {
    batch.columns.pop();
    batch
}

/// The join of the resident rows of `side` and of the other, unless it needs more memory or has too many pairs.
async fn in_one_turn(
    join: &Arc<BoundJoin>,
    query: &Query,
    side: usize,
    inputs: [&DeviceBatch; 2],
) -> Result<Option<Rows>> {
    let (join, own_query, [own, other]) =
        (Arc::clone(join), query.clone(), inputs.map(Clone::clone));
    let bytes = own.rows() * (2 * join.sides[side].row_bytes() + JoinIndex::ROW_BYTES)
        + other.rows() * join.probe_row_bytes(1 - side);
    let work = move |stream: &Stream| {
        let rows = join.read_to_build(stream, side, &Morsel::Device(own))?;
        let built = Built::new(stream, join, side, &[rows])?;
        let rows = if built.ignores_probes() {
            0
        } else {
            usize::MAX
        };
        built.at_once(stream, &own_query, other.slice(0, rows))
    };
    Ok(if_room(query.worker(0).await?.run(SLACK + bytes, work).await)?.flatten())
}

pub(super) async fn join(join: Arc<BoundJoin>, query: Query, inputs: Vec<Rows>) -> Result<Rows> {
    let Ok(mut inputs) = <[Rows; 2]>::try_from(inputs) else {
        return internal_err!("a join takes two inputs");
    };
    let side = join.side_that_builds(&query, &mut inputs).await?;
    join_with(join, query, side, inputs).await
}

/// The join's rows, where `side` builds.
pub(super) async fn join_with(
    join: Arc<BoundJoin>,
    query: Query,
    side: usize,
    mut inputs: [Rows; 2],
) -> Result<Rows> {
    inputs.rotate_left(side);
    let [build, probe] = inputs;
    if let (Rows::Resident(own), Rows::Resident(other)) = (&build, &probe)
        && own.rows() <= MOST_ONE_TURN_ROWS
        && !query.is_eager
        && let Some(rows) = in_one_turn(&join, &query, side, [own, other]).await?
    {
        join.complete_key_filter();
        return Ok(rows);
    }
    // Measuring takes as long as a small join, so it is for the one that has to wait for the host anyway.
    let worker = match build {
        Rows::Resident(_) => query.worker(0).await?,
        Rows::Streams(_) => query.measuring_worker().await?,
    };

    let (this, own) = (Arc::clone(&join), &join.sides[side]);
    let read = move |stream: &Stream, morsel: &Morsel| this.read_to_build(stream, side, morsel);
    let (mut kept, mut unread) = (Vec::new(), Vec::new());
    for part in collect(
        &query,
        build.into_streams(1, 0),
        (&own.columns, own.row_bytes()),
        read,
    )
    .await?
    {
        kept.extend(part.rows);
        unread.extend(part.unread);
    }
    if unread.is_empty() {
        let rows: usize = kept.iter().map(DeviceBatch::rows).sum();
        let bytes = SLACK + rows * (join.sides[side].row_bytes() + JoinIndex::ROW_BYTES);
        let (this, parts) = (Arc::clone(&join), kept.clone());
        let built = worker.run(bytes, move |stream| {
            let built = Built::new(stream, this, side, &parts)?;
            let prefilter = if_room(built.key_filter(stream))?.flatten();
            Ok(stream.account().try_keep().then_some((built, prefilter)))
        });
        if let Some((built, prefilter)) = if_room(built.await)?.flatten() {
            drop(kept);
            if let Some(bounds) = join.bounds.as_ref().filter(|_| side == LEFT) {
                bounds.publish(&query, &built.rows).await?;
            }
            join.complete_key_filter();
            return Arc::new(built).probe(query, probe, prefilter).await;
        }
    }
    let mut unread = [unread, probe.into_streams(query.parallelism(), 0)];
    unread.rotate_left(side);
    join.split(query, (side, kept), unread).await
}

impl Built {
    /// The table of all the `parts`.
    pub(super) fn new(
        stream: &Stream,
        join: Arc<BoundJoin>,
        side: usize,
        parts: &[DeviceBatch],
    ) -> Result<Self> {
        let (layouts, word) = (&join.sides[side].layouts, join.sides[side].word());
        let rows = DeviceBatch::concatenate(stream, layouts, parts)?;
        let (index, sorted) = match &join.bands {
            Some(bands) => {
                let (index, sorted) = SortedTable::new(stream, &bands[side], &rows)?;
                (index, Some(sorted))
            }
            None => (index_of(stream, &rows, word)?, None),
        };
        let flags = (join.spec.singles(side) != Singles::None)
            .then(|| DeviceColumn::flags(stream, rows.rows()));
        Ok(Self {
            flags: flags.transpose()?,
            has_probe_row: join.has_right_row().into(),
            has_probe_null: false.into(),
            join,
            side,
            rows,
            index: Arc::new(index),
            sorted,
        })
    }

    /// The table of `rows`, which needs no flags and no band, unless a key repeats.
    pub(super) fn if_unique(
        stream: &Stream,
        join: &Arc<BoundJoin>,
        side: usize,
        rows: DeviceBatch,
    ) -> Result<Option<Self>> {
        let keys = keys_of(stream, &rows, join.sides[side].word())?;
        // SAFETY: as in `index_of`.
        let index = unsafe { JoinIndex::build::<u64, u64>(stream, keys, false)? };
        Ok(index.map(|index| Self::plain(Arc::clone(join), side, rows, Arc::new(index))))
    }

    /// One with no flags and no band.
    pub(super) fn plain(
        join: Arc<BoundJoin>,
        side: usize,
        rows: DeviceBatch,
        index: Arc<JoinIndex>,
    ) -> Self {
        Self {
            join,
            side,
            rows,
            index,
            sorted: None,
            flags: None,
            has_probe_row: false.into(),
            has_probe_null: false.into(),
        }
    }
}
