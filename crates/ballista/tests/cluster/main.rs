//! Runs real clusters on loopback. It needs a GPU, or the emulator.

mod addresses;
mod answers;
mod clients;
mod losses;
mod plans;
mod queries;
mod retries;
mod s3;
mod speed;

#[path = "../../../../sql-tests/harness/cells.rs"]
mod cells;
#[path = "../../src/loopback.rs"]
mod loopback;
#[path = "../../../../benches/sql/tpch.rs"]
mod tpch;

use std::env;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use datafusion::prelude::SessionContext;
use sqllogictest::harness::Arguments;
use tokio::runtime::Builder;

use loopback::Cluster;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[derive(Parser)]
#[command(args_conflicts_with_subcommands = true)]
struct Options {
    #[command(subcommand)]
    suite: Option<Suite>,
    #[command(flatten)]
    tests: Arguments,
}

#[derive(Subcommand)]
enum Suite {
    /// TPC-H at scale factor 0.1, against the given answers.
    Tpch {
        /// The folder of outside test data.
        outside: PathBuf,
        /// Runs only every Nth query.
        #[arg(long, value_name = "N", default_value = "1")]
        every: NonZero<usize>,
    },
    /// Times queries on stock executors and on the GPU's, and compares their answers.
    Speed(speed::Options),
}

fn main() -> Result<ExitCode> {
    let options = Options::parse();
    match options.suite {
        None => Ok(sqllogictest::harness::run(&options.tests, queries::trials()).exit_code()),
        Some(Suite::Tpch { outside, every }) => {
            block_on(answers::check(&outside, every.get())).map(|()| ExitCode::SUCCESS)
        }
        Some(Suite::Speed(speed)) => block_on(speed.measure()).map(|()| ExitCode::SUCCESS),
    }
}

fn block_on(work: impl Future<Output = Result>) -> Result {
    let runtime = Builder::new_multi_thread().enable_all().build()?;
    runtime.block_on(Box::pin(work))
}

fn program() -> PathBuf {
    let path = env::var_os("CARGO_BIN_EXE_datafusion-cuda-ballista");
    path.expect("cargo names the program").into()
}

/// A cluster whose executors have two cores each, and take the tasks of a stage in turn.
async fn start(scheduler: &[&str], executors: &[&[&str]]) -> Result<(Cluster, SessionContext)> {
    let flags = [scheduler, &["--task-distribution=round-robin"]].concat();
    let mut cluster = Cluster::start(&program(), &flags)?;
    for flags in executors {
        cluster.add_executor(&[flags, &["--vcores=2"][..]].concat())?;
    }
    let client = cluster.client().await?;
    rows(&client, "SET datafusion.execution.target_partitions = 4").await?;
    rows(&client, "SET cuda.mode = 'always'").await?;
    Ok((cluster, client))
}

async fn rows(ctx: &SessionContext, sql: &str) -> Result<Vec<Vec<String>>> {
    Ok(cells::rows(&ctx.sql(sql).await?.collect().await?)?)
}

/// Writes `table` of `local` as Parquet files, and has `client` read it from there.
async fn share(
    local: &SessionContext,
    table: &str,
    folder: &Path,
    client: &SessionContext,
) -> Result {
    let path = format!("{}/{table}/", folder.display());
    let rows = local.table(table).await?;
    rows.write_parquet(&path, Default::default(), None).await?;
    Ok(client
        .register_parquet(table, &path, Default::default())
        .await?)
}

/// Runs `sql`, and gives the line of each of its nodes, with the metrics that the scheduler has.
async fn analyze(client: &SessionContext, sql: &str) -> Result<Vec<String>> {
    let plan = rows(client, &format!("EXPLAIN ANALYZE {sql}")).await?;
    Ok(plan[0][1].lines().map(|line| line.trim().into()).collect())
}

fn ran_on_device(node: &str) -> bool {
    node.contains("kernel_launches=") && !node.contains("kernel_launches=0")
}
