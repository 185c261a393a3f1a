//! DataFusion's scan of a snapshot's Parquet files.

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

use datafusion::arrow::array::{Array, AsArray, RecordBatch};
use datafusion::arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::catalog::Session;
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::datasource::file_format::FileFormat;
use datafusion::datasource::file_format::parquet::ParquetFormat;
use datafusion::datasource::listing::{ListingTableUrl, PartitionedFile};
use datafusion::datasource::physical_plan::parquet::metadata::DFParquetMetadata;
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfigBuilder};
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::object_store::{ObjectStore, ObjectStoreExt};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion_datasource::{TableSchema, compute_all_files_statistics};
use futures::{StreamExt, TryStreamExt, stream};

use super::field_ids::{TableField, misnamed_columns};
use super::{Plan, Snapshot};

#[derive(Debug)]
pub struct Files {
    schema: SchemaRef,
    /// The columns of the files, under the names that they have there, and then those of `partitions`.
    stored: TableSchema,
    /// The place there of each column of the table, unless only the package can read it.
    places: Vec<Option<usize>>,
    fields: Vec<TableField>,
    /// A row for each file.
    partitions: RecordBatch,
    /// A snapshot's files never change, so each is opened once.
    files: Vec<(ListingTableUrl, OnceLock<Opened>)>,
}

#[derive(Debug)]
struct Opened {
    file: PartitionedFile,
    misnamed: HashSet<usize>,
}

impl Files {
    pub fn new(schema: &SchemaRef, snapshot: &Snapshot) -> Result<Self> {
        let none = || RecordBatch::new_empty(Arc::new(Schema::empty()));
        let partitions = snapshot
            .partitions
            .as_ref()
            .map_or_else(none, |it| it.0.clone());
        let partition_of = |field: &Field| partitions.schema_ref().index_of(field.name()).ok();
        let (mut in_files, mut places) = (Vec::new(), Vec::new());
        for (field, name) in schema.fields().iter().zip(&snapshot.stored_names) {
            let name = name.as_ref().filter(|_| partition_of(field).is_none());
            places.push(name.map(|_| in_files.len()));
            in_files.extend(name.map(|name| Field::clone(field).with_name(name)));
        }
        let mut constants = Vec::new();
        for field in partitions.schema_ref().fields() {
            let index = schema.index_of(field.name())?;
            places[index] = Some(in_files.len() + constants.len());
            constants.push(Arc::clone(&schema.fields()[index]));
        }
        let stored = TableSchema::builder(Arc::new(Schema::new(in_files)));
        let file = |url: &String| Ok((ListingTableUrl::parse(url)?, OnceLock::new()));
        Ok(Self {
            schema: Arc::clone(schema),
            stored: stored.with_table_partition_cols(constants).build(),
            files: snapshot.urls.iter().map(file).collect::<Result<_>>()?,
            fields: snapshot.fields.clone(),
            places,
            partitions,
        })
    }

    /// The plan, or why the files would not give these `columns`.
    pub async fn scan(
        &self,
        state: &dyn Session,
        columns: &[usize],
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Result<Plan, String>> {
        let output = Arc::new(self.schema.project(columns)?);
        let chosen = self.chosen(state, filters);
        let url_of = |index: &usize| self.files[*index].0.object_store();
        let Some(url) = chosen.first().map(url_of) else {
            return Ok(Ok(Arc::new(EmptyExec::new(output))));
        };
        if chosen.iter().any(|index| url_of(index) != url) {
            return Ok(Err("its files are in several stores".into()));
        }
        let Ok(store) = state.runtime_env().object_store(&url) else {
            return Ok(Err(format!("no object store is registered for {url}")));
        };
        let format = format(state);
        let opening = chosen
            .iter()
            .map(|it| self.open(*it, state, &store, &format));
        let opened: Vec<&Opened> = stream::iter(Vec::from_iter(opening))
            .buffered(
                state
                    .config_options()
                    .execution
                    .meta_fetch_concurrency
                    .get(),
            )
            .try_collect()
            .await?;
        let mut places = Vec::new();
        for column in columns {
            let is_named = opened.iter().all(|it| !it.misnamed.contains(column));
            match self.places[*column].filter(|_| is_named) {
                Some(place) => places.push(place),
                None => {
                    let name = self.schema.field(*column).name();
                    return Ok(Err(format!(
                        "the column {name} is not in the files by its name"
                    )));
                }
            }
        }

        let files = FileGroup::from_iter(opened.iter().map(|it| it.file.clone()));
        let groups = files.split_files(state.config().target_partitions());
        let stored = Arc::clone(self.stored.table_schema());
        let (groups, statistics) = compute_all_files_statistics(groups, stored, true, false)?;
        let config = FileScanConfigBuilder::new(url, format.file_source(self.stored.clone()))
            .with_file_groups(groups)
            .with_statistics(statistics)
            .with_projection_indices(Some(places))?
            .with_limit(limit);
        renamed(
            format.create_physical_plan(state, config.build()).await?,
            &output,
        )
        .map(Ok)
    }

    /// The files whose partition values may pass `filters`.
    fn chosen(&self, state: &dyn Session, filters: &[Expr]) -> Vec<usize> {
        // A filter of other columns, or one that fails, is left to the rows.
        let evaluate = |filter: &Expr| {
            let schema = DFSchema::try_from(self.partitions.schema())?;
            let filter = state.create_physical_expr(unnormalize_col(filter.clone()), &schema)?;
            filter
                .evaluate(&self.partitions)?
                .into_array(self.files.len())
        };
        let mut chosen = Vec::from_iter(0..self.files.len());
        let filters = filters
            .iter()
            .filter(|it| it.any_column_refs() && !it.is_volatile());
        for passes in filters.flat_map(evaluate) {
            if let Some(passes) = passes.as_boolean_opt() {
                chosen.retain(|index| passes.is_valid(*index) && passes.value(*index));
            }
        }
        chosen
    }

    async fn open(
        &self,
        index: usize,
        state: &dyn Session,
        store: &Arc<dyn ObjectStore>,
        format: &ParquetFormat,
    ) -> Result<&Opened> {
        let (url, opened) = &self.files[index];
        if let Some(opened) = opened.get() {
            return Ok(opened);
        }
        let meta = store.head(url.prefix()).await?;
        let footers = state.runtime_env().cache_manager.get_file_metadata_cache();
        let footer = DFParquetMetadata::new(store, &meta)
            .with_metadata_size_hint(format.metadata_size_hint())
            .with_file_metadata_cache(Some(footers))
            .fetch_metadata()
            .await?;
        let statistics = DFParquetMetadata::statistics_from_parquet_metadata(
            &footer,
            self.stored.file_schema(),
        )?;
        let values = self.partitions.columns().iter();
        let values = values
            .zip(self.stored.table_partition_cols())
            .map(|(values, field)| {
                ScalarValue::try_from_array(values, index)?.cast_to(field.data_type())
            });
        let file = PartitionedFile::new_from_meta(meta)
            .with_partition_values(values.collect::<Result<_>>()?)
            .with_statistics(Arc::new(statistics));
        let misnamed = misnamed_columns(&self.fields, footer.file_metadata().schema());
        Ok(opened.get_or_init(|| Opened { file, misnamed }))
    }
}

fn format(state: &dyn Session) -> ParquetFormat {
    let mut options = state.default_table_options().parquet;
    // Spark's timestamps would overflow as nanoseconds.
    options.global.coerce_int96 = Some("us".into());
    options.global.coerce_int96_tz = Some("UTC".into());
    ParquetFormat::new().with_options(options)
}

fn renamed(scan: Plan, output: &Schema) -> Result<Plan> {
    let stored = scan.schema();
    if stored.fields() == output.fields() {
        return Ok(scan);
    }
    let pairs = stored.fields().iter().zip(output.fields()).enumerate();
    let columns = pairs.map(|(index, (stored, field))| {
        let column: Arc<dyn PhysicalExpr> = Arc::new(Column::new(stored.name(), index));
        (column, field.name().clone())
    });
    Ok(Arc::new(ProjectionExec::try_new(columns, scan)?))
}
