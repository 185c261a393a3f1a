//! Times many clients at once, on a pinned table.

use std::time::Instant;

use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{Result, exec_datafusion_err, exec_err};
use datafusion::prelude::SessionContext;
use datafusion_cuda::CudaSessionExt;

use crate::Options;
use crate::timing::{Run, ms_since, set_mode};
use crate::workload::{Workload, own_files};

const CLIENTS: [u32; 2] = [1, 16];
const QUERIES: u32 = 64;

/// Prints the time for each query: all the time, over all the clients' queries.
pub async fn measure(options: &Options) -> Result<()> {
    let mut workload = Workload::read(&own_files()[0])?;
    workload.cases.retain(|case| options.wants(&case.name));
    let stock = SessionContext::new_with_config(options.config());
    let ctx = options.with_plugin(&stock).await?;
    set_mode(&ctx, "strict").await?;
    for table in workload.load(&stock, options.scale).await? {
        ctx.cuda_pin(&table, &[]).await?;
    }
    for case in &workload.cases {
        let answer = Run::new(&stock, &case.sql).await?.checksum()?;
        Run::new(&ctx, &case.sql).await?;
        for clients in CLIENTS {
            let client = |_| {
                let (ctx, sql) = (ctx.clone(), case.sql.clone());
                SpawnedTask::spawn(async move {
                    for _ in 1..QUERIES / clients {
                        Run::new(&ctx, &sql).await?;
                    }
                    Run::new(&ctx, &sql).await
                })
            };
            let start = Instant::now();
            let lasts = futures::future::try_join_all((0..clients).map(client)).await;
            let ms = ms_since(start) / f64::from(QUERIES);
            for last in lasts.map_err(|error| exec_datafusion_err!("{error}"))? {
                if !last?.checksum()?.matches(&answer) {
                    return exec_err!("the answer of {} is not stock DataFusion's", case.name);
                }
            }
            println!("clients_{clients}_{},pinned,{ms:.3}", case.name);
        }
    }
    Ok(())
}
