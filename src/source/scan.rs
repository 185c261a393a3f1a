//! Scans whose rows the plugin reads by itself, and so can cache.

use std::fmt::Debug;
use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::datasource::source::DataSourceExec;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::physical_plan::displayable;
use futures::future::BoxFuture;
use futures::stream::BoxStream;

use crate::cache::{Cache, Owner, SegmentId};
use crate::codegen::{Expr, Lowered, Step, Unsupported, described};
use crate::column::{Kind, Layout, Range, StoredColumn};
use crate::device::Stream;
use crate::pipeline::{HostStream, Plan, Query};

/// A stock scan, as the plain columns that it reads and the steps that make its rows of them.
#[derive(Debug)]
pub(crate) struct Scan {
    pub table: Arc<dyn Table>,
    pub schema: SchemaRef,
    pub steps: Vec<Step>,
    pub statistics: ScanStatistics,
}

/// What planning can tell of a scan without waiting for anything.
#[derive(Debug, Default)]
pub(crate) struct ScanStatistics {
    /// After pruning.
    pub rows: usize,
    /// The most threads that can share the reading.
    pub segments: usize,
    pub files: usize,
    /// Whether the device decodes its rows, so that it gains even if they cannot be cached.
    pub is_decoded: bool,
    /// Whether its rows are only a guess until they are read, and what counting them takes.
    pub is_text: bool,
    pub counting: Work,
    /// The part of its rows that stock is expected to read, as it has finer ways to prune.
    pub stock_share: f64,
    /// The ids of the dynamic filters that test a column by which its rows are roughly sorted.
    pub pruned_by: Vec<u64>,
    pub columns: Vec<ScanColumn>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct ScanColumn {
    /// How it lies, if the cache seems to have it.
    pub cached: Option<Layout>,
    /// Whether the cache seems to have its rows in any form, on the card or on the host.
    pub is_encoded: bool,
    /// About what a row takes on the device, and the range that statistics claim.
    pub row_bytes: f64,
    pub range: Option<Range>,
    pub work: Work,
}

/// What reading takes. Times are nanoseconds of one core.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Work {
    /// To give stock's operators the rows.
    pub stock: f64,
    /// To put them on the link, and the bytes that cross it.
    pub staging: f64,
    pub link_bytes: f64,
    /// The bytes of the pages that the device then decodes.
    pub decoded_bytes: f64,
}

/// Where a scan's columns are stored.
pub(crate) trait Table: Debug + Send + Sync {
    /// The name of its node in a plan.
    fn name(&self) -> &'static str;

    /// What `EXPLAIN` shows.
    fn describe(&self) -> Vec<(&'static str, String)>;

    /// What it prunes by.
    fn predicate(&self) -> Option<Expr> {
        None
    }

    /// DataFusion's own scan of the same columns.
    fn stock(&self) -> Result<Plan>;

    /// Finds the segments that are to be read now. After an error, the stock scan runs.
    fn open(self: Arc<Self>, query: Query) -> BoxFuture<'static, Result<Arc<dyn Reader>>>;
}

/// The segments of one run of a scan.
pub(crate) trait Reader: Send + Sync {
    /// The rows of each. Those of a text are a guess until it has been read, and only it can turn out to have none.
    fn rows(&self) -> Vec<usize>;

    /// The names of a column's segments in the cache, unless they cannot be cached.
    fn ids(&self, column: usize) -> Option<Vec<SegmentId>>;

    fn owners(&self, column: usize) -> Vec<Owner>;

    /// The same, with only these `segments`, and none that dynamic filters rule out by now.
    fn part(self: Arc<Self>, segments: std::ops::Range<usize>, query: &Query) -> Arc<dyn Reader>;

    /// Streams whose rows follow each other.
    fn read(self: Arc<Self>, request: Request) -> Vec<BoxStream<'static, Result<Read>>>;
}

#[derive(Clone)]
pub(crate) struct Request {
    pub query: Query,
    pub segments: Vec<usize>,
    pub columns: Arc<[usize]>,
    /// Takes the plain columns of so many rows, in the turn that decoded them.
    pub finish: fn(&Stream, Vec<StoredColumn>, usize) -> Result<Vec<StoredColumn>>,
    /// Whether dynamic filters may drop segments.
    pub is_dynamic: bool,
}

/// The requested columns of some segments, which should have so many rows, if that is known.
pub(crate) enum Read {
    Device(usize, Vec<StoredColumn>),
    Host(Option<usize>, HostStream),
}

/// What a scan is estimated with.
pub(crate) struct Surroundings<'a> {
    pub runtime: Option<&'a RuntimeEnv>,
    pub cache: Option<&'a Cache>,
    pub may_cache: bool,
}

impl Scan {
    /// The scan that `plan` is, or why the plugin does not read it.
    pub fn of(plan: &Plan, surroundings: &Surroundings) -> Lowered<Self> {
        let source = plan.downcast_ref().map(DataSourceExec::data_source);
        let scan = match source {
            _ if plan.fetch().is_some() => Some(Err(Unsupported("it has a LIMIT".into()))),
            #[cfg(feature = "parquet")]
            _ if source.is_some_and(super::parquet::is_parquet) || super::is_wrapped_scan(plan) => {
                super::parquet::scan(plan, surroundings)
            }
            source => source.and_then(|source| match source.downcast_ref() {
                Some(files) => super::text::scan(plan, files, surroundings),
                None => super::batches::scan(plan, source, surroundings),
            }),
        };
        scan.unwrap_or_else(|| {
            // A provider's own node may say why it is there.
            let line = || displayable(plan.as_ref()).one_line().to_string();
            let node = source.map_or_else(line, |_| plan.name().into());
            Err(Unsupported(format!(
                "the device reads only Parquet, CSV, JSON and tables in memory, and not this {}",
                node.trim_end()
            )))
        })
    }

    /// Whether so many `bytes` can be made resident in so much `room`. Merging holds a column twice.
    pub fn fits(bytes: usize, room: usize) -> bool {
        bytes <= room / 3
    }

    pub fn is_cached(&self) -> bool {
        self.statistics
            .columns
            .iter()
            .all(|column| column.cached.is_some())
    }

    /// About the device memory that all its rows take, and those that are not cached.
    pub fn bytes(&self) -> [usize; 2] {
        [true, false].map(|counts_cached| {
            let columns = self
                .statistics
                .columns
                .iter()
                .filter(|column| counts_cached || column.cached.is_none());
            (columns.map(|column| column.row_bytes).sum::<f64>() * self.statistics.rows as f64)
                as usize
        })
    }
}

/// Refuses a `schema` with a type that the device does not hold.
pub(super) fn check_types(schema: &SchemaRef) -> Lowered<()> {
    match schema
        .fields()
        .iter()
        .find(|field| Kind::of(field.data_type()).is_none())
    {
        Some(field) => Err(Unsupported(format!(
            "the device does not hold the column {:?}, of type {}",
            field.name(),
            described(field.data_type())
        ))),
        None => Ok(()),
    }
}

/// At most `count` of `items`, evenly spread, with the first and the last.
pub(super) fn sample<T>(items: &[T], count: usize) -> impl Iterator<Item = &T> + Clone {
    let count = count.min(items.len());
    (0..count).map(move |index| &items[index * (items.len() - 1) / (count - 1).max(1)])
}

/// Cuts `segments` into at most `count` runs of about equal `weight`, none under `least` if there are several.
pub(super) fn shares(
    segments: &[usize],
    count: usize,
    least: usize,
    weight: impl Fn(usize) -> usize,
) -> Vec<Vec<usize>> {
    let total: usize = segments.iter().map(|segment| weight(*segment)).sum();
    let each = total.div_ceil((total / least).clamp(1, count)).max(1);
    let (mut shares, mut before) = (Vec::<Vec<usize>>::new(), 0);
    for segment in segments {
        shares.resize(before / each + 1, Vec::new());
        shares[before / each].push(*segment);
        before += weight(*segment);
    }
    shares.retain(|share| !share.is_empty());
    shares
}
