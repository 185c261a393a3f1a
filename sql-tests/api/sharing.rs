//! Queries, and processes, that share a card.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use datafusion::physical_plan::collect;
use futures::StreamExt;
use tokio::runtime::Builder;
use tokio::task::spawn_blocking;

use super::child::run_child;
use super::{SMALL_SUMS, table};
use crate::harness::machine::cache_entries;
use crate::harness::{Result, Route, Session, ensure, ensure_says, trials};
use crate::plan::metric;

trials![
    operators_take_turns_on_one_thread,
    a_result_that_nobody_reads_blocks_nobody,
    a_cancelled_query_returns_at_once,
    processes_share_a_card_and_a_cache,
];

const JOINED: &str = "SELECT count(*), sum(s - m + n) FROM (SELECT k, sum(v) AS s FROM t GROUP BY k) a \
    JOIN (SELECT k, min(v) AS m FROM t GROUP BY k) b USING (k) \
    JOIN (SELECT k, count(DISTINCT v) AS n FROM t GROUP BY k) c USING (k)";

async fn on_one_thread(test: impl Future<Output = Result> + Send + 'static) -> Result {
    spawn_blocking(move || {
        Builder::new_current_thread()
            .enable_all()
            .build()?
            .block_on(test)
    })
    .await?
}

async fn operators_take_turns_on_one_thread() -> Result {
    let session = Session::with(&[&table(20_000, 10_007), "SET cuda.memory_limit = '1M'"]).await?;
    let expected = session.run_stock(JOINED).await?.rows();
    on_one_thread(async move {
        for run in futures::future::try_join_all([JOINED; 3].map(|sql| session.run(sql))).await? {
            assert_eq!(run.rows(), expected);
            run.ensure_counted(&["spilled_to_host_bytes"])?;
        }
        session.ensure_memory_returns().await
    })
    .await
}

async fn a_result_that_nobody_reads_blocks_nobody() -> Result {
    let session = Session::with(&[&table(140_000, 140_009)]).await?;
    session.take(Route::Pinned).await?;
    session.set("cuda.memory_limit", "16M")?;
    let (sql, mut unread) = ("SELECT k, sum(v) FROM t GROUP BY k", Vec::new());
    for _ in 0..8 {
        let plan = session.ctx.sql(sql).await?.create_physical_plan().await?;
        let mut rows = plan.execute(0, session.ctx.task_ctx())?;
        rows.next().await.ok_or("no rows")??;
        unread.push((plan, rows));
    }
    session.same_by(Route::Pinned, sql).await?;
    drop(unread);
    session.take(Route::Streamed).await?;
    session.ensure_memory_returns().await
}

/// While it compiles, while it aggregates, and while it spills.
async fn a_cancelled_query_returns_at_once() -> Result {
    let session = Session::with(&["SET cuda.memory_limit = '8M'"]).await?;
    // The emulator's kernels compete for the cores.
    let patience = Duration::from_millis(if session.is_emulated().await? {
        5000
    } else {
        100
    });
    let sql = "SELECT value * value % 1000000007, bit_or(value % 13 + 1) FROM range(9000000000000000000) GROUP BY 1";
    on_one_thread(async move {
        for awaited in [None, Some("kernel_launches"), Some("spilled_to_host_bytes")] {
            let plan = session.ctx.sql(sql).await?.create_physical_plan().await?;
            let query = tokio::spawn(collect(plan.clone(), session.ctx.task_ctx()));
            tokio::time::sleep(Duration::from_millis(30)).await;
            while awaited.is_some_and(|name| metric(&plan, name) == 0) && !query.is_finished() {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
            let start = Instant::now();
            query.abort();
            assert!(query.await.is_err_and(|error| error.is_cancelled()));
            drop(plan);
            let took = start.elapsed();
            println!("cancelled after {awaited:?} in {took:?}");
            ensure!(took < patience, "a cancellation took {took:?}");
            session.ensure_memory_returns().await?;
        }
        Ok(())
    })
    .await
}

/// The log of a process that runs queries with its kernels cached in `folder`.
fn with_cache(folder: &Path) -> Result<String> {
    let (lines, log) = run_child(&["probe"], &[("DATAFUSION_CUDA_CACHE", folder.as_os_str())])?;
    ensure_says(&lines[2], &SMALL_SUMS).map(|()| log)
}

async fn processes_share_a_card_and_a_cache() -> Result {
    let folder = tempfile::tempdir()?;
    let start = |folder: &Path| {
        let folder = folder.to_owned();
        spawn_blocking(move || with_cache(&folder))
    };
    let cache = folder.path().join("missing/cache");
    for process in [start(&cache), start(&cache)] {
        assert_eq!(process.await??, "");
    }
    let mut entries = cache_entries(&cache, true)?;
    let is_whole = |entry: &PathBuf| entry.metadata().is_ok_and(|file| file.len() > 100);
    entries.retain(is_whole);
    for entry in &entries {
        fs::write(entry, "damaged")?;
    }
    assert_eq!(start(&cache).await??, "");
    assert!(entries.iter().any(is_whole));

    fs::set_permissions(&cache, fs::Permissions::from_mode(0o777))?;
    let [open, unwritable] = [start(&cache), start(&entries[0].join("below a file"))];
    ensure_says(
        &open.await??,
        &["kernels are not cached", "other users can write"],
    )?;
    ensure_says(&unwritable.await??, &["kernels are not cached"])
}
