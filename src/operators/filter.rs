//! Steps that no other operator takes on: the filter of a scan, or what calls `random()`.

use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;

use super::Union;
use crate::codegen::{Expr, Input, Lowered};
use crate::pipeline::{BoundOperator, DeviceOperator};

/// The filter itself is a step of its input, so it runs as a union of that one input.
#[derive(Debug)]
pub(crate) struct Filter {
    pub schema: SchemaRef,
}

impl DeviceOperator for Filter {
    fn names(&self) -> (&'static str, &'static str) {
        ("CudaFilterExec", "filter")
    }

    fn describe(&self) -> Vec<(&'static str, String)> {
        vec![("columns", self.schema.fields().len().to_string())]
    }

    fn expressions(&self) -> Vec<(Expr, Option<Expr>)> {
        Vec::new()
    }

    fn is_light(&self) -> Option<&'static str> {
        Some("it only filters")
    }

    fn may_draw(&self) -> bool {
        true
    }

    fn is_optional(&self) -> bool {
        true
    }

    fn bind(&self, inputs: &[Input]) -> Lowered<Arc<dyn BoundOperator>> {
        let schema = Arc::clone(&self.schema);
        Union { schema }.bind(inputs)
    }
}
