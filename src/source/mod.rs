//! Where rows come from: stock plans on the host, and the scans that the plugin reads by itself.

mod batches;
mod estimate;
mod memory;
#[cfg(feature = "parquet")]
mod parquet;
mod prefilter;
mod projection;
mod scan;
mod streams;
mod text;

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, NullArray, RecordBatch, RecordBatchOptions};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::Result;
use datafusion::datasource::physical_plan::FileScanConfig;
use datafusion::execution::TaskContext;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::coop::make_cooperative;
use futures::{StreamExt, TryStreamExt, stream};

use crate::codegen::{Expr, InputLayout};
use crate::pipeline::{HostStream, Opened, Pipeline, Plan, Query, Rows};

pub(crate) use estimate::{estimated_rows, guessed_rows};
pub(crate) use memory::MemorySource;
pub(crate) use prefilter::{LEAST_ROWS, ONE_IN, Prefilter};
pub(crate) use scan::{Read, Reader, Request, Scan, ScanColumn, Surroundings, Work};
pub(crate) use streams::{plan_of_sorted, plan_of_streams, run_steps, with_schema};
pub use text::{CsvFiles, CsvLayout, Parser};

/// The sources of all the kernels that this layer launches.
pub(crate) fn fixed_sources() -> Vec<String> {
    let sources = [text::FIELDS.into()].into_iter();
    #[cfg(feature = "parquet")]
    let sources = sources.chain(parquet::fixed_sources());
    sources.collect()
}

/// One partition of `plan`, which starts when it is first polled.
pub(crate) fn execute(plan: &Plan, partition: usize, context: &Arc<TaskContext>) -> HostStream {
    let (plan, context) = (Arc::clone(plan), Arc::clone(context));
    let start = async move { plan.execute(partition, context).map(make_cooperative) };
    stream::once(start).try_flatten().boxed()
}

/// The partitions of `plan` that `query` reads, less the rows and columns that `pipeline` plainly has
/// no use for in its `input` of that number.
pub(crate) fn open_on_host(
    plan: &Plan,
    query: &Query,
    pipeline: &Pipeline,
    input: usize,
) -> Opened {
    let (schema, columns) = (plan.schema(), pipeline.bound.columns(input));
    let prefilter = Prefilter::new(&pipeline.inputs[input].steps, &schema, columns);
    let drops_columns = columns.len() < schema.fields().len() && !pipeline.bound.keeps_host_rows();
    let narrow = drops_columns.then(|| with_only(&schema, columns));
    let partitions = query
        .partition
        .map_or(0..plan.output_partitioning().partition_count(), |one| {
            one..one + 1
        });
    let streams = partitions.map(|partition| {
        let (mut prefilter, narrow) = (prefilter.clone(), narrow.clone());
        let trim = move |batch: Result<RecordBatch>| {
            let batch = match &mut prefilter {
                Some(prefilter) => prefilter.apply(batch?)?,
                None => batch?,
            };
            match &narrow {
                Some(narrow) => blanked(batch, narrow),
                None => Ok(batch),
            }
        };
        execute(plan, partition, &query.context).map(trim).boxed()
    });
    Opened::new(InputLayout::on_host(&schema), Rows::on_host(streams))
}

/// `schema`, with the type Null for all but `columns`.
fn with_only(schema: &Schema, columns: &[usize]) -> SchemaRef {
    let null = Arc::new(Field::new("", DataType::Null, true));
    let fields = schema.fields().iter().enumerate();
    let fields = fields.map(|(index, field)| {
        Arc::clone(if columns.contains(&index) {
            field
        } else {
            &null
        })
    });
    Arc::new(Schema::new(Vec::from_iter(fields)))
}

fn blanked(batch: RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let (_, mut arrays, rows) = batch.into_parts();
    let nulls: ArrayRef = Arc::new(NullArray::new(rows));
    for (array, field) in arrays.iter_mut().zip(schema.fields()) {
        if field.data_type().is_null() {
            *array = Arc::clone(&nulls);
        }
    }
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(
        Arc::clone(schema),
        arrays,
        &options,
    )?)
}

/// A scan of `files` with another `predicate`, if it is of a format whose predicate can be replaced.
pub(crate) fn with_predicate(files: &FileScanConfig, predicate: Expr) -> Option<Plan> {
    #[cfg(feature = "parquet")]
    return parquet::with_predicate(files, predicate);
    #[cfg(not(feature = "parquet"))]
    return {
        let _ = (files, predicate);
        None
    };
}

/// Whether `node` is a provider's own above its scan, and known well enough that the two count as one.
#[cfg_attr(not(feature = "parquet"), expect(unused_variables))]
pub(crate) fn is_wrapped_scan(node: &Plan) -> bool {
    #[cfg(feature = "parquet")]
    return parquet::files_below(node).is_some();
    #[cfg(not(feature = "parquet"))]
    false
}

/// The inputs of `node`, as the plugin plans it.
pub(crate) fn inputs_of(node: &Plan) -> Vec<&Plan> {
    if is_wrapped_scan(node) {
        Vec::new()
    } else {
        node.children()
    }
}
