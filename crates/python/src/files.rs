//! Gives Python's `read_csv` and its kin the shell's readers. DataFusion builds their formats
//! itself, and not from those of the session.

use std::sync::Arc;

use datafusion::common::{Result, TableReference, internal_err, plan_err};
use datafusion::datasource::file_format::csv::CsvFormat;
use datafusion::datasource::file_format::json::JsonFormat;
use datafusion::datasource::file_format::{DEFAULT_SCHEMA_INFER_MAX_RECORD, FileFormat};
use datafusion::datasource::listing::{ListingTable, ListingTableConfig};
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::LogicalPlan;
use datafusion::prelude::SessionContext;
use datafusion_cuda_cli::files::{self, checked_format, stock_execution_plan, stock_logical_plan};
use datafusion_python::context::PySessionContext;
use datafusion_python::dataframe::PyDataFrame;
use datafusion_python::physical_plan::PyExecutionPlan;
use datafusion_python::sql::logical::PyLogicalPlan;
use futures::TryStreamExt;
use pyo3::prelude::*;

use crate::context::{exception, wait};

/// A DataFrame of the files that `scan` reads, with its options and an inferred schema.
#[pyfunction]
pub fn read_inferred(
    py: Python,
    session: &PySessionContext,
    scan: PyLogicalPlan,
    states_delimiter: bool,
) -> PyResult<PyDataFrame> {
    let ctx = &session.ctx;
    let read = async { ctx.read_table(inferred(ctx, &scan.plan(), states_delimiter, None).await?) };
    wait(py, read).map(PyDataFrame::new)
}

/// Registers the same as the table `name`.
#[pyfunction]
pub fn register_inferred(
    py: Python,
    session: &PySessionContext,
    scan: PyLogicalPlan,
    states_delimiter: bool,
    name: &str,
) -> PyResult<()> {
    let ctx = &session.ctx;
    let table = wait(
        py,
        inferred(ctx, &scan.plan(), states_delimiter, Some(name.into())),
    )?;
    ctx.register_table(name, table).map(drop).map_err(exception)
}

#[pyfunction]
pub fn add_path_tables(session: &PySessionContext) {
    files::add_path_tables(&session.ctx);
}

/// Raises a plainer error for the `message` that `sql` has failed with, if there is one.
#[pyfunction]
pub fn raise_plainer_error(
    py: Python,
    session: &PySessionContext,
    sql: &str,
    message: &str,
) -> PyResult<()> {
    wait(py, async {
        files::plainer_error(&session.ctx, sql, message)
            .await
            .map_or(Ok(()), Err)
    })
}

/// Runs `sql`, if it has failed with `message` only for a header's capitals.
#[pyfunction]
pub fn sql_without_capitals(
    py: Python,
    session: &PySessionContext,
    sql: &str,
    message: &str,
) -> PyResult<Option<PyDataFrame>> {
    wait(py, async {
        let Some(state) = files::without_capitals(&session.ctx, sql, message).await else {
            return Ok(None);
        };
        let plan = state.create_logical_plan(sql).await?;
        let frame = session.ctx.execute_logical_plan(plan).await?;
        Ok(Some(PyDataFrame::new(frame)))
    })
}

#[derive(FromPyObject, IntoPyObject)]
pub enum Plan {
    Logical(PyLogicalPlan),
    Execution(PyExecutionPlan),
}

#[pyfunction]
pub fn serializable(plan: Plan) -> PyResult<Plan> {
    let stock = match plan {
        Plan::Logical(plan) => stock_logical_plan(plan.into()).map(|it| Plan::Logical(it.into())),
        Plan::Execution(plan) => {
            stock_execution_plan(plan.into()).map(|it| Plan::Execution(it.into()))
        }
    };
    stock.map_err(exception)
}

async fn inferred(
    ctx: &SessionContext,
    scan: &LogicalPlan,
    states_delimiter: bool,
    name: Option<TableReference>,
) -> Result<Arc<ListingTable>> {
    let LogicalPlan::TableScan(scan) = scan else {
        return internal_err!("{} is no scan", scan.display());
    };
    let provider = source_as_provider(&scan.source)?;
    let Some(table) = provider.downcast_ref::<ListingTable>() else {
        return internal_err!("{provider:?} is no table of files");
    };
    let (mut options, mut paths) = (table.options().clone(), table.table_paths().clone());
    options.format = checked_format(without_default_sample(options.format), states_delimiter);
    // The name lets `deregister_table` drop the table's entries from DataFusion's listing cache.
    if let Some(name) = name {
        paths = paths
            .into_iter()
            .map(|path| path.with_table_ref(name.clone()))
            .collect();
    }
    let (state, mut files) = (ctx.state(), Vec::new());
    let store = state.runtime_env().object_store(&paths[0])?;
    // DataFusion would infer from the first path alone.
    for path in &paths {
        let listing = path.list_all_files(&state, &store, &options.file_extension);
        files.extend(listing.await?.try_collect::<Vec<_>>().await?);
    }
    if files.is_empty() {
        return plan_err!(
            "No files found at {}. Add some, or state the schema",
            paths[0]
        );
    }
    files.retain(|file| file.size > 0);
    let schema = options.format.infer_schema(&state, &store, &files).await?;
    let config = ListingTableConfig::new_with_multi_paths(paths)
        .with_listing_options(options)
        .with_schema(schema);
    Ok(Arc::new(ListingTable::try_new(config)?))
}

/// Python passes `schema_infer_max_records` even if the user did not, so its default counts as unset.
fn without_default_sample(format: Arc<dyn FileFormat>) -> Arc<dyn FileFormat> {
    let is_default = |records: &mut usize| *records == DEFAULT_SCHEMA_INFER_MAX_RECORD;
    if let Some(csv) = format.downcast_ref::<CsvFormat>() {
        let mut options = csv.options().clone();
        options.schema_infer_max_rec.take_if(is_default);
        Arc::new(CsvFormat::default().with_options(options))
    } else if let Some(json) = format.downcast_ref::<JsonFormat>() {
        let mut options = json.options().clone();
        options.schema_infer_max_rec.take_if(is_default);
        Arc::new(JsonFormat::default().with_options(options))
    } else {
        format
    }
}
