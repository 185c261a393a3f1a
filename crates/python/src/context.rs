//! The plugin's calls on a Python `SessionContext`. Records reach Python as tuples.

use std::sync::atomic::Ordering::SeqCst;

use datafusion::common::{DataFusionError, Result};
use datafusion::execution::SessionStateBuilder;
use datafusion_cuda::{CudaExt, CudaSessionExt, PinnedTable};
use datafusion_cuda_cli::files::add_formats;
use datafusion_python::context::{PySessionConfig, PySessionContext};
use datafusion_python::sql::logical::PyLogicalPlan;
use datafusion_python_util::wait_for_future;
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;

use crate::exit::HAS_STARTED_CARD;

pub fn exception(error: DataFusionError) -> PyErr {
    use DataFusionError::*;
    match error.find_root() {
        Plan(_) | SQL(..) | SchemaError(..) => PyValueError::new_err(error.strip_backtrace()),
        _ => PyRuntimeError::new_err(error.strip_backtrace()),
    }
}

/// Waits without the GIL, until Ctrl-C.
pub fn wait<T: Send>(py: Python, work: impl Future<Output = Result<T>> + Send) -> PyResult<T> {
    wait_for_future(py, work)?.map_err(exception)
}

#[pyfunction]
pub fn add_plugin(session: &PySessionContext) -> PyResult<()> {
    // The copy shares its state with the original.
    let copy = session.ctx.as_ref().clone();
    add_formats(&copy).map_err(exception)?;
    copy.with_cuda().map(drop).map_err(exception)
}

/// `config`, with the `cuda.*` settings at their defaults.
#[pyfunction]
pub fn add_settings(mut config: PySessionConfig) -> PyResult<PySessionConfig> {
    let builder = SessionStateBuilder::new().with_config(config.config.clone());
    if let Some(with_plugin) = builder.with_cuda().map_err(exception)?.config() {
        config.config.options_mut().extensions = with_plugin.options().extensions.clone();
    }
    Ok(config)
}

#[pyfunction]
pub fn is_off(session: &PySessionContext) -> bool {
    let mut settings = session.ctx.copied_config().options().entries().into_iter();
    settings.any(|entry| entry.key == "cuda.mode" && entry.value.as_deref() == Some("off"))
}

#[pyfunction]
pub fn start(py: Python, session: &PySessionContext) -> PyResult<()> {
    HAS_STARTED_CARD.fetch_or(!is_off(session), SeqCst);
    py.detach(|| session.ctx.start_cuda()).map_err(exception)
}

type Pin = (String, usize, usize, Vec<String>, Vec<String>, bool);

fn pin_record(pin: PinnedTable) -> Pin {
    (
        pin.name,
        pin.rows,
        pin.bytes,
        pin.columns,
        pin.skipped_columns,
        pin.notices_changes,
    )
}

#[pyfunction]
pub fn pin(
    py: Python,
    session: &PySessionContext,
    table: &str,
    columns: Vec<String>,
) -> PyResult<Pin> {
    let columns = Vec::from_iter(columns.iter().map(String::as_str));
    wait(py, session.ctx.cuda_pin(table, &columns)).map(pin_record)
}

#[pyfunction]
pub fn unpin(py: Python, session: &PySessionContext, table: &str) -> PyResult<bool> {
    wait(py, session.ctx.cuda_unpin(table))
}

#[pyfunction]
pub fn tables(py: Python, session: &PySessionContext) -> PyResult<Vec<Pin>> {
    let pins = wait(py, session.ctx.cuda_tables())?;
    Ok(pins.into_iter().map(pin_record).collect())
}

type CachedColumn = (String, String, usize, usize, &'static str);

#[pyfunction]
pub fn cache(py: Python, session: &PySessionContext) -> PyResult<Vec<CachedColumn>> {
    let columns = wait(py, session.ctx.cuda_cache())?.into_iter();
    Ok(columns
        .map(|it| (it.source, it.column, it.rows, it.bytes, it.tier))
        .collect())
}

#[pyfunction]
pub fn clear_cache(py: Python, session: &PySessionContext) -> PyResult<usize> {
    wait(py, session.ctx.cuda_clear_cache())
}

#[pyfunction]
pub fn memory_used(py: Python, session: &PySessionContext) -> PyResult<usize> {
    py.detach(|| session.ctx.cuda_memory_used())
        .map_err(exception)
}

#[derive(FromPyObject)]
pub enum Query {
    Sql(String),
    DataFrame(PyLogicalPlan),
}

type Placement = (String, String, bool, String, Vec<String>);

#[pyfunction]
pub fn explain(
    py: Python,
    session: &PySessionContext,
    query: Query,
    all: bool,
) -> PyResult<Vec<Placement>> {
    let ctx = &session.ctx;
    let placements = match query {
        Query::Sql(sql) if all => wait(py, ctx.cuda_explain_all(&sql)),
        Query::Sql(sql) => wait(py, ctx.cuda_explain(&sql)),
        Query::DataFrame(plan) => wait(py, ctx.cuda_explain_plan(&plan.plan(), all)),
    };
    let placements = placements?.into_iter();
    Ok(placements
        .map(|it| {
            (
                it.operator,
                it.detail,
                it.on_device,
                it.reason,
                it.cpu_expressions,
            )
        })
        .collect())
}
