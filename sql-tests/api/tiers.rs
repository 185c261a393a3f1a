//! Scans that are larger than the card, and the cache's tier on the host. Each test runs in a child.

use std::path::Path;
use std::sync::Arc;

use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion_cuda::CudaSessionExt;
use tempfile::TempDir;

use super::child::in_children;
use super::scans::in_groups_of;
use crate::harness::parquet::settle;
use crate::harness::{Result, Route, Run, Session};

in_children![
    the_host_holds_nothing_while_all_fits,
    a_scan_past_the_limit_is_cached_when_it_repeats,
    a_cycle_past_the_cache_is_decoded_once,
    text_from_the_host_is_not_counted_again,
    without_the_host_a_part_stays_on_the_card,
    the_host_keeps_to_its_limits,
    a_rewritten_file_leaves_both_tiers,
    parts_are_packed_to_the_bit,
    large_text_files_and_tables_in_memory_go_in_parts,
];

const GROUPS: usize = 30;
/// It reads a column of each encoding, with nulls and without.
const ALL: &str = "SELECT k, sum(v), max(f), count(n), sum(n), min(code), max(code), min(text), max(text), count(text) \
    FROM t GROUP BY k";

async fn write(session: &Session, path: &Path, factor: usize) -> Result {
    let rows = format!(
        "SELECT value % 7 AS k, value * {factor} AS v, value * 0.25 AS f, nullif(value % 300, 5) AS n, \
         'a text that is not inline ' || nullif(value % 13, 2) AS code, \
         repeat('é', CAST(value % 9 AS INT)) || nullif(value, 77) AS text FROM range({})",
        2000 * GROUPS
    );
    session
        .write_parquet(&rows, path, in_groups_of(2000))
        .await?;
    settle().await;
    session.register_parquet("t", path).await
}

async fn with_table(session: Session, memory_limit: &str) -> Result<(Session, TempDir)> {
    let folder = TempDir::new()?;
    session.take(Route::Cached).await?;
    session.set("cuda.memory_limit", memory_limit)?;
    session.set_partitions(2)?;
    write(&session, &folder.path().join("t.parquet"), 3).await?;
    Ok((session, folder))
}

async fn bytes_in(session: &Session, tier: &str) -> Result<usize> {
    let all = session.ctx.cuda_cache().await?.into_iter();
    Ok(all
        .filter(|column| column.tier == tier)
        .map(|column| column.bytes)
        .sum())
}

async fn decoded(session: &Session, sql: &str) -> Result<usize> {
    Ok(session.same(sql).await?.metric("row_groups_decoded"))
}

async fn the_host_holds_nothing_while_all_fits() -> Result {
    let (session, _folder) = with_table(Session::new("strict")?, "none").await?;
    assert_eq!(
        [decoded(&session, ALL).await?, decoded(&session, ALL).await?],
        [GROUPS, 0]
    );
    assert_eq!(bytes_in(&session, "host").await?, 0);
    Ok(())
}

async fn a_scan_past_the_limit_is_cached_when_it_repeats() -> Result {
    let (session, _folder) = with_table(Session::new("strict")?, "6M").await?;
    session.set("cuda.cache_limit", "1M")?;
    assert_eq!(decoded(&session, ALL).await?, GROUPS);
    assert_eq!(session.ctx.cuda_cache().await?, []);
    assert_eq!(decoded(&session, ALL).await?, GROUPS);
    // The second has few columns, and so is made resident from the parts of the first.
    for sql in [ALL, "SELECT code, sum(n), max(f) FROM t GROUP BY code", ALL] {
        let run = session.same(sql).await?;
        run.ensure_counted(&["columns_from_host"])?;
        assert_eq!(run.metric("row_groups_decoded"), 0, "{run}");
    }
    assert!(bytes_in(&session, "device").await? <= 1 << 20);
    assert!(session.ctx.cuda_clear_cache().await? > 1 << 20);
    assert_eq!(session.ctx.cuda_cache().await?, []);
    session.ensure_memory_returns().await
}

async fn a_cycle_past_the_cache_is_decoded_once() -> Result {
    let (session, _folder) = with_table(Session::new("strict")?, "none").await?;
    // It holds the first column.
    session.set("cuda.cache_limit", "480K")?;
    for expected in [GROUPS, 0, 0] {
        for column in ["f", "text", "code", "v", "n"] {
            let sql = format!("SELECT count(DISTINCT {column}) FROM t");
            assert_eq!(decoded(&session, &sql).await?, expected, "{sql}");
        }
    }
    let run = session.same("SELECT count(DISTINCT text) FROM t").await?;
    assert!(run.metric("bytes_from_locked_memory") > 500_000, "{run}");
    Ok(())
}

/// Its distinct values were too many for a dictionary when it was first read.
async fn text_from_the_host_is_not_counted_again() -> Result {
    let (session, _folder) = with_table(Session::new("strict")?, "none").await?;
    session.set("cuda.cache_limit", "480K")?;
    let sql = "SELECT sum(length(text)) FROM t";
    let counts =
        |run: &Run| run.metric("strategy_global_table") + run.metric("strategy_shared_table");
    let (first, again) = (session.same(sql).await?, session.same(sql).await?);
    again.ensure_counted(&["columns_from_host"])?;
    assert!(
        counts(&first) > 0 && counts(&again) == 0,
        "{first}\n{again}"
    );
    Ok(())
}

async fn without_the_host_a_part_stays_on_the_card() -> Result {
    let (session, _folder) = with_table(Session::new("strict")?, "8M").await?;
    session.set("cuda.host_cache_limit", "0")?;
    session.same(ALL).await?;
    session.same(ALL).await?;
    session
        .same(ALL)
        .await?
        .ensure_counted(&["columns_cached"])?;
    assert_eq!(bytes_in(&session, "host").await?, 0);
    Ok(())
}

async fn the_host_keeps_to_its_limits() -> Result {
    let runtime = RuntimeEnvBuilder::new()
        .with_memory_limit(8 << 20, 1.)
        .build_arc()?;
    let (session, _folder) = with_table(Session::on(Arc::clone(&runtime), "strict")?, "6M").await?;
    session.same(ALL).await?;
    // The first is an eighth of DataFusion's pool.
    for (limit, most) in [("25%", 1 << 20), ("300K", 300 << 10)] {
        session.set("cuda.host_cache_limit", limit)?;
        session.same(ALL).await?;
        let bytes = bytes_in(&session, "host").await?;
        assert!(most / 2 < bytes && bytes <= most, "{bytes}");
        assert!(runtime.memory_pool.reserved() + GROUPS >= bytes);
    }
    session.ctx.cuda_clear_cache().await?;
    assert_eq!(runtime.memory_pool.reserved(), 0);
    Ok(())
}

async fn a_rewritten_file_leaves_both_tiers() -> Result {
    let (session, folder) = with_table(Session::new("strict")?, "6M").await?;
    session.same(ALL).await?;
    session.same(ALL).await?;
    let before = bytes_in(&session, "host").await?;
    write(&session, &folder.path().join("t.parquet"), 5).await?;
    for expected in [GROUPS, 0] {
        assert_eq!(decoded(&session, ALL).await?, expected);
    }
    assert!(bytes_in(&session, "host").await? < before * 3 / 2);
    Ok(())
}

async fn parts_are_packed_to_the_bit() -> Result {
    let (session, _folder) = with_table(Session::new("strict")?, "6M").await?;
    for _ in 0..3 {
        session.same(ALL).await?;
    }
    let all = session.ctx.cuda_cache().await?;
    // A part of `v` spans 24,000 at most, and `n` has nulls.
    for (name, bits) in [("k", 3), ("v", 15), ("n", 9 + 1)] {
        for tier in ["device", "host"] {
            let column = all
                .iter()
                .find(|it| it.column == name && it.tier == tier)
                .ok_or(tier)?;
            assert!(8 * column.bytes / column.rows <= bits, "{column:?}");
        }
    }
    Ok(())
}

async fn large_text_files_and_tables_in_memory_go_in_parts() -> Result {
    let rows = "SELECT value % 7 AS k, value * 3 AS v, value % 300 AS n, value % 11 AS m";
    let session = Session::with(&[&format!(
        "CREATE TABLE in_memory AS {rows} FROM range(80000)"
    )])
    .await?;
    let folder = TempDir::new()?;
    let path = folder.path().display();
    for file in 0..20 {
        let range = format!("range({}, {})", file * 4000, (file + 1) * 4000);
        session
            .run(&format!(
                "COPY ({rows} FROM {range}) TO '{path}/{file}.csv'"
            ))
            .await?;
    }
    settle().await;
    session
        .run(&format!(
            "CREATE EXTERNAL TABLE in_files STORED AS CSV LOCATION '{path}/'"
        ))
        .await?;
    session.take(Route::Cached).await?;
    session.set("cuda.memory_limit", "4M")?;
    session.set_partitions(2)?;
    for table in ["in_memory", "in_files"] {
        let (sql, mut sent) = (
            format!("SELECT k, sum(v), max(n), min(m) FROM {table} GROUP BY k"),
            Vec::new(),
        );
        for _ in 0..3 {
            sent.push(session.same(&sql).await?.metric("bytes_to_device"));
        }
        assert!(sent[2] < sent[0] / 10, "{table}: {sent:?}");
    }
    Ok(())
}
