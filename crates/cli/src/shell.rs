//! Runs statements as `datafusion-cli` does, and says beside their time where they ran.
//!
//! `datafusion-cli` parses and plans them, and sets up their object stores. It then hands each plan
//! to its context, where this runs and prints it.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use datafusion::common::Result;
use datafusion::dataframe::DataFrame;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::execution::{SessionState, TaskContext};
use datafusion::logical_expr::{
    DdlStatement, LogicalPlan, LogicalPlanBuilder, SetVariable, Statement,
};
use datafusion::object_store::ObjectStore;

use datafusion::physical_plan::spill::get_record_batch_memory_size;
use datafusion::physical_plan::{ExecutionPlanProperties, execute_stream};
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_cli::cli_context::CliSessionContext;
use datafusion_cli::exec::exec_from_commands;
use datafusion_cli::object_storage::instrumented::InstrumentedObjectStoreMode;
use datafusion_cli::print_format::PrintFormat;
use datafusion_cli::print_options::{MaxRows, PrintOptions};
use datafusion_cuda::CudaDataFrameExt;
use datafusion_cuda::distributed::with_settings;
use futures::TryStreamExt;
use parking_lot::Mutex;

use crate::card;
use crate::files::{plainer_error, without_capitals};
use crate::place::Work;
use crate::progress::QueryProgress;

pub async fn run(ctx: &SessionContext, printing: &PrintOptions, sql: String) -> Result<()> {
    let quiet = PrintOptions {
        quiet: true,
        ..printing.clone()
    };
    let attempt = async |planner| {
        let statements = Statements {
            ctx,
            planner,
            printing,
            start: Mutex::new(Instant::now()),
        };
        exec_from_commands(&statements, vec![sql.clone()], &quiet).await
    };
    let Err(error) = attempt(None).await else {
        return Ok(());
    };
    let message = error.to_string();
    match without_capitals(ctx, &sql, &message).await {
        None => Err(plainer_error(ctx, &sql, &message).await.unwrap_or(error)),
        planner => attempt(planner).await,
    }
}

/// A statement that fails, or is cancelled, must not leave its plans to the next.
impl Drop for Statements<'_> {
    fn drop(&mut self) {
        Work::of(self.ctx).take_place();
    }
}

struct Statements<'a> {
    ctx: &'a SessionContext,
    /// What plans them, if not the context's own state.
    planner: Option<SessionState>,
    printing: &'a PrintOptions,
    /// When the last one ended.
    start: Mutex<Instant>,
}

#[async_trait]
impl CliSessionContext for Statements<'_> {
    fn task_ctx(&self) -> Arc<TaskContext> {
        self.ctx.task_ctx()
    }

    fn session_state(&self) -> SessionState {
        self.planner.clone().unwrap_or_else(|| self.ctx.state())
    }

    fn register_object_store(
        &self,
        url: &url::Url,
        store: Arc<dyn ObjectStore>,
    ) -> Option<Arc<dyn ObjectStore>> {
        self.ctx.register_object_store(url, store)
    }

    fn register_table_options_extension_from_scheme(&self, scheme: &str) {
        self.ctx
            .register_table_options_extension_from_scheme(scheme);
    }

    async fn execute_logical_plan(&self, plan: LogicalPlan) -> Result<DataFrame> {
        if let Some(endless) = self.print(with_reset(plan)).await? {
            return Ok(endless);
        }
        *self.start.lock() = Instant::now();
        let nothing = LogicalPlanBuilder::empty(false).build()?;
        Ok(DataFrame::new(self.ctx.state(), nothing))
    }
}

/// DataFusion cannot `RESET` a plugin's setting, so that becomes a `SET` to its default.
fn with_reset(plan: LogicalPlan) -> LogicalPlan {
    let LogicalPlan::Statement(Statement::ResetVariable(reset)) = &plan else {
        return plan;
    };
    let mut defaults = with_settings(SessionConfig::new()).options().entries();
    defaults.retain(|entry| entry.key.starts_with("cuda.") && entry.key == reset.variable);
    match defaults
        .pop()
        .and_then(|entry| Some((entry.key, entry.value?)))
    {
        Some((variable, value)) => {
            LogicalPlan::Statement(Statement::SetVariable(SetVariable { variable, value }))
        }
        None => plan,
    }
}

/// Whether all the rows of `plan` are shown, however many.
fn is_report(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::Explain(_) | LogicalPlan::Analyze(_) | LogicalPlan::DescribeTable(_) => true,
        LogicalPlan::TableScan(scan) => {
            let name = &scan.table_name;
            (name.schema(), name.table()) == (Some("information_schema"), "df_settings")
        }
        _ => matches!(plan.inputs()[..], [input] if is_report(input)),
    }
}

impl Statements<'_> {
    /// Rows that have no end are given back, for `datafusion-cli` to print as they come.
    async fn print(&self, plan: LogicalPlan) -> Result<Option<DataFrame>> {
        let (mut printing, start) = (self.printing.clone(), *self.start.lock());
        if is_report(&plan) {
            printing.maxrows = MaxRows::Unlimited;
        }

        let declared = match &plan {
            LogicalPlan::Ddl(DdlStatement::CreateExternalTable(table)) => Some(table.name.clone()),
            _ => None,
        };
        let progress = QueryProgress::of(Work::of(self.ctx));
        let frame = self.ctx.execute_logical_plan(plan).await?;
        if let Some(name) = declared {
            card::note_table(self.ctx, name).await?;
        }
        let plan = frame.clone().reuse_plan()?.create_physical_plan().await?;
        let context = self.ctx.task_ctx();
        let format = &context.session_config().options().format;
        if plan.boundedness().is_unbounded() {
            return Ok(Some(frame));
        }
        let mut stream = execute_stream(Arc::clone(&plan), Arc::clone(&context))?;
        if printing.format == PrintFormat::Automatic {
            printing.format = PrintFormat::Table;
        }
        let most_rows = match (printing.maxrows, printing.format) {
            (MaxRows::Limited(rows), PrintFormat::Table) => rows,
            _ => usize::MAX,
        };
        let memory = MemoryConsumer::new("DataFusion-Cli").register(context.memory_pool());
        let (mut shown, mut rows) = (Vec::new(), 0);
        while let Some(batch) = stream.try_next().await? {
            let is_shown = rows <= most_rows;
            rows += batch.num_rows();
            if is_shown {
                memory.try_grow(get_record_batch_memory_size(&batch))?;
                shown.push(batch);
            }
        }
        drop(progress);
        let place = Work::of(self.ctx).take_place();
        // Its report on object stores comes only with its own last lines.
        let is_profiling = printing.instrumented_registry.instrument_mode()
            != InstrumentedObjectStoreMode::Disabled;
        printing.quiet |= !is_profiling;
        printing.print_batches(plan.schema(), &shown, start, rows, format)?;
        if !self.printing.quiet && !is_profiling {
            let cut = match rows > most_rows {
                true => format!("(First {most_rows} displayed. Use --maxrows to adjust)"),
                false => String::new(),
            };
            let seconds = start.elapsed().as_secs_f64();
            writeln!(
                io::stdout(),
                "{rows} row(s) fetched. {cut}\nElapsed {seconds:.3} seconds. Ran on {place}.\n"
            )?;
        }
        Ok(None)
    }
}
