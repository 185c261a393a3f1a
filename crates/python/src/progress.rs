//! How far the queries of a session have come.

use std::sync::{Arc, Weak};

use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::SessionContext;
use datafusion_cuda::CudaSessionExt;
use datafusion_cuda_cli::scanned_rows;
use datafusion_python::context::PySessionContext;
use pyo3::prelude::*;

/// It counts the queries that are planned after it was made.
#[pyclass(frozen)]
pub struct Progress {
    ctx: Arc<SessionContext>,
    earlier: Vec<Weak<dyn ExecutionPlan>>,
}

#[pymethods]
impl Progress {
    #[new]
    fn new(session: &PySessionContext) -> Self {
        Self {
            ctx: Arc::clone(&session.ctx),
            earlier: session.ctx.cuda_plans(),
        }
    }

    fn rows(&self, py: Python) -> (usize, Option<usize>) {
        py.detach(|| {
            let mut plans = self.ctx.cuda_plans();
            plans.retain(|plan| !self.earlier.iter().any(|earlier| earlier.ptr_eq(plan)));
            scanned_rows(plans.iter().filter_map(Weak::upgrade).collect())
        })
    }
}
