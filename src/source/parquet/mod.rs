//! Parquet files, as scans. The host prunes and reads, and the device inflates and decodes.
//!
//! 1. **Prune** (`file.rs`, `index.rs`). Statistics, byte ranges and the page index rule rows out, as in
//!    DataFusion.
//! 2. **Read** (`read.rs`, `pages.rs`). Each core fetches a morsel of the column chunks that the cache lacks, and
//!    parses the pages' headers.
//! 3. **Inflate** (`inflate/`). All of a morsel's pages inflate side by side, so a launch lasts as long as its
//!    slowest page. The morsel's core takes the chunks of Zstd that would hold it up.
//! 4. **Decode** (`decode.rs`, `nested.rs`). A block decodes each page into a plain column.
//!
//! `operators::load` then narrows the morsels, and merges them into one array for each column. No range is taken
//! from statistics on trust. A scan that is sorted by a join's key, and is much larger than the join's other side,
//! waits for that side, and loads only the row groups that its dynamic filter leaves.

mod columns;
mod decode;
mod delta;
mod direct;
mod file;
mod format;
mod header;
mod index;
mod inflate;
mod nested;
mod open;
mod pages;
mod read;
mod statistics;
mod steering;

use std::sync::Arc;

use datafusion::arrow::datatypes::{FieldRef, SchemaRef};
use datafusion::common::config::ParquetEncryptionOptions;
use datafusion::common::pruning::PrunableStatistics;
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{Result, Statistics};
use datafusion::datasource::listing::{FileRange, PartitionedFile};
use datafusion::datasource::physical_plan::{
    FileGroup, FileScanConfig, FileScanConfigBuilder, FileSource, ParquetSource,
};
use datafusion::datasource::source::{DataSource, DataSourceExec};
use datafusion::parquet::arrow::RowNumber;
use datafusion::physical_expr::expressions::{Column, DynamicFilterPhysicalExpr, lit};
use datafusion::physical_expr::{conjunction_opt, split_conjunction};
use datafusion::physical_optimizer::pruning::{PruningPredicate, PruningPredicateBuilder};
use futures::FutureExt;
use futures::future::BoxFuture;

use self::file::File;
use self::open::Factory;
use super::projection::Projection;
use super::scan::{Reader, Scan, Surroundings, Table};
use crate::codegen::{Expr, Lowered, Unsupported};
use crate::pipeline::{Plan, Query};

pub(super) use decode::fixed_sources;
pub(super) use delta::files_below;

/// A stock scan of Parquet, and which of its table's columns it needs.
#[derive(Debug)]
struct Files {
    source: Arc<dyn DataSource>,
    projection: Projection,
    /// The terms of its predicate that are settled in planning, and those of dynamic filters.
    predicate: Option<Expr>,
    dynamic: Option<Expr>,
    /// The files that their statistics do not rule out.
    files: Vec<Place>,
    /// Those of them that planning has looked into.
    sampled: Vec<Arc<File>>,
}

/// Where a scan lists a file. Ranges of it that follow each other count as one.
#[derive(Clone, Debug, PartialEq)]
struct Place {
    group: usize,
    index: usize,
    range: Option<FileRange>,
}

fn parts(source: &dyn DataSource) -> Option<(&FileScanConfig, &ParquetSource)> {
    let config = source.downcast_ref::<FileScanConfig>()?;
    Some((config, config.file_source.downcast_ref()?))
}

pub(super) fn is_parquet(source: &Arc<dyn DataSource>) -> bool {
    parts(source.as_ref()).is_some()
}

pub(super) fn with_predicate(files: &FileScanConfig, predicate: Expr) -> Option<Plan> {
    let source = files.file_source.downcast_ref::<ParquetSource>()?;
    let mut files = files.clone();
    files.file_source = Arc::new(source.with_predicate(predicate));
    Some(DataSourceExec::from_data_source(files))
}

/// Why the device cannot do exactly what a scan does, if its settings show that.
fn obstacle(config: &FileScanConfig, source: &ParquetSource) -> Option<&'static str> {
    let has_schema = |file: &PartitionedFile| file.arrow_schema.is_some();
    let is_row_number = |field: &FieldRef| field.try_extension_type::<RowNumber>().is_ok();
    let obstacles = [
        (
            source.table_parquet_options().crypto != ParquetEncryptionOptions::default(),
            "its files are encrypted",
        ),
        (
            !source
                .table_schema()
                .virtual_columns()
                .iter()
                .all(is_row_number),
            "it has a virtual column other than the rows' numbers",
        ),
        (
            config
                .file_groups
                .iter()
                .flat_map(FileGroup::iter)
                .any(has_schema),
            "a file has a schema of its own",
        ),
    ];
    obstacles
        .into_iter()
        .find_map(|(holds, cause)| holds.then_some(cause))
}

/// Whether a scan asks its expression adapter for more than columns.
fn adapts_expressions(config: &FileScanConfig, source: &ParquetSource) -> bool {
    let mut items = source
        .projection()
        .into_iter()
        .flat_map(|items| items.iter());
    let filters =
        source.table_parquet_options().global.pushdown_filters && source.filter().is_some();
    config.expr_adapter_factory.is_some()
        && (filters || items.any(|item| !item.expr.is::<Column>()))
}

pub(super) fn scan(plan: &Plan, surroundings: &Surroundings) -> Option<Lowered<Scan>> {
    let below = files_below(plan);
    let data_source = below
        .unwrap_or(plan)
        .downcast_ref::<DataSourceExec>()?
        .data_source();
    let (config, source) = parts(data_source.as_ref())?;
    let scan = |source: &_| Files::scan(source, plan.schema(), surroundings);
    Some(match (obstacle(config, source), below) {
        (Some(cause), _) => Err(Unsupported(cause.into())),
        // The adapter of `deltalake` only fits columns to each file.
        (None, Some(below)) => {
            delta::plain_scan(plan, below, (config, source)).and_then(|plain| scan(&plain))
        }
        (None, None) if adapts_expressions(config, source) => Err(Unsupported(
            "its expression adapter may rewrite more than columns".into(),
        )),
        (None, None) => scan(data_source),
    })
}

impl Files {
    fn scan(
        data_source: &Arc<dyn DataSource>,
        output: SchemaRef,
        surroundings: &Surroundings,
    ) -> Lowered<Scan> {
        let (_, source) = parts(data_source.as_ref()).expect("the source is Parquet");
        let predicate = source.filter();
        let is_dynamic = |term: &Expr| {
            term.exists(|part| Ok(part.is::<DynamicFilterPhysicalExpr>()))
                .unwrap_or(true)
        };
        let (dynamic, settled): (Vec<_>, Vec<_>) = predicate
            .iter()
            .flat_map(split_conjunction)
            .cloned()
            .partition(is_dynamic);
        // A dynamic filter only spares its maker work, so it need not be applied row by row.
        let filters = if source.table_parquet_options().global.pushdown_filters {
            &settled[..]
        } else {
            &[]
        };
        let (projection, steps) = Projection::of(source, filters, output)?;
        let schema = Arc::clone(&projection.schema);
        let mut table = Self {
            source: Arc::clone(data_source),
            projection,
            predicate: conjunction_opt(settled),
            dynamic: conjunction_opt(dynamic),
            files: Vec::new(),
            sampled: Vec::new(),
        };
        table.files = table.places();
        if table.files.is_empty() {
            return Err(Unsupported("it has no file that might hold a row".into()));
        }
        let cache = surroundings.cache.filter(|_| table.has_stock_reader());
        let surroundings = &Surroundings {
            cache,
            ..*surroundings
        };
        table.sampled = table.sample_at_hand(surroundings);
        Ok(Scan {
            statistics: table.statistics(surroundings),
            table: Arc::new(table),
            schema,
            steps,
        })
    }

    fn parts(&self) -> (&FileScanConfig, &ParquetSource) {
        parts(self.source.as_ref()).expect("the source is Parquet")
    }

    fn listed(&self, place: &Place) -> &PartitionedFile {
        &self.parts().0.file_groups[place.group][place.index]
    }

    fn pruning(&self, predicate: Expr, schema: &SchemaRef) -> Option<Arc<PruningPredicate>> {
        let builder = PruningPredicateBuilder::new().with_file_schema(Arc::clone(schema));
        builder
            .with_max_in_list_size(self.parts().1.max_in_list_size())
            .build(predicate)
    }

    fn places(&self) -> Vec<Place> {
        let ((config, source), mut places) = (self.parts(), Vec::<Place>::new());
        for (group, files) in config.file_groups.iter().enumerate() {
            for (index, file) in files.iter().enumerate() {
                let is_same = |last: &&mut Place| {
                    let last = self.listed(last);
                    (&last.object_meta, &last.partition_values)
                        == (&file.object_meta, &file.partition_values)
                };
                match (
                    places
                        .last_mut()
                        .filter(is_same)
                        .and_then(|last| last.range.as_mut()),
                    &file.range,
                ) {
                    (Some(last), Some(next)) if last.end == next.start => last.end = next.end,
                    _ => places.push(Place {
                        group,
                        index,
                        range: file.range.clone(),
                    }),
                }
            }
        }
        let schema = source.table_schema().table_schema();
        let statistics = places
            .iter()
            .map(|place| self.listed(place).statistics.clone());
        if let Some(statistics) = statistics
            .collect::<Option<Vec<Arc<Statistics>>>>()
            // The statistics of one file's row groups say more, and are looked at next.
            .filter(|all| all.len() > 1)
            && let Some(pruning) = self
                .predicate
                .clone()
                .and_then(|predicate| self.pruning(predicate, schema))
            && let Ok(mut may_match) = pruning
                .prune(&PrunableStatistics::new(statistics, Arc::clone(schema)))
                .map(Vec::into_iter)
        {
            places.retain(|_| may_match.next().unwrap_or(true));
        }
        places
    }

    /// DataFusion's scan of some of the scan's `columns` in `files`, with a predicate that only prunes.
    fn stock_scan(
        &self,
        files: Vec<FileGroup>,
        columns: &[usize],
        predicate: Option<Expr>,
        factory: Option<&Factory>,
    ) -> Result<Plan> {
        let (config, old) = self.parts();
        let mut source = ParquetSource::new(old.table_schema().clone())
            .with_table_parquet_options(old.table_parquet_options().clone());
        if let Some(factory) = factory {
            source = source.with_parquet_file_reader_factory(Arc::clone(factory));
        }
        // With no predicate, an adapter might not be asked.
        let always = config
            .expr_adapter_factory
            .as_ref()
            .and(old.filter())
            .map(|_| lit(true));
        if let Some(predicate) = predicate.or(always) {
            source = source.with_predicate(predicate);
        }
        let source = self
            .projection
            .apply(&source.with_pushdown_filters(false), columns)?;
        let builder = FileScanConfigBuilder::new(config.object_store_url.clone(), source);
        let builder = builder
            .with_file_groups(files)
            .with_expr_adapter(config.expr_adapter_factory.clone())
            .with_preserve_order(config.preserve_order)
            .with_batch_size(config.batch_size);
        Ok(DataSourceExec::from_data_source(builder.build()))
    }
}

impl Table for Files {
    fn name(&self) -> &'static str {
        "CudaParquetExec"
    }

    fn predicate(&self) -> Option<Expr> {
        self.parts().1.filter()
    }

    fn describe(&self) -> Vec<(&'static str, String)> {
        let first = self
            .files
            .first()
            .map(|place| ("first", self.listed(place).path().to_string()));
        let predicate = self
            .predicate()
            .map(|predicate| ("prunes_by", predicate.to_string()));
        [("files", self.files.len().to_string())]
            .into_iter()
            .chain(first)
            .chain(predicate)
            .collect()
    }

    fn stock(&self) -> Result<Plan> {
        let (config, source) = self.parts();
        self.stock_scan(
            config.file_groups.clone(),
            &Vec::from_iter(0..self.projection.leaves.len()),
            source.filter(),
            source.parquet_file_reader_factory(),
        )
    }

    fn open(self: Arc<Self>, query: Query) -> BoxFuture<'static, Result<Arc<dyn Reader>>> {
        read::open(self, query).boxed()
    }
}
