//! Times SQL workloads on stock DataFusion and on the device. Prints CSV, with notes on stderr.

mod checksum;
mod clients;
mod everyday;
mod first_use;
mod on_demand;
mod paths;
mod plan;
mod timing;
mod tpcds;
mod tpch;
mod tpch_queries;
mod upload;
mod workload;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use datafusion::catalog::MemTable;

use datafusion::common::config::TableParquetOptions;
use datafusion::common::{Result, exec_err};
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_cuda::{CudaExt, CudaSessionExt};

use paths::{Route, Tally};
use timing::{ms_since, set, set_mode};
use workload::{TPCH_SCALE_FACTOR, Workload};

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
        default_value = "stock,off,streamed,uncached,cached,pinned"
    )]
    paths: Vec<Route>,
    /// The timed runs of each case, after one that is checked.
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// The timed runs of stock DataFusion and of mode `off`, if not as many. With 0, stock's time is
    /// that of the checked run.
    #[arg(long)]
    stock_runs: Option<u32>,
    /// Multiplies the size of the tables.
    #[arg(long, default_value_t = 1.0)]
    scale: f64,
    /// DataFusion's target partitions; one a core by default.
    #[arg(long)]
    partitions: Option<usize>,
    /// Writes the tables to Snappy Parquet files in a temporary folder, and reads them from there.
    #[arg(long)]
    parquet: bool,
    /// Reads TPC-H's tables from the Parquet files of this folder, as `tpcgen-cli` writes them. `--scale` must
    /// be a tenth of their scale factor.
    #[arg(long, value_name = "FOLDER")]
    tpch_files: Option<PathBuf>,
    /// Writes TPC-H's queries to this folder, a file each, and times nothing.
    #[arg(long, value_name = "FOLDER")]
    write_tpch_queries: Option<PathBuf>,
    /// Writes TPC-DS's tables to this folder, at ten times `--scale`, and times nothing.
    #[arg(long, value_name = "FOLDER")]
    write_tpcds_files: Option<PathBuf>,
    /// Times TPC-DS instead of the workloads: the queries `q1.sql` to `q99.sql` that this folder has, at ten times
    /// `--scale`, from Parquet files.
    #[arg(long, value_name = "FOLDER")]
    tpcds: Option<PathBuf>,
    /// Keeps those files in this folder, or reads them from there if it has any.
    #[arg(long, value_name = "FOLDER", requires = "tpcds")]
    tpcds_files: Option<PathBuf>,
    /// A setting for the device's session, such as `cuda.memory_limit=8G`.
    #[arg(long = "set", value_name = "KEY=VALUE")]
    settings: Vec<String>,
    /// Times these everyday situations instead of the workloads; all of them, if none is named.
    #[arg(long, value_delimiter = ',', num_args = 0..)]
    everyday: Option<Vec<everyday::Situation>>,
    /// The timed runs of each TPC-H query under `--everyday`.
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    tpch_runs: u32,
    /// Makes this one of the fresh processes that time a first use.
    #[arg(long, hide = true)]
    first_use: Option<Route>,
    /// Times the statements of standard input, for `benches/sitting.py` and `benches/python_tpch.py`.
    #[arg(long)]
    on_demand: bool,
    /// Prints the plan of the last run, with its metrics.
    #[arg(long)]
    analyze: bool,
    /// Passed by `cargo bench`.
    #[arg(long, hide = true)]
    bench: bool,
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
        if self.on_demand {
            return on_demand::serve(self).await;
        }
        if let Some(folder) = &self.write_tpcds_files {
            let ctx = SessionContext::new_with_config(self.config());
            return tpcds::register(&ctx, folder, TPCH_SCALE_FACTOR * self.scale).await;
        }
        if let Some(folder) = &self.write_tpch_queries {
            std::fs::create_dir_all(folder)?;
            for case in tpch_queries::workload(TPCH_SCALE_FACTOR * self.scale).cases {
                std::fs::write(folder.join(format!("{}.sql", case.name)), case.sql)?;
            }
            return Ok(());
        }
        let ctx = SessionContext::new_with_config(self.config());
        let partitions = ctx.state().config().target_partitions();
        let device = self.with_plugin(&ctx).await?.cuda_ready().await?;
        eprintln!(
            "{}, {partitions} partitions, scale {}",
            device.name(),
            self.scale
        );
        println!("case,path,median_ms");
        let mut tally = Tally::default();
        match (&self.everyday, &self.tpcds) {
            (Some(situations), _) => everyday::measure(self, situations, &mut tally).await,
            (_, Some(folder)) => {
                let mut workload = Workload::parse("");
                workload.cases = tpcds::queries(folder)?;
                self.measure(workload, &mut tally).await?
            }
            _ => self.measure_files(&mut tally).await?,
        }
        tally.report_noise();
        eprintln!(
            "page-locked memory held: {} bytes",
            device.page_locked_bytes()
        );
        match tally.failures {
            0 => Ok(()),
            failures => exec_err!("{failures} runs failed, and have no time"),
        }
    }

    fn wants(&self, case: &str) -> bool {
        let filters = self
            .files_and_filters
            .iter()
            .filter(|name| !name.ends_with(".sql"));
        filters.clone().count() == 0 || filters.into_iter().any(|filter| case.contains(filter))
    }

    /// Times the workload files and the upload.
    async fn measure_files(&self, tally: &mut Tally) -> Result<()> {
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
        for workload in workloads {
            self.measure(workload, tally).await?;
        }
        if wants_upload {
            upload::measure(self.scale, self.runs).await?;
        }
        Ok(())
    }

    fn config(&self) -> SessionConfig {
        SessionConfig::new().with_target_partitions(self.partitions.unwrap_or(0))
    }

    async fn register_tpch_files(&self, ctx: &SessionContext) -> Result<()> {
        for file in self
            .tpch_files
            .iter()
            .map(std::fs::read_dir)
            .collect::<Result<Vec<_>, _>>()?
            .into_iter()
            .flatten()
        {
            let path = file?.path();
            let table = path.file_stem().unwrap_or_default().to_string_lossy();
            ctx.register_parquet(&*table, path.to_string_lossy(), Default::default())
                .await?;
        }
        Ok(())
    }

    /// A second session over the catalog of `stock`. It waits for generated kernels, which a warm query would have.
    async fn with_plugin(&self, stock: &SessionContext) -> Result<SessionContext> {
        let ctx = SessionContext::new_with_config_rt(self.config(), stock.runtime_env());
        ctx.register_catalog_list(stock.state().catalog_list().clone());
        let ctx = ctx.with_cuda()?;
        set(&ctx, "cuda.back_end", "compiled")?;
        for setting in &self.settings {
            let Some((key, value)) = setting.split_once('=') else {
                return exec_err!("--set takes KEY=VALUE, not {setting}");
            };
            set(&ctx, key, value)?;
        }
        Ok(ctx)
    }

    async fn measure(&self, mut workload: Workload, tally: &mut Tally) -> Result<()> {
        workload.cases.retain(|case| self.wants(&case.name));
        if workload.cases.is_empty() {
            return Ok(());
        }
        let stock = SessionContext::new_with_config(self.config());
        self.register_tpch_files(&stock).await?;
        let folder = tempfile::tempdir()?;
        if self.tpcds.is_some() {
            let files = self.tpcds_files.as_deref().unwrap_or(folder.path());
            tpcds::register(&stock, files, TPCH_SCALE_FACTOR * self.scale).await?;
        }
        let tables = workload.load(&stock, self.scale).await?;
        for table in tables.iter().filter(|_| self.parquet) {
            if stock.table_provider(table).await?.is::<MemTable>() {
                move_to_parquet(&stock, table, folder.path()).await?;
            }
        }

        let mut sessions = Vec::new();
        for &route in &self.paths {
            let ctx = match route {
                Route::Stock => stock.clone(),
                _ => self.with_plugin(&stock).await?,
            };
            match route {
                Route::Off => set_mode(&ctx, "off").await?,
                Route::Streamed => set_mode(&ctx, "always").await?,
                Route::Pinned => pin(&ctx, &tables).await?,
                _ => {}
            }
            if matches!(route, Route::Streamed | Route::Uncached | Route::Pinned) {
                ctx.sql("SET cuda.cache_limit = '0'").await?;
            }
            sessions.push((route, ctx));
        }
        for case in &workload.cases {
            paths::measure(self, case, &stock, &sessions, tally).await?;
        }
        self.with_plugin(&stock).await?.cuda_clear_cache().await?;
        Ok(())
    }
}

async fn pin(ctx: &SessionContext, tables: &[String]) -> Result<()> {
    for table in tables {
        let start = Instant::now();
        let pin = ctx.cuda_pin(table, &[]).await?;
        println!("pin_{table},pinned,{:.3}", ms_since(start));
        eprintln!("pinned {table}: {} rows, {} bytes", pin.rows, pin.bytes);
    }
    Ok(())
}

async fn move_to_parquet(ctx: &SessionContext, table: &str, folder: &Path) -> Result<()> {
    let path = format!("{}/{table}/", folder.display());
    let rows = ctx.table(table).await?;
    let mut format = TableParquetOptions::default();
    format.global.compression = Some("snappy".into());
    rows.write_parquet(&path, Default::default(), Some(format))
        .await?;
    ctx.deregister_table(table)?;
    ctx.register_parquet(table, &path, Default::default()).await
}
