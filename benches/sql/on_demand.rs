//! Times statements when another program asks, in a session with the default settings.

use std::io::{BufRead, stdin};

use datafusion::common::{Result, exec_datafusion_err};
use datafusion::prelude::SessionContext;
use datafusion_cuda::CudaExt;

use crate::timing::Run;
use crate::{Options, plan};

/// Each statement on standard input ends in a NUL. Its answer is a line: `milliseconds,rows,GPU`, or `CPU`, or an error.
pub async fn serve(options: &Options) -> Result<()> {
    let ctx = SessionContext::new_with_config(options.config()).with_cuda()?;
    options.register_tpch_files(&ctx).await?;
    for text in stdin().lock().split(0) {
        let sql = String::from_utf8(text?).map_err(|error| exec_datafusion_err!("{error}"))?;
        match Run::new(&ctx, &sql).await {
            Ok(run) => {
                let rows: usize = run.batches.iter().map(|batch| batch.num_rows()).sum();
                let on_device = plan::metric(&run.plan, "kernel_launches") > 0;
                let place = if on_device { "GPU" } else { "CPU" };
                println!("{:.3},{rows},{place}", run.ms);
            }
            Err(error) => println!("{:?}", error.to_string()),
        }
    }
    Ok(())
}
