//! The plan nodes that run on the device.
//!
//! | Stock plan | Node |
//! |---|---|
//! | An aggregate, with all its stages and the `HAVING` above it | `CudaAggregateExec` |
//! | A sort with a limit, with its merge; a bounded `row_number()` or `rank()` | `CudaTopKExec` |
//! | A hash, sort-merge, nested-loop or cross join | `CudaJoinExec` |
//! | A sort with no limit, with its merge | `CudaSortExec` |
//! | Any other window, with its sort | `CudaWindowExec` |
//! | A `UNION ALL` or a limit between device nodes | `CudaUnionExec`, `CudaLimitExec` |
//! | The scan of a pinned table | `CudaScanExec` |
//! | A scan of Parquet, of CSV or JSON, or of a table in memory | `CudaParquetExec`, `CudaTextExec`, `CudaMemoryExec` |
//!
//! All but the last two are a [`CudaExec`], which runs a pipeline.

mod arrange;
mod fallback;
mod node;
mod position;
mod read;
mod renew;
mod require_order;
mod rerun;
mod run;
mod scan;
mod start;
mod streamed;
mod subquery_loan;
mod write;

use std::fmt;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::execution::TaskContext;
use datafusion::physical_plan::DisplayFormatType;
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet};
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt};

use crate::codegen::InputLayout;
use crate::operators::sieved;
use crate::pipeline::{BatchStream, Effect, Opened, Plan, Query, Rows, Wanted};

pub(crate) use arrange::{
    chain, is_by_exchange, is_by_keys, is_in_order, ordered, partitioned, serves, with_bottom,
};
pub(crate) use fallback::Fallback;
pub(crate) use node::CudaExec;
pub(crate) use position::{Position, Requirements, Scope};
pub(crate) use read::{CudaReadExec, ScanPlan};
pub(crate) use renew::{Renewal, renewal, renewed};
pub(crate) use require_order::RequireOrderExec;
pub(crate) use rerun::can_run_again;
pub(crate) use scan::CudaScanExec;
pub(crate) use start::{Cost, Stakes, fixed_sources, ready, start, start_for};
pub(crate) use write::with_whole_write;

/// A node that can hand all its rows to a parent without leaving the device.
pub(crate) trait DeviceNode {
    /// How its rows are expected to lie.
    fn output_layout(&self) -> Option<InputLayout>;

    /// Whether all the rows that it starts from are on the device already.
    fn is_cached(&self) -> bool {
        true
    }

    /// What opening it does.
    fn effect(&self) -> Effect;

    /// Whether a scan below it is large beside the card's room.
    fn is_large(&self) -> bool {
        false
    }

    fn open(&self, context: Arc<TaskContext>, wanted: Wanted)
    -> BoxFuture<'static, Result<Opened>>;
}

fn device_node(plan: &Plan) -> Option<&dyn DeviceNode> {
    if let Some(scan) = plan.downcast_ref::<CudaScanExec>() {
        return Some(scan);
    }
    if let Some(scan) = plan.downcast_ref::<CudaReadExec>() {
        return Some(scan);
    }
    let node = plan.downcast_ref::<CudaExec>()?;
    node.output_layout().map(|_| node as _)
}

/// `input`, if a node of `scope` takes its rows on the device.
fn device_input(input: &Plan, scope: Scope) -> Option<&dyn DeviceNode> {
    device_node(input).filter(|_| scope == Scope::Whole)
}

/// The `opened` rows of a scan, less some that are not `wanted`.
async fn without_unwanted(mut opened: Opened, wanted: &Wanted, query: &Query) -> Result<Opened> {
    for keys in wanted.keys.iter().filter(|keys| keys.is_held) {
        opened = sieved(opened, keys, query).await?;
    }
    Ok(opened)
}

/// `opened`, whose rows are added to `metrics` as they come. Those of a fused join count only if they are written.
fn counted(mut opened: Opened, metrics: ExecutionPlanMetricsSet) -> Opened {
    if let Some(fusion) = &mut opened.fusion {
        let write = Arc::clone(&fusion.write);
        fusion.write = Arc::new(move || {
            let metrics = metrics.clone();
            write().map_ok(|opened| counted(opened, metrics)).boxed()
        });
        return opened;
    }
    let rows = BaselineMetrics::new(&metrics, 0).output_rows().clone();
    let counted = |batches: BatchStream| {
        let rows = rows.clone();
        batches
            .inspect_ok(move |batch| rows.add(batch.rows()))
            .boxed()
    };
    match &mut opened.rows {
        Rows::Resident(all) => rows.add(all.rows()),
        Rows::Streams(streams) => *streams = streams.drain(..).map(counted).collect(),
    }
    opened
}

/// The plain rows of `plan` on the device, if its top is an operator that only runs steps.
pub(crate) fn kept_rows(
    plan: &Plan,
    context: &Arc<TaskContext>,
) -> Option<BoxFuture<'static, Result<Opened>>> {
    let node = device_node(plan).filter(|_| plan.name() == "CudaFilterExec")?;
    Some(node.open(Arc::clone(context), Wanted::default()))
}

pub(crate) fn offers_device_rows(plan: &Plan) -> bool {
    device_node(plan).is_some()
}

/// Whether `plan` takes its input on the device, if that input offers it.
pub(crate) fn takes_device_input(plan: &Plan) -> bool {
    plan.downcast_ref().is_some_and(CudaExec::is_whole)
}

fn write_parts(
    name: &str,
    parts: &[(&str, String)],
    format: DisplayFormatType,
    f: &mut fmt::Formatter,
) -> fmt::Result {
    let parts = Vec::from_iter(parts.iter().map(|(key, value)| format!("{key}={value}")));
    match format {
        DisplayFormatType::TreeRender => write!(f, "{}", parts.join("\n")),
        DisplayFormatType::Default | DisplayFormatType::Verbose => {
            write!(f, "{name}: {}", parts.join(", "))
        }
    }
}
