//! Moves a scan's columns between the two tiers of the cache.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::datatypes::Field;
use datafusion::common::Result;
use datafusion::execution::memory_pool::MemoryConsumer;

use crate::cache::{Cache, Found, OnHost, SegmentId, Segments};
use crate::column::{ALIGNED_ROWS, HostColumn, StoredColumn};
use crate::device::Stream;
use crate::pipeline::{Query, SLACK, if_room, in_parallel, optional_bytes};

/// One thread uploads about so many rows, unless they share a dictionary.
const UPLOAD_ROWS: usize = 1 << 24;

/// Where the segments of one column of a scan lie.
pub(super) struct Lookup {
    pub column: usize,
    pub on_device: Found<StoredColumn>,
    /// Of the segments that the card lacks.
    on_host: Found<OnHost>,
    /// The segments that neither has.
    pub missing: Vec<usize>,
}

impl Lookup {
    /// Looks for so many `segments`, if they have `ids`.
    pub fn new(
        cache: &Cache,
        (column, field): (usize, &Field),
        ids: Option<&[SegmentId]>,
        segments: usize,
    ) -> Self {
        let on_device = ids.map_or_else(|| Found::none_of(segments), |ids| cache.find(field, ids));
        let lacking = on_device.missing();
        let on_host = match ids {
            Some(ids) => cache.find_on_host(
                field,
                &Vec::from_iter(lacking.iter().map(|segment| ids[*segment])),
            ),
            None => Found::none_of(segments),
        };
        let missing = on_host
            .missing()
            .into_iter()
            .map(|index| lacking[index])
            .collect();
        Self {
            column,
            on_device,
            on_host,
            missing,
        }
    }

    /// Whether one entry has all the segments, so that their encoding has been chosen.
    pub fn is_one_entry(&self) -> bool {
        self.missing.is_empty() && self.on_device.columns.len() + self.on_host.columns.len() == 1
    }

    /// All that was found, on the device.
    pub async fn uploaded(self, query: &Query) -> Result<Found<StoredColumn>> {
        let Self {
            column,
            on_device: mut found,
            on_host,
            ..
        } = self;
        let mut runs = Vec::<(usize, Range<usize>)>::new();
        for (segment, place) in found.missing().into_iter().zip(on_host.places) {
            let Some((source, rows)) = place else {
                continue;
            };
            let may_cut = !on_host.columns[source].0.has_dictionary();
            let continues = |run: &&mut (usize, Range<usize>)| {
                run.0 == source
                    && run.1.end == rows.start
                    && !(may_cut && run.1.len() >= UPLOAD_ROWS)
            };
            match runs.last_mut().filter(continues) {
                Some(run) => run.1.end = rows.end,
                None => runs.push((source, rows.start / ALIGNED_ROWS * ALIGNED_ROWS..rows.end)),
            }
            let first = runs[runs.len() - 1].1.start;
            found.places[segment] = Some((
                found.columns.len() + runs.len() - 1,
                rows.start - first..rows.end - first,
            ));
        }
        query.count("columns_from_host", runs.len().min(1));
        let upload = |(source, rows): (usize, Range<usize>)| {
            let (query, source) = (query.clone(), Arc::clone(&on_host.columns[source]));
            async move {
                let bytes = SLACK + source.0.uploading_bytes(rows.len());
                let worker = query.worker(column).await?;
                let work = move |stream: &Stream| {
                    let stored = source.0.upload(stream, rows)?;
                    query.keep_loaded(stream).map(|()| stored)
                };
                worker.run(bytes, work).await
            }
        };
        found
            .columns
            .extend(in_parallel(runs.into_iter().map(upload)).await?);
        Ok(found)
    }
}

/// Keeps a copy of `stored`, which is that `column` of the query's, on the host, if there is room.
pub(super) async fn copy_to_host(
    query: &Query,
    cache: &Cache,
    column: usize,
    stored: &StoredColumn,
    segments: Segments,
) -> Result<()> {
    let (pool, rows) = (query.context.memory_pool(), segments.rows.iter().sum());
    let (memory, most) = (
        MemoryConsumer::new("CudaCache").register(pool),
        optional_bytes(pool),
    );
    // A pool with no limit shows only what queries hold.
    let counted = |bytes| if most < usize::MAX { bytes } else { 0 };
    if !cache.has_host_room(SegmentId::key(&segments.ids), stored.bytes(), most)
        || memory.try_grow(counted(stored.bytes())).is_err()
    {
        return Ok(());
    }
    let (copied, stored) = (2 * stored.bytes(), stored.clone());
    let copied = if stored.column.layout.is_packed {
        copied - 2 * stored.column.values.len()
    } else {
        copied
    };
    let download = move |stream: &Stream| HostColumn::download(stream, stored, rows);
    if let Some(copy) = if_room(
        query
            .worker(column)
            .await?
            .run(SLACK + copied, download)
            .await,
    )? {
        memory.resize(counted(copy.bytes()));
        cache.admit_to_host(
            most,
            query.schema.field(column).name(),
            Arc::new((copy, memory)),
            segments,
        );
    }
    Ok(())
}
