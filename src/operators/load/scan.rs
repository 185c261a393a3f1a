//! Makes a scan's rows resident: from the cache, and from their source where that lacks them.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::common::{Result, exec_err};
use futures::{StreamExt, TryStreamExt};

use super::store::{FEW_CODES, MANY_CODES, Part, Shape, joined, merge, merging_bytes, pack};
use super::{Load, Packed, by_column};
use crate::cache::{Cache, Found, PieceId, Pieces};
use crate::column::{DeviceBatch, StoredColumn};
use crate::device::Stream;
use crate::pipeline::{Batch, Query, in_parallel, is_device_fault, is_store_error};
use crate::source::{Read, Reader, Request, Scan};

/// The numbers of the pieces that were not `found`.
fn missing(found: &Found) -> Vec<usize> {
    match found {
        Found::Whole(_) => Vec::new(),
        Found::Parts(_, places) => (0..places.len())
            .filter(|piece| places[*piece].is_none())
            .collect(),
    }
}

/// All the rows of `reader`, unless they do not fit, or not all can be read. Streams then meet that in their time.
pub(crate) async fn load_scan(
    query: &Query,
    scan: &Scan,
    reader: &Arc<dyn Reader>,
) -> Result<Option<DeviceBatch>> {
    match resident(query, scan, reader).await {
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
) -> Result<Option<DeviceBatch>> {
    let (device, fields, sizes) = (
        query.gpu.open().await?,
        query.schema.fields(),
        reader.rows(),
    );
    let rows = sizes.iter().sum();
    let cache = Arc::new(Cache::new(&query.gpu, device));
    let ids = (0..fields.len()).map(|column| {
        (cache.most_bytes() > 0 && rows > 0)
            .then(|| reader.ids(column))
            .flatten()
    });
    let ids = Vec::from_iter(ids);
    let find = || {
        let found = fields.iter().zip(&ids).map(|(field, ids)| match ids {
            Some(ids) => cache.find(field, ids),
            None => Found::Parts(Vec::new(), vec![None; sizes.len()]),
        });
        Vec::from_iter(found)
    };
    let (mut found, mut _claims) = (find(), Vec::new());
    let firsts = found
        .iter()
        .zip(&ids)
        .filter_map(|(found, ids)| Some(ids.as_ref()?[*missing(found).first()?]));
    if let firsts @ [_, ..] = &Vec::<PieceId>::from_iter(firsts)[..] {
        drop(found);
        _claims = Cache::claim(firsts.to_vec()).await;
        found = find();
    }

    // Columns that lack the same pieces are read together.
    let (mut reads, mut bytes) = (BTreeMap::<_, Vec<usize>>::new(), 0.);
    for (column, pieces) in found
        .iter()
        .map(missing)
        .enumerate()
        .filter(|(_, pieces)| !pieces.is_empty())
    {
        bytes += scan.statistics.columns[column].row_bytes
            * pieces.iter().map(|piece| sizes[*piece]).sum::<usize>() as f64;
        reads.entry(pieces).or_default().push(column);
    }
    if !reads.is_empty() {
        device.measure_memory()?;
    }
    if (rows == 0 && !fields.is_empty())
        || !Scan::fits(bytes as usize, query.gpu.account(device).room())
    {
        return Ok(None);
    }
    let mut loaded = vec![Vec::new(); fields.len()];
    let loads = reads.iter().map(|(pieces, columns)| {
        read(
            query.clone(),
            Arc::clone(reader),
            pieces.clone(),
            columns[..].into(),
        )
    });
    for (parts, columns) in in_parallel(loads).await?.into_iter().zip(reads.values()) {
        parts
            .into_iter()
            .zip(columns)
            .for_each(|(parts, column)| loaded[*column] = parts);
    }
    let misses = loaded.iter().filter(|parts| !parts.is_empty()).count();
    query.count("columns_loaded", misses);
    query.count("columns_cached", fields.len() - misses);

    let (mut columns, mut merges) = (Vec::new(), Vec::new());
    for (column, ((found, loaded), ids)) in found.into_iter().zip(loaded).zip(ids).enumerate() {
        let (cached, places) = match found {
            Found::Whole(stored) => {
                columns.push(Some(stored));
                continue;
            }
            Found::Parts(cached, places) => (cached, places),
        };
        columns.push(None);
        // A part of one entry is quickly taken out again.
        let is_new = cached.len() > 1 || !loaded.is_empty();
        let pieces = ids.filter(|_| is_new).map(|ids| Pieces {
            ids,
            rows: sizes.to_vec(),
            owners: reader.owners(column),
        });
        let parts = in_order(sizes, &cached, places, loaded);
        let shape = Shape {
            range: scan.statistics.columns[column].range,
            most_codes: if pieces.is_some() {
                MANY_CODES
            } else {
                FEW_CODES
            },
        };
        let (query, cache, key) = (
            query.clone(),
            Arc::clone(&cache),
            scan.statistics.columns[column].key,
        );
        merges.push(async move {
            let bytes = merging_bytes(&parts, shape);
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
            let stored = query.worker(column).await?.run(bytes, work).await?;
            if let Some(pieces) = pieces {
                cache.admit(key, query.schema.field(column).name(), &stored, pieces);
            }
            Ok((column, stored))
        });
    }
    for (column, stored) in in_parallel(merges).await? {
        columns[column] = Some(stored);
    }
    Ok(Some(DeviceBatch::of_columns(columns, rows)))
}

/// The parts of pieces of these `sizes`. Those that have no place among the `cached` columns follow each other in `loaded`.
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

/// For each of `columns`, the parts that hold the rows of `pieces`.
async fn read(
    query: Query,
    reader: Arc<dyn Reader>,
    pieces: Vec<usize>,
    columns: Arc<[usize]>,
) -> Result<Vec<Vec<Part>>> {
    let schema = Arc::new(query.schema.project(&columns)?);
    let request = Request {
        query: query.clone(),
        pieces,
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
                        if packed.iter().map(|packed| packed.0).sum::<usize>() != rows {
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
