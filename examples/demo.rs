//! Runs one query on the CPU and on the GPU, and prints its answer, its plan and the times.

#[path = "../benches/sql/checksum.rs"]
mod checksum;
#[expect(dead_code, reason = "the benchmark uses the rest")]
#[path = "../benches/sql/timing.rs"]
mod timing;
#[path = "../benches/sql/tpch.rs"]
mod tpch;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use clap::Parser;
use datafusion::arrow::util::pretty::pretty_format_batches;
use datafusion::common::config::TableParquetOptions;
use datafusion::common::{Result, exec_err};
use datafusion::physical_plan::displayable;
use datafusion::prelude::{ParquetReadOptions, SQLOptions, SessionContext};
use datafusion_cuda::{CudaExt, CudaSessionExt};

use timing::{Run, median, set_mode};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// TPC-H's query 3, and its tables.
const SHIPPING_PRIORITY: &str = "\
SELECT l_orderkey, sum(l_extendedprice * (1 - l_discount)) AS revenue, o_orderdate, o_shippriority
FROM customer JOIN orders ON c_custkey = o_custkey JOIN lineitem ON l_orderkey = o_orderkey
WHERE c_mktsegment = 'BUILDING' AND o_orderdate < DATE '1995-03-15' AND l_shipdate > DATE '1995-03-15'
GROUP BY l_orderkey, o_orderdate, o_shippriority ORDER BY revenue DESC, o_orderdate LIMIT 10";
const TPCH_TABLES: [&str; 3] = ["customer", "orders", "lineitem"];
const RUNS: u32 = 3;
const ROWS_SHOWN: usize = 20;

/// Runs a query on the CPU and on the GPU.
#[derive(Parser)]
#[command(name = "demo")]
struct Options {
    /// A Parquet file or folder, which the query knows as `t`. By default, TPC-H's query 3 runs.
    #[arg(requires = "sql")]
    file: Option<PathBuf>,
    /// The query, such as "SELECT zone, sum(fare) FROM t GROUP BY zone".
    sql: Option<String>,
    /// The TPC-H scale factor. Each 1 is 6 million rows.
    #[arg(long, default_value_t = 1.0, conflicts_with = "file", value_parser = scale_factor)]
    scale: f64,
    /// Prints the GPU's name, or what is missing, and runs nothing.
    #[arg(long)]
    check: bool,
}

fn scale_factor(text: &str) -> std::result::Result<f64, &'static str> {
    let scale = text.parse().ok().filter(|n| (0.001..=1000.0).contains(n));
    scale.ok_or("give a number from 0.001 to 1000")
}

#[tokio::main]
async fn main() -> ExitCode {
    match demo(Options::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

async fn demo(options: Options) -> Result<()> {
    let ctx = SessionContext::new().with_cuda()?;
    let device = ctx.cuda_device().await;
    if options.check {
        println!("{}", device?.name());
        return Ok(());
    }
    match &device {
        Ok(device) => println!("GPU: {}", device.name()),
        Err(error) => println!("{error}\nThe query runs on the CPU alone."),
    }

    set_mode(&ctx, "off").await?;
    let folder = tempfile::tempdir()?;
    let tables = if options.file.is_some() {
        &["t"][..]
    } else {
        &TPCH_TABLES
    };
    for table in tables {
        let file = match &options.file {
            Some(file) => file.clone(),
            None => write_tpch(&ctx, table, options.scale, folder.path()).await?,
        };
        register(&ctx, table, &file).await?;
    }
    let sql = options.sql.as_deref().unwrap_or(SHIPPING_PRIORITY);
    // The text runs several times, so it must change nothing.
    let queries_only = SQLOptions::new()
        .with_allow_ddl(false)
        .with_allow_dml(false)
        .with_allow_statements(false);
    ctx.sql_with_options(sql, queries_only).await?;

    println!("\n{sql}\n");
    let cpu = Run::new(&ctx, sql).await?;
    let (cpu_ms, _) = median_ms(&ctx, sql, RUNS).await?;
    let mut times = format!("{:<20}{cpu_ms:>10.1} ms\n", "CPU, from Parquet");
    let shown = if device.is_ok() {
        set_mode(&ctx, "always").await?;
        ctx.sql("SET cuda.cache_limit = '0'").await?;
        times += &on_gpu(&ctx, sql, "GPU, from Parquet", &cpu, cpu_ms)
            .await?
            .1;
        ctx.sql("SET cuda.cache_limit = '50%'").await?;
        let (run, line) = on_gpu(&ctx, sql, "GPU, cached", &cpu, cpu_ms).await?;
        let cached = ctx.cuda_cache().await?;
        let bytes: usize = cached.iter().map(|column| column.bytes).sum();
        println!(
            "The cache holds {} columns, in {:.1} MB.\n",
            cached.len(),
            bytes as f64 / 1e6
        );
        times += &line;
        for left in ctx
            .cuda_explain_all(sql)
            .await?
            .iter()
            .filter(|p| !p.on_device)
        {
            println!("One {} stays on the CPU: {}\n", left.operator, left.reason);
        }
        run
    } else {
        cpu
    };
    print_answer(&shown)?;
    println!("\n{}", displayable(shown.plan.as_ref()).indent(false));
    print!("Medians of {RUNS} warm runs:\n{times}");
    Ok(())
}

async fn write_tpch(
    ctx: &SessionContext,
    table: &str,
    scale: f64,
    folder: &Path,
) -> Result<PathBuf> {
    println!("Writing TPC-H {table} at scale factor {scale} as Parquet...");
    let partitions = ctx.state().config().target_partitions();
    let rows = ctx.read_table(Arc::new(tpch::table(table, scale, partitions)?))?;
    let file = folder.join(format!("{table}.parquet"));
    let mut format = TableParquetOptions::default();
    format.global.compression = Some("snappy".into());
    rows.write_parquet(&file.to_string_lossy(), Default::default(), Some(format))
        .await?;
    Ok(file)
}

async fn register(ctx: &SessionContext, table: &str, file: &Path) -> Result<()> {
    if !file.exists() {
        return exec_err!("{} does not exist", file.display());
    }
    let extension = if file.is_dir() { ".parquet" } else { "" };
    let options = ParquetReadOptions::new().file_extension(extension);
    ctx.register_parquet(table, file.to_string_lossy(), options)
        .await
}

/// One run, and a line with the median time and whether the answer is the CPU's.
async fn on_gpu(
    ctx: &SessionContext,
    sql: &str,
    label: &str,
    cpu: &Run,
    cpu_ms: f64,
) -> Result<(Run, String)> {
    Run::new(ctx, sql).await?;
    let (ms, run) = median_ms(ctx, sql, RUNS).await?;
    let verdict = if run.checksum()?.matches(&cpu.checksum()?) {
        "the same answer"
    } else {
        "OTHER ROWS: right only if the query leaves ties open, or is random"
    };
    let line = format!("{label:<20}{ms:>10.1} ms{:>8.1}x  {verdict}\n", cpu_ms / ms);
    Ok((run, line))
}

fn print_answer(run: &Run) -> Result<()> {
    let mut rows = 0;
    let mut shown = Vec::new();
    for batch in &run.batches {
        shown.push(batch.slice(0, batch.num_rows().min(ROWS_SHOWN.saturating_sub(rows))));
        rows += batch.num_rows();
    }
    println!("{}", pretty_format_batches(&shown)?);
    if rows > ROWS_SHOWN {
        println!("The first {ROWS_SHOWN} of {rows} rows.");
    }
    Ok(())
}

/// The median time of `runs` runs, at least one, and the last of them.
async fn median_ms(ctx: &SessionContext, sql: &str, runs: u32) -> Result<(f64, Run)> {
    let mut times = Vec::new();
    for _ in 1..runs {
        times.push(Run::new(ctx, sql).await?.ms);
    }
    let last = Run::new(ctx, sql).await?;
    times.push(last.ms);
    Ok((median(times), last))
}
