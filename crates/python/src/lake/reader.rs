//! A scan by the reader of the table's own package.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::arrow::compute::CastOptions;
use datafusion::arrow::datatypes::{FieldRef, SchemaRef};
use datafusion::arrow::ffi_stream::ArrowArrayStreamReader;
use datafusion::arrow::pyarrow::FromPyArrow;
use datafusion::common::nested_struct::cast_column;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{DataFusionError, Result};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, Partitioning, PhysicalExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::stream::RecordBatchReceiverStream;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use pyo3::prelude::*;

use super::Plan;

#[derive(Debug)]
pub struct PackageScanExec {
    /// Takes the names of columns, and gives a stream that has those at least.
    read: Arc<Py<PyAny>>,
    description: String,
    properties: Arc<PlanProperties>,
}

impl PackageScanExec {
    pub fn new(read: &Arc<Py<PyAny>>, schema: SchemaRef, description: String) -> Self {
        let properties = PlanProperties::new(
            EquivalenceProperties::new(schema),
            Partitioning::UnknownPartitioning(1),
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        Self {
            read: Arc::clone(read),
            description,
            properties: Arc::new(properties),
        }
    }
}

fn open(read: &Py<PyAny>, schema: &SchemaRef) -> Result<ArrowArrayStreamReader> {
    let names = Vec::from_iter(schema.fields().iter().map(|field| field.name()));
    Python::attach(|py| {
        let stream = read.bind(py).call1((names,));
        let reader = stream.and_then(|it| ArrowArrayStreamReader::from_pyarrow_bound(&it));
        reader.map_err(|error| DataFusionError::Execution(error.to_string()))
    })
}

fn conformed(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let exact = CastOptions {
        safe: false,
        ..CastOptions::default()
    };
    let column = |field: &FieldRef| {
        let column = batch.column(batch.schema_ref().index_of(field.name())?);
        cast_column(column, field.data_type(), &exact)
    };
    let columns = schema.fields().iter().map(column).collect::<Result<_>>()?;
    let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    Ok(RecordBatch::try_new_with_options(
        Arc::clone(schema),
        columns,
        &options,
    )?)
}

impl DisplayAs for PackageScanExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {}", self.name(), self.description)
    }
}

impl ExecutionPlan for PackageScanExec {
    fn name(&self) -> &str {
        "PackageScanExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        Vec::new()
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, _: Vec<Plan>) -> Result<Plan> {
        Ok(self)
    }

    fn execute(&self, _: usize, _: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let (read, schema) = (Arc::clone(&self.read), self.schema());
        let mut stream = RecordBatchReceiverStream::builder(self.schema(), 2);
        let sender = stream.tx();
        stream.spawn_blocking(move || {
            for batch in open(&read, &schema)? {
                if sender.blocking_send(conformed(&batch?, &schema)).is_err() {
                    break;
                }
            }
            Ok(())
        });
        Ok(stream.build())
    }
}
