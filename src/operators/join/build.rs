//! Collects the side that builds, and makes its table.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use datafusion::common::{Result, internal_err};

use super::band::SortedTable;
use super::{BoundJoin, LEFT, RIGHT, Singles};
use crate::codegen::{Bindings, Keep};
use crate::column::{DeviceBatch, DeviceColumn};
use crate::device::Stream;
use crate::pipeline::{
    Batch, BatchStream, Demand, Driver, Morsel, Query, Rows, SLACK, Sink, if_room, in_parallel,
    stream_of,
};
use crate::primitives::{BuildRows, JoinIndex};

/// A morsel of rows on the device takes one part in so many of the device's room.
pub(super) const ROOM_SHARE: usize = 16;
/// Beyond so many rows that build, one turn would reserve too much for those that a filter drops.
const MOST_ONE_TURN_ROWS: usize = 1 << 24;

/// The side that builds, and its index.
pub(super) struct Built {
    pub join: Arc<BoundJoin>,
    pub side: usize,
    pub rows: DeviceBatch,
    pub index: JoinIndex,
    pub sorted: Option<SortedTable>,
    /// Whether each row has matched, if the join asks.
    pub flags: Option<Arc<DeviceColumn>>,
    /// What `NOT IN` must know: whether the other side has had a row, and one with no key.
    pub has_probe_row: AtomicBool,
    pub has_probe_null: AtomicBool,
}

/// Keeps what the program of the side that builds writes, for as long as the device has room.
struct Collect {
    join: Arc<BoundJoin>,
    side: usize,
    query: Query,
    kept: Vec<DeviceBatch>,
    /// What it had no room for.
    on_host: Vec<Batch>,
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

    fn complete_key_filter(&self) {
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

fn without_word(mut batch: DeviceBatch) -> DeviceBatch {
    batch.columns.pop();
    batch
}

impl Sink for Collect {
    type Prepared = DeviceBatch;

    fn demand(&self, room: usize) -> Demand {
        let side = &self.join.sides[self.side];
        Demand {
            columns: Arc::clone(&side.columns),
            row_bytes: 2 * side.row_bytes(),
            most_device_rows: Some(room / ROOM_SHARE / side.row_bytes()),
            is_met: !self.on_host.is_empty(),
            ..Demand::default()
        }
    }

    fn prepare(&self, stream: &Stream, morsel: &Morsel) -> Result<DeviceBatch> {
        self.join.read_to_build(stream, self.side, morsel)
    }

    fn commit(&mut self, stream: &Stream, rows: DeviceBatch) -> Result<()> {
        match rows.rows() {
            0 => {}
            _ if stream.account().try_keep() => self.kept.push(rows),
            _ => self
                .on_host
                .extend(self.query.download(stream, without_word(rows))?),
        }
        Ok(())
    }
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
        let built = Built::new(stream, join, side, &[rows], None)?;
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
    let sizes = inputs.each_ref().map(|rows| match rows {
        Rows::Resident(all) => Some(all.rows()),
        Rows::Streams(_) => None,
    });
    let side = if join.swaps(sizes) { RIGHT } else { LEFT };
    inputs.rotate_left(side);
    let ([build, probe], own_query) = (inputs, join.query_of(&query, side));
    if let (Rows::Resident(own), Rows::Resident(other)) = (&build, &probe)
        && own.rows() <= MOST_ONE_TURN_ROWS
        && !query.is_eager
        && let Some(rows) = in_one_turn(&join, &query, side, [own, other]).await?
    {
        join.complete_key_filter();
        return Ok(rows);
    }
    // Measuring takes as long as a small join, so it is for the one that has to wait for the host anyway.
    let worker = match sizes[side] {
        Some(_) => query.worker(0).await?,
        None => query.measuring_worker().await?,
    };

    let collect = |(index, input)| {
        let query = Query {
            is_eager: false,
            ..own_query.clone()
        };
        let sink = Collect {
            join: Arc::clone(&join),
            side,
            query: query.clone(),
            kept: Vec::new(),
            on_host: Vec::new(),
        };
        async move { Driver::new(&query, index, input, sink).await?.drain().await }
    };
    let (mut kept, mut on_host, mut unread) = (Vec::new(), Vec::new(), Vec::<BatchStream>::new());
    for driver in in_parallel(
        build
            .into_streams(1, 0)
            .into_iter()
            .enumerate()
            .map(collect),
    )
    .await?
    {
        kept.append(&mut driver.sink().kept);
        on_host.append(&mut driver.sink().on_host);
        unread.push(driver.into_rest());
    }
    if on_host.is_empty() {
        let rows: usize = kept.iter().map(DeviceBatch::rows).sum();
        let bytes = SLACK + rows * (join.sides[side].row_bytes() + JoinIndex::ROW_BYTES);
        let (this, parts) = (Arc::clone(&join), kept.clone());
        let built = worker.run(bytes, move |stream| {
            let built = Built::new(stream, this, side, &parts, None)?;
            let prefilter = if_room(built.key_filter(stream))?.flatten();
            Ok(stream.account().try_keep().then_some((built, prefilter)))
        });
        if let Some((built, prefilter)) = if_room(built.await)?.flatten() {
            drop((kept, unread));
            if let Some(bounds) = join.bounds.as_ref().filter(|_| side == LEFT) {
                bounds.publish(&query, &built.rows).await?;
            }
            join.complete_key_filter();
            return Arc::new(built).probe(query, probe, prefilter).await;
        }
    }
    let collected = kept
        .into_iter()
        .map(without_word)
        .map(Batch::Device)
        .chain(on_host);
    let collected = own_query.to_host(0, &own_query.schema, stream_of(collected.collect()));
    let mut build = join.projected_on_host(&query, side, Rows::Streams(unread));
    build.push(collected);
    let probe = join.projected_on_host(&query, 1 - side, probe);
    join.split(query, side, build, probe).await
}

impl Built {
    /// The table of all the `parts`, with the `flags` that it had before, if any.
    pub(super) fn new(
        stream: &Stream,
        join: Arc<BoundJoin>,
        side: usize,
        parts: &[DeviceBatch],
        flags: Option<&[u8]>,
    ) -> Result<Self> {
        let (layouts, word) = (&join.sides[side].layouts, join.sides[side].word());
        let rows = DeviceBatch::concatenate(stream, layouts, parts)?;
        let keys = BuildRows {
            keys: rows.values(stream, word)?,
            values: 0,
            valid: rows.validity(stream, word)?,
            count: rows.rows(),
        };
        let (index, sorted) = match &join.bands {
            Some(bands) => {
                let (index, sorted) = SortedTable::new(stream, &bands[side], &rows)?;
                (index, Some(sorted))
            }
            // SAFETY: the word is a column of `u64` in a batch of so many rows.
            None => (unsafe { JoinIndex::new::<u64, u64>(stream, keys)? }, None),
        };
        let flags = (join.spec.singles(side) != Singles::None).then(|| match flags {
            Some(flags) => Ok(DeviceColumn::of_flags(stream.upload(flags)?)),
            None => DeviceColumn::flags(stream, rows.rows()),
        });
        Ok(Self {
            flags: flags.transpose()?,
            join,
            side,
            rows,
            index,
            sorted,
            has_probe_row: false.into(),
            has_probe_null: false.into(),
        })
    }
}
