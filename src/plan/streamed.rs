//! The rows of a scan that is not resident as a whole. They are plain.

use std::ops::Range;
use std::sync::Arc;

use datafusion::common::Result;
use futures::{StreamExt, TryStreamExt, stream};

use crate::cache::Cache;
use crate::codegen::{Input, Step};
use crate::column::{self, DeviceBatch, Kind};
use crate::operators::{Purpose, Union, load_scan};
use crate::pipeline::{Batch, DeviceOperator, Query, Rows, Wanted, stream_of};
use crate::source::{Read, Reader, Request, Scan};

/// A part has a row for so many bytes of the device's room, up to a limit. That does not depend on the columns, so
/// that all scans of a table cut it alike, and share their entries in the cache.
const ROOM_BYTES_BY_ROW: usize = 1024;
const MOST_PART_ROWS: usize = 1 << 23;
/// A plain morsel takes one part in so many of the room, so that those of all streams leave the cache its share.
const ROOM_SHARE: usize = 32;
/// The parts of all streams take one part in so many of the room. So many streams fill the link from the cache.
const PARTS_SHARE: usize = 6;
const CACHED_STREAMS: usize = 4;
const LEAST_MORSEL_ROWS: usize = 1 << 12;

/// The segments of `reader` that are left when the first row is asked for, by way of the cache.
pub(super) async fn pruned(scan: Arc<Scan>, reader: Arc<dyn Reader>, query: Query) -> Result<Rows> {
    let all = 0..reader.rows().len();
    let reader = reader.part(all, &query);
    match load_scan(&query, &scan, &reader, Purpose::Whole).await? {
        Some(all) => plain(all, query).await,
        None => in_parts(&scan, reader, query, &Wanted::default()).await,
    }
}

/// The rows of a scan that is too large for the card. Each part comes from wherever it lies, and goes to the cache.
pub(super) async fn in_parts(
    scan: &Arc<Scan>,
    reader: Arc<dyn Reader>,
    query: Query,
    wanted: &Wanted,
) -> Result<Rows> {
    // Filling the cache takes several times as long as decoding alone, so it waits until a column is read again.
    let is_encoded = scan
        .statistics
        .columns
        .iter()
        .any(|column| column.is_encoded);
    let owners = (!scan.schema.fields().is_empty()).then(|| reader.owners(0));
    let first = owners.iter().flatten().next();
    if !first.is_some_and(|owner| Cache::note_streamed(owner, scan.schema.fields()) || is_encoded) {
        return Ok(decoded(reader, query));
    }
    let limit = query.gpu.account(query.gpu.open().await?).limits()[0];
    let parts = parts(
        &reader.rows(),
        (limit / ROOM_BYTES_BY_ROW)
            .next_power_of_two()
            .min(MOST_PART_ROWS),
    );
    let read = |parts: &[Range<usize>]| {
        let (scan, reader, query) = (Arc::clone(scan), Arc::clone(&reader), query.clone());
        let wanted = wanted.clone();
        let part = move |segments| {
            let wanted = wanted.clone();
            let (scan, reader, query) = (
                Arc::clone(&scan),
                Arc::clone(&reader).part(segments, &query),
                query.clone(),
            );
            async move {
                if is_unwanted(&*reader, &wanted, &query).await? {
                    query.count("parts_skipped", 1);
                    return Ok(stream::empty().boxed());
                }
                let rows = match load_scan(&query, &scan, &reader, Purpose::Part).await? {
                    Some(all) => plain(all, query).await?,
                    None => decoded(reader, query),
                };
                Result::<_>::Ok(rows.into_stream())
            }
        };
        stream::iter(parts.to_vec())
            .then(part)
            .try_flatten()
            .boxed()
    };
    let part_bytes = scan.bytes()[0].div_ceil(parts.len().max(1)).max(1);
    // The cores share the pages of one part, and not its text.
    let most = match (scan.statistics.is_decoded && !scan.statistics.is_text)
        || scan
            .statistics
            .columns
            .iter()
            .all(|column| column.is_encoded)
    {
        true => CACHED_STREAMS.min(query.parallelism()),
        false => query.parallelism(),
    };
    let each = parts
        .len()
        .div_ceil((query.gpu.room() / PARTS_SHARE / part_bytes).clamp(1, most))
        .max(1);
    Ok(Rows::Streams(parts.chunks(each).map(read).collect()))
}

/// Whether the cache knows that a column of `reader` has no value in a range that is `wanted`.
async fn is_unwanted(reader: &dyn Reader, wanted: &Wanted, query: &Query) -> Result<bool> {
    let (mut ranges, fields) = (Step::ranges(&wanted.steps), query.schema.fields());
    let is_word = |column: usize| {
        let all = Kind::of(fields[column].data_type()).and_then(Kind::range);
        all.zip(Kind::I64.range())
            .is_some_and(|(all, words)| all.is_within(words))
    };
    for keys in &wanted.keys {
        if let [column] = keys.columns[..]
            && is_word(column)
            && let Some(index) = keys.index.clone().await
        {
            let [least, greatest] = index.bounds();
            ranges.push((column, column::Range::new(least.into(), greatest.into())));
        }
    }
    let cache = Cache::new(&query.gpu, query.gpu.open().await?);
    Ok(ranges.into_iter().any(|(column, wanted)| {
        let own = reader
            .ids(column)
            .and_then(|ids| cache.range(&fields[column], &ids));
        own.is_some_and(|own| !own.overlaps(wanted))
    }))
}

/// Runs of segments of these `sizes`, each of at most so many `rows`, or of one segment.
fn parts(sizes: &[usize], rows: usize) -> Vec<Range<usize>> {
    let (mut parts, mut held) = (Vec::<Range<usize>>::new(), 0);
    for (segment, size) in sizes.iter().enumerate() {
        match parts.last_mut() {
            Some(last) if held + size <= rows => (last.end, held) = (segment + 1, held + size),
            _ => {
                parts.push(segment..segment + 1);
                held = *size;
            }
        }
    }
    parts
}

/// A union of one input makes its rows plain, a morsel at a time.
async fn plain(all: DeviceBatch, query: Query) -> Result<Rows> {
    let schema = Arc::clone(&query.schema);
    let input = Input::of_layouts(Arc::clone(&schema), all.layouts());
    let room = query.gpu.room();
    let row_bytes = all
        .layouts()
        .into_iter()
        .flatten()
        .map(|layout| layout.kind.bytes() + 1)
        .sum::<usize>();
    let rows = (room / ROOM_SHARE / row_bytes.max(1)).max(LEAST_MORSEL_ROWS);
    let morsels = (0..all.rows())
        .step_by(rows)
        .map(|first| Batch::Device(all.slice(first, rows)));
    let morsels = Rows::Streams(vec![stream_of(morsels.collect())]);
    let query = Query {
        feeds_device: true,
        ..query
    };
    Union { schema }
        .bind(&[input])?
        .run(query, vec![morsels])
        .await
}

/// The rows of `reader`, which are decoded as they are needed.
fn decoded(reader: Arc<dyn Reader>, query: Query) -> Rows {
    let request = Request {
        segments: (0..reader.rows().len()).collect(),
        columns: (0..query.schema.fields().len()).collect(),
        query,
        finish: |_, plain, _| Ok(plain),
        is_dynamic: true,
    };
    let batches = |read| match read {
        Read::Device(rows, columns) => stream_of(vec![Batch::Device(DeviceBatch::of_columns(
            columns.into_iter().map(Some),
            rows,
        ))]),
        Read::Host(_, batches) => batches.map_ok(Batch::Host).boxed(),
    };
    let streams = reader.read(request).into_iter();
    Rows::Streams(
        streams
            .map(|reads| reads.map_ok(batches).try_flatten().boxed())
            .collect(),
    )
}
