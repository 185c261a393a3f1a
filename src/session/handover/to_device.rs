//! Runs a query, and leaves its rows on the GPU.

use std::sync::Arc;

use datafusion::arrow::datatypes::Field;
use datafusion::common::{DataFusionError, Result, plan_err, resources_err};
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::ExecutionPlanProperties;
use futures::TryStreamExt;

use super::table::Held;
use super::{DeviceArray, DeviceTable};
use crate::codegen::Input;
use crate::column::{DeviceBatch, Kind, check_exported, export};
use crate::device::{Buffer, Stream};
use crate::operators::Union;
use crate::pipeline::{Batch, DeviceOperator, Plan, Query, Rows, SLACK, in_parallel};
use crate::plan::{can_run_again, kept_rows, ready};
use crate::planner::CudaRule;
use crate::session::pin::pins_of;
use crate::session::rebuild::with_rule;
use crate::source::execute;

/// All of `rows`, in their order.
async fn batches_of(rows: Rows) -> Result<Vec<DeviceBatch>> {
    let on_device = |batch| async {
        match batch {
            Batch::Device(batch) => Ok(batch),
            Batch::Host(_) => {
                resources_err!("the result takes over half of the GPU memory that is left")
            }
        }
    };
    let streams = rows.into_streams(1, 0).into_iter();
    let all = in_parallel(streams.map(|rows| rows.and_then(on_device).try_collect::<Vec<_>>()));
    Ok(all.await?.concat())
}

/// The rows of `plan`, by way of the host.
async fn uploaded(plan: &Plan, query: &Query) -> Result<Vec<DeviceBatch>> {
    let (schema, partitions) = (
        plan.schema(),
        0..plan.output_partitioning().partition_count(),
    );
    let rows = Rows::on_host(partitions.map(|partition| execute(plan, partition, &query.context)));
    let input = Input::on_host(Arc::clone(&schema), Vec::new());
    let union = Union { schema }.bind(&[input])?;
    batches_of(union.run(query.clone(), vec![rows]).await?).await
}

pub(in crate::session) async fn to_device(
    state: &SessionState,
    logical: &LogicalPlan,
) -> Result<DeviceTable> {
    let gpu = pins_of(state)?.gpu(state);
    logical
        .schema()
        .fields()
        .iter()
        .try_for_each(|field| check_exported(field))?;
    let device = ready(&gpu).await?;
    let plan = with_rule(state, CudaRule::keeping_rows)?
        .create_physical_plan(logical)
        .await?;
    if plan.boundedness().is_unbounded() {
        return plan_err!("the query is an endless stream");
    }
    let query = Query {
        feeds_device: true,
        ..Query::new(
            gpu.clone(),
            state.task_ctx(),
            Default::default(),
            plan.schema(),
        )
    };
    let batches = match kept_rows(&plan, &query.context) {
        None => uploaded(&plan, &query).await?,
        Some(opened) => match async { batches_of(opened.await?.rows).await }.await {
            // Only a plan that gives its rows to the host can fall back on the CPU.
            Err(_) if can_run_again(&plan) => {
                uploaded(&state.create_physical_plan(logical).await?, &query).await?
            }
            batches => batches?,
        },
    };
    let (rows, batches) = (
        batches.iter().map(DeviceBatch::rows).sum(),
        Arc::new(batches),
    );
    let (worker, mut columns) = (query.worker(0).await?, Vec::new());
    for (index, field) in query.schema.fields().iter().enumerate() {
        let kind = Kind::of(field.data_type()).unwrap_or(Kind::Text);
        let heaps = batches
            .iter()
            .flat_map(|batch| &batch.heaps)
            .filter(|_| kind == Kind::Text);
        let bytes =
            rows * (2 * kind.bytes() + 2) + heaps.map(|heap| heap.len()).sum::<usize>() + SLACK;
        let (own, batches) = (Arc::clone(field), Arc::clone(&batches));
        let work = move |stream: &Stream| {
            let column = export(stream, &own, &batches, index)?;
            stream.account().keep_for_pin()?;
            Ok::<_, DataFusionError>(column)
        };
        let column = worker.run(bytes, work).await?;
        let buffers = column
            .buffers
            .iter()
            .chain(&column.validity)
            .chain(&column.flags);
        columns.push(DeviceArray(Arc::new(Held {
            _share: gpu.account(device).pin_kept(buffers.map(Buffer::len).sum()),
            field: Arc::new(Field::clone(field).with_data_type(column.data_type.clone())),
            rows,
            column,
            device,
            ordinal: gpu.ordinal,
        })));
    }
    Ok(DeviceTable {
        columns,
        rows,
        ordinal: gpu.ordinal,
    })
}
