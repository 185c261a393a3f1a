//! Times TPC-H's queries with an empty kernel cache, in fresh processes.

use datafusion::common::{Result, exec_err};
use datafusion::prelude::SessionContext;
use datafusion_cuda::CudaSessionExt;

use crate::first_use::fresh_process;
use crate::timing::{Run, set_mode};
use crate::workload::{Case, TPCH_SCALE_FACTOR};
use crate::{Options, tpch_queries};

/// In place of a case's name: all of them, in mode `auto`.
const IN_AUTO: &str = "auto";

fn cases(options: &Options) -> Vec<Case> {
    let mut cases = tpch_queries::workload(TPCH_SCALE_FACTOR * options.scale).cases;
    cases.retain(|case| options.wants(&case.name));
    cases
}

pub fn measure(options: &Options) -> Result<()> {
    let Some(folder) = &options.tpch_files else {
        return exec_err!("it takes --tpch-files");
    };
    let names = cases(options).into_iter().map(|case| case.name);
    for name in names.chain([IN_AUTO.into()]) {
        let cache = tempfile::tempdir()?;
        let mut child = fresh_process(options, cache.path())?;
        child.args(&options.files_and_filters);
        child
            .args(["--first-run", &name, "--tpch-files"])
            .arg(folder);
        let status = child.status()?;
        if !status.success() {
            return exec_err!("the fresh process failed: {status}");
        }
    }
    Ok(())
}

pub async fn in_fresh_process(options: &Options, name: &str) -> Result<()> {
    let stock = SessionContext::new_with_config(options.config());
    options.register_tpch_files(&stock).await?;
    let ctx = options.with_plugin(&stock).await?;
    ctx.cuda_device().await?;
    set_mode(&ctx, "always").await?;
    match cases(options).iter().find(|case| case.name == name) {
        Some(case) => wait_for_kernels(&ctx, case).await,
        None => first_in_auto(&stock, &ctx, &cases(options)).await,
    }
}

/// Both runs decode their columns, and only the first compiles.
async fn wait_for_kernels(ctx: &SessionContext, case: &Case) -> Result<()> {
    let first = Run::new(ctx, &case.sql).await?.ms;
    ctx.cuda_clear_cache().await?;
    let again = Run::new(ctx, &case.sql).await?.ms;
    println!("ready_{},streamed,{:.3}", case.name, first - again);
    Ok(())
}

async fn first_in_auto(stock: &SessionContext, ctx: &SessionContext, cases: &[Case]) -> Result<()> {
    let tables = stock
        .catalog("datafusion")
        .and_then(|all| all.schema("public"));
    for table in tables.iter().flat_map(|tables| tables.table_names()) {
        for field in stock.table(&table).await?.schema().fields() {
            // It caches the column, and statistics cannot answer it.
            let sql = format!(
                "SELECT max({}) FILTER (WHERE true) FROM {table}",
                field.name()
            );
            Run::new(ctx, &sql).await?;
        }
    }
    for Case { name, sql } in cases {
        set_mode(ctx, "auto").await?;
        let answer = Run::new(stock, sql).await?.checksum()?;
        let (stock_ms, first) = (Run::new(stock, sql).await?.ms, Run::new(ctx, sql).await?);
        if !first.checksum()?.matches(&answer) {
            return exec_err!("the answer of {name} is not stock DataFusion's");
        }
        println!(
            "first_{name},stock,{stock_ms:.3}\nfirst_{name},cached,{:.3}",
            first.ms
        );
        // This waits for the compiler, which would slow the next query's stock runs.
        set_mode(ctx, "always").await?;
        Run::new(ctx, sql).await?;
    }
    Ok(())
}
