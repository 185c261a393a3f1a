//! Makes a pin, and keeps the table's earlier one until that has succeeded.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::catalog::TableProvider;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{
    DataFusionError, ResolvedTableReference, Result, human_readable_size, plan_datafusion_err,
    plan_err,
};
use datafusion::datasource::provider_as_source;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use datafusion::physical_plan::{ExecutionPlanProperties, execute_stream};
use futures::TryStreamExt;

use super::rebuild::rebuilt;
use crate::cache::{Pin, PinnedTable, Pins, Reporter, Version, find, look_up};
use crate::column::{Layout, upload_bytes};
use crate::device::LEAST_ROOM;
use crate::operators::load_pin;
use crate::pipeline::{Plan, Query};
use crate::plan::start;
use crate::planner::CudaRule;
use crate::source::estimated_rows;

/// What is to be pinned.
#[derive(Clone)]
struct Request<'a> {
    name: &'a str,
    reference: ResolvedTableReference,
    provider: Arc<dyn TableProvider>,
    /// The columns to copy, and those that were asked for and that the device does not hold.
    held: Vec<usize>,
    skipped: Vec<usize>,
}

pub(super) fn pins_of(state: &SessionState) -> Result<Arc<Pins>> {
    let pins = state.config().get_extension::<Pins>();
    pins.filter(|_| CudaRule::of(state).is_some())
        .ok_or_else(|| {
            plan_datafusion_err!(
                "this session lacks the GPU plugin. Call `with_cuda()` on it first"
            )
        })
}

pub(super) async fn pin(state: &SessionState, name: &str, columns: &[&str]) -> Result<PinnedTable> {
    let pins = pins_of(state)?;
    start(&pins.gpu(state));
    let (reference, provider) = find(state, name).await?;
    if let Some(view) = provider.get_logical_plan() {
        return plan_err!(
            "{name:?} is a view, which cannot be pinned. Pin its tables: {}",
            tables_of(&view)?
        );
    }
    let schema = provider.schema();
    let index = |column: &&str| {
        let names = Vec::from_iter(schema.fields().iter().map(|field| field.name().as_str()));
        let found = schema
            .index_of(column)
            .or_else(|_| schema.index_of(&column.to_lowercase()));
        found.map_err(|_| {
            plan_datafusion_err!(
                "table {name:?} has no column {column:?}. It has {}",
                names.join(", ")
            )
        })
    };
    let chosen = columns.iter().map(index).collect::<Result<Vec<_>>>()?;
    let chosen =
        (0..schema.fields().len()).filter(|index| columns.is_empty() || chosen.contains(index));
    let (held, skipped): (Vec<usize>, Vec<usize>) =
        chosen.partition(|index| Layout::plain(schema.field(*index)).is_some());

    if let (None, Some(index)) = (held.first(), skipped.first()) {
        let field = schema.field(*index);
        return plan_err!(
            "the GPU holds none of the columns of {name:?}: {:?} has the type {}",
            field.name(),
            field.data_type()
        );
    }

    let request = Request {
        name,
        reference,
        provider,
        held,
        skipped,
    };
    let pinned = replace(&pins, state, &request).await;
    pinned.map_err(|error| error.context(format!("table {name:?} was not pinned")))
}

async fn replace(pins: &Pins, state: &SessionState, request: &Request<'_>) -> Result<PinnedTable> {
    let Request {
        reference,
        provider,
        held,
        ..
    } = request;
    pins.drop_stale(state).await;
    let mut earlier = pins.get(state, &reference.clone().into(), provider);
    if let Some(pin) = &earlier
        && !pins.keep_if_current(state, pin, provider).await
    {
        earlier = None;
    }
    let refusal = match add(pins, state, request).await {
        Err(DataFusionError::ResourcesExhausted(refusal)) => refusal,
        outcome => return outcome,
    };
    let needed = needed_bytes(state, provider, held).await?;
    let explained = |refusal| {
        let needed = human_readable_size(needed);
        DataFusionError::ResourcesExhausted(format!("copying it takes about {needed}. {refusal}"))
    };
    // The earlier pin gives way only to one that should then fit.
    let gives_way = |pin: &Arc<Pin>| {
        held.iter().all(|index| pin.columns[*index].is_some())
            || needed <= pin.gpu.room() + pin.table.bytes
    };
    let Some(earlier) = earlier.filter(gives_way) else {
        return Err(explained(refusal));
    };
    pins.forget(&earlier);
    let (name, skipped) = (
        earlier.table.name.clone(),
        earlier.table.skipped_columns.iter(),
    );
    let again = Request {
        name: &name,
        held: (0..earlier.columns.len())
            .filter(|index| earlier.columns[*index].is_some())
            .collect(),
        skipped: skipped
            .flat_map(|name| earlier.schema.index_of(name))
            .collect(),
        ..request.clone()
    };
    drop(earlier);
    let outcome = add(pins, state, request).await;
    if outcome.is_err()
        && let Err(error) = add(pins, state, &again).await
    {
        log::warn!("the earlier pin of {name:?} is gone too: {error}");
    }
    outcome.map_err(|error| match error {
        DataFusionError::ResourcesExhausted(refusal) => explained(refusal),
        error => error,
    })
}

/// Copies the table, and only then drops its earlier pin.
async fn add(pins: &Pins, state: &SessionState, request: &Request<'_>) -> Result<PinnedTable> {
    let Request {
        name,
        reference,
        provider,
        held,
        skipped,
    } = request;
    let (gpu, schema) = (pins.gpu(state), provider.schema());
    let account = gpu.account(gpu.open().await?);
    let again = look_up(state, reference).await?;
    let is_lasting = again.is_some_and(|again| Arc::ptr_eq(&again, provider));
    // A change during the copy shows as a newer version.
    let version = Version::settled(state, provider, is_lasting).await?;
    if version == Version::Unknown {
        log::warn!(
            "queries will not read the pin of {name:?}: its catalog makes a new provider for each lookup, and nothing shows when its rows change"
        );
    }
    if version == Version::Unchecked {
        log::warn!(
            "the pin of {name:?} will not notice a change from outside this session, as its provider scans neither files nor batches. Pin it again after one"
        );
    }
    let (watcher, runtime) = (
        pins.watcher.lock().clone(),
        version.watching(state.runtime_env())?,
    );
    let state = &rebuilt(state, |builder| {
        Ok(builder.with_runtime_env(Arc::new(runtime)))
    })?;
    let plan = scan(state, provider, held).await?;
    let (partitions, can_split) = (
        plan.output_partitioning().partition_count(),
        spread(state, &plan)?.is_some(),
    );
    let plan = spread(state, &plan)?.unwrap_or(plan);
    let reporter = watcher.map(|watcher| Reporter::start(watcher, name, estimated_rows(&plan)));
    let mut query = Query::new(
        gpu.clone(),
        state.task_ctx(),
        Default::default(),
        plan.schema(),
    );
    query.input_partitions = plan.output_partitioning().partition_count();
    let (rows, copied) = load_pin(query, &plan, reporter).await?;

    let names = |indices: &[usize]| {
        indices
            .iter()
            .map(|index| schema.field(*index).name().clone())
            .collect()
    };
    let bytes = copied.iter().map(|column| column.stored.bytes()).sum();
    let table = PinnedTable {
        name: (*name).to_owned(),
        rows,
        bytes,
        columns: names(held),
        skipped_columns: names(skipped),
        notices_changes: !matches!(version, Version::Unchecked | Version::Unknown),
    };
    let mut columns = vec![None; schema.fields().len()];
    for (index, column) in held.iter().zip(copied) {
        columns[*index] = Some(column);
    }
    let pin = Pin {
        table: table.clone(),
        reference: reference.clone(),
        source: is_lasting.then(|| Arc::downgrade(provider)),
        version,
        schema,
        gpu,
        columns,
        partitions,
        can_split,
        _share: account.pin(bytes)?,
    };
    pins.insert(pin, provider);
    Ok(table)
}

async fn scan(
    state: &SessionState,
    provider: &Arc<dyn TableProvider>,
    columns: &[usize],
) -> Result<Plan> {
    let source = provider_as_source(Arc::clone(provider));
    let scan = LogicalPlanBuilder::scan("pinned", source, Some(columns.to_vec()))?.build()?;
    let plan = state.create_physical_plan(&scan).await?;
    if plan.boundedness().is_unbounded() {
        return plan_err!("the table is an endless stream");
    }
    Ok(plan)
}

/// The same scan in more partitions, if it can be split.
fn spread(state: &SessionState, scan: &Plan) -> Result<Option<Plan>> {
    scan.repartitioned(
        state.config().target_partitions().max(2),
        state.config_options(),
    )
}

/// About the device memory that [`load_pin`] takes at most: all the columns in their plain form, and the largest
/// once more. A table that knows its rows is judged by its first batch.
async fn needed_bytes(
    state: &SessionState,
    provider: &Arc<dyn TableProvider>,
    columns: &[usize],
) -> Result<usize> {
    let plan = scan(state, provider, columns).await?;
    let (all_rows, mut rows, mut bytes) = (estimated_rows(&plan), 0, vec![0; columns.len()]);
    let mut batches = execute_stream(plan, state.task_ctx())?;
    while (all_rows.is_none() || rows == 0)
        && let Some(batch) = batches.try_next().await?
    {
        rows += batch.num_rows();
        for (bytes, column) in bytes.iter_mut().zip(batch.columns()) {
            *bytes += upload_bytes(column);
        }
    }
    let seen = bytes.iter().sum::<usize>() + bytes.iter().max().unwrap_or(&0);
    Ok((seen as f64 / rows.max(1) as f64 * all_rows.unwrap_or(rows) as f64) as usize + LEAST_ROOM)
}

fn tables_of(view: &LogicalPlan) -> Result<String> {
    let mut tables = BTreeSet::new();
    view.apply_with_subqueries(|node| {
        if let LogicalPlan::TableScan(scan) = node {
            tables.insert(scan.table_name.to_string());
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(Vec::from_iter(tables).join(", "))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use datafusion::prelude::SessionContext;

    use crate::device::{Account, Device};
    use crate::{CudaExt, CudaSessionExt};

    #[tokio::test]
    async fn a_pin_does_not_wait_for_other_work_on_the_card() {
        let other = Account::new(Default::default(), Device::open(0).unwrap());
        let _running = other.turn(1 << 20).await;
        let ctx = SessionContext::new().with_cuda().unwrap();
        let table = "CREATE TABLE t AS SELECT value, CAST(value % 7 AS VARCHAR) FROM range(1000)";
        ctx.sql(table).await.unwrap();
        let pin = tokio::time::timeout(Duration::from_secs(300), ctx.cuda_pin("t", &[]));
        // Two bytes a number and one a code: the turns had the memory to narrow both.
        assert!(pin.await.expect("the pin waited").unwrap().bytes < 3500);
    }
}
