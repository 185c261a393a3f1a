//! The `FileSource` of a table whose schema was inferred. It is DataFusion's, with our reader.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::datatypes::{Fields, SchemaRef};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{DataFusionError, Result};
use datafusion::datasource::file_format::file_compression_type::FileCompressionType;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{
    FileOpenFuture, FileOpener, FileScanConfig, FileScanConfigBuilder, FileSource,
};
use datafusion::datasource::projection::{ProjectionOpener, SplitProjection};
use datafusion::datasource::source::DataSourceExec;
use datafusion::datasource::table_schema::TableSchema;
use datafusion::object_store::ObjectStore;
use datafusion::physical_expr::projection::ProjectionExprs;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use datafusion::physical_plan::{DisplayFormatType, ExecutionPlan, PhysicalExpr};
use futures::{FutureExt, StreamExt, TryStreamExt};

use super::Reader;
use super::sample::Inferred;
use super::text::TextFile;

/// What a query wants of each file.
#[derive(Clone)]
pub struct Scan {
    /// The table's columns, but for those that come from folder names.
    pub table: Fields,
    /// The indices in `table` of the fields of `output`.
    pub projection: Vec<usize>,
    pub output: SchemaRef,
    pub batch_size: usize,
    pub inferred: Arc<Inferred>,
}

impl Scan {
    /// Such a query may be `SELECT *`, whose answer would be wrong without a column that is new.
    pub fn reads_every_column(&self) -> bool {
        !self.table.is_empty() && self.projection.len() == self.table.len()
    }
}

#[derive(Clone)]
pub struct CheckedSource {
    pub stock: Arc<dyn FileSource>,
    pub reader: Arc<dyn Reader>,
    pub batch_size: usize,
    pub inferred: Arc<Inferred>,
}

/// The files that `plan` scans, if it is a scan of files.
pub fn scan_config(plan: &dyn ExecutionPlan) -> Option<&FileScanConfig> {
    plan.downcast_ref::<DataSourceExec>()?
        .data_source()
        .downcast_ref()
}

pub fn scan_with(config: &FileScanConfig, source: Arc<dyn FileSource>) -> Arc<dyn ExecutionPlan> {
    let builder = FileScanConfigBuilder::from(config.clone());
    DataSourceExec::from_data_source(builder.with_source(source).build())
}

impl FileSource for CheckedSource {
    fn create_file_opener(
        &self,
        store: Arc<dyn ObjectStore>,
        config: &FileScanConfig,
        _partition: usize,
    ) -> Result<Arc<dyn FileOpener>> {
        let schema = self.table_schema().file_schema();
        let projection = match self.projection() {
            Some(expressions) => SplitProjection::new(schema, expressions),
            None => SplitProjection::unprojected(self.table_schema()),
        };
        let opener = Opener {
            reader: Arc::clone(&self.reader),
            store,
            compression: config.file_compression_type,
            scan: Scan {
                table: schema.fields().clone(),
                projection: projection.file_indices.clone(),
                output: Arc::new(schema.project(&projection.file_indices)?),
                batch_size: self.batch_size,
                inferred: Arc::clone(&self.inferred),
            },
        };
        ProjectionOpener::try_new(projection, Arc::new(opener), schema)
    }

    fn with_batch_size(&self, batch_size: usize) -> Arc<dyn FileSource> {
        Arc::new(Self {
            batch_size,
            ..self.clone()
        })
    }

    fn try_pushdown_projection(
        &self,
        projection: &ProjectionExprs,
    ) -> Result<Option<Arc<dyn FileSource>>> {
        let stock = self.stock.try_pushdown_projection(projection)?;
        Ok(stock.map(|stock| {
            Arc::new(Self {
                stock,
                ..self.clone()
            }) as _
        }))
    }

    fn supports_repartitioning(&self) -> bool {
        self.reader.can_split()
    }

    fn table_schema(&self) -> &TableSchema {
        self.stock.table_schema()
    }

    fn projection(&self) -> Option<&ProjectionExprs> {
        self.stock.projection()
    }

    fn metrics(&self) -> &ExecutionPlanMetricsSet {
        self.stock.metrics()
    }

    fn file_type(&self) -> &str {
        self.stock.file_type()
    }

    fn fmt_extra(&self, style: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        self.stock.fmt_extra(style, f)
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.stock.apply_expressions(visit)
    }
}

struct Opener {
    reader: Arc<dyn Reader>,
    store: Arc<dyn ObjectStore>,
    compression: FileCompressionType,
    scan: Scan,
}

impl FileOpener for Opener {
    fn open(&self, file: PartitionedFile) -> Result<FileOpenFuture> {
        let (start, end) = file.range();
        let range = file.range.is_some().then_some(start..end);
        let context = format!("Cannot read {}", file.path());
        let name_file = move |error: DataFusionError| error.context(&context);
        let file = TextFile::new(&self.store, file.object_meta, self.compression);
        let (reader, scan) = (Arc::clone(&self.reader), self.scan.clone());
        let batches = async move {
            let batches = reader.read(&file, range, &scan).await.map_err(&name_file)?;
            Ok(batches.map_err(name_file).boxed())
        };
        Ok(batches.boxed())
    }
}
