//! Times SQL workloads on stock DataFusion and on the device. Prints CSV, with notes on stderr.

mod checksum;
mod plan;
mod timing;
mod tpch;
mod upload;
mod workload;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use clap::{Parser, ValueEnum};
use datafusion::arrow::array::{Array, AsArray, RecordBatch};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{Result, exec_err};
use datafusion::physical_plan::display::DisplayableExecutionPlan;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_cuda::{CudaExt, CudaSessionExt};

use checksum::Checksum;
use timing::{Run, median_ms, ms_since, set_mode};
use workload::{Case, Workload};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
struct Options {
    /// Workload files (`*.sql`; the project's own by default), and filters: only the cases whose
    /// names hold one of those run. The upload's case is `upload`.
    files_and_filters: Vec<String>,
    /// The paths to time. Stock DataFusion always runs once, for the right answer.
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "stock,streamed,auto,pinned"
    )]
    paths: Vec<Route>,
    /// The timed runs of each case, after one that is checked.
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// The timed runs of stock DataFusion, if not as many. With 0, the checked run's time is given.
    #[arg(long)]
    stock_runs: Option<u32>,
    /// Multiplies the size of the tables.
    #[arg(long, default_value_t = 1.0)]
    scale: f64,
    /// DataFusion's target partitions; one a core by default.
    #[arg(long)]
    partitions: Option<usize>,
    /// Writes the tables to Parquet files in a temporary folder, and reads them from there.
    #[arg(long)]
    parquet: bool,
    /// A setting for the device's session, such as `cuda.memory_limit=8G`.
    #[arg(long = "set", value_name = "KEY=VALUE")]
    settings: Vec<String>,
    /// Prints the plan of one more run, with its metrics.
    #[arg(long)]
    analyze: bool,
    /// Passed by `cargo bench`.
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Route {
    /// DataFusion without the plugin.
    Stock,
    /// Mode `always`, on host data.
    Streamed,
    /// Mode `auto`, on host data.
    Auto,
    /// Mode `auto`, on pinned tables.
    Pinned,
}

#[tokio::main]
async fn main() -> ExitCode {
    env_logger::init();
    match Options::parse().run().await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

impl Options {
    async fn run(&self) -> Result<()> {
        let (files, filters): (Vec<_>, Vec<_>) = self
            .files_and_filters
            .iter()
            .partition(|name| name.ends_with(".sql"));
        let wants = |name: &str| filters.is_empty() || filters.iter().any(|f| name.contains(*f));
        let wants_upload = wants("upload") && (files.is_empty() || !filters.is_empty());
        let mut workloads = Vec::new();
        let files: Vec<_> = files.iter().map(PathBuf::from).collect();
        for file in if files.is_empty() {
            workload::own_files()
        } else {
            files
        } {
            let mut workload = Workload::read(&file)?;
            workload.cases.retain(|case| wants(&case.name));
            workloads.extend((!workload.cases.is_empty()).then_some(workload));
        }
        if workloads.is_empty() && !wants_upload {
            return exec_err!("no case has such a name");
        }

        let ctx = SessionContext::new_with_config(self.config());
        let partitions = ctx.state().config().target_partitions();
        let device = self.with_plugin(&ctx).await?.cuda_device().await?;
        eprintln!(
            "{}, {partitions} partitions, scale {}",
            device.name(),
            self.scale
        );
        println!("case,path,median_ms");
        let mut failures = 0;
        for workload in &workloads {
            failures += self.measure(workload).await?;
        }
        if wants_upload {
            upload::measure(self.scale, self.runs).await?;
        }
        eprintln!(
            "page-locked memory held: {} bytes",
            device.page_locked_bytes()
        );
        match failures {
            0 => Ok(()),
            _ => exec_err!("{failures} runs failed, and have no time"),
        }
    }

    fn config(&self) -> SessionConfig {
        SessionConfig::new().with_target_partitions(self.partitions.unwrap_or(0))
    }

    /// A second session over the catalog of `stock`.
    async fn with_plugin(&self, stock: &SessionContext) -> Result<SessionContext> {
        let ctx = SessionContext::new_with_config(self.config());
        ctx.register_catalog_list(stock.state().catalog_list().clone());
        let ctx = ctx.with_cuda()?;
        for setting in &self.settings {
            let Some((key, value)) = setting.split_once('=') else {
                return exec_err!("--set takes KEY=VALUE, not {setting}");
            };
            let state = ctx.state_ref();
            state.write().config_mut().options_mut().set(key, value)?;
        }
        Ok(ctx)
    }

    /// Times one workload, and returns the number of failures.
    async fn measure(&self, workload: &Workload) -> Result<usize> {
        let stock = SessionContext::new_with_config(self.config());
        let tables = workload.load(&stock, self.scale).await?;
        let folder = tempfile::tempdir()?;
        let mut sizes = Vec::new();
        for table in &tables {
            let batches = stock.table(table).await?.collect().await?;
            sizes.push(batches.iter().map(arrow_bytes).sum::<Result<usize>>()?);
            if self.parquet {
                move_to_parquet(&stock, table, folder.path()).await?;
            }
        }

        let mut answers = Vec::new();
        for Case { name, sql } in &workload.cases {
            let run = Run::new(&stock, sql).await?;
            answers.push((run.plan.schema(), run.checksum()?));
            let first_ms = run.ms;
            drop(run);
            if self.paths.contains(&Route::Stock) {
                let ms = match self.stock_runs.unwrap_or(self.runs) {
                    0 => first_ms,
                    runs => median_ms(&stock, sql, runs).await?,
                };
                println!("{name},stock,{ms:.3}");
            }
        }

        let mut failures = 0;
        for &route in self.paths.iter().filter(|&&route| route != Route::Stock) {
            let ctx = self.with_plugin(&stock).await?;
            match route {
                Route::Streamed => set_mode(&ctx, "always").await?,
                Route::Pinned => pin(&ctx, &tables, &sizes).await?,
                Route::Stock | Route::Auto => {}
            }
            let path = format!("{route:?}").to_lowercase();
            for (case, (schema, answer)) in workload.cases.iter().zip(&answers) {
                let label = format!("{},{path}", case.name);
                match self
                    .time(&ctx, &label, &case.sql, route, (schema, answer))
                    .await
                {
                    Ok(ms) => println!("{label},{ms:.3}"),
                    Err(error) => {
                        eprintln!("{label} FAILED: {error}");
                        failures += 1;
                    }
                }
            }
        }
        Ok(failures)
    }

    async fn time(
        &self,
        ctx: &SessionContext,
        label: &str,
        sql: &str,
        route: Route,
        (schema, answer): (&SchemaRef, &Checksum),
    ) -> Result<f64> {
        let first = Run::new(ctx, sql).await?;
        if first.plan.schema() != *schema || !first.checksum()?.matches(answer) {
            return exec_err!("the answer is not stock DataFusion's");
        }
        let on_device = plan::metric(&first.plan, "kernel_launches") > 0;
        if route == Route::Streamed && !on_device {
            return exec_err!("no kernel ran");
        }
        let place = if on_device { "device" } else { "CPU" };
        eprintln!("{label}: first run {:.1} ms, on the {place}", first.ms);
        drop(first);
        let ms = median_ms(ctx, sql, self.runs).await?;
        if self.analyze {
            let run = Run::new(ctx, sql).await?;
            let plan = DisplayableExecutionPlan::with_metrics(run.plan.as_ref());
            eprintln!("{}", plan.indent(false));
        }
        Ok(ms)
    }
}

async fn pin(ctx: &SessionContext, tables: &[String], arrow_bytes: &[usize]) -> Result<()> {
    for (table, arrow_bytes) in tables.iter().zip(arrow_bytes) {
        let start = Instant::now();
        let pin = ctx.cuda_pin(table, &[]).await?;
        eprintln!(
            "pinned {table}: {} rows in {:.0} ms, {} bytes against {arrow_bytes} in Arrow",
            pin.rows,
            ms_since(start),
            pin.bytes
        );
    }
    Ok(())
}

/// The bytes that the rows need, without spare capacity or the rest of shared buffers.
fn arrow_bytes(batch: &RecordBatch) -> Result<usize> {
    let mut bytes = 0;
    for column in batch.columns() {
        bytes += match column.as_string_view_opt() {
            Some(text) => size_of::<u128>() * text.len() + text.total_buffer_bytes_used(),
            None => column.to_data().get_slice_memory_size()?,
        };
    }
    Ok(bytes)
}

async fn move_to_parquet(ctx: &SessionContext, table: &str, folder: &Path) -> Result<()> {
    let path = format!("{}/{table}/", folder.display());
    let rows = ctx.table(table).await?;
    rows.write_parquet(&path, Default::default(), None).await?;
    ctx.deregister_table(table)?;
    ctx.register_parquet(table, &path, Default::default()).await
}
