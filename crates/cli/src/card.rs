//! Starts the card as soon as there is reason to expect work for it. A query that finds it unstarted starts it too.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use datafusion::common::{Result, TableReference};
use datafusion::datasource::listing::ListingTable;
use datafusion::prelude::SessionContext;
use datafusion_cuda::CudaSessionExt;
use futures::TryStreamExt;

/// Queries on a table of so many bytes are likely to gain by the card.
const LARGE_BYTES: u64 = 32 << 20;

/// Whether the next large table that is declared is to start the card.
#[derive(Default)]
pub struct AwaitsTable(pub AtomicBool);

pub async fn note_table(ctx: &SessionContext, name: TableReference) -> Result<()> {
    let awaits = ctx.copied_config().get_extension::<AwaitsTable>();
    if let Some(awaits) = awaits.filter(|awaits| awaits.0.load(Relaxed))
        // A table that cannot be listed fails when it is read.
        && is_large(ctx, name).await.unwrap_or(false)
    {
        awaits.0.store(false, Relaxed);
        ctx.start_cuda()?;
    }
    Ok(())
}

async fn is_large(ctx: &SessionContext, name: TableReference) -> Result<bool> {
    let (provider, state, mut bytes) = (ctx.table_provider(name).await?, ctx.state(), 0);
    let Some(table) = provider.downcast_ref::<ListingTable>() else {
        return Ok(false);
    };
    for path in table.table_paths() {
        let (store, extension) = (
            state.runtime_env().object_store(path)?,
            &table.options().file_extension,
        );
        let mut files = path.list_all_files(&state, &*store, extension).await?;
        while let Some(file) = files.try_next().await? {
            bytes += file.size;
            if bytes >= LARGE_BYTES {
                return Ok(true);
            }
        }
    }
    Ok(false)
}
