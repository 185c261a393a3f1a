//! `--doctor`: what this machine has, what it lacks, and whether a kernel runs.

use std::error::Error;
use std::time::Instant;

use datafusion::arrow::array::AsArray;
use datafusion::arrow::datatypes::Int64Type;
use datafusion::prelude::SessionContext;
use datafusion_cuda::{CudaExt, check_setup};

use crate::Result;

const ROWS: i64 = 10_000;

pub async fn examine() -> Result<()> {
    let checks = tokio::task::spawn_blocking(check_setup).await?;
    let mut findings = Vec::from_iter(checks.into_iter().map(|it| (it.subject, it.outcome)));
    let trial = run_a_kernel().await.map_err(|error| cause(&*error));
    findings.push(("Trial on GPU 0".into(), trial));
    for (subject, outcome) in &findings {
        match outcome {
            Ok(found) => println!("ok      {subject}: {found}"),
            Err(problem) => println!("FAILED  {subject}: {problem}"),
        }
    }
    match findings.iter().all(|(_, outcome)| outcome.is_ok()) {
        true => Ok(()),
        false => Err("not all checks passed".into()),
    }
}

/// The message without the lines that DataFusion wraps around it.
fn cause(error: &dyn Error) -> String {
    error.source().map_or_else(|| error.to_string(), cause)
}

async fn run_a_kernel() -> Result<String> {
    let (ctx, start) = (SessionContext::new().with_cuda()?, Instant::now());
    // In this mode, a sum that the device does not compute is an error.
    ctx.sql("SET cuda.mode = 'strict'").await?;
    let query = format!("SELECT sum(value) FROM generate_series(1, {ROWS})");
    let batches = ctx.sql(&query).await?.collect().await?;
    let columns = batches.iter().map(|batch| batch.column(0));
    let sums = columns.flat_map(|column| column.as_primitive::<Int64Type>());
    match Vec::from_iter(sums)[..] {
        [Some(sum)] if sum == ROWS * (ROWS + 1) / 2 => Ok(format!(
            "a kernel summed {ROWS} rows rightly, in {:.0?}",
            start.elapsed()
        )),
        ref wrong => Err(format!("a kernel gave the wrong sum {wrong:?}. Please report it").into()),
    }
}
