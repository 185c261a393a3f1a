//! Times SQL workloads on stock DataFusion and on the device. Prints CSV, with notes on stderr.

mod checksum;
mod everyday;
mod first_use;
mod plan;
mod timing;
mod tpch;
mod tpch_queries;
mod upload;
mod workload;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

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

const MOST_WARM_UP: Duration = Duration::from_secs(30);

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Clone, Parser)]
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
    /// Times these everyday situations instead of the workloads; all of them, if none is named.
    #[arg(long, value_delimiter = ',', num_args = 0..)]
    everyday: Option<Vec<everyday::Situation>>,
    /// The timed runs of each TPC-H query under `--everyday`.
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    tpch_runs: u32,
    /// Makes this one of the fresh processes that time a first use.
    #[arg(long, hide = true)]
    first_use: Option<Route>,
    /// Prints the plan of the last run, with its metrics.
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

impl Route {
    fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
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
        if let Some(route) = self.first_use {
            return first_use::in_fresh_process(self, route).await;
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
        let failures = match &self.everyday {
            Some(situations) => everyday::measure(self, situations).await,
            None => self.measure_files().await?,
        };
        eprintln!(
            "page-locked memory held: {} bytes",
            device.page_locked_bytes()
        );
        match failures {
            0 => Ok(()),
            _ => exec_err!("{failures} runs failed, and have no time"),
        }
    }

    fn wants(&self, case: &str) -> bool {
        let filters = self
            .files_and_filters
            .iter()
            .filter(|name| !name.ends_with(".sql"));
        filters.clone().count() == 0 || filters.into_iter().any(|filter| case.contains(filter))
    }

    /// Times the workload files and the upload, and returns the number of failures.
    async fn measure_files(&self) -> Result<usize> {
        let files = self
            .files_and_filters
            .iter()
            .filter(|name| name.ends_with(".sql"));
        let mut files: Vec<_> = files.map(PathBuf::from).collect();
        let only_files = !files.is_empty() && files.len() == self.files_and_filters.len();
        let wants_upload = self.wants("upload") && !only_files;
        if files.is_empty() {
            files = workload::own_files();
        }
        let workloads = files.iter().map(|file| Workload::read(file));
        let workloads = workloads.collect::<Result<Vec<_>>>()?;
        let mut cases = workloads.iter().flat_map(|workload| &workload.cases);
        if !wants_upload && !cases.any(|case| self.wants(&case.name)) {
            return exec_err!("no case has such a name");
        }
        let mut failures = 0;
        for workload in workloads {
            failures += self.measure(workload).await?;
        }
        if wants_upload {
            upload::measure(self.scale, self.runs).await?;
        }
        Ok(failures)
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
    async fn measure(&self, mut workload: Workload) -> Result<usize> {
        workload.cases.retain(|case| self.wants(&case.name));
        if workload.cases.is_empty() {
            return Ok(0);
        }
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
                    runs => median_ms(&stock, sql, runs).await?.0,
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
            for (case, (schema, answer)) in workload.cases.iter().zip(&answers) {
                let label = format!("{},{}", case.name, route.name());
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
        let check = |run: &Run| {
            if run.plan.schema() != *schema || !run.checksum()?.matches(answer) {
                return exec_err!("the answer is not stock DataFusion's");
            }
            Ok(())
        };
        let launches = |run: &Run| plan::metric(&run.plan, "kernel_launches");
        let first = Run::new(ctx, sql).await?;
        check(&first)?;
        let (first_ms, began_on_device) = (first.ms, launches(&first) > 0);
        // In `auto`, stock runs while the device warms up. `--everyday first-use` times that.
        let (mut warming, start) = (
            plan::metric(&first.plan, "strategy_stock") > 0,
            Instant::now(),
        );
        drop(first);
        while warming && start.elapsed() < MOST_WARM_UP {
            warming = plan::metric(&Run::new(ctx, sql).await?.plan, "strategy_stock") > 0;
        }
        let (ms, last) = median_ms(ctx, sql, self.runs).await?;
        let on_device = launches(&last) > 0;
        if route == Route::Streamed && !on_device {
            return exec_err!("no kernel ran");
        }
        if on_device && !began_on_device {
            check(&last)?;
        }
        let place = if on_device { "device" } else { "CPU" };
        eprintln!(
            "{label}: on the {place}; the first run took {first_ms:.1} ms; planning takes {:.2} ms",
            last.planning_ms
        );
        if self.analyze {
            let plan = DisplayableExecutionPlan::with_metrics(last.plan.as_ref());
            eprintln!("{}", plan.indent(false));
        }
        Ok(ms)
    }
}

async fn pin(ctx: &SessionContext, tables: &[String], arrow_bytes: &[usize]) -> Result<()> {
    for (table, arrow_bytes) in tables.iter().zip(arrow_bytes) {
        let start = Instant::now();
        let pin = ctx.cuda_pin(table, &[]).await?;
        println!("pin_{table},pinned,{:.3}", ms_since(start));
        let (rows, bytes) = (pin.rows, pin.bytes);
        eprintln!("pinned {table}: {rows} rows, {bytes} bytes against {arrow_bytes} in Arrow");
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
