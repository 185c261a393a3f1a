//! A query whose plan can be reused. A Python `DataFrame` does not give its session's state, so this has a copy.

use datafusion::dataframe::DataFrame;
use datafusion_cuda::CudaDataFrameExt;
use datafusion_python::context::PySessionContext;
use datafusion_python::dataframe::PyDataFrame;
use datafusion_python::errors::PyDataFusionResult;
use datafusion_python::sql::logical::PyLogicalPlan;
use pyo3::prelude::*;

#[pyclass(frozen)]
pub struct Query(DataFrame);

#[pymethods]
impl Query {
    #[new]
    fn new(session: &PySessionContext, plan: PyLogicalPlan) -> Self {
        Self(DataFrame::new(session.ctx.state(), plan.into()))
    }

    fn reuse_plan(&self, py: Python) -> PyDataFusionResult<PyDataFrame> {
        Ok(PyDataFrame::new(py.detach(|| self.0.clone().reuse_plan())?))
    }
}
