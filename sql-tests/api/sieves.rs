//! What filters and joins spare a scan that is too large for the card. Each test runs in a child.

use datafusion::parquet::file::properties::EnabledStatistics;
use tempfile::TempDir;

use super::child::in_children;
use super::scans::in_groups_of;
use crate::harness::parquet::settle;
use crate::harness::{Result, Route, Session};

in_children![
    ranges_skip_cached_parts,
    keys_reach_earlier_builds_and_aggregates,
    keys_leave_the_rows_that_count,
    a_small_stream_builds_in_place_of_a_large_scan,
];

const ROWS: usize = 100_000;

/// `big` is a file with no statistics, and too large for the card. `mid` and `few` are in memory.
async fn tables() -> Result<(Session, TempDir)> {
    let session = Session::with(&[
        "CREATE TABLE mid AS SELECT value AS k, nullif(value % 20, 7) AS kind, 'the name of ' || value AS name FROM range(3000)",
        "CREATE TABLE few AS SELECT nullif(value, 2) AS kind, value * 100 + 41000 AS id, 'the name of ' || value AS name FROM range(4)",
    ])
    .await?;
    let folder = TempDir::new()?;
    let path = folder.path().join("big.parquet");
    let rows = format!(
        "SELECT value AS id, nullif(value * 7919 % 3100, 11) AS k, value * 0.5 AS x FROM range({ROWS})"
    );
    let properties = in_groups_of(4000).set_statistics_enabled(EnabledStatistics::None);
    session.write_parquet(&rows, &path, properties).await?;
    settle().await;
    session.register_parquet("big", &path).await?;
    session.take(Route::Cached).await?;
    session.set("cuda.memory_limit", "3M")?;
    session.set("datafusion.optimizer.join_reordering", false)?;
    session.set_partitions(2)?;
    Ok((session, folder))
}

async fn ranges_skip_cached_parts() -> Result {
    let (session, _folder) = tables().await?;
    for _ in 0..2 {
        let run = session
            .same("SELECT sum(id), sum(k), sum(x) FROM big")
            .await?;
        assert_eq!(run.metric("parts_skipped"), 0, "{run}");
    }
    for (rows, skipped) in [
        ("big WHERE id >= 7999 AND id <= 8000", 23),
        ("big WHERE id = 4000", 24),
        ("big WHERE id < 9 OR id > 99990", 0),
        ("big WHERE k > 3100 AND id >= 0", 25),
        ("few JOIN big USING (id)", 24),
        ("few RIGHT JOIN big USING (id)", 0),
    ] {
        let run = session
            .same(&format!("SELECT sum(big.id), sum(k), sum(x) FROM {rows}"))
            .await?;
        assert_eq!(run.metric("parts_skipped"), skipped, "{run}");
    }
    Ok(())
}

async fn keys_reach_earlier_builds_and_aggregates() -> Result {
    let (session, _folder) = tables().await?;
    let joined = "(SELECT kind, mid.name, x, id FROM mid JOIN big USING (k)) j";
    let grouped =
        "(SELECT k, sum(x) AS x, max(id) AS id FROM big GROUP BY k HAVING count(*) > 1) j";
    for (rows, least) in [
        (format!("few JOIN {joined} USING (kind)"), 2000),
        (format!("few JOIN {joined} USING (name)"), 2900),
        (format!("few JOIN {joined} USING (kind, name)"), 2900),
        (format!("few JOIN {grouped} ON kind = k"), ROWS - 1000),
    ] {
        // The scan is decoded, then cached, and then read from the cache.
        for _ in 0..3 {
            let run = session
                .same(&format!("SELECT count(*), sum(x), sum(j.id) FROM {rows}"))
                .await?;
            assert!(run.metric("rows_without_join_key") > least, "{run}");
        }
    }
    session.ctx.deregister_table("few")?;
    session.ensure_memory_returns().await
}

async fn keys_leave_the_rows_that_count() -> Result {
    let (session, _folder) = tables().await?;
    let inner = [
        "mid LEFT JOIN big ON mid.k = big.k AND id % 9 = 0",
        "mid RIGHT JOIN big ON mid.k = big.k",
        "mid FULL JOIN big ON mid.k = big.k",
    ];
    for inner in inner {
        for outer in ["JOIN", "LEFT JOIN", "RIGHT JOIN"] {
            for equals in ["=", "IS NOT DISTINCT FROM"] {
                let rows = format!(
                    "few {outer} (SELECT kind, x, id FROM {inner}) j ON (few.kind {equals} j.kind)"
                );
                session
                    .same(&format!(
                        "SELECT count(*), count(few.id), sum(x), sum(j.id) FROM {rows}"
                    ))
                    .await?;
            }
        }
    }
    for rows in [
        "SELECT k, sum(x) AS x, max(id) AS id FROM big GROUP BY ROLLUP (k)",
        "SELECT k + 1 AS k, sum(x) AS x, max(id) AS id FROM big GROUP BY big.k",
        "SELECT k, sum(x) AS x, max(id) AS id FROM (SELECT * FROM big ORDER BY x LIMIT 5000) GROUP BY k",
    ] {
        let run = session
            .same(&format!(
                "SELECT kind, x, j.id FROM few JOIN ({rows}) j ON kind = k"
            ))
            .await?;
        assert_eq!(run.metric("rows_without_join_key"), 0, "{run}");
    }
    Ok(())
}

async fn a_small_stream_builds_in_place_of_a_large_scan() -> Result {
    let (session, _folder) = tables().await?;
    let small = "SELECT id, name FROM mid JOIN big USING (k) WHERE kind = 3 AND x > 49000 AND id + kind > 0";
    let run = session
        .same(&format!(
            "SELECT k, x, name FROM big JOIN ({small}) s USING (id)"
        ))
        .await?;
    assert_eq!(
        [
            run.count("CudaJoinExec"),
            run.metric("spilled_to_host_bytes")
        ],
        [2, 0],
        "{run}"
    );
    Ok(())
}
