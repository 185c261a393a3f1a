//! Times what happens only once, in fresh processes with kernel caches of their own.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use datafusion::common::{Result, exec_err};
use datafusion::prelude::SessionContext;
use datafusion_cuda::{CudaExt, CudaSessionExt};

use crate::timing::{Run, median, ms_since, set_mode};
use crate::workload::Workload;
use crate::{Options, Route, plan, tpch_queries};

const TABLE_AND_QUERIES: &str = "
    CREATE TABLE t AS SELECT value * 7919 % 100003 * 79190000171 AS k,
      value * 48271 % 1000003 AS v FROM range(20000000);
    /*earlier*/ SELECT v, count(*) AS n FROM t GROUP BY v ORDER BY n, v LIMIT 1;
    /*timed*/ SELECT k, sum(v) AS s FROM t WHERE v > 9 GROUP BY k ORDER BY s DESC, k LIMIT 10;";
const MOST_ROUNDS: u32 = 3;

pub fn measure(options: &Options) -> Result<()> {
    let cases = [
        "first_query,stock",
        "first_query,auto",
        "new_shape_interpreted,pinned",
        "new_shape_compiled,pinned",
        "new_shape_from_disk,pinned",
        "new_shape_again,pinned",
    ];
    let mut rounds = Vec::new();
    for _ in 0..options.runs.min(MOST_ROUNDS) {
        let cache = tempfile::tempdir()?;
        let child = |route, back_end| child(options, route, back_end, cache.path());
        // This one leaves the fixed set on disk.
        let [interpreted, _] = child(Route::Pinned, "interpreted")?;
        let [stock, _] = child(Route::Stock, "auto")?;
        let [auto, _] = child(Route::Auto, "auto")?;
        let [compiled, _] = child(Route::Pinned, "compiled")?;
        let [from_disk, again] = child(Route::Pinned, "compiled")?;
        rounds.push([stock, auto, interpreted, compiled, from_disk, again]);
    }
    for (index, case) in cases.iter().enumerate() {
        let times = rounds.iter().map(|round| round[index]);
        println!("{case},{:.3}", median(times.collect()));
    }
    Ok(())
}

pub fn measure_only_query(options: &Options) -> Result<()> {
    let Some(folder) = &options.tpch_files else {
        return exec_err!("it takes --tpch-files");
    };
    let run = |route: Route| {
        let (start, mut child) = (Instant::now(), Command::new(std::env::current_exe()?));
        let output = child
            .args(["--first-use", &route.name(), "--tpch-files"])
            .arg(folder)
            .stderr(Stdio::inherit())
            .output()?;
        match output.status.success() {
            true => Ok((ms_since(start), output.stdout)),
            false => exec_err!("the fresh process failed: {}", output.status),
        }
    };
    // This brings the files into the page cache.
    run(Route::Auto)?;
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..options.runs.min(MOST_ROUNDS) {
        let (stock, auto) = (run(Route::Stock)?, run(Route::Auto)?);
        if stock.1 != auto.1 {
            return exec_err!("the answer is not stock DataFusion's");
        }
        times[0].push(stock.0);
        times[1].push(auto.0);
    }
    for (path, times) in ["stock", "auto"].into_iter().zip(times) {
        println!("only_query,{path},{:.3}", median(times));
    }
    Ok(())
}

async fn only_query(options: &Options, route: Route) -> Result<()> {
    let mut ctx = SessionContext::new();
    if route != Route::Stock {
        ctx = ctx.with_cuda()?;
    }
    options.register_tpch_files(&ctx).await?;
    ctx.sql(&tpch_queries::workload(1.).cases[0].sql)
        .await?
        .show()
        .await
}

/// This program again, with its kernels cached in `cache`.
fn fresh_process(options: &Options, cache: &Path) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command
        .args(["--scale", &options.scale.to_string()])
        .args(["--partitions", &options.partitions.unwrap_or(0).to_string()])
        .args(
            options
                .settings
                .iter()
                .flat_map(|setting| ["--set", setting]),
        )
        .env("DATAFUSION_CUDA_CACHE", cache)
        .stderr(Stdio::inherit());
    Ok(command)
}

/// The times of a fresh process's first and second runs of the query.
fn child(options: &Options, route: Route, back_end: &str, cache: &Path) -> Result<[f64; 2]> {
    let mut child = fresh_process(options, cache)?;
    child.args(["--set", &format!("cuda.back_end={back_end}")]);
    let output = child.args(["--first-use", &route.name()]).output()?;
    let text = String::from_utf8_lossy(&output.stdout);
    let times: Vec<f64> = text.split_whitespace().flat_map(str::parse).collect();
    match times[..] {
        [first, second] if output.status.success() => Ok([first, second]),
        _ => exec_err!("the fresh process failed: {}", output.status),
    }
}

pub async fn in_fresh_process(options: &Options, route: Route) -> Result<()> {
    if options.tpch_files.is_some() {
        return only_query(options, route).await;
    }
    let workload = Workload::parse(TABLE_AND_QUERIES);
    let (earlier, timed) = (&workload.cases[0].sql, &workload.cases[1].sql);
    let stock = SessionContext::new_with_config(options.config());
    workload.load(&stock, options.scale).await?;
    let ctx = match route {
        Route::Stock => stock.clone(),
        _ => options.with_plugin(&stock).await?,
    };
    if route == Route::Pinned {
        // The device is open and has run another query, so only the shape is new.
        set_mode(&ctx, "strict").await?;
        ctx.cuda_pin("t", &[]).await?;
        Run::new(&ctx, earlier).await?;
    }
    let runs = [Run::new(&ctx, timed).await?, Run::new(&ctx, timed).await?];
    let answer = Run::new(&stock, timed).await?.checksum()?;
    for run in runs {
        if !run.checksum()?.matches(&answer) {
            return exec_err!("the answer is not stock DataFusion's");
        }
        if route == Route::Pinned && plan::metric(&run.plan, "kernel_launches") == 0 {
            return exec_err!("no kernel ran");
        }
        println!("{}", run.ms);
    }
    Ok(())
}
