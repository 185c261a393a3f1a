//! Results that stay on the GPU, and tables of tensors.

use datafusion::arrow::ffi::FFI_ArrowSchema;
use datafusion::dataframe::DataFrame;
use datafusion_cuda::{CudaDataFrameExt, CudaSessionExt, DeviceArray, DeviceTable};
use datafusion_python::context::PySessionContext;
use datafusion_python::dataframe::PyDataFrame;
use datafusion_python::sql::logical::PyLogicalPlan;
use datafusion_python_util::get_tokio_runtime;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::context::{exception, wait};
use crate::dlpack::{capsule_of, code_of, tensor_in};

/// A tensor's address, its card, DLPack's code and bits of its type, and its shape.
type Description = (u64, usize, (u8, u8), Vec<usize>);

#[pyclass(frozen)]
pub struct Table(DeviceTable);

#[pyclass(frozen)]
pub struct Array(DeviceArray);

#[pymethods]
impl Table {
    #[new]
    fn new(py: Python, session: &PySessionContext, plan: PyLogicalPlan) -> PyResult<Self> {
        wait(
            py,
            DataFrame::new(session.ctx.state(), plan.into()).to_device(),
        )
        .map(Self)
    }

    fn rows(&self) -> usize {
        self.0.num_rows()
    }

    fn column(&self, name: &str) -> PyResult<Array> {
        self.0.column(name).map(Array).map_err(exception)
    }

    fn __arrow_c_schema__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyCapsule>> {
        let schema = FFI_ArrowSchema::try_from(self.0.schema().as_ref())
            .map_err(|error| exception(error.into()))?;
        PyCapsule::new_with_value(py, schema, c"arrow_schema")
    }

    fn arrow<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyCapsule>> {
        PyCapsule::new_with_value(py, self.0.to_arrow_device_array(), c"arrow_device_array")
    }
}

#[pymethods]
impl Array {
    fn tensor(&self) -> PyResult<Description> {
        let tensor = self.0.tensor().map_err(exception)?;
        Ok((
            tensor.address,
            tensor.device,
            code_of(&tensor).into(),
            tensor.shape,
        ))
    }

    fn dlpack<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        capsule_of(py, self.0.tensor().map_err(exception)?, self.0.clone())
    }
}

#[pyfunction]
pub fn from_device(
    py: Python,
    session: &PySessionContext,
    capsules: Vec<(String, Bound<PyCapsule>)>,
) -> PyResult<PyDataFrame> {
    let tensors = capsules
        .iter()
        .map(|(name, capsule)| Ok((name.clone(), tensor_in(capsule, name)?)));
    // SAFETY: the capsules outlive the copy, which Ctrl-C does not stop.
    let copy = unsafe {
        session
            .ctx
            .cuda_from_device(tensors.collect::<PyResult<_>>()?)
    };
    let frame = py.detach(|| get_tokio_runtime().block_on(copy));
    frame.map(PyDataFrame::new).map_err(exception)
}
