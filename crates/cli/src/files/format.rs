//! DataFusion's CSV and JSON formats, with our inference, and our reader for the schemas it infers.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::Session;
use datafusion::common::{
    GetExt, Result, Statistics, internal_datafusion_err, internal_err, plan_err,
};
use datafusion::datasource::file_format::csv::{CsvFormat, CsvFormatFactory};
use datafusion::datasource::file_format::file_compression_type::FileCompressionType;
use datafusion::datasource::file_format::json::{JsonFormat, JsonFormatFactory};
use datafusion::datasource::file_format::{FileFormat, FileFormatFactory};
use datafusion::datasource::physical_plan::{FileScanConfig, FileSinkConfig, FileSource};
use datafusion::datasource::table_schema::TableSchema;
use datafusion::object_store::{ObjectMeta, ObjectStore};
use datafusion::physical_expr::LexRequirement;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::SessionContext;
use datafusion_cuda::Parser;
use parking_lot::Mutex;

use super::Reader;
use super::csv::Csv;
use super::json::Json;
use super::sample::{self, Inferred, Layout};
use super::source::{CheckedSource, scan_config, scan_with};
use super::text::TextFile;

/// Makes `FROM 'path'` and `CREATE EXTERNAL TABLE` use these formats.
pub fn add_formats(ctx: &SessionContext) -> Result<()> {
    let state = ctx.state_ref();
    let mut state = state.write();
    let (csv, json) = (CsvFormatFactory::new(), JsonFormatFactory::new());
    state.register_file_format(Arc::new(CheckedFactory(Arc::new(csv))), true)?;
    state.register_file_format(Arc::new(CheckedFactory(Arc::new(json))), true)
}

/// `stock`, a CSV or JSON format, with our inference and reader. It must serve only one table.
/// Unless the user `states_delimiter`, a comma stands for any.
pub fn checked_format(stock: Arc<dyn FileFormat>, states_delimiter: bool) -> Arc<dyn FileFormat> {
    Arc::new(CheckedFormat {
        stock,
        states_delimiter,
        inferred: Mutex::new(None),
    })
}

#[derive(Debug)]
pub(super) struct CheckedFactory(pub Arc<dyn FileFormatFactory>);

impl GetExt for CheckedFactory {
    fn get_ext(&self) -> String {
        self.0.get_ext()
    }
}

impl FileFormatFactory for CheckedFactory {
    fn create(
        &self,
        session: &dyn Session,
        options: &HashMap<String, String>,
    ) -> Result<Arc<dyn FileFormat>> {
        let states_delimiter = options.contains_key("format.delimiter");
        Ok(checked_format(
            self.0.create(session, options)?,
            states_delimiter,
        ))
    }

    fn default(&self) -> Arc<dyn FileFormat> {
        checked_format(self.0.default(), false)
    }
}

/// Each table has a format of its own, which is asked to infer only if no schema was stated.
#[derive(Debug)]
pub(super) struct CheckedFormat {
    pub stock: Arc<dyn FileFormat>,
    states_delimiter: bool,
    /// It is empty for a stated schema.
    pub inferred: Mutex<Option<Arc<Inferred>>>,
}

impl CheckedFormat {
    fn reader(&self, session: &dyn Session) -> Result<Arc<dyn Reader>> {
        if let Some(csv) = self.stock.downcast_ref::<CsvFormat>() {
            Ok(Arc::new(Csv::new(
                csv.options(),
                self.states_delimiter,
                session.config_options(),
            )?))
        } else if let Some(json) = self.stock.downcast_ref::<JsonFormat>() {
            Ok(Arc::new(Json(json.options().clone())))
        } else {
            internal_err!("{:?} is neither CSV nor JSON", self.stock)
        }
    }
}

#[async_trait]
impl FileFormat for CheckedFormat {
    async fn infer_schema(
        &self,
        session: &dyn Session,
        store: &Arc<dyn ObjectStore>,
        objects: &[ObjectMeta],
    ) -> Result<SchemaRef> {
        let compression = self
            .compression_type()
            .unwrap_or(FileCompressionType::UNCOMPRESSED);
        let files = objects
            .iter()
            .map(|meta| TextFile::new(store, meta.clone(), compression));
        let concurrency = session.config_options().execution.meta_fetch_concurrency;
        let reader = self.reader(session)?;
        let (schema, inferred) =
            sample::infer(reader.as_ref(), files.collect(), concurrency.get()).await?;
        // A table with several locations infers once for each, and any of them may be at fault.
        Arc::make_mut(self.inferred.lock().get_or_insert_default()).merge(inferred);
        Ok(Arc::new(schema))
    }

    async fn create_physical_plan(
        &self,
        session: &dyn Session,
        config: FileScanConfig,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let plan = self.stock.create_physical_plan(session, config).await?;
        let Some(inferred) = self.inferred.lock().clone() else {
            return Ok(plan);
        };
        if let Layout::Ambiguous(reason) = &inferred.layout {
            return plan_err!("{reason}");
        }
        let config = scan_config(plan.as_ref())
            .ok_or_else(|| internal_datafusion_err!("{} is no scan of files", plan.name()))?;
        let reader = self.reader(session)?;
        let spellings = inferred
            .cells
            .values()
            .map(|cells| (cells.spelling(), cells.rival_formats()));
        let options = format!("{reader:?} {:?}", Vec::from_iter(spellings));
        let over = |stock| -> Arc<dyn FileSource> {
            Arc::new(CheckedSource {
                stock,
                reader: Arc::clone(&reader),
                batch_size: session.config().batch_size(),
                inferred: Arc::clone(&inferred),
            })
        };
        let parser = Arc::new(Parser {
            source: over(
                self.stock
                    .file_source(config.file_source().table_schema().clone()),
            ),
            options,
            csv: reader.device_files(config.file_schema().fields(), &inferred),
        });
        let mut config = config.clone();
        for group in &mut config.file_groups {
            for index in 0..group.len() {
                group[index].extensions.insert_arc(Arc::clone(&parser));
            }
        }
        Ok(scan_with(&config, over(Arc::clone(config.file_source()))))
    }

    async fn create_writer_physical_plan(
        &self,
        input: Arc<dyn ExecutionPlan>,
        session: &dyn Session,
        config: FileSinkConfig,
        order: Option<LexRequirement>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        self.stock
            .create_writer_physical_plan(input, session, config, order)
            .await
    }

    async fn infer_stats(
        &self,
        session: &dyn Session,
        store: &Arc<dyn ObjectStore>,
        schema: SchemaRef,
        object: &ObjectMeta,
    ) -> Result<Statistics> {
        self.stock.infer_stats(session, store, schema, object).await
    }

    fn file_source(&self, schema: TableSchema) -> Arc<dyn FileSource> {
        self.stock.file_source(schema)
    }

    fn get_ext(&self) -> String {
        self.stock.get_ext()
    }

    fn get_ext_with_compression(&self, compression: &FileCompressionType) -> Result<String> {
        self.stock.get_ext_with_compression(compression)
    }

    fn compression_type(&self) -> Option<FileCompressionType> {
        self.stock.compression_type()
    }
}
