//! Makes a scan's rows resident: from the cache, and from their source where that lacks them.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::common::{Result, exec_err};
use futures::{StreamExt, TryStreamExt};

use super::store::{FEW_CODES, MANY_CODES, Part, Shape, joined, merge, merging_bytes, pack};
use super::tiers::{Lookup, copy_to_host};
use super::{Load, Packed, by_column};
use crate::cache::{Cache, Found, SegmentId, Segments};
use crate::column::{DeviceBatch, StoredColumn};
use crate::device::Stream;
use crate::pipeline::{Batch, Query, in_parallel, is_device_fault, is_store_error, optional_bytes};
use crate::source::{Read, Reader, Request, Scan};

/// All the rows of `reader`, unless they do not fit, or not all can be read. Streams then meet that in their time.
/// If they are only a part of a scan that `is_too_large`, the card is not expected to keep them.
pub(crate) async fn load_scan(
    query: &Query,
    scan: &Scan,
    reader: &Arc<dyn Reader>,
    is_too_large: bool,
) -> Result<Option<DeviceBatch>> {
    match resident(query, scan, reader, is_too_large).await {
        Err(error) if !is_device_fault(&error) && !is_store_error(&error) => {
            log::debug!("a scan streams: {error}");
            Ok(None)
        }
        outcome => outcome,
    }
}

async fn resident(
    query: &Query,
    scan: &Scan,
    reader: &Arc<dyn Reader>,
    is_too_large: bool,
) -> Result<Option<DeviceBatch>> {
    let (device, fields, sizes) = (
        query.gpu.open().await?,
        query.schema.fields(),
        reader.rows(),
    );
    let cache = Arc::new(Cache::new(&query.gpu, device));
    let ids = (0..fields.len()).map(|column| {
        (cache.most_bytes() > 0 && !sizes.is_empty())
            .then(|| reader.ids(column))
            .flatten()
    });
    let ids = Vec::from_iter(ids);
    let (mut columns, mut lookups) = (vec![None; fields.len()], Vec::new());
    let mut _claims = None;
    loop {
        lookups.clear();
        for (column, (field, ids)) in fields.iter().zip(&ids).enumerate() {
            columns[column] = ids.as_ref().and_then(|ids| cache.find_whole(field, ids));
            columns[column].take_if(|stored| stored.column.layout.is_packed && !is_too_large);
            if columns[column].is_none() {
                lookups.push(Lookup::new(
                    &cache,
                    (column, field),
                    ids.as_deref(),
                    sizes.len(),
                ));
            }
        }
        let firsts = lookups
            .iter()
            .filter_map(|lookup| Some(ids[lookup.column].as_ref()?[*lookup.missing.first()?]));
        let firsts = Vec::from_iter(firsts);
        if firsts.is_empty() || _claims.is_some() {
            break;
        }
        // Another query may be loading them.
        columns.fill(None);
        lookups.clear();
        _claims = Some(Cache::claim(firsts).await);
    }

    // Columns that lack the same segments are read together.
    let (mut reads, mut bytes) = (BTreeMap::<_, Vec<usize>>::new(), 0.);
    for lookup in &lookups {
        let lacking: usize = lookup
            .on_device
            .missing()
            .iter()
            .map(|segment| sizes[*segment])
            .sum();
        bytes += scan.statistics.columns[lookup.column].row_bytes * lacking as f64;
        if !lookup.missing.is_empty() {
            reads
                .entry(lookup.missing.clone())
                .or_default()
                .push(lookup.column);
        }
    }
    if bytes > 0. && !is_too_large {
        device.measure_memory()?;
    }
    if !Scan::fits(bytes as usize, query.gpu.account(device).room()) {
        return Ok(None);
    }
    // Storing a part takes several times as long as decoding it, which pays only if a tier will keep it.
    let was_decoded = scan.statistics.files > 0;
    if let Some(columns) = reads.values().next().filter(|_| is_too_large) {
        let key = ids[columns[0]].as_deref().map(SegmentId::key);
        let (bytes, most) = (bytes as usize, optional_bytes(query.context.memory_pool()));
        // A table in memory uploads about as fast, so it does not come back once it has had to give way.
        let may_displace = was_decoded || !cache.is_crowded();
        let is_kept = |key| {
            (was_decoded && cache.has_host_room(key, bytes, most))
                || (may_displace && cache.has_room(key, bytes))
        };
        if !key.is_some_and(is_kept) {
            return Ok(None);
        }
    }
    let mut loaded = vec![Vec::new(); fields.len()];
    let loads = reads.iter().map(|(segments, columns)| {
        read(
            query.clone(),
            Arc::clone(reader),
            segments.clone(),
            columns[..].into(),
        )
    });
    for (parts, columns) in in_parallel(loads).await?.into_iter().zip(reads.values()) {
        parts
            .into_iter()
            .zip(columns)
            .for_each(|(parts, column)| loaded[*column] = parts);
    }
    // A text's rows are known only now.
    let sizes = reader.rows();
    let rows = sizes.iter().sum();
    if rows == 0 && !fields.is_empty() {
        return Ok(None);
    }
    let misses = loaded.iter().filter(|parts| !parts.is_empty()).count();
    query.count("columns_loaded", misses);
    query.count("columns_cached", fields.len() - misses);

    let merges = lookups.into_iter().map(|lookup| {
        let (column, sizes) = (lookup.column, sizes.clone());
        let (loaded, range) = (
            std::mem::take(&mut loaded[column]),
            scan.statistics.columns[column]
                .range
                .filter(|_| !is_too_large),
        );
        // A part of one entry is quickly taken out again.
        let is_new = match &lookup.on_device.columns[..] {
            [only] if is_too_large || !only.column.layout.is_packed => {
                !lookup.on_device.missing().is_empty()
            }
            _ => true,
        };
        let segments = ids[column].as_ref().filter(|_| is_new);
        let segments = segments.map(|ids| Segments::new(ids, &sizes, reader.owners(column)));
        let most_codes = if segments.is_some() {
            MANY_CODES
        } else {
            FEW_CODES
        };
        // The rows of a table in memory are on the host already.
        let was_decoded = was_decoded && !loaded.is_empty();
        let (query, cache, shape) = (
            query.clone(),
            Arc::clone(&cache),
            Shape {
                range,
                most_codes,
                is_packed: is_too_large,
            },
        );
        async move {
            let Found { columns, places } = lookup.uploaded(&query).await?;
            let parts = in_order(&sizes, &columns, places, loaded);
            drop(columns);
            let bytes = merging_bytes(&parts, shape);
            let uploaded = match &parts[..] {
                [only]
                    if is_too_large && only.is_whole() && only.stored.column.layout.is_packed =>
                {
                    Some(only.stored.clone())
                }
                _ => None,
            };
            let work = move |stream: &Stream| {
                let stored = match is_new {
                    true => merge(stream, &parts, shape)?,
                    false => joined(
                        stream,
                        &parts,
                        parts[0].stored.column.layout.encoding.clone(),
                    )?,
                };
                drop(parts);
                super::keep(stream, false).map(|()| stored)
            };
            let stored = match uploaded {
                Some(stored) => stored,
                None => query.worker(column).await?.run(bytes, work).await?,
            };
            if let Some(segments) = segments {
                cache.admit(query.schema.field(column).name(), &stored, segments.clone());
                if was_decoded && (is_too_large || cache.is_crowded()) {
                    copy_to_host(&query, &cache, column, &stored, segments).await?;
                }
            }
            Ok((column, stored))
        }
    });
    for (column, stored) in in_parallel(merges).await? {
        columns[column] = Some(stored);
    }
    Ok(Some(DeviceBatch::of_columns(columns, rows)))
}

/// The parts of segments of these `sizes`. Those that have no place among the `cached` columns follow each other in `loaded`.
fn in_order(
    sizes: &[usize],
    cached: &[StoredColumn],
    places: Vec<Option<(usize, std::ops::Range<usize>)>>,
    mut loaded: Vec<Part>,
) -> Vec<Part> {
    let mut parts = Vec::<Part>::new();
    let mut push = |stored: &StoredColumn, rows: std::ops::Range<usize>| match parts.last_mut() {
        Some(last)
            if Arc::ptr_eq(&last.stored.column, &stored.column) && last.rows.end == rows.start =>
        {
            last.rows.end = rows.end
        }
        _ => parts.push(Part {
            stored: stored.clone(),
            rows,
        }),
    };
    loaded.reverse();
    for (mut left, place) in sizes.iter().copied().zip(places) {
        if let Some((column, rows)) = place {
            push(&cached[column], rows);
            continue;
        }
        while left > 0
            && let Some(next) = loaded.last_mut()
        {
            let rows = left.min(next.rows.len());
            push(&next.stored, next.rows.start..next.rows.start + rows);
            (next.rows.start, left) = (next.rows.start + rows, left - rows);
            loaded.pop_if(|part| part.rows.is_empty());
        }
    }
    parts
}

/// For each of `columns`, the parts that hold the rows of `segments`.
async fn read(
    query: Query,
    reader: Arc<dyn Reader>,
    segments: Vec<usize>,
    columns: Arc<[usize]>,
) -> Result<Vec<Vec<Part>>> {
    let schema = Arc::new(query.schema.project(&columns)?);
    let request = Request {
        query: query.clone(),
        segments,
        columns,
        finish: pack,
        is_dynamic: false,
    };
    let drain = |(index, mut reads): (usize, futures::stream::BoxStream<'static, Result<Read>>)| {
        let (query, schema) = (query.clone(), Arc::clone(&schema));
        async move {
            let mut all = Vec::<Packed>::new();
            while let Some(read) = reads.try_next().await? {
                match read {
                    Read::Device(rows, columns) => all.push((rows, columns)),
                    Read::Host(rows, batches) => {
                        let sink = Load {
                            schema: Arc::clone(&schema),
                            reporter: None,
                            packed: Vec::new(),
                        };
                        let packed = sink
                            .all(&query, index, batches.map_ok(Batch::Host).boxed())
                            .await?;
                        let found = packed.iter().map(|packed| packed.0).sum::<usize>();
                        if rows.is_some_and(|rows| rows != found) {
                            return exec_err!("a file has other rows than its footer counts");
                        }
                        all.extend(packed);
                    }
                }
            }
            Ok(all)
        }
    };
    let packed = in_parallel(reader.read(request).into_iter().enumerate().map(drain)).await?;
    Ok(by_column(
        packed.into_iter().flatten(),
        schema.fields().len(),
    ))
}
