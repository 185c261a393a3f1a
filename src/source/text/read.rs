//! Runs a scan of CSV or JSON: names its segments, and counts their rows as they are first parsed.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use datafusion::common::{Result, exec_datafusion_err, exec_err};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::FileOpener;
use datafusion::physical_plan::coop::cooperative;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::future::BoxFuture;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryStreamExt};

use super::Texts;
use crate::cache::{FileVersion, Owner, SegmentId, Variant, WatchedStore};
use crate::pipeline::{HostStream, Query, stream_of};
use crate::source::estimate::FIELD_BYTES;
use crate::source::scan::{Read, Reader, Request, shares};

/// A stream parses so many bytes at least.
const LEAST_SHARE_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub(super) struct Segment {
    pub file: PartitionedFile,
    version: Arc<FileVersion>,
    /// Its number in that version.
    number: u32,
    counted: Arc<OnceLock<usize>>,
    guessed: usize,
}

struct Segments {
    table: Arc<Texts>,
    all: Vec<Segment>,
}

impl Segment {
    pub fn new(table: &Texts, file: &PartitionedFile, version: Arc<FileVersion>) -> Self {
        let (number, counted) = version.stretch(&table.dialect, file.range());
        let row_bytes = FIELD_BYTES as usize * table.config.file_schema().fields().len();
        Self {
            guessed: (file.effective_size() as usize / row_bytes.max(1)).max(1),
            file: file.clone(),
            version,
            number,
            counted,
        }
    }

    pub fn counted_rows(&self) -> Option<usize> {
        self.counted.get().copied()
    }

    pub fn rows(&self) -> usize {
        self.counted_rows().unwrap_or(self.guessed)
    }

    pub fn id(&self, table: &Texts, column: usize) -> SegmentId {
        let (leaf, field) = (
            &table.projection.leaves[column],
            table.projection.schema.field(column),
        );
        let of_path = leaf
            .root
            .checked_sub(table.config.file_schema().fields().len());
        let variant = self.version.number(Variant {
            name: field.name().clone(),
            keys: leaf.keys.clone(),
            data_type: field.data_type().clone(),
            is_nullable: field.is_nullable(),
            constant: of_path.and_then(|index| self.file.partition_values.get(index).cloned()),
            int96: [None, None],
        });
        SegmentId::of_stretch(&self.version, variant, self.number)
    }

    /// Its batches. Those that are `for_cache` must have as many rows as any that were read before.
    async fn parse(self, opener: Arc<dyn FileOpener>, for_cache: bool) -> Result<HostStream> {
        let batches = opener.open(self.file.clone())?.await?;
        let next = |(mut batches, rows, segment): (HostStream, usize, Self), for_cache: bool| async move {
            match batches.try_next().await? {
                Some(batch) => {
                    let rows = rows + batch.num_rows();
                    Ok(Some((batch, (batches, rows, segment))))
                }
                None if *segment.counted.get_or_init(|| rows) != rows && for_cache => {
                    exec_err!("{} has changed", segment.file.path())
                }
                None => Ok(None),
            }
        };
        Ok(stream::try_unfold((batches, 0, self), move |state| next(state, for_cache)).boxed())
    }
}

pub(super) async fn open(table: Arc<Texts>, query: Query) -> Result<Arc<dyn Reader>> {
    let (url, options) = (
        &table.config.object_store_url,
        query.context.session_config().options(),
    );
    let store = query.context.runtime_env().object_store(url)?;
    let files = &table.segments;
    let listed =
        HashMap::<_, _>::from_iter(files.iter().map(|file| (file.path(), &file.object_meta)));
    let looks = listed
        .into_values()
        .map(|listed| -> BoxFuture<'_, Result<_>> {
            let version = FileVersion::cacheable(url, store.as_ref(), listed);
            async move {
                let version = version
                    .await?
                    .ok_or_else(|| exec_datafusion_err!("{} cannot be cached", listed.location))?;
                Ok((listed.location.clone(), version))
            }
            .boxed()
        });
    let versions: HashMap<_, _> = stream::iter(Vec::from_iter(looks))
        .buffer_unordered(options.execution.meta_fetch_concurrency.get())
        .try_collect()
        .await?;
    let all = files
        .iter()
        .map(|file| Segment::new(&table, file, Arc::clone(&versions[file.path()])))
        .filter(|segment| segment.rows() > 0)
        .collect();
    Ok(Arc::new(Segments { table, all }))
}

impl Segments {
    fn parsed(&self, segments: &[usize], request: &Request) -> Result<HostStream> {
        let segments = Vec::from_iter(segments.iter().map(|segment| self.all[*segment].clone()));
        let (config, context) = (
            self.table.config_for(&request.columns, Vec::new())?,
            &request.query.context,
        );
        let versions = segments
            .iter()
            .map(|segment| (segment.file.path().clone(), Arc::clone(&segment.version)));
        let store = Arc::new(WatchedStore {
            url: config.object_store_url.clone(),
            store: context
                .runtime_env()
                .object_store(&config.object_store_url)?,
            versions: versions.collect(),
        });
        let rows = config
            .batch_size
            .unwrap_or_else(|| context.session_config().batch_size());
        let opener = config
            .file_source
            .with_batch_size(rows)
            .create_file_opener(store, &config, 0)?;
        let for_cache = !request.is_dynamic;
        let batches = stream::iter(segments)
            .then(move |segment| segment.parse(Arc::clone(&opener), for_cache))
            .try_flatten();
        let batches = RecordBatchStreamAdapter::new(config.projected_schema()?, batches.boxed());
        Ok(cooperative(batches).boxed())
    }
}

impl Reader for Segments {
    fn rows(&self) -> Vec<usize> {
        self.all.iter().map(Segment::rows).collect()
    }

    fn ids(&self, column: usize) -> Option<Vec<SegmentId>> {
        Some(
            self.all
                .iter()
                .map(|segment| segment.id(&self.table, column))
                .collect(),
        )
    }

    fn owners(&self, _: usize) -> Vec<Owner> {
        self.all
            .iter()
            .map(|segment| Owner::File(Arc::clone(&segment.version)))
            .collect()
    }

    fn part(self: Arc<Self>, segments: Range<usize>, _: &Query) -> Arc<dyn Reader> {
        Arc::new(Self {
            table: Arc::clone(&self.table),
            all: self.all[segments].to_vec(),
        })
    }

    fn read(self: Arc<Self>, request: Request) -> Vec<BoxStream<'static, Result<Read>>> {
        let weight = |segment: usize| self.all[segment].file.effective_size() as usize;
        let shares = shares(
            &request.segments,
            request.query.parallelism(),
            LEAST_SHARE_BYTES,
            weight,
        );
        let read = |segments: Vec<usize>| match self.parsed(&segments, &request) {
            Ok(batches) => stream_of(vec![Read::Host(None, batches)]),
            Err(error) => stream::iter([Err(error)]).boxed(),
        };
        shares.into_iter().map(read).collect()
    }
}
