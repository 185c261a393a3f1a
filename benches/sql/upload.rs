//! Measures how fast host batches reach the device, under a query that does little else.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch};
use datafusion::arrow::datatypes::Int64Type;
use datafusion::common::{Result, exec_err};
use datafusion::datasource::MemTable;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_cuda::CudaExt;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::plan::metric;
use crate::timing::{Run, median, set_mode};

const PARTITIONS: usize = 16;
const BATCH_ROWS: usize = 8192;
/// 2 GiB in all.
const BATCHES_A_PARTITION: f64 = 2048.0;
const SQL: &str = "SELECT sum(v) FROM t";

pub async fn measure(scale: f64, runs: u32) -> Result<()> {
    // The values use all their bits, so that no encoding can make the copy smaller.
    let mut random = SmallRng::seed_from_u64(0);
    let mut sum = 0i64;
    let mut partitions = vec![Vec::new(); PARTITIONS];
    let batches = (BATCHES_A_PARTITION * scale).ceil().max(1.0) as usize * PARTITIONS;
    for number in 0..batches {
        let mut values = vec![0i64; BATCH_ROWS];
        random.fill(&mut values[..]);
        sum = values.iter().fold(sum, |sum, &v| sum.wrapping_add(v));
        let column: ArrayRef = Arc::new(Int64Array::from(values));
        partitions[number % PARTITIONS].push(RecordBatch::try_from_iter([("v", column)])?);
    }
    let config = SessionConfig::new().with_target_partitions(PARTITIONS);
    let ctx = SessionContext::new_with_config(config).with_cuda()?;
    let table = MemTable::try_new(partitions[0][0].schema(), partitions)?;
    ctx.register_table("t", Arc::new(table))?;
    set_mode(&ctx, "strict").await?;
    ctx.sql("SET cuda.back_end = 'compiled'").await?;
    ctx.sql("SET cuda.cache_limit = '0'").await?;

    let first = Run::new(&ctx, SQL).await?;
    if first.batches[0]
        .column(0)
        .as_primitive::<Int64Type>()
        .value(0)
        != sum
    {
        return exec_err!("the upload's sum is wrong");
    }
    let bytes = metric(&first.plan, "bytes_to_device");
    // Planning walks all the batches several times, and is no part of the upload.
    let mut times = Vec::new();
    for _ in 0..runs {
        let run = Run::new(&ctx, SQL).await?;
        times.push(run.ms - run.planning_ms);
    }
    let ms = median(times);
    println!("upload,streamed,{ms:.3}");
    eprintln!(
        "upload: {:.1} GB/s, {bytes} bytes in batches of {BATCH_ROWS} rows on {PARTITIONS} partitions",
        bytes as f64 / ms / 1e6
    );
    Ok(())
}
