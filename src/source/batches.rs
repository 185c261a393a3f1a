//! Tables in memory, as scans. A segment is an array, and is known by its address.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::common::Result;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::source::DataSource;
use futures::future::{self, BoxFuture};
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt};

use super::MemorySource;
use super::scan::{
    Read, Reader, Request, Scan, ScanColumn, ScanStatistics, Surroundings, Table, Work,
    check_types, shares,
};
use crate::cache::{Owner, SegmentId};
use crate::codegen::{Lowered, Unsupported};
use crate::column::{Kind, upload_bytes};
use crate::pipeline::{Plan, Query, stream_of};

/// A stream uploads so many rows at least.
const LEAST_SHARE_ROWS: usize = 1 << 17;

#[derive(Clone, Debug)]
struct Batches {
    plan: Plan,
    source: Arc<dyn DataSource>,
    /// Which of a batch's columns each of the scan's is.
    columns: Vec<usize>,
    /// The partition and the place of each batch that has rows, and those rows.
    places: Vec<(usize, usize)>,
    rows: Vec<usize>,
}

fn partitions(source: &dyn DataSource) -> Option<&[Vec<RecordBatch>]> {
    let stock = source.downcast_ref().map(MemorySourceConfig::partitions);
    stock.or_else(|| source.downcast_ref().map(MemorySource::partitions))
}

pub(super) fn scan(
    plan: &Plan,
    source: &Arc<dyn DataSource>,
    surroundings: &Surroundings,
) -> Option<Lowered<Scan>> {
    let (all, schema) = (partitions(source.as_ref())?, plan.schema());
    if !surroundings.may_cache {
        return Some(Err(Unsupported(
            "cuda.cache_limit is 0, so each query uploads its rows".into(),
        )));
    }
    let projection = source
        .downcast_ref::<MemorySourceConfig>()
        .and_then(|source| source.projection().clone());
    let places = all.iter().enumerate().flat_map(|(partition, batches)| {
        batches
            .iter()
            .enumerate()
            .map(move |(place, batch)| ((partition, place), batch.num_rows()))
    });
    let (places, rows) = places.filter(|(_, rows)| *rows > 0).unzip();
    let columns = projection.unwrap_or_else(|| (0..schema.fields().len()).collect());
    let table = Batches {
        plan: Arc::clone(plan),
        source: Arc::clone(source),
        columns,
        places,
        rows,
    };
    if table.rows.is_empty() {
        return Some(Err(Unsupported("it has no rows".into())));
    }
    Some(check_types(&schema).map(|()| Scan {
        statistics: table.statistics(surroundings),
        table: Arc::new(table),
        schema,
        steps: Vec::new(),
    }))
}

impl Batches {
    fn batch(&self, segment: usize) -> &RecordBatch {
        let (partition, place) = self.places[segment];
        &partitions(self.source.as_ref()).expect("the source is in memory")[partition][place]
    }

    fn array(&self, segment: usize, column: usize) -> &ArrayRef {
        self.batch(segment).column(self.columns[column])
    }

    /// It goes by the first batch, and for the cache by the last ones too, where a table grows.
    fn statistics(&self, surroundings: &Surroundings) -> ScanStatistics {
        let (rows, schema) = (self.rows.iter().sum(), self.plan.schema());
        let ends = (0..self.places.len()).filter(|segment| {
            *segment == 0 || self.places.get(segment + 1).is_none_or(|next| next.1 == 0)
        });
        let ends = Vec::from_iter(ends);
        let columns = schema.fields().iter().enumerate().map(|(column, field)| {
            let ids = Vec::from_iter(
                ends.iter()
                    .map(|segment| SegmentId::of_array(self.array(*segment, column))),
            );
            let plain_bytes = upload_bytes(self.array(0, column)) as f64 / self.rows[0] as f64;
            let is_text = Kind::of(field.data_type()) == Some(Kind::Text);
            ScanColumn {
                is_encoded: false,
                cached: surroundings
                    .cache
                    .and_then(|cache| cache.layout(field, &ids)),
                row_bytes: if is_text {
                    plain_bytes
                } else {
                    plain_bytes.min(size_of::<u64>() as f64)
                },
                range: None,
                work: Work::of_upload(plain_bytes * rows as f64),
            }
        });
        ScanStatistics {
            rows,
            segments: usize::MAX,
            stock_share: 1.,
            columns: columns.collect(),
            ..ScanStatistics::default()
        }
    }
}

impl Work {
    /// That of so many `bytes` of Arrow arrays, which shrink as they are staged.
    pub fn of_upload(bytes: f64) -> Self {
        Self {
            stock: 0.,
            staging: 0.3 * bytes,
            link_bytes: bytes / 2.,
            decoded_bytes: 0.,
        }
    }
}

impl Table for Batches {
    fn name(&self) -> &'static str {
        "CudaMemoryExec"
    }

    fn describe(&self) -> Vec<(&'static str, String)> {
        vec![("rows", self.rows.iter().sum::<usize>().to_string())]
    }

    fn stock(&self) -> Result<Plan> {
        Ok(Arc::clone(&self.plan))
    }

    fn open(self: Arc<Self>, _: Query) -> BoxFuture<'static, Result<Arc<dyn Reader>>> {
        future::ok(self as _).boxed()
    }
}

impl Reader for Batches {
    fn rows(&self) -> Vec<usize> {
        self.rows.clone()
    }

    fn ids(&self, column: usize) -> Option<Vec<SegmentId>> {
        Some(
            (0..self.rows.len())
                .map(|segment| SegmentId::of_array(self.array(segment, column)))
                .collect(),
        )
    }

    fn owners(&self, column: usize) -> Vec<Owner> {
        (0..self.rows.len())
            .map(|segment| Owner::Array(Arc::downgrade(self.array(segment, column))))
            .collect()
    }

    fn part(self: Arc<Self>, segments: Range<usize>, _: &Query) -> Arc<dyn Reader> {
        Arc::new(Self {
            plan: Arc::clone(&self.plan),
            source: Arc::clone(&self.source),
            columns: self.columns.clone(),
            places: self.places[segments.clone()].to_vec(),
            rows: self.rows[segments].to_vec(),
        })
    }

    fn read(self: Arc<Self>, request: Request) -> Vec<BoxStream<'static, Result<Read>>> {
        let columns = Vec::from_iter(request.columns.iter().map(|column| self.columns[*column]));
        let shares = shares(
            &request.segments,
            request.query.parallelism(),
            LEAST_SHARE_ROWS,
            |segment| self.rows[segment],
        );
        let read = |segments: Vec<usize>| {
            let (this, columns, rows) = (
                Arc::clone(&self),
                columns.clone(),
                segments.iter().map(|segment| self.rows[*segment]).sum(),
            );
            let batches = stream::iter(segments)
                .map(move |segment| Ok(this.batch(segment).project(&columns)?));
            stream_of(vec![Read::Host(Some(rows), batches.boxed())])
        };
        shares.into_iter().map(read).collect()
    }
}
