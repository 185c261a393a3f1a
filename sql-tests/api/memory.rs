//! Queries finish under any limit on device or host memory that stock DataFusion finishes under.

use std::sync::Arc;
use std::time::Duration;

use datafusion::datasource::MemTable;
use datafusion::execution::disk_manager::{DiskManagerBuilder, DiskManagerMode};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::col;
use datafusion_cuda::CudaSessionExt;

use super::table;
use crate::harness::{Result, Route, Run, Session, compare, ensure_says, trials};

trials![
    groups_move_to_the_host,
    groups_that_take_a_fifth_of_the_limit_stay,
    rows_that_hardly_repeat_move_ungrouped,
    text_moves_with_its_groups,
    new_text_leaves_groups_room,
    distinct_values_and_percentiles_move_to_the_host,
    one_group_is_too_large_to_sort,
    grouping_sets_and_stacked_operators_overflow,
    a_part_that_is_too_large_is_split_again,
    a_huge_k_and_a_large_window_finish,
    few_groups_stream_through_a_small_limit,
    sorted_groups_stream_through_a_small_limit,
    groups_go_on_to_disk,
    without_a_disk_the_error_says_so,
    host_memory_is_accounted,
    pins_leave_queries_room,
    the_peak_follows_the_groups_and_the_limit,
];

const MOVED: &str = "spilled_to_host_bytes";
const ROWS: usize = 100_000;

/// Runs `sql` streamed and pinned, with `room` bytes of device memory beside the pins, and checks
/// the answer, the limit, and that `metric` was counted.
async fn within(session: &Session, room: usize, sql: &str, metric: &str) -> Result<Vec<Run>> {
    let mut runs = Vec::new();
    for route in Route::BOTH {
        session.set("cuda.memory_limit", "none")?;
        session.take(route).await?;
        let pins = session.ctx.cuda_tables().await?;
        let limit = (pins.iter().map(|pin| pin.bytes).sum::<usize>() + room).div_ceil(1024);
        session.set("cuda.memory_limit", format!("{limit}K"))?;
        let watch = async {
            loop {
                assert!(session.ctx.cuda_memory_used()? <= limit * 1024);
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        };
        let run = tokio::select! {
            run = session.same(sql) => run?,
            error = watch => return error,
        };
        run.ensure_on_device(route)?;
        run.ensure_counted(&[metric])?;
        runs.push(run);
    }
    Ok(runs)
}

async fn spills(statements: &[&str], queries: &[&str]) -> Result {
    let session = Session::with(statements).await?;
    for sql in queries {
        within(&session, 1 << 20, sql, MOVED).await?;
    }
    session.take(Route::Streamed).await?;
    session.ensure_memory_returns().await
}

async fn groups_move_to_the_host() -> Result {
    let queries = [
        "SELECT k, count(*), sum(v), avg(v / 7.0), var_pop(v), first_value(v ORDER BY v) FROM t GROUP BY k",
        "SELECT k, max(v) FROM t GROUP BY k HAVING max(v) % 9 = 0",
    ];
    spills(&[&table(ROWS, 70_001)], &queries).await
}

async fn rows_that_hardly_repeat_move_ungrouped() -> Result {
    const UNGROUPED: &str = "strategy_ungrouped";
    let session = Session::with(&[&table(ROWS, 70_001)]).await?;
    for sql in [
        "SELECT k, count(*), sum(v / 4.0), last_value(v ORDER BY v) FROM t WHERE v % 11 <> 0 GROUP BY k",
        "SELECT k, v, min('a text of over twelve bytes ' || v) FROM t GROUP BY GROUPING SETS (k, v)",
    ] {
        within(&session, 1 << 20, sql, UNGROUPED).await?;
    }
    let runs_of_keys = "CREATE TABLE t AS SELECT value / 4 * 7919 AS k FROM range(300000)";
    let session = Session::with(&[runs_of_keys]).await?;
    for run in within(
        &session,
        1 << 20,
        "SELECT k, count(*) FROM t GROUP BY k",
        MOVED,
    )
    .await?
    {
        assert_eq!(run.metric(UNGROUPED), 0);
    }
    Ok(())
}

async fn text_moves_with_its_groups() -> Result {
    let text = "CREATE TABLE t AS SELECT repeat('é', value % 9) || (value % 30011) AS k, \
        NULLIF(repeat('x', value % 40), 'xx') AS s, 'one of seven long names ' || (value % 7) AS name \
        FROM range(50000)";
    let queries = ["SELECT k, name, min(s), max(s), count(DISTINCT s) FROM t GROUP BY k, name"];
    spills(&[text], &queries).await
}

/// At some of these limits, the text that is made for a morsel all but fills the memory.
async fn new_text_leaves_groups_room() -> Result {
    let text = "CREATE TABLE t AS SELECT repeat('word ', value % 9) || value AS s, value AS v FROM range(5000)";
    let sql =
        "SELECT strpos(upper(s) || '-' || s, '7'), count(DISTINCT v), min(v) FROM t GROUP BY 1";
    let session = Session::with(&[text]).await?;
    for limit in (300..1000).step_by(25) {
        session.set("cuda.memory_limit", format!("{limit}K"))?;
        session.same_by(Route::Streamed, sql).await?;
    }
    Ok(())
}

async fn distinct_values_and_percentiles_move_to_the_host() -> Result {
    let queries = [
        "SELECT count(DISTINCT k), sum(DISTINCT v), count(*) FROM t",
        "SELECT k % 500, median(v), median(DISTINCT v % 1000), count(DISTINCT v) FROM t GROUP BY 1",
    ];
    spills(&[&table(ROWS, 70_001)], &queries).await
}

async fn one_group_is_too_large_to_sort() -> Result {
    let table = "CREATE TABLE t AS SELECT value * 48271 % 1000003 - 500000 AS v, \
        CASE WHEN value % 50 > 0 THEN 'the one key of most rows' ELSE 'key ' || value END AS k \
        FROM range(100001)";
    let queries = [
        "SELECT median(v), median(CAST(v AS DECIMAL(30, 2)) * 1000000000000000) FROM t WHERE v <> -500000",
        "SELECT k, percentile_cont(v / 3.0, 0.999), percentile_cont(v / 3.0, 0), median(v / 3.0) FROM t GROUP BY k",
    ];
    spills(&[table], &queries).await
}

async fn grouping_sets_and_stacked_operators_overflow() -> Result {
    let queries = [
        "SELECT k, v % 2, sum(v) FROM t GROUP BY ROLLUP (k, v % 2)",
        "SELECT k AS key, sum(v) AS s FROM t GROUP BY k ORDER BY s DESC, key LIMIT 5",
        "SELECT count(*), max(n) FROM (SELECT s, count(*) AS n FROM (SELECT sum(v) AS s FROM t GROUP BY k) GROUP BY s)",
        "SELECT count(*) FROM (SELECT k, sum(v) AS s FROM t GROUP BY k) a JOIN (SELECT k, min(v) AS m FROM t GROUP BY k) b USING (k) WHERE s > m",
    ];
    spills(&[&table(ROWS / 2, 40_009)], &queries).await
}

/// Each of the first parts has more than the limit.
async fn a_part_that_is_too_large_is_split_again() -> Result {
    const BYTES: usize = 2500 * 30_000;
    let table = "CREATE TABLE t AS SELECT repeat('-', 30000) || value AS k FROM range(2500)";
    let session = Session::with(&[table, "SET cuda.memory_limit = '300K'"]).await?;
    let sql = "SELECT count(*), sum(n), max(substr(k, 30001)) FROM (SELECT k, count(*) AS n FROM t GROUP BY k)";
    let run = session.run(sql).await?;
    assert_eq!(run.rows(), ["2500 2500 999"]);
    assert!(run.metric(MOVED) > BYTES * 3 / 2, "{run}");
    Ok(())
}

async fn a_huge_k_and_a_large_window_finish() -> Result {
    let session = Session::with(&[&table(ROWS, 20_011)]).await?;
    for sql in [
        "SELECT k, v + 1 FROM t WHERE v % 9 > 0 ORDER BY k DESC, v LIMIT 80000",
        "SELECT k, v, row_number() OVER (PARTITION BY k ORDER BY v DESC) AS n FROM t QUALIFY n <= 3",
        "SELECT k, v, rank() OVER (PARTITION BY k ORDER BY v % 3) AS n FROM t QUALIFY n <= 3",
    ] {
        within(&session, 1 << 20, sql, "strategy_host_sort").await?;
    }
    Ok(())
}

async fn groups_that_take_a_fifth_of_the_limit_stay() -> Result {
    let session = Session::new("strict")?;
    session.set_partitions(2)?;
    session.run(&table(ROWS, ROWS + 3)).await?;
    // A group has a key and three sums of four words, and a count.
    session.set("cuda.memory_limit", format!("{}K", 5 * ROWS * 112 / 1024))?;
    let sql = "SELECT k, sum(v / 2.0), sum(v / 4.0), sum(v / 8.0) FROM t GROUP BY k";
    let run = session.same_by(Route::Streamed, sql).await?;
    assert_eq!(run.metric(MOVED), 0, "{run}");
    Ok(())
}

async fn few_groups_stream_through_a_small_limit() -> Result {
    let session = Session::with(&[&table(400_000, 5)]).await?;
    // One batch, several times the limit.
    let batches = session.run("SELECT * FROM t").await?.batches;
    let all = datafusion::arrow::compute::concat_batches(&batches[0].schema(), &batches)?;
    session.register_batches("t", vec![vec![all]])?;
    for sql in [
        "SELECT k, sum(v) FROM t GROUP BY k",
        "SELECT v FROM t ORDER BY v LIMIT 9",
    ] {
        for run in within(&session, 2 << 20, sql, "kernel_launches").await? {
            assert_eq!(
                run.metric(MOVED) + run.metric("strategy_host_sort"),
                0,
                "{run}"
            );
        }
    }
    Ok(())
}

async fn sorted_groups_stream_through_a_small_limit() -> Result {
    let session = Session::with(&["SET cuda.memory_limit = '1M'"]).await?;
    session.set_partitions(1)?;
    let batches = session
        .run("SELECT value / 2 AS k FROM range(60000)")
        .await?
        .batches;
    let order = vec![vec![col("k").sort(true, false)]];
    session.register(
        "t",
        MemTable::try_new(batches[0].schema(), vec![batches])?.with_sort_order(order),
    )?;
    let run = session
        .same("SELECT k, count(*), avg(k) FROM t GROUP BY k")
        .await?;
    run.ensure_counted(&["strategy_reduce_by_key"])
}

fn with_host_limit(bytes: usize, disks: DiskManagerMode) -> Result<Session> {
    let runtime = RuntimeEnvBuilder::new()
        .with_memory_limit(bytes, 1.0)
        .with_disk_manager_builder(DiskManagerBuilder::default().with_mode(disks));
    Session::on(runtime.build_arc()?, "strict")
}

/// A session that has `t`, and a host that holds less than its groups.
async fn with_small_host(disks: DiskManagerMode) -> Result<(Session, Session)> {
    let (session, unlimited) = (with_host_limit(600 << 10, disks)?, Session::new("off")?);
    unlimited.run(&table(ROWS, 70_001)).await?;
    session
        .ctx
        .register_table("t", unlimited.ctx.table_provider("t").await?)?;
    session.set("cuda.memory_limit", "1M")?;
    Ok((session, unlimited))
}

async fn groups_go_on_to_disk() -> Result {
    let (session, unlimited) = with_small_host(DiskManagerMode::OsTmpDirectory).await?;
    for sql in [
        "SELECT 'a key that is not inline ' || k, sum(v), count(DISTINCT v % 2) FROM t GROUP BY 1",
        "SELECT median(v) FROM t",
    ] {
        let run = session.run(sql).await?;
        compare::with_stock(&unlimited.stock_state(), &run).await?;
        run.ensure_counted(&["spilled_bytes"])?;
    }
    session.ensure_memory_returns().await?;
    assert_eq!(session.ctx.runtime_env().disk_manager.used_disk_space(), 0);
    Ok(())
}

async fn without_a_disk_the_error_says_so() -> Result {
    let (session, _) = with_small_host(DiskManagerMode::Disabled).await?;
    let error = session.error("SELECT k, sum(v) FROM t GROUP BY k").await?;
    ensure_says(
        &error,
        &["spilling rows from the GPU", "DiskManager is disabled"],
    )?;
    session.ensure_memory_returns().await
}

async fn host_memory_is_accounted() -> Result {
    for (limit, staging) in [
        (1 << 30, 64 << 20),
        (10 << 20, 1 << 20),
        (600 << 10, 64 << 10),
    ] {
        let session = with_host_limit(limit, DiskManagerMode::Disabled)?;
        session.set_partitions(1)?;
        let pool = Arc::clone(&session.ctx.runtime_env().memory_pool);
        let endless = "SELECT value % 3, count(*) FROM range(9000000000000000000) GROUP BY 1";
        let watch = async {
            while pool.reserved() <= staging {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            assert!(
                pool.reserved() <= limit / 2,
                "{} of {limit}",
                pool.reserved()
            );
        };
        tokio::select! {
            ended = session.run(endless) => return Err(format!("it ended: {:?}", ended.err()).into()),
            () = watch => {}
        }
        session.ensure_memory_returns().await?;
    }
    Ok(())
}

async fn pins_leave_queries_room() -> Result {
    let session = Session::with(&[&table(500_000, 5), "SET cuda.memory_limit = '4M'"]).await?;
    let error = session.error("SELECT * FROM cuda_pin('t')").await?;
    ensure_says(
        &error,
        &["was not pinned", "1048576 bytes must stay free", "4194304"],
    )?;
    session.same_by(Route::Streamed, super::SUMS).await?;

    session.set("cuda.memory_limit", "64M")?;
    session.same_by(Route::Pinned, super::SUMS).await?;
    session.set("cuda.memory_limit", "1M")?;
    session.set("cuda.mode", "auto")?;
    assert!(!session.same(super::SUMS).await?.used_device());
    Ok(())
}

async fn the_peak_follows_the_groups_and_the_limit() -> Result {
    let session = Session::with(&[&table(ROWS, ROWS)]).await?;
    session.set_partitions(4)?;
    session.take(Route::Streamed).await?;
    let sql = "SELECT k, sum(v) FROM t GROUP BY k";
    let peak = session.run(sql).await?.metric("peak_device_bytes");
    assert!(peak >= 16 * ROWS, "{peak}");
    session.set("cuda.memory_limit", "1500K")?;
    let limited = session.run(sql).await?.metric("peak_device_bytes");
    assert!((1..=1500 << 10).contains(&limited), "{limited}");
    let report = session.run(&format!("EXPLAIN ANALYZE {sql}")).await?;
    ensure_says(&report.rows().concat(), &["peak_device_bytes="])
}
