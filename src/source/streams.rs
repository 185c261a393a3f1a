//! Streams as the input of a stock node, for work that the device has no room for.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::LexOrdering;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use futures::{StreamExt, stream};
use parking_lot::Mutex;

use crate::codegen::Step;
use crate::pipeline::{HostStream, Plan};

/// A stream, as a partition that is executed once.
struct Once(SchemaRef, Mutex<Option<HostStream>>);

impl fmt::Debug for Once {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Once")
    }
}

impl PartitionStream for Once {
    fn schema(&self) -> &SchemaRef {
        &self.0
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let batches = stream::iter(self.1.lock().take()).flatten();
        Box::pin(RecordBatchStreamAdapter::new(Arc::clone(&self.0), batches))
    }
}

/// A plan with a partition for each of `streams`, and at least one.
pub(crate) fn plan_of_streams(schema: &SchemaRef, streams: Vec<HostStream>) -> Result<Plan> {
    plan_of(schema, streams, None)
}

/// A plan of one partition, whose `rows` are in `order`.
pub(crate) fn plan_of_sorted(
    schema: &SchemaRef,
    rows: HostStream,
    order: Option<LexOrdering>,
) -> Result<Plan> {
    plan_of(schema, vec![rows], order)
}

fn plan_of(
    schema: &SchemaRef,
    mut streams: Vec<HostStream>,
    order: Option<LexOrdering>,
) -> Result<Plan> {
    streams.resize_with(streams.len().max(1), || stream::empty().boxed());
    let partitions = streams
        .into_iter()
        .map(|rows| Arc::new(Once(Arc::clone(schema), Mutex::new(Some(rows)))) as _);
    Ok(Arc::new(StreamingTableExec::try_new(
        Arc::clone(schema),
        partitions.collect(),
        None,
        order,
        false,
        None,
    )?))
}

/// What the CPU makes of `input` by `steps`.
pub(crate) fn run_steps(input: HostStream, steps: &[Step]) -> HostStream {
    let steps = steps.to_vec();
    input
        .map(move |rows| {
            steps
                .iter()
                .try_fold(rows?, |rows, step| step.run_on_host(&rows))
        })
        .boxed()
}

/// The first columns of `rows`, which `schema` names anew.
pub(crate) fn with_schema(rows: HostStream, schema: &SchemaRef) -> HostStream {
    let schema = Arc::clone(schema);
    let renamed = move |rows: Result<RecordBatch>| {
        let (_, mut columns, rows) = rows?.into_parts();
        columns.truncate(schema.fields().len());
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        let batch = RecordBatch::try_new_with_options(Arc::clone(&schema), columns, &options);
        Ok(batch?)
    };
    rows.map(renamed).boxed()
}
