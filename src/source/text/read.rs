//! Opens a scan of CSV or JSON: names its segments, and keeps the count of their rows.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use datafusion::common::{Result, exec_datafusion_err, exec_err};
use datafusion::datasource::listing::PartitionedFile;
use futures::future::BoxFuture;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryStreamExt};

use super::Texts;
use super::share::Share;
use crate::cache::{FileVersion, Owner, SegmentId, Variant};
use crate::pipeline::Query;
use crate::source::estimate::FIELD_BYTES;
use crate::source::scan::{Read, Reader, Request, shares};

/// A stream parses so many bytes at least.
const LEAST_SHARE_BYTES: usize = 1 << 20;
/// A scan with no more has even its small ones parsed on the device.
const FEW_SEGMENTS: usize = 32;

#[derive(Clone)]
pub(super) struct Segment {
    pub file: PartitionedFile,
    pub version: Arc<FileVersion>,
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

    /// Notes that it has so many `rows`. If they are `for_cache`, it must have had as many before.
    pub fn count(&self, rows: usize, for_cache: bool) -> Result<()> {
        match *self.counted.get_or_init(|| rows) != rows && for_cache {
            true => exec_err!("{} has changed", self.file.path()),
            false => Ok(()),
        }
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
        let has_many = self.all.len() > FEW_SEGMENTS;
        let read = |(index, segments): (usize, Vec<usize>)| {
            let segments = segments.iter().map(|segment| self.all[*segment].clone());
            let request = Request {
                segments: Vec::new(),
                columns: Arc::clone(&request.columns),
                query: request.query.clone(),
                ..request
            };
            Share::new(
                Arc::clone(&self.table),
                request,
                index,
                segments.collect(),
                has_many,
            )
            .map_or_else(
                |error| stream::iter([Err(error)]).boxed(),
                Share::into_stream,
            )
        };
        shares.into_iter().enumerate().map(read).collect()
    }
}
