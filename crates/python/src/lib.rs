//! The native half of the Python package `datafusion_cuda`.
//!
//! The library holds two Python modules, over one copy of DataFusion: `_native`, which is here, and
//! `_internal`, which the `datafusion-python` crate exports.

mod context;
mod dlpack;
mod exit;
mod files;
mod handover;
mod lake;
mod progress;
mod reuse;
mod snapshot;
mod stream;

use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::context::{
        add_plugin, add_settings, cache, clear_cache, explain, is_off, memory_used, pin, start,
        tables, unpin,
    };
    #[pymodule_export]
    use super::exit::{halt_tasks, has_threads};
    #[pymodule_export]
    use super::files::{
        add_path_tables, raise_plainer_error, read_inferred, register_inferred, serializable,
        sql_without_capitals,
    };
    #[pymodule_export]
    use super::handover::{Array, Table, from_device};
    #[pymodule_export]
    use super::lake::lake_table;
    #[pymodule_export]
    use super::progress::Progress;
    #[pymodule_export]
    use super::reuse::Query;
    #[pymodule_export]
    use super::snapshot::snapshot;
    #[pymodule_export]
    use super::stream::{close_streams, guard_stream};
    #[pymodule_export]
    use super::{add_kernels, add_nvrtc, compile_kernels, leak, missing_gpu, shell};

    #[pymodule_init]
    fn init(_: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        super::exit::watch_tasks();
        Ok(())
    }
}

#[pyfunction]
fn add_nvrtc(library: PathBuf) {
    datafusion_cuda::add_nvrtc(library);
}

#[pyfunction]
fn add_kernels(folder: PathBuf) {
    datafusion_cuda::add_kernels(folder);
}

#[pyfunction]
fn compile_kernels(py: Python, folder: PathBuf, architectures: Vec<i32>) -> PyResult<()> {
    let compiled = py.detach(|| datafusion_cuda::compile_kernels(&folder, &architectures));
    compiled.map_err(|error| context::exception(error.into()))
}

/// Why there is no GPU to use, if there is none.
#[pyfunction]
fn missing_gpu(py: Python) -> Option<String> {
    py.detach(|| Some(datafusion_cuda::find_gpu().err()?.to_string()))
}

#[pyfunction]
fn shell(py: Python, arguments: Vec<OsString>) -> u8 {
    py.detach(|| datafusion_cuda_cli::run_shell(arguments))
}

#[pyfunction]
fn leak(object: Py<PyAny>) {
    std::mem::forget(object);
}
