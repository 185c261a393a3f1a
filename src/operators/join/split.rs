//! A join whose table the device cannot hold at once.
//!
//! The side that builds waits on the host, split by the hash of its keys. The other side is read in
//! rounds, and split the same way. In each round, each part becomes a table, a few at a time, and is probed.
//! So the host holds a few times the side that builds, however long the other is.

use std::collections::VecDeque;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::concat_batches;
use datafusion::common::Result;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::repartition::BatchPartitioner;
use futures::{StreamExt, TryFutureExt, TryStreamExt, stream};
use parking_lot::Mutex;

use super::build::Built;
use super::{BoundJoin, Join, LEFT, RIGHT};
use crate::chunks::in_chunks;
use crate::codegen::{Expr, Input, Step};
use crate::column::upload_bytes;
use crate::device::Stream;
use crate::pipeline::{
    Batch, BatchStream, HostStream, Morsel, Plan, Query, Rows, SLACK, blocking, stream_of,
};
use crate::primitives::JoinIndex;
use crate::source::{execute, plan_of_streams};

/// A part's table takes one part in so many of the device's room, and none over twice that.
const ROOM_SHARE: usize = 16;
/// With more parts, each would be too small to be worth its turns.
const MOST_PARTS: usize = 256;
/// A round has so many times the bytes of the side that builds, which pays for building again, and at least so many.
const ROUND_GROWTH: usize = 4;
const LEAST_ROUND_BYTES: usize = 1 << 20;
/// So many parts are joined at once, so that the copies of one overlap the work of another.
const PARTS_AT_ONCE: usize = 4;
/// One core splits about so many bytes at a time, which keeps the slices of each part worth an upload.
const CHUNK_BYTES: usize = 2 << 20;
/// A turn whose table may not stay takes no further batch once it has given so many rows.
const MOST_TURN_ROWS: usize = 1 << 20;

struct Split {
    /// The same join, over rows that the host has projected.
    join: Arc<BoundJoin>,
    side: usize,
    query: Query,
    parts: Vec<Part>,
    memory: MemoryReservation,
}

struct Part {
    rows: Vec<RecordBatch>,
    /// Whether each row of its table has matched in the rounds so far, once there has been one.
    flags: Mutex<Option<Vec<u8>>>,
}

/// What a turn on a part comes to.
enum Progress {
    /// Its table, which may outlast the turn.
    Kept(Arc<Built>),
    /// Some of the join's rows.
    Joined(Vec<Batch>),
}

fn bytes_of(batch: &RecordBatch) -> usize {
    batch.columns().iter().map(upload_bytes).sum()
}

impl BoundJoin {
    fn table_bytes(&self, side: usize, batches: &[RecordBatch]) -> usize {
        let row_bytes = 2 * self.sides[side].row_bytes() + JoinIndex::ROW_BYTES;
        batches
            .iter()
            .map(|batch| 2 * bytes_of(batch) + batch.num_rows() * row_bytes)
            .sum()
    }

    /// Projected `batches` of `side`, in `count` parts. All cores split them.
    async fn by_hash(
        &self,
        side: usize,
        batches: Vec<RecordBatch>,
        count: usize,
    ) -> Result<Vec<Vec<RecordBatch>>> {
        let keys = self.spec.keys[side]
            .iter()
            .map(|key| Arc::new(Column::new("key", *key)) as Expr);
        let (keys, mut chunks, mut bytes) =
            (Vec::from_iter(keys), Vec::<Vec<RecordBatch>>::new(), 0);
        for batch in batches {
            bytes += bytes_of(&batch);
            match chunks.last_mut() {
                Some(last) if bytes <= CHUNK_BYTES => last.push(batch),
                _ => {
                    bytes = bytes_of(&batch);
                    chunks.push(vec![batch]);
                }
            }
        }
        let chunks = Vec::from_iter(chunks.into_iter().map(Mutex::new));
        let split = move || {
            in_chunks(chunks.len(), |chunk| {
                let mut batches = std::mem::take(&mut *chunks[chunk].lock());
                // Their dictionaries may have too many entries together.
                if let Ok(all) = concat_batches(batches[0].schema_ref(), &batches) {
                    batches = vec![all];
                }
                let mut partitioner = BatchPartitioner::new_hash_partitioner(
                    keys.clone(),
                    count,
                    Default::default(),
                )?;
                let mut slices = Vec::new();
                for batch in batches {
                    partitioner.partition(batch, |part, rows| {
                        slices.push((part, rows));
                        Ok(())
                    })?;
                }
                Ok(slices)
            })
        };
        let mut parts = vec![Vec::new(); count];
        for (part, rows) in blocking(split).await?.into_iter().flatten() {
            parts[part].push(rows);
        }
        Ok(parts)
    }

    /// The projected rows of all `streams` of `side`, each of which runs as a task.
    fn gathered(&self, query: &Query, side: usize, streams: Vec<HostStream>) -> Result<HostStream> {
        let streams = plan_of_streams(&self.sides[side].input.output_schema(), streams)?;
        let plan: Plan = Arc::new(CoalescePartitionsExec::new(streams));
        Ok(execute(&plan, 0, &query.context))
    }

    fn over_projected_rows(&self) -> Result<Arc<Self>> {
        let schemas = self.sides.each_ref().map(|side| side.input.output_schema());
        let unchanged = |side: usize| {
            let columns = (0..schemas[side].fields().len())
                .map(|index| Arc::new(Column::new("", index)) as Expr);
            Step::Project(columns.collect(), Arc::clone(&schemas[side]))
        };
        let spec = Join {
            projections: [LEFT, RIGHT].map(unchanged),
            key_filter: None,
            ..self.spec.clone()
        };
        Ok(Self::new(
            &spec,
            &schemas
                .clone()
                .map(|schema| Input::on_host(schema, Vec::new())),
        )?)
    }

    /// The join's rows, from the projected rows of the `side` that builds and of the other.
    pub(super) async fn split(
        &self,
        query: Query,
        side: usize,
        build: Vec<HostStream>,
        probe: Vec<HostStream>,
    ) -> Result<Rows> {
        let memory = MemoryConsumer::new("CudaJoinExec").register(query.context.memory_pool());
        let (mut build, mut rows) = (self.gathered(&query, side, build)?, Vec::new());
        let part_bytes = (query.worker(0).await?.account().room() / ROOM_SHARE).max(1);
        let (mut bytes, mut splits) = (
            0,
            !self.spec.keys[side].is_empty() && !self.spec.is_null_aware,
        );
        while splits && let Some(batch) = build.try_next().await? {
            bytes += self.table_bytes(side, std::slice::from_ref(&batch));
            splits = memory.try_grow(bytes_of(&batch)).is_ok() && bytes / part_bytes < MOST_PARTS;
            rows.push(batch);
        }
        if splits {
            let (join, parts) = (
                self.over_projected_rows()?,
                self.by_hash(side, rows, bytes / part_bytes + 1).await?,
            );
            if parts
                .iter()
                .all(|part| join.table_bytes(side, part) <= 2 * part_bytes)
            {
                query.count("spilled_to_host_bytes", memory.size());
                let parts = parts
                    .into_iter()
                    .map(|rows| Part {
                        rows,
                        flags: Mutex::default(),
                    })
                    .collect();
                let probe = self.gathered(&query, 1 - side, probe)?;
                let split = Arc::new(Split {
                    join,
                    side,
                    query,
                    parts,
                    memory,
                });
                return Ok(Rows::Streams(vec![split.rounds(probe)]));
            }
            rows = parts.concat();
        }
        // No hash splits a hot key, or a join with no keys.
        let mut streams = [vec![stream_of(rows).chain(build).boxed()], probe];
        streams.rotate_left(side);
        self.join_on_host(&query, streams)
    }
}

impl Split {
    fn rounds(self: Arc<Self>, probe: HostStream) -> BatchStream {
        let rounds = stream::try_unfold(Some(probe), move |probe| {
            let this = Arc::clone(&self);
            async move {
                let Some(mut probe) = probe else {
                    return Result::<_>::Ok(None);
                };
                let (held, mut rows) = (this.memory.new_empty(), Vec::new());
                let most_bytes = (ROUND_GROWTH * this.memory.size()).max(LEAST_ROUND_BYTES);
                let is_last = loop {
                    let Some(batch) = probe.try_next().await? else {
                        break true;
                    };
                    let is_full =
                        held.try_grow(bytes_of(&batch)).is_err() || held.size() >= most_bytes;
                    rows.push(batch);
                    if is_full {
                        break false;
                    }
                };
                let parts = this
                    .join
                    .by_hash(1 - this.side, rows, this.parts.len())
                    .await?;
                let parts = stream::iter(parts.into_iter().enumerate()).flat_map_unordered(
                    PARTS_AT_ONCE,
                    move |(part, rows)| {
                        let _held = &held;
                        Arc::clone(&this).join_part(part, rows.into(), is_last)
                    },
                );
                Ok(Some((parts, (!is_last).then_some(probe))))
            }
        });
        rounds.try_flatten().boxed()
    }

    /// The join's rows for one `part` of one round's rows. The last round gives the part's tail too.
    fn join_part(
        self: Arc<Self>,
        part: usize,
        probe: VecDeque<RecordBatch>,
        is_last: bool,
    ) -> BatchStream {
        let turns = stream::try_unfold(Some(probe), move |probe| {
            let this = Arc::clone(&self);
            async move {
                let Some(mut probe) = probe else {
                    return Result::<_>::Ok(None);
                };
                let bytes = 2 * SLACK + this.join.table_bytes(this.side, &this.parts[part].rows);
                let (worker, split) = (this.query.worker(0).await?, Arc::clone(&this));
                let work = move |stream: &Stream| {
                    Ok((split.begin(stream, part, &mut probe, is_last)?, probe))
                };
                Ok(Some(match worker.run(bytes, work).await? {
                    (Progress::Kept(built), probe) => {
                        (this.with_table(part, built, probe, is_last), None)
                    }
                    (Progress::Joined(rows), probe) => {
                        (stream_of(rows), (!probe.is_empty()).then_some(probe))
                    }
                }))
            }
        });
        turns.try_flatten().boxed()
    }

    /// Builds the table of `part`. If other work holds so much that it may not stay, this turn takes the first
    /// batches of `probe` too, and the next one builds it again.
    fn begin(
        &self,
        stream: &Stream,
        part: usize,
        probe: &mut VecDeque<RecordBatch>,
        is_last: bool,
    ) -> Result<Progress> {
        let (Part { rows, flags }, join) = (&self.parts[part], Arc::clone(&self.join));
        let rows = (!rows.is_empty())
            .then(|| join.read_to_build(stream, self.side, &Morsel::Host(rows.clone())));
        let built = Built::new(
            stream,
            join,
            self.side,
            rows.transpose()?.as_slice(),
            flags.lock().as_deref(),
        )?;
        let built = Arc::new(built);
        if stream.account().try_keep() {
            return Ok(Progress::Kept(built));
        }
        self.query.count("tables_not_kept", 1);
        let query = Query {
            feeds_device: false,
            ..self.query.clone()
        };
        let (mut joined, mut count) = (Vec::new(), 0);
        while count < MOST_TURN_ROWS
            && let Some(rows) = probe.pop_front()
        {
            let more = built.in_turn(stream, &query, Some(Morsel::Host(vec![rows])))?;
            count += more.iter().map(Batch::rows).sum::<usize>();
            joined.extend(more);
        }
        match built.flags.is_some() && is_last && probe.is_empty() {
            true => joined.extend(built.in_turn(stream, &query, None)?),
            false => self.save_flags(stream, part, &built)?,
        }
        Ok(Progress::Joined(joined))
    }

    fn save_flags(&self, stream: &Stream, part: usize, built: &Built) -> Result<()> {
        if let Some(flags) = &built.flags {
            *self.parts[part].flags.lock() =
                Some(stream.download(&flags.values, 0, flags.values.len())?);
        }
        Ok(())
    }

    /// As [`Self::join_part`], with a table that stays.
    fn with_table(
        self: Arc<Self>,
        part: usize,
        built: Arc<Built>,
        probe: VecDeque<RecordBatch>,
        is_last: bool,
    ) -> BatchStream {
        let rows = stream_of(probe.into_iter().map(Batch::Host).collect());
        let pairs = Arc::clone(&built).drive(self.query.clone(), 0, rows, false);
        let end = async move {
            match built.flags {
                Some(_) if is_last => return Ok(built.drive_tail(self.query.clone(), 0)),
                Some(_) => {
                    let worker = self.query.worker(0).await?;
                    worker
                        .run(SLACK, move |stream| self.save_flags(stream, part, &built))
                        .await?;
                }
                None => {}
            }
            Ok(stream::empty().boxed())
        };
        pairs.chain(end.try_flatten_stream()).boxed()
    }
}
