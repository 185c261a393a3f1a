//! A snapshot of a Delta or Iceberg table, which its own Python package has resolved to files.
//!
//! A scan is DataFusion's own of those Parquet files, which the device decodes and caches. If the files
//! alone would not give the table's rows, the package's reader does.

mod field_ids;
mod files;
mod reader;

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::arrow::pyarrow::PyArrowType;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::Result;
use datafusion::datasource::file_format::parquet::transform_schema_to_view;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;
use datafusion_python::table::PyTable;
use pyo3::prelude::*;

use self::field_ids::TableField;
use self::files::Files;
use self::reader::PackageScanExec;
use crate::context::exception;

type Plan = Arc<dyn ExecutionPlan>;

/// The class of this name in `_lake.py`.
#[derive(FromPyObject)]
pub struct Snapshot {
    package: String,
    schema: PyArrowType<Schema>,
    read: Py<PyAny>,
    obstacle: Option<String>,
    urls: Vec<String>,
    partitions: Option<PyArrowType<RecordBatch>>,
    stored_names: Vec<Option<String>>,
    fields: Vec<TableField>,
}

/// The library knows it by its name and first field, and keeps the plans of its scans.
#[derive(Debug)]
struct LakeSnapshot {
    package: String,
    schema: SchemaRef,
    read: Arc<Py<PyAny>>,
    /// Or why no scan can use them.
    files: Result<Files, String>,
}

#[pyfunction]
pub fn lake_table(snapshot: Snapshot) -> PyResult<PyTable> {
    let schema = Arc::new(transform_schema_to_view(&snapshot.schema.0));
    let files = match &snapshot.obstacle {
        Some(obstacle) => Err(obstacle.clone()),
        None => Ok(Files::new(&schema, &snapshot).map_err(exception)?),
    };
    let table = LakeSnapshot {
        package: snapshot.package,
        read: Arc::new(snapshot.read),
        schema,
        files,
    };
    Ok(PyTable::from(Arc::new(table) as Arc<dyn TableProvider>))
}

#[async_trait]
impl TableProvider for LakeSnapshot {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> Result<Vec<TableProviderFilterPushDown>> {
        Ok(vec![TableProviderFilterPushDown::Inexact; filters.len()])
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Plan> {
        let all = || (0..self.schema.fields().len()).collect();
        let columns: Vec<usize> = projection.cloned().unwrap_or_else(all);
        let scan = match &self.files {
            Ok(files) => files.scan(state, &columns, filters, limit).await?,
            Err(obstacle) => Err(obstacle.clone()),
        };
        scan.or_else(|reason| {
            let schema = Arc::new(self.schema.project(&columns)?);
            let description = format!("{} reads it, as {reason}", self.package);
            Ok(Arc::new(PackageScanExec::new(&self.read, schema, description)) as Plan)
        })
    }
}
