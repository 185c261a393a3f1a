//! Times statements when another program asks, so that the two can take turns.

use std::io::{BufRead, stdin};

use datafusion::common::{Result, exec_datafusion_err};
use datafusion::prelude::SessionContext;

use crate::Options;
use crate::timing::Run;

/// Each statement on standard input ends in a NUL, and its milliseconds are a line of standard output.
pub async fn serve(options: &Options) -> Result<()> {
    let stock = SessionContext::new_with_config(options.config());
    options.register_tpch_files(&stock).await?;
    let ctx = options.with_plugin(&stock).await?;
    for text in stdin().lock().split(0) {
        let sql = String::from_utf8(text?).map_err(|error| exec_datafusion_err!("{error}"))?;
        println!("{}", Run::new(&ctx, &sql).await?.ms);
    }
    Ok(())
}
