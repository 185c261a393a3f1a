//! A join whose table the device cannot hold at once.
//!
//! The device orders each morsel of both sides by the hash of its keys, and the morsels wait on the host. Each part of
//! them is then a join of its own, which may be split again.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use datafusion::common::Result;
use datafusion::physical_expr::expressions::Column;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};

use super::build::{Built, without_word};
use super::pairs::keyless;
use super::{BoundJoin, Join, LEFT, RIGHT};
use crate::codegen::{Expr, Input, Keep, Step};
use crate::column::DeviceBatch;
use crate::device::Stream;
use crate::operators::spill::{Chunk, Host, RowStore, Slice};
use crate::pipeline::{
    Batch, BatchStream, Demand, Driver, HostStream, LARGE_SHARE, Morsel, Query, Rows, SLACK, Sink,
    blocking, if_room, in_parallel, stream_of,
};
use crate::primitives::{JoinIndex, SPLIT_PARTS};

/// A part's table takes one part in so many of the device's room.
const ROOM_SHARE: usize = 12;
/// So many parts are joined at once, so that the copies of one overlap the work of another.
const PARTS_AT_ONCE: usize = 4;
/// With less room than this, a second split would take longer than DataFusion's own join.
const LEAST_ROOM_TO_SPLIT_AGAIN: usize = 64 << 20;
/// By then, a part that is too large has one key.
const MOST_LEVELS: u64 = 4;

/// What the join of one part knows of the whole.
#[derive(Debug)]
pub(super) struct Whole {
    host: Arc<Host>,
    /// How often its keys have been split.
    level: u64,
    /// Whether the right side of a `NOT IN` has a row, and one with no key.
    has_row: AtomicBool,
    has_null: AtomicBool,
}

/// A morsel, and the first row of each hash there.
struct Hashed(Arc<Chunk>, Vec<u32>);

struct Split {
    join: Arc<BoundJoin>,
    query: Query,
    whole: Arc<Whole>,
    stores: [Arc<RowStore>; 2],
    room: usize,
    /// The rows of the side that was to build: so far, and as the plan expects of a scan.
    rows: AtomicUsize,
    expected_rows: Option<usize>,
}

/// Both sides' rows of some hashes, and the device memory that each would take as a table.
#[derive(Default)]
struct Part {
    slices: [Vec<Slice>; 2],
    bytes: [usize; 2],
}

/// Which of a join's rows are on their way to the host.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    /// Those that the program of the side that was to build has written.
    Kept,
    Build,
    Probe,
}

/// Moves one stream of one side to the host.
struct Spill {
    split: Arc<Split>,
    side: usize,
    source: Source,
    hashed: Vec<Hashed>,
}

impl Sink for Spill {
    type Prepared = Option<Hashed>;

    fn demand(&self, room: usize) -> Demand {
        let side = &self.split.join.sides[self.side];
        let row_bytes = 2 * side.row_bytes() + self.split.stores[self.side].row_bytes();
        Demand {
            columns: Arc::clone(&side.columns),
            most_device_rows: Some(room / LARGE_SHARE / row_bytes),
            is_large: true,
            is_met: self.split.is_hopeless(),
            row_bytes,
            ..Demand::default()
        }
    }

    fn prepare(&self, stream: &Stream, morsel: &Morsel) -> Result<Option<Hashed>> {
        let (
            Split {
                join,
                whole,
                stores,
                ..
            },
            side,
        ) = (&*self.split, self.side);
        let is_listed = join.spec.is_null_aware && side == RIGHT;
        let rows = match morsel {
            Morsel::Device(rows) if self.source == Source::Kept => rows.clone(),
            _ if is_listed => join.read(stream, side, morsel, None, Keep::All)?,
            _ => join.read(stream, side, morsel, None, join.keep_to_build(side))?,
        };
        let word = join.sides[side].word();
        if rows.rows() == 0 {
            return Ok(None);
        } else if is_listed {
            let has_null = keyless(stream, &rows, word)?.is_some_and(|rows| rows.count > 0);
            whole.has_null.fetch_or(has_null, Relaxed);
            whole.has_row.store(true, Relaxed);
        }
        let (order, starts) = rows.by_hash(stream, word, whole.level)?;
        let rows = order.take_all(stream, &without_word(rows))?;
        Ok(Some(Hashed(stores[side].add(stream, rows)?, starts)))
    }

    fn commit(&mut self, _: &Stream, hashed: Option<Hashed>) -> Result<()> {
        if let Some(Hashed(chunk, _)) = hashed.as_ref().filter(|_| self.source != Source::Probe) {
            self.split.rows.fetch_add(chunk.rows(), Relaxed);
        }
        self.hashed.extend(hashed);
        Ok(())
    }
}

impl BoundJoin {
    /// Whether it joins a part of a `NOT IN` whose right side has a row in some part.
    pub(super) fn has_right_row(&self) -> bool {
        self.whole
            .as_ref()
            .is_some_and(|whole| whole.has_row.load(Relaxed))
    }

    /// The same join, for a part of `whole`.
    fn of_part(&self, whole: &Arc<Whole>) -> Result<Arc<Self>> {
        let schemas = self.sides.each_ref().map(|side| side.input.output_schema());
        let unchanged = |side: usize| {
            let columns = (0..schemas[side].fields().len())
                .map(|index| Arc::new(Column::new("", index)) as Expr);
            Step::Project(columns.collect(), Arc::clone(&schemas[side]))
        };
        let spec = Join {
            projections: [LEFT, RIGHT].map(unchanged),
            key_filter: None,
            is_scan: [false; 2],
            ..self.spec.clone()
        };
        let inputs = schemas
            .clone()
            .map(|schema| Input::on_host(schema, Vec::new()));
        Ok(Arc::new(Self {
            whole: Some(Arc::clone(whole)),
            ..Self::new(&spec, &inputs)?
        }))
    }

    /// The join's rows, from what was `kept` of the `side` that was to build, and the `unread` rows of each side.
    pub(super) fn split(
        self: Arc<Self>,
        query: Query,
        (side, kept): (usize, Vec<DeviceBatch>),
        unread: [Vec<BatchStream>; 2],
    ) -> BoxFuture<'static, Result<Rows>> {
        async move {
            let above = self.whole.as_deref();
            let whole = Arc::new(Whole {
                host: above.map_or_else(
                    || Host::new(&query, "CudaJoinExec"),
                    |all| Arc::clone(&all.host),
                ),
                level: above.map_or(0, |all| all.level + 1),
                has_row: self.has_right_row().into(),
                has_null: false.into(),
            });
            let store = |side| {
                let query = Query {
                    feeds_device: true,
                    ..self.query_of(&query, side)
                };
                RowStore::new(query, &whole.host)
            };
            let split = Split {
                stores: [LEFT, RIGHT].map(store),
                room: query.worker(0).await?.account().room(),
                rows: 0.into(),
                expected_rows: self
                    .spec
                    .left_rows
                    .filter(|_| side == LEFT && above.is_none()),
                join: self,
                query,
                whole,
            };
            Arc::new(split).run(side, kept, unread).await
        }
        .boxed()
    }
}

impl Split {
    async fn run(
        self: Arc<Self>,
        side: usize,
        kept: Vec<DeviceBatch>,
        mut unread: [Vec<BatchStream>; 2],
    ) -> Result<Rows> {
        let (mut hashed, mut kept) = (
            [Vec::new(), Vec::new()],
            dealt(kept.into_iter().map(Batch::Device)),
        );
        // No hash splits a join with no keys, and a limit should not wait for the end of both sides.
        let mut splits = !self.join.spec.keys[side].is_empty()
            && !self.query.is_eager
            && self.whole.level < MOST_LEVELS;
        splits = splits
            && self
                .spill(side, Source::Kept, &mut kept, &mut hashed[side])
                .await?;
        for (side, source) in [(side, Source::Build), (1 - side, Source::Probe)] {
            splits = splits
                && self
                    .spill(side, source, &mut unread[side], &mut hashed[side])
                    .await?;
        }
        if !splits {
            let mut streams = [LEFT, RIGHT].map(|side| {
                let unread = Rows::Streams(std::mem::take(&mut unread[side]));
                let mut streams = self.join.projected_on_host(&self.query, side, unread);
                let all = hashed[side]
                    .drain(..)
                    .map(|Hashed(chunk, _)| (0..chunk.rows(), chunk));
                streams.push(self.on_host(side, all.map(|(rows, chunk)| (chunk, rows)).collect()));
                streams
            });
            let schema = &self.stores[side].query.schema;
            streams[side].extend(kept.into_iter().map(|rows| {
                let rows = rows.map_ok(|batch| match batch {
                    Batch::Device(rows) => Batch::Device(without_word(rows)),
                    on_host => on_host,
                });
                self.query.to_host(0, schema, rows.boxed())
            }));
            return self.join.join_on_host(&self.query, streams);
        }
        if self.whole.has_null.load(Relaxed) {
            return Ok(Rows::Streams(Vec::new()));
        }
        let (this, join) = (Arc::clone(&self), self.join.of_part(&self.whole)?);
        let (side, parts) = blocking(move || this.parts(&hashed)).await?;
        self.query.count("join_parts", parts.len());
        let all_bytes: usize = parts.iter().map(|part| part.bytes[side]).sum();
        let streams = dealt(parts).into_iter().map(|parts| {
            let (this, join) = (Arc::clone(&self), Arc::clone(&join));
            let rows = parts.and_then(move |part| {
                let has_hot_key = this.whole.level > 0 && part.bytes[side] > all_bytes / 4 * 3;
                Arc::clone(&this).join_part(Arc::clone(&join), side, part, has_hot_key)
            });
            rows.try_flatten().boxed()
        });
        Ok(Rows::Streams(streams.collect()))
    }

    fn is_hopeless(&self) -> bool {
        let most_bytes = SPLIT_PARTS * self.room / ROOM_SHARE;
        let rows = self.rows.load(Relaxed).max(self.expected_rows.unwrap_or(0));
        self.room < LEAST_ROOM_TO_SPLIT_AGAIN && rows > most_bytes / JoinIndex::ROW_BYTES
    }

    /// Adds the rows of `streams` to `hashed`, and says whether there was room for all. The others stay in `streams`.
    async fn spill(
        self: &Arc<Self>,
        side: usize,
        source: Source,
        streams: &mut Vec<BatchStream>,
        hashed: &mut Vec<Hashed>,
    ) -> Result<bool> {
        let spill = |(index, input)| {
            let sink = Spill {
                split: Arc::clone(self),
                side,
                source,
                hashed: Vec::new(),
            };
            let query = self.query.clone();
            async move {
                Driver::new(&query, index, input, sink)
                    .await?
                    .drain_while_room()
                    .await
            }
        };
        for (driver, has_room) in
            in_parallel(std::mem::take(streams).into_iter().enumerate().map(spill)).await?
        {
            hashed.append(&mut driver.sink().hashed);
            streams.extend((!has_room || self.is_hopeless()).then(|| driver.into_rest()));
        }
        Ok(streams.is_empty())
    }

    /// The side that builds, and parts of whole hashes that should each fit.
    fn parts(&self, hashed: &[Vec<Hashed>; 2]) -> Result<(usize, Vec<Part>)> {
        let mut sizes = [[0; SPLIT_PARTS]; 2];
        for (side, sizes) in sizes.iter_mut().enumerate() {
            let row_bytes = self.stores[side].row_bytes() + JoinIndex::ROW_BYTES;
            for Hashed(chunk, starts) in &hashed[side] {
                let row_bytes = chunk.working_bytes(&(0..chunk.rows()), row_bytes)? / chunk.rows();
                for (size, ends) in sizes.iter_mut().zip(starts.windows(2)) {
                    *size += (ends[1] - ends[0]) as usize * row_bytes;
                }
            }
        }
        let [left, right] = sizes.each_ref().map(|sizes| sizes.iter().sum::<usize>());
        let side = if right < left && !self.join.spec.is_null_aware {
            RIGHT
        } else {
            LEFT
        };
        let (mut parts, mut first) = (Vec::new(), 0);
        while first < SPLIT_PARTS {
            let mut end = first + 1;
            while end < SPLIT_PARTS
                && sizes[side][first..=end].iter().sum::<usize>() <= self.room / ROOM_SHARE
            {
                end += 1;
            }
            let slice = |Hashed(chunk, starts): &Hashed| {
                let rows = starts[first] as usize..starts[end] as usize;
                (!rows.is_empty()).then(|| (Arc::clone(chunk), rows))
            };
            parts.push(Part {
                slices: hashed
                    .each_ref()
                    .map(|all| all.iter().filter_map(slice).collect()),
                bytes: sizes.each_ref().map(|sizes| sizes[first..end].iter().sum()),
            });
            first = end;
        }
        parts.retain(|part| part.bytes != [0; 2]);
        Ok((side, parts))
    }

    fn on_host(&self, side: usize, slices: Vec<Slice>) -> HostStream {
        let store = &self.stores[side];
        self.query
            .to_host(0, &store.query.schema, store.read(slices, self.room))
    }

    /// The rows of `join` for one `part`.
    async fn join_part(
        self: Arc<Self>,
        join: Arc<BoundJoin>,
        side: usize,
        mut part: Part,
        has_hot_key: bool,
    ) -> Result<BatchStream> {
        let (query, mut built) = (self.query.clone(), None);
        // If a small part may not stay, other work holds the memory, and a further split would not help.
        let is_small = part.bytes[side] <= self.room / ROOM_SHARE;
        if part.bytes[side] <= 2 * self.room / ROOM_SHARE {
            let (store, slices, join) = (
                Arc::clone(&self.stores[side]),
                part.slices[side].clone(),
                Arc::clone(&join),
            );
            let build = move |stream: &Stream| {
                let rows = join.read_to_build(
                    stream,
                    side,
                    &Morsel::Device(store.load(stream, &slices)?),
                )?;
                let built = Built::new(stream, join, side, &[rows])?;
                Ok(stream.account().try_keep().then_some(built))
            };
            built = if_room(
                query
                    .worker(0)
                    .await?
                    .run(SLACK + part.bytes[side], build)
                    .await,
            )?
            .flatten();
        }
        let mut take = |side: usize| std::mem::take(&mut part.slices[side]);
        let mut read = |side: usize| vec![self.stores[side].read(take(side), self.room)];
        let rows = match built {
            Some(built) => {
                Arc::new(built)
                    .probe(query, Rows::Streams(read(1 - side)), None)
                    .await?
            }
            None if has_hot_key || is_small => join.join_on_host(
                &query,
                [LEFT, RIGHT].map(|side| vec![self.on_host(side, take(side))]),
            )?,
            None => {
                join.split(query, (side, Vec::new()), [LEFT, RIGHT].map(read))
                    .await?
            }
        };
        Ok(rows.into_stream())
    }
}

/// `items`, dealt out to the streams that run at once.
fn dealt<T: Send + 'static>(
    items: impl IntoIterator<Item = T>,
) -> Vec<stream::BoxStream<'static, Result<T>>> {
    let mut hands = <[Vec<T>; PARTS_AT_ONCE]>::default();
    for (index, item) in items.into_iter().enumerate() {
        hands[index % PARTS_AT_ONCE].push(item);
    }
    hands
        .into_iter()
        .filter(|hand| !hand.is_empty())
        .map(stream_of)
        .collect()
}
