//! Sorts more rows than the device holds.
//!
//! It sorts a morsel at a time, and those runs wait on the host. The host orders their blocks by the first row of each,
//! and so cuts the keys into ranges whose blocks the device can hold. Each range is sorted once more, by itself.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::arrow::row::{RowConverter, SortField};
use datafusion::common::{Result, internal_err, resources_err};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};

use super::Sorter;
use crate::column::{DeviceBatch, RowNumbers};
use crate::device::Stream;
use crate::operators::spill::{Host, RowStore, Slice};
use crate::pipeline::{
    Batch, BatchStream, Demand, Kept, LARGE_SHARE, Morsel, Query, SLACK, Sink, blocking, drain_all,
    stream_of,
};

/// A larger range would be no faster, and its rows would wait longer on the host.
const MOST_RANGE_BYTES: usize = 1 << 30;
/// A range has room for so many blocks, unless they would be smaller than this. One of each run may be half of them.
const RANGE_BLOCKS: usize = 2048;
const LEAST_BLOCK_BYTES: usize = 8 << 10;
const LEAST_RANGE_BLOCKS: usize = 16;
/// So many ranges are on their way at once, so that the copies of one overlap the work of another.
const RANGES_AT_ONCE: usize = 4;

/// Rows that follow each other in a run.
struct Block {
    rows: Slice,
    /// The device memory that sorting them takes.
    bytes: usize,
    /// The keys of the first, in Arrow's row format. So many of those bytes are of its partition.
    first: Box<[u8]>,
    partition_bytes: usize,
}

/// The rows after one row, or its partition, up to and with another.
struct KeyRange {
    /// All the blocks that may have some, in the order of their runs.
    slices: Vec<Slice>,
    bytes: usize,
    /// Where those two rows are among theirs.
    ends: [Option<usize>; 2],
    has_whole_partitions: bool,
}

/// The sorted runs of one input.
pub(in crate::operators) struct Runs {
    merger: Arc<Merger>,
    runs: Vec<Vec<Block>>,
}

struct Merger {
    /// For the rows after the input's steps, when they are plain.
    plain: Arc<Sorter>,
    store: Arc<RowStore>,
    /// The device memory that the work on a row takes, and that on a range.
    row_bytes: usize,
    range_bytes: usize,
}

/// Makes a run of each morsel of one stream.
struct Spill {
    merger: Arc<Merger>,
    sorter: Arc<Sorter>,
    is_collected: bool,
    runs: Vec<Vec<Block>>,
}

impl Sink for Spill {
    type Prepared = Vec<Block>;

    fn demand(&self, room: usize) -> Demand {
        let row_bytes = self.sorter.row_bytes() + self.merger.store.row_bytes();
        Demand {
            columns: Arc::clone(&self.sorter.columns),
            most_device_rows: Some((room / LARGE_SHARE).min(MOST_RANGE_BYTES) / row_bytes),
            is_large: true,
            row_bytes,
            ..Demand::default()
        }
    }

    fn prepare(&self, stream: &Stream, morsel: &Morsel) -> Result<Vec<Block>> {
        let rows = match morsel {
            Morsel::Device(rows) if self.is_collected => rows.clone(),
            _ => self.sorter.collect(stream, morsel)?,
        };
        let rows = DeviceBatch::concatenate(stream, &self.sorter.code.layouts(), &[rows])?;
        let (order, _) = self.sorter.code.words(stream, &rows)?.order(stream, None)?;
        let sorted = rows.in_order(stream, order.as_ref())?;
        self.merger.blocks(stream, &self.sorter, sorted)
    }

    fn commit(&mut self, _: &Stream, run: Vec<Block>) -> Result<()> {
        self.runs.extend((!run.is_empty()).then_some(run));
        Ok(())
    }
}

impl Merger {
    /// Moves `sorted` rows, which `sorter` has collected, to the host.
    fn blocks(&self, stream: &Stream, sorter: &Sorter, sorted: DeviceBatch) -> Result<Vec<Block>> {
        if sorted.rows() == 0 {
            return Ok(Vec::new());
        }
        let chunk = self.store.add(stream, sorter.after_steps(sorted.clone()))?;
        let most_bytes = (self.range_bytes / RANGE_BLOCKS)
            .max(LEAST_BLOCK_BYTES)
            .min(self.range_bytes / LEAST_RANGE_BLOCKS);
        let mean_bytes = chunk
            .working_bytes(&(0..chunk.rows()), self.row_bytes)?
            .div_ceil(chunk.rows());
        let (mut blocks, mut first) = (Vec::new(), 0);
        while first < chunk.rows() {
            let mut rows = first..chunk.rows().min(first + (most_bytes / mean_bytes).max(1));
            while rows.len() > 1 && chunk.working_bytes(&rows, self.row_bytes)? > 2 * most_bytes {
                rows.end = first.midpoint(rows.end);
            }
            first = rows.end;
            blocks.push(Block {
                bytes: chunk.working_bytes(&rows, self.row_bytes)?,
                rows: (Arc::clone(&chunk), rows),
                first: Box::default(),
                partition_bytes: 0,
            });
        }
        let firsts = Vec::from_iter(blocks.iter().map(|block| block.rows.1.start as u64));
        let (mut blocks_left, spec) = (blocks.iter_mut(), &sorter.spec);
        for keys in self.keys(stream, sorter, &sorted, &firsts)? {
            let encode = |places: Range<usize>| {
                let fields = places.clone().map(|place| {
                    SortField::new_with_options(
                        keys.column(place).data_type().clone(),
                        spec.order[place].options,
                    )
                });
                let rows = || {
                    RowConverter::new(fields.collect())?
                        .convert_columns(&keys.columns()[places.clone()])
                };
                (!places.is_empty()).then(rows).transpose()
            };
            let halves = [
                encode(0..spec.partition_keys)?,
                encode(spec.partition_keys..spec.order.len())?,
            ];
            for (row, block) in (0..keys.num_rows()).zip(&mut blocks_left) {
                let halves = halves
                    .each_ref()
                    .map(|half| half.as_ref().map_or(&[][..], |rows| rows.row(row).data()));
                (block.first, block.partition_bytes) = (halves.concat().into(), halves[0].len());
            }
        }
        Ok(blocks)
    }

    /// The keys of the rows with these `numbers`, if there are any keys.
    fn keys(
        &self,
        stream: &Stream,
        sorter: &Sorter,
        rows: &DeviceBatch,
        numbers: &[u64],
    ) -> Result<Vec<RecordBatch>> {
        let code = &sorter.code;
        if code.keys.is_empty() {
            return Ok(Vec::new());
        }
        let field = |place: &usize| match code.rows.schema.field(*place).data_type() {
            DataType::Dictionary(_, values) => Field::new("", DataType::clone(values), true),
            other => Field::new("", other.clone(), true),
        };
        let query = Query {
            schema: Arc::new(Schema::new(Vec::from_iter(code.keys.iter().map(field)))),
            ..self.store.query.clone()
        };
        let keys = DeviceBatch {
            columns: code
                .keys
                .iter()
                .map(|place| rows.columns[*place].clone())
                .collect(),
            ..rows.clone()
        };
        // SAFETY: each is the number of one of the rows.
        let numbers = unsafe { RowNumbers::new(stream.upload(numbers)?, numbers.len()) };
        query.download_batches(stream, numbers.take_all(stream, &keys)?.plain(stream)?)
    }

    /// All the keys of `runs`, in ranges that fit unless they `have_whole_partitions`.
    fn ranges(&self, runs: &[Vec<Block>], has_whole_partitions: bool) -> Vec<KeyRange> {
        let places = runs
            .iter()
            .enumerate()
            .flat_map(|(run, all)| (0..all.len()).map(move |block| (run, block)));
        let (mut places, block) = (Vec::from_iter(places), |(run, block): (usize, usize)| {
            &runs[run][block]
        });
        // It is stable, as is the device's sort of the same blocks, so both put equal keys in one order.
        places.sort_by_key(|place| &block(*place).first);
        let partition = |place| &block(place).first[..block(place).partition_bytes];
        // The blocks of each run that the next range has. The last of one range may have rows of the next.
        let (mut held, mut ranges) = (vec![0..0; runs.len()], Vec::new());
        let (mut start, mut bytes) = (None, 0);
        for (index, place) in places.iter().copied().enumerate() {
            held[place.0].end += 1;
            bytes += block(place).bytes;
            let next = places.get(index + 1).copied();
            let goes_on = |next| {
                bytes < self.range_bytes / 2
                    || (has_whole_partitions && partition(next) == partition(place))
            };
            if next.is_some_and(goes_on) {
                continue;
            }
            let ends = [start, next.map(|_| place)];
            let mut range = KeyRange {
                slices: Vec::new(),
                bytes: 0,
                ends: [None; 2],
                has_whole_partitions,
            };
            let mut rows = 0;
            for (run, held) in held.iter_mut().enumerate() {
                for place in held.clone().map(|block| (run, block)) {
                    for (end, row) in ends.iter().zip(&mut range.ends) {
                        *row = row.or((*end == Some(place)).then_some(rows));
                    }
                    let Block {
                        rows: (chunk, own),
                        bytes,
                        ..
                    } = block(place);
                    (rows, range.bytes) = (rows + own.len(), range.bytes + bytes);
                    match range.slices.last_mut() {
                        Some(last) if Arc::ptr_eq(&last.0, chunk) => last.1.end = own.end,
                        _ => range.slices.push((Arc::clone(chunk), own.clone())),
                    }
                }
                held.start = held.end.saturating_sub(1);
            }
            ranges.push(range);
            (start, bytes) = (Some(place), 0);
        }
        ranges
    }

    /// The rows of `range` in order, as [`Self::plain`] collects them.
    fn sorted(&self, stream: &Stream, range: &KeyRange) -> Result<DeviceBatch> {
        let code = &self.plain.code;
        let rows = code.collect(stream, &self.store.load(stream, &range.slices)?)?;
        let words = code.words(stream, &rows)?;
        let (order, _) = words.order(stream, None)?;
        let mut ends = range.ends;
        if let Some(order) = &order {
            ends = order.places_of(stream, ends)?;
        }
        let ends = if range.has_whole_partitions && ends != [None; 2] {
            let words = words.in_order(stream, order.as_ref())?;
            words.partition_ends(stream, &code.bits, ends)?
        } else {
            ends.map(|row| Some(row? + 1))
        };
        let (start, end) = (ends[0].unwrap_or(0), ends[1].unwrap_or(rows.rows()));
        match (order, end.checked_sub(start)) {
            (_, None) => internal_err!("the host and the GPU order some keys differently"),
            (Some(order), Some(count)) => Ok(order.slice(start, count).take_all(stream, &rows)?),
            (None, Some(count)) => Ok(rows.slice(start, count)),
        }
    }

    /// What `work` makes of the sorted rows of each range, in order.
    fn each<T: Send + 'static>(
        self: &Arc<Self>,
        ranges: Vec<KeyRange>,
        work: impl Fn(&Stream, DeviceBatch) -> Result<T> + Send + Sync + 'static,
    ) -> BoxStream<'static, Result<T>> {
        let (this, work) = (Arc::clone(self), Arc::new(work));
        self.store.query.count("key_ranges", ranges.len());
        let turn = move |range: KeyRange| {
            let (this, work) = (Arc::clone(&this), Arc::clone(&work));
            async move {
                let (worker, bytes) = (this.store.query.worker(0).await?, range.bytes + 2 * SLACK);
                worker
                    .run(bytes, move |stream| {
                        work(stream, this.sorted(stream, &range)?)
                    })
                    .await
            }
        };
        stream::iter(ranges)
            .map(turn)
            .buffered(RANGES_AT_ONCE)
            .boxed()
    }

    /// Takes as many of the first `runs` as one range can have a block of, and at least two.
    fn take_group(&self, runs: &mut Vec<Vec<Block>>) -> Vec<Vec<Block>> {
        let mut bytes = 0;
        let fits = |run: &&Vec<Block>| {
            bytes += run.iter().map(|block| block.bytes).max().unwrap_or(0);
            bytes <= self.range_bytes / 2
        };
        let count = runs.iter().take_while(fits).count().max(2);
        runs.drain(..count.min(runs.len())).collect()
    }
}

impl Runs {
    /// Those of all that `sorter` had no room for. The work on a row takes `more_bytes` beside its sort.
    pub(super) async fn new(
        sorter: &Arc<Sorter>,
        query: Query,
        rests: Vec<Kept>,
        more_bytes: usize,
    ) -> Result<Self> {
        let (room, plain) = (
            query.worker(0).await?.account().room(),
            sorter.over_plain_rows()?,
        );
        let store = RowStore::new(query.clone(), &Host::new(&query, "CudaSortExec"));
        let merger = Arc::new(Merger {
            row_bytes: plain.row_bytes() + store.row_bytes() + more_bytes,
            range_bytes: (room / LARGE_SHARE).min(MOST_RANGE_BYTES),
            plain,
            store,
        });
        let (kept, unread): (Vec<_>, Vec<_>) = rests
            .into_iter()
            .map(|rest| (rest.rows, rest.unread))
            .unzip();
        let kept = kept
            .into_iter()
            .map(|kept| stream_of(kept.into_iter().map(Batch::Device).collect()));
        let mut runs = Vec::new();
        for (is_collected, streams) in [
            (true, kept.collect()),
            (false, unread.into_iter().flatten().collect()),
        ] {
            let spill = |_| Spill {
                merger: Arc::clone(&merger),
                sorter: Arc::clone(sorter),
                is_collected,
                runs: Vec::new(),
            };
            for driver in drain_all(&query, streams, spill).await? {
                runs.append(&mut driver.sink().runs);
            }
        }
        query.count("sorted_runs", runs.len());
        // A range has up to four such blocks, and must not fail once rows have gone out.
        if runs.iter().flatten().any(|block| block.bytes > room / 8) {
            return resources_err!("a row is too long to be sorted in {room} bytes of GPU memory");
        }
        loop {
            let group = merger.take_group(&mut runs);
            if runs.is_empty() {
                return Ok(Self {
                    merger,
                    runs: group,
                });
            }
            let (this, spilling) = (Arc::clone(&merger), Arc::clone(&merger));
            let ranges = blocking(move || Ok(this.ranges(&group, false))).await?;
            let blocks = merger.each(ranges, move |stream, rows| {
                spilling.blocks(stream, &spilling.plain, rows)
            });
            runs.push(blocks.try_concat().await?);
        }
    }

    /// What `work` makes of the sorted rows of each range, and whether it did: only if no range of whole partitions is
    /// too large for the device.
    pub async fn by_partitions(
        self: &Arc<Self>,
        work: impl Fn(&Stream, DeviceBatch) -> Result<Vec<Batch>> + Send + Sync + 'static,
    ) -> Result<Option<BatchStream>> {
        let (ranges, most_bytes) = (
            self.ranges(true).await?,
            self.merger.store.query.worker(0).await?.account().room() / 2,
        );
        let fits = ranges.iter().all(|range| range.bytes <= most_bytes);
        Ok(fits.then(|| {
            self.merger
                .each(ranges, work)
                .map_ok(stream_of)
                .try_flatten()
                .boxed()
        }))
    }

    /// All the rows in order, as those of `query`, which has the first of their columns.
    pub async fn merged(self: &Arc<Self>, query: Query) -> Result<BatchStream> {
        let work = move |stream: &Stream, mut rows: DeviceBatch| {
            let mut ready = Vec::new();
            rows.columns.truncate(query.schema.fields().len());
            query
                .pass_on(stream, vec![rows], &mut ready)
                .map(|()| stream_of(ready))
        };
        Ok(self
            .merger
            .each(self.ranges(false).await?, work)
            .try_flatten()
            .boxed())
    }

    async fn ranges(self: &Arc<Self>, has_whole_partitions: bool) -> Result<Vec<KeyRange>> {
        let this = Arc::clone(self);
        blocking(move || Ok(this.merger.ranges(&this.runs, has_whole_partitions))).await
    }
}
