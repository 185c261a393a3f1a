//! Joins of every type whose table is past the memory limit.

use std::time::{Duration, Instant};

use datafusion::physical_plan::execute_stream;
use datafusion_cuda::CudaSessionExt;
use futures::StreamExt;

use super::joins::{of_every_type, rows_with, tables};
use crate::harness::{Result, Route, Session, trials};
use crate::plan::metric;

trials![
    a_table_past_the_memory_limit_splits,
    paused_joins_leave_others_half_the_memory,
    a_hot_key_past_the_memory_limit_finishes,
];

/// Runs a join of each type with 1.1 MB of room, and checks that `metric` was counted and `other` was not.
async fn past_the_limit(session: &Session, test: &str, metric: &str, other: &str) -> Result {
    session.set("datafusion.optimizer.join_reordering", false)?;
    for route in Route::BOTH {
        session.set("cuda.memory_limit", "none")?;
        session.take(route).await?;
        let pinned = session.ctx.cuda_memory_used()?;
        session.set("cuda.memory_limit", pinned + (1100 << 10))?;
        for sql in of_every_type(test) {
            let run = session.same(&sql).await?;
            run.ensure_counted(&[metric])?;
            assert_eq!(run.metric(other), 0, "{run}");
        }
        session.ensure_memory_returns_to(pinned).await?;
    }
    Ok(())
}

async fn a_table_past_the_memory_limit_splits() -> Result {
    let (left, right) = (
        rows_with("value * 79190000171", 15_000),
        rows_with("value * 7 % 90001 * 79190000171", 65_000),
    );
    let session = tables(&left, &right).await?;
    past_the_limit(
        &session,
        "l.k = r.k AND l.v + r.v > 9",
        "spilled_to_host_bytes",
        "strategy_host_join",
    )
    .await
}

/// Each stops amid a part of its split table. The joins that come after them may keep none, and so finish on the host.
async fn paused_joins_leave_others_half_the_memory() -> Result {
    const LIMIT: usize = 1100 << 10;
    let (left, right) = (
        rows_with("value * 79190000171", 15_000),
        rows_with("value * 7 % 20001 * 79190000171", 16_000),
    );
    let session = tables(&left, &right).await?;
    session.set("datafusion.optimizer.join_reordering", false)?;
    session.set_partitions(1)?;
    session.set("cuda.memory_limit", LIMIT)?;
    let mut paused = Vec::new();
    while paused.len() < 100 {
        let frame = session
            .ctx
            .sql("SELECT l.v, r.v FROM l JOIN r USING (k)")
            .await?;
        let plan = frame.create_physical_plan().await?;
        let mut rows = execute_stream(plan.clone(), session.ctx.task_ctx())?;
        rows.next().await.ok_or("no rows")??;
        // The turns of its other parts may still be running.
        let deadline = Instant::now() + Duration::from_secs(60);
        while session.ctx.cuda_memory_used()? > LIMIT / 2 {
            assert!(Instant::now() < deadline);
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        paused.push(rows);
        if metric(&plan, "strategy_host_join") > 0 {
            break;
        }
    }
    let mut not_kept = 0;
    for sql in of_every_type("l.k = r.k AND l.v + r.v > 9") {
        not_kept += session.same(&sql).await?.metric("strategy_host_join");
    }
    assert!(not_kept > 0);
    drop(paused);
    session.ensure_memory_returns().await
}

async fn a_hot_key_past_the_memory_limit_finishes() -> Result {
    let session = tables(
        &rows_with("value / 39000", 40_000),
        &rows_with("least(value, 1) + 1", 45_000),
    )
    .await?;
    // Each is hot on one side, so the other builds.
    past_the_limit(&session, "l.k = r.k", "join_parts", "strategy_host_join").await?;
    let sql = "SELECT count(*) FROM l WHERE k NOT IN (SELECT k FROM r)";
    session
        .same(sql)
        .await?
        .ensure_counted(&["strategy_host_join"])
}
