//! What `auto` does while the card starts. That happens once in a process, so each test runs in a child.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Barrier};
use std::time::Duration;

use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::physical_plan::{collect, execute_stream};
use datafusion_cuda::CudaSessionExt;
use futures::StreamExt;
use tokio::task::block_in_place;

use super::child::in_children;
use super::scans::{in_groups_of, rows};
use super::{SUMS, table};
use crate::harness::store::Store;
use crate::harness::{Result, Route, Run, Session, compare};
use crate::plan::metric;

in_children![
    a_short_query_does_not_wait,
    a_long_query_waits,
    the_device_takes_over_from_a_stock_plan_with_no_row,
    a_started_card_runs_the_first_query,
    equal_sums_run_in_one_place,
];

async fn auto() -> Result<Session> {
    let session = Session::new("auto")?;
    session.run(&table(2_000_000, 10)).await?;
    Ok(session)
}

async fn a_short_query_does_not_wait() -> Result {
    let run = auto().await?.same(SUMS).await?;
    assert!(
        run.metric("strategy_stock") == 1 && !run.used_device(),
        "{run}"
    );
    Ok(())
}

async fn a_long_query_waits() -> Result {
    let session = Session::new("auto")?;
    session.set_partitions(1)?;
    let batch = session
        .run("SELECT value FROM range(8000)")
        .await?
        .batches
        .remove(0);
    session.register_batches("t", vec![vec![batch; 400_000]])?;
    let sql = "SELECT value % 7, bit_xor(value) FROM t GROUP BY 1";
    let plan = session.ctx.sql(sql).await?.create_physical_plan().await?;
    let mut batches = execute_stream(plan.clone(), session.ctx.task_ctx())?;
    while metric(&plan, "strategy_stock") + metric(&plan, "kernel_launches") == 0 {
        let _ = tokio::time::timeout(Duration::from_millis(20), batches.next()).await;
    }
    assert_eq!(metric(&plan, "strategy_stock"), 0);
    Ok(())
}

/// The stock plan's first read does not end, while its other partitions go on, and tighten its dynamic filters.
async fn the_device_takes_over_from_a_stock_plan_with_no_row() -> Result {
    let (session, folder) = (Session::new("auto")?, tempfile::tempdir()?);
    session.take(Route::Cached).await?;
    for file in 0..4 {
        let (rows, path) = (
            rows(file * 100_000..(file + 1) * 100_000),
            folder.path().join(format!("{file}.parquet")),
        );
        session
            .write_parquet(&rows, &path, in_groups_of(10_000))
            .await?;
    }
    let (stalls, end) = (Arc::new(AtomicBool::new(false)), Arc::new(Barrier::new(2)));
    let store = Store::new(false, {
        let (stalls, end) = (Arc::clone(&stalls), Arc::clone(&end));
        move |_| {
            if stalls.swap(false, SeqCst) {
                block_in_place(|| end.wait());
            }
            Ok(())
        }
    });
    session
        .ctx
        .register_object_store(ObjectStoreUrl::local_filesystem().as_ref(), store);
    session.register_parquet("t", folder.path()).await?;
    let sql = "SELECT v, id, s FROM t ORDER BY v, id LIMIT 300";
    let (state, logical) = session.ctx.sql(sql).await?.into_parts();
    let plan = state.create_physical_plan(&logical).await?;
    stalls.store(true, SeqCst);
    let batches = tokio::spawn(collect(plan.clone(), state.task_ctx()));
    while stalls.load(SeqCst) {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    session.ctx.start_cuda()?;
    let run = Run {
        logical,
        plan,
        batches: batches.await??,
    };
    block_in_place(|| end.wait());
    assert!(
        run.metric("strategy_stock") == 0 && run.used_device(),
        "{run}"
    );
    compare::with_stock(&session.stock_state(), &run).await?;
    Ok(())
}

async fn a_started_card_runs_the_first_query() -> Result {
    let session = auto().await?;
    let sums = "SELECT k, sum(v / 7.0) FROM t GROUP BY k ORDER BY k";
    let placements = session.ctx.cuda_explain(sums).await?;
    assert!(
        placements.len() == 2 && placements[1].on_device,
        "{placements:?}"
    );
    let first = session.run(sums).await?;
    assert!(
        first.metric("strategy_stock") == 0 && first.used_device(),
        "{first}"
    );
    session.set("cuda.mode", "strict")?;
    assert_eq!(first.batches, session.run(sums).await?.batches);
    Ok(())
}

async fn equal_sums_run_in_one_place() -> Result {
    let session = auto().await?;
    let sums = "SELECT k, sum(v * 0.9 - k) AS total FROM t GROUP BY k";
    let sql =
        format!("SELECT total FROM ({sums}) UNION ALL SELECT min(total * total) FROM ({sums})");
    session.ctx.start_cuda()?;
    let mut ran_on_device = false;
    while !ran_on_device {
        let run = session.run(&sql).await?;
        ran_on_device = run.used_device();
        assert!(ran_on_device != (run.metric("strategy_stock") > 0), "{run}");
    }
    Ok(())
}
