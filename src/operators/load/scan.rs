//! Makes a scan's rows resident: from the cache, and from their source where that lacks them.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::common::Result;
use tokio::sync::OwnedMutexGuard;

use super::read::read;
use super::store::{FEW_CODES, MANY_CODES, Part, Shape, joined, merge, merging_bytes};
use super::tiers::{Lookup, copy_to_host};
use crate::cache::{Cache, Found, PinnedColumn, Reporter, SegmentId, Segments};
use crate::column::{DeviceBatch, StoredColumn};
use crate::device::Stream;
use crate::pipeline::{Query, in_parallel, is_device_fault, is_store_error, optional_bytes};
use crate::source::{Reader, Scan, ScanColumn};

/// What some rows are made resident for.
#[derive(Clone)]
pub(crate) enum Purpose {
    /// A query, which reads them all at once.
    Whole,
    /// One that goes through a scan that is too large for the card, of which they are a part. They are packed to the bit.
    Part,
    Pin(Option<Arc<Reporter>>),
}

/// The making of one reader's columns.
#[derive(Clone)]
pub(super) struct Loading {
    query: Query,
    reader: Arc<dyn Reader>,
    purpose: Purpose,
    cache: Arc<Cache>,
    /// For each column: what planning knew of it, and its segments, if the cache may have them.
    statistics: Arc<[ScanColumn]>,
    ids: Arc<[Option<Vec<SegmentId>>]>,
    /// Whether the rows come from files. Those of a table in memory are on the host already.
    is_decoded: bool,
}

/// The columns that the cache has whole, where the others lie, and the right to load what they lack.
type Lookups = (
    Vec<Option<StoredColumn>>,
    Vec<Lookup>,
    Vec<OwnedMutexGuard<()>>,
);

/// All the rows of `reader`, unless they do not fit, or not all can be read. Streams then meet that in their time.
pub(crate) async fn load_scan(
    query: &Query,
    scan: &Scan,
    reader: &Arc<dyn Reader>,
    purpose: Purpose,
) -> Result<Option<DeviceBatch>> {
    match Loading::new(query, Some(scan), reader, purpose)
        .await?
        .columns()
        .await
    {
        Ok(all) => {
            Ok(all.map(|(rows, all)| DeviceBatch::of_columns(all.into_iter().map(Some), rows)))
        }
        Err(error) if is_device_fault(&error) || is_store_error(&error) => Err(error),
        Err(error) => {
            log::debug!("a scan streams: {error}");
            Ok(None)
        }
    }
}

impl Loading {
    pub async fn new(
        query: &Query,
        scan: Option<&Scan>,
        reader: &Arc<dyn Reader>,
        purpose: Purpose,
    ) -> Result<Self> {
        let cache = Arc::new(Cache::new(&query.gpu, query.gpu.open().await?));
        let (columns, may_cache) = (
            query.schema.fields().len(),
            cache.most_bytes() > 0 && !reader.rows().is_empty(),
        );
        let ids = (0..columns).map(|column| may_cache.then(|| reader.ids(column)).flatten());
        let statistics = scan.map(|scan| &scan.statistics);
        Ok(Self {
            ids: ids.collect(),
            statistics: statistics.map_or_else(
                || vec![ScanColumn::default(); columns].into(),
                |it| it.columns[..].into(),
            ),
            is_decoded: statistics.is_some_and(|it| it.files > 0),
            query: query.clone(),
            reader: Arc::clone(reader),
            purpose,
            cache,
        })
    }

    fn is_part(&self) -> bool {
        matches!(self.purpose, Purpose::Part)
    }

    /// The number of the rows, and their columns, unless there are no rows or it would not pay to load them.
    pub async fn columns(&self) -> Result<Option<(usize, Vec<StoredColumn>)>> {
        let (mut columns, lookups, _claims) = self.look_up().await;
        if !self.is_worth_loading(&lookups)? {
            return Ok(None);
        }
        let mut loaded = self.read_missing(&lookups).await?;
        // A text's rows are known only now.
        let sizes = Arc::<[usize]>::from(self.reader.rows());
        let rows = sizes.iter().sum();
        if rows == 0 && !columns.is_empty() {
            return Ok(None);
        }
        self.query.count("columns_loaded", loaded.len());
        self.query
            .count("columns_cached", columns.len() - loaded.len());
        let merges = lookups.into_iter().map(|lookup| {
            let loaded = loaded.remove(&lookup.column).unwrap_or_default();
            self.clone().merged(lookup, loaded, Arc::clone(&sizes))
        });
        for (column, stored) in in_parallel(merges).await? {
            columns[column] = Some(stored);
        }
        if let Purpose::Pin(Some(reporter)) = &self.purpose {
            reporter.reach(rows);
        }
        Ok(Some((rows, columns.into_iter().flatten().collect())))
    }

    async fn look_up(&self) -> Lookups {
        let (segments, mut claims) = (self.reader.rows().len(), Vec::new());
        loop {
            let (mut columns, mut lookups) = (Vec::new(), Vec::new());
            for (column, (field, ids)) in self
                .query
                .schema
                .fields()
                .iter()
                .zip(&*self.ids)
                .enumerate()
            {
                let whole = ids
                    .as_ref()
                    .and_then(|ids| self.cache.find_whole(field, ids));
                let whole =
                    whole.filter(|stored| self.is_part() || !stored.column.layout.is_packed);
                if whole.is_none() {
                    lookups.push(Lookup::new(
                        &self.cache,
                        (column, field),
                        ids.as_deref(),
                        segments,
                    ));
                }
                columns.push(whole);
            }
            let first =
                |lookup: &Lookup| Some(self.ids[lookup.column].as_ref()?[*lookup.missing.first()?]);
            let firsts = Vec::from_iter(lookups.iter().filter_map(first));
            if firsts.is_empty() || !claims.is_empty() {
                return (columns, lookups, claims);
            }
            // Another query may be loading them.
            drop((columns, lookups));
            claims = Cache::claim(firsts).await;
        }
    }

    fn is_worth_loading(&self, lookups: &[Lookup]) -> Result<bool> {
        let (sizes, account) = (self.reader.rows(), self.cache.account());
        let lacking = lookups.iter().map(|lookup| {
            let rows: usize = lookup
                .on_device
                .missing()
                .iter()
                .map(|segment| sizes[*segment])
                .sum();
            (self.statistics[lookup.column].row_bytes * rows as f64) as usize
        });
        let bytes = lacking.sum();
        match self.purpose {
            Purpose::Pin(_) => return Ok(true),
            Purpose::Whole if bytes > 0 => account.device.measure_memory()?,
            _ => {}
        }
        let unread = lookups.iter().find(|lookup| !lookup.missing.is_empty());
        Ok(Scan::fits(bytes, account.room())
            && unread.is_none_or(|lookup| !self.is_part() || self.would_keep(lookup.column, bytes)))
    }

    /// Whether a tier has room for a part. Storing one takes several times as long as decoding it, which pays only then.
    fn would_keep(&self, column: usize, bytes: usize) -> bool {
        let most = optional_bytes(self.query.context.memory_pool());
        // A table in memory uploads about as fast, so it does not come back once it has had to give way.
        let may_displace = self.is_decoded || !self.cache.is_crowded();
        self.ids[column]
            .as_deref()
            .map(SegmentId::key)
            .is_some_and(|key| {
                (self.is_decoded && self.cache.has_host_room(key, bytes, most))
                    || (may_displace && self.cache.has_room(key, bytes))
            })
    }

    /// The parts that no tier has, by column. Columns that lack the same segments are read together.
    async fn read_missing(&self, lookups: &[Lookup]) -> Result<BTreeMap<usize, Vec<Part>>> {
        let mut reads = BTreeMap::<_, Vec<usize>>::new();
        for lookup in lookups.iter().filter(|lookup| !lookup.missing.is_empty()) {
            reads
                .entry(&lookup.missing)
                .or_default()
                .push(lookup.column);
        }
        let mut reporter = match &self.purpose {
            Purpose::Pin(reporter) => reporter.clone(),
            _ => None,
        };
        let loads = reads.iter().map(|(segments, columns)| {
            let wanted = (segments.to_vec(), columns[..].into());
            read(
                self.query.clone(),
                Arc::clone(&self.reader),
                wanted,
                reporter.take(),
            )
        });
        let parts = in_parallel(Vec::from_iter(loads))
            .await?
            .into_iter()
            .flatten();
        let loaded = reads.into_values().flatten().zip(parts);
        Ok(loaded.filter(|(_, parts)| !parts.is_empty()).collect())
    }

    fn segments(&self, column: usize, sizes: &[usize]) -> Option<Segments> {
        Some(Segments::new(
            self.ids[column].as_ref()?,
            sizes,
            self.reader.owners(column),
        ))
    }

    /// One column of what `lookup` has found and what was `loaded`, from segments of these `sizes`.
    async fn merged(
        self,
        lookup: Lookup,
        loaded: Vec<Part>,
        sizes: Arc<[usize]>,
    ) -> Result<(usize, StoredColumn)> {
        let (column, is_part, is_pin) = (lookup.column, self.is_part(), self.query.is_pin);
        // A part of one entry is quickly taken out again.
        let is_excerpt = match &lookup.on_device.columns[..] {
            [only] if is_part || !only.column.layout.is_packed => {
                lookup.on_device.missing().is_empty()
            }
            _ => false,
        };
        let segments = (!is_excerpt && !is_pin)
            .then(|| self.segments(column, &sizes))
            .flatten();
        let shape = Shape {
            range: self.statistics[column].range.filter(|_| !is_part),
            most_codes: if lookup.is_one_entry() && !is_pin {
                0
            } else if segments.is_some() || is_pin {
                MANY_CODES
            } else {
                FEW_CODES
            },
            is_packed: is_part,
        };
        let was_decoded = self.is_decoded && !loaded.is_empty();
        let Found { columns, places } = lookup.uploaded(&self.query).await?;
        let parts = in_order(&sizes, &columns, places, loaded);
        drop(columns);
        let stored = match &parts[..] {
            [only] if is_part && only.is_whole() && only.stored.column.layout.is_packed => {
                only.stored.clone()
            }
            _ => {
                let (query, bytes) = (self.query.clone(), merging_bytes(&parts, shape));
                let work = move |stream: &Stream| {
                    let stored = match is_excerpt {
                        true => joined(
                            stream,
                            &parts,
                            parts[0].stored.column.layout.encoding.clone(),
                        )?,
                        false => merge(stream, &parts, shape)?,
                    };
                    drop(parts);
                    query.keep_loaded(stream).map(|()| stored)
                };
                self.query.worker(column).await?.run(bytes, work).await?
            }
        };
        if let Some(segments) = segments {
            self.cache.admit(
                self.query.schema.field(column).name(),
                &stored,
                segments.clone(),
            );
            if was_decoded && (is_part || self.cache.is_crowded()) {
                copy_to_host(&self.query, &self.cache, column, &stored, segments).await?;
            }
        }
        Ok((column, stored))
    }

    /// Flags one of its [columns](Self::columns) in the cache.
    pub fn pin(&self, column: usize, stored: StoredColumn) -> Arc<PinnedColumn> {
        let segments = self.segments(column, &self.reader.rows());
        self.cache
            .pin(self.query.schema.field(column).name(), stored, segments)
    }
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
