//! The `cuda_*` table functions.
//!
//! Each does its work when its plan is executed, so `EXPLAIN` and `PREPARE` change nothing.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::{ArrayRef, BooleanArray, RecordBatch, StringArray, UInt64Array};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{
    Session, TableFunction, TableFunctionArgs, TableFunctionImpl, TableProvider,
};
use datafusion::common::{Result, plan_datafusion_err, plan_err};
use datafusion::execution::{SendableRecordBatchStream, SessionState, TaskContext};
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};

use super::cache;
use super::explain::explain;
use super::pin::{pin, pins_of};
use crate::cache::{CachedColumn, PinnedTable};
use crate::pipeline::Plan;
use crate::planner::Placement;

#[derive(Clone, Copy, Debug)]
enum Function {
    Pin,
    Unpin,
    Tables,
    Explain,
    Device,
    Cache,
    ClearCache,
}

pub(crate) fn all() -> impl Iterator<Item = (String, Arc<TableFunction>)> {
    use Function::*;
    [
        ("cuda_pin", Pin),
        ("cuda_unpin", Unpin),
        ("cuda_tables", Tables),
        ("cuda_explain", Explain),
        ("cuda_device", Device),
        ("cuda_cache", Cache),
        ("cuda_clear_cache", ClearCache),
    ]
    .into_iter()
    .map(|(name, function)| {
        (
            name.to_owned(),
            Arc::new(TableFunction::new(name.into(), Arc::new(function))),
        )
    })
}

impl TableFunctionImpl for Function {
    fn call_with_args(&self, arguments: TableFunctionArgs) -> Result<Arc<dyn TableProvider>> {
        let (counts, usage, empty) = match self {
            Self::Pin => (
                1..usize::MAX,
                "cuda_pin('table' [, 'column', ...])",
                pinned_tables(&[]),
            ),
            Self::Unpin => (1..2, "cuda_unpin('table')", unpinned("", false)),
            Self::Tables => (0..1, "cuda_tables()", pinned_tables(&[])),
            Self::Explain => (
                1..3,
                "cuda_explain('SELECT ...' [, 'all'])",
                placements(&[]),
            ),
            Self::Cache => (0..1, "cuda_cache()", cached_columns(&[])),
            Self::ClearCache => (0..1, "cuda_clear_cache()", cleared(0)),
            Self::Device => (0..1, "cuda_device()", card("", [0; 5])),
        };
        let text = |expr: &Expr| Some(expr.as_literal()?.try_as_str()??.to_owned());
        match arguments
            .exprs()
            .iter()
            .map(text)
            .collect::<Option<Vec<String>>>()
        {
            Some(arguments) if counts.contains(&arguments.len()) => Ok(Arc::new(Call {
                function: *self,
                arguments,
                schema: empty?.schema(),
            })),
            _ => plan_err!("the arguments must be strings in single quotes, as in {usage}"),
        }
    }
}

#[derive(Clone, Debug)]
struct Call {
    function: Function,
    arguments: Vec<String>,
    schema: SchemaRef,
}

impl Call {
    async fn run(self, state: SessionState) -> Result<RecordBatch> {
        let (pins, arguments) = (
            pins_of(&state)?,
            Vec::from_iter(self.arguments.iter().map(String::as_str)),
        );
        match self.function {
            Function::Pin => pinned_tables(&[pin(&state, arguments[0], &arguments[1..]).await?]),
            Function::Unpin => unpinned(arguments[0], pins.unpin(&state, arguments[0]).await?),
            Function::Tables => pinned_tables(&pins.list(&state).await),
            Function::Explain => match arguments.get(1) {
                Some(other) if !other.eq_ignore_ascii_case("all") => {
                    plan_err!("the second argument of cuda_explain is 'all', and not {other:?}")
                }
                all => placements(&explain(&state, arguments[0], all.is_some()).await?),
            },
            Function::Cache => cached_columns(&cache::list(&state)?),
            Function::ClearCache => cleared(cache::clear(&state).await?),
            Function::Device => {
                pins.forget_dropped();
                let gpu = pins.gpu(&state);
                let account = gpu.account(gpu.open().await?);
                // It measures the card, which `free` relies on.
                let pooled = account.device.pooled()?;
                let (device, used) = (account.device, pins.budget.used());
                card(
                    device.name(),
                    [
                        gpu.ordinal,
                        device.memory_bytes(),
                        used,
                        account.free(),
                        pooled,
                    ],
                )
            }
        }
    }
}

#[async_trait]
impl TableProvider for Call {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Plan> {
        let state = session.as_any().downcast_ref::<SessionState>();
        let state =
            state.ok_or_else(|| plan_datafusion_err!("the cuda functions need a SessionState"))?;
        let planned = Arc::new(Planned {
            call: self.clone(),
            state: state.clone(),
        });
        Ok(Arc::new(StreamingTableExec::try_new(
            self.schema(),
            vec![planned],
            projection,
            [],
            false,
            None,
        )?))
    }
}

#[derive(Debug)]
struct Planned {
    call: Call,
    state: SessionState,
}

impl PartitionStream for Planned {
    fn schema(&self) -> &SchemaRef {
        &self.call.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let rows = futures::stream::once(self.call.clone().run(self.state.clone()));
        Box::pin(RecordBatchStreamAdapter::new(
            Arc::clone(self.schema()),
            rows,
        ))
    }
}

fn texts<T, S: AsRef<str>>(rows: &[T], text: impl Fn(&T) -> S) -> ArrayRef {
    Arc::new(StringArray::from_iter_values(rows.iter().map(text)))
}

fn numbers<T>(rows: &[T], number: impl Fn(&T) -> usize) -> ArrayRef {
    Arc::new(UInt64Array::from_iter_values(
        rows.iter().map(|row| number(row) as u64),
    ))
}

fn cached_columns(columns: &[CachedColumn]) -> Result<RecordBatch> {
    Ok(RecordBatch::try_from_iter([
        ("source", texts(columns, |column| column.source.clone())),
        (
            "column_name",
            texts(columns, |column| column.column.clone()),
        ),
        ("rows", numbers(columns, |column| column.rows)),
        ("bytes", numbers(columns, |column| column.bytes)),
        ("tier", texts(columns, |column| column.tier.to_owned())),
    ])?)
}

fn cleared(bytes: usize) -> Result<RecordBatch> {
    Ok(RecordBatch::try_from_iter([(
        "bytes",
        numbers(&[bytes], |bytes| *bytes),
    )])?)
}

fn pinned_tables(tables: &[PinnedTable]) -> Result<RecordBatch> {
    Ok(RecordBatch::try_from_iter([
        ("table_name", texts(tables, |table| table.name.clone())),
        ("rows", numbers(tables, |table| table.rows)),
        ("bytes", numbers(tables, |table| table.bytes)),
        ("columns", texts(tables, |table| table.columns.join(", "))),
        (
            "skipped_columns",
            texts(tables, |table| table.skipped_columns.join(", ")),
        ),
    ])?)
}

fn card(name: &str, [number, total, used, free, pooled]: [usize; 5]) -> Result<RecordBatch> {
    let column = |number: usize| -> ArrayRef { Arc::new(UInt64Array::from(vec![number as u64])) };
    Ok(RecordBatch::try_from_iter([
        ("device", column(number)),
        ("name", texts(&[name], |name| *name)),
        ("total_bytes", column(total)),
        ("used_bytes", column(used)),
        ("free_bytes", column(free)),
        ("process_bytes", column(pooled)),
    ])?)
}

fn unpinned(table: &str, was_pinned: bool) -> Result<RecordBatch> {
    let was_pinned: ArrayRef = Arc::new(BooleanArray::from(vec![was_pinned]));
    Ok(RecordBatch::try_from_iter([
        ("table_name", texts(&[table], |table| *table)),
        ("unpinned", was_pinned),
    ])?)
}

fn placements(placements: &[Placement]) -> Result<RecordBatch> {
    Ok(RecordBatch::try_from_iter([
        (
            "operator",
            texts(placements, |placement| placement.operator.clone()),
        ),
        (
            "detail",
            texts(placements, |placement| placement.detail.clone()),
        ),
        (
            "runs_on",
            texts(
                placements,
                |placement| if placement.on_device { "gpu" } else { "cpu" },
            ),
        ),
        (
            "reason",
            texts(placements, |placement| placement.reason.clone()),
        ),
        (
            "cpu_expressions",
            texts(placements, |placement| placement.cpu_expressions.join(", ")),
        ),
    ])?)
}
