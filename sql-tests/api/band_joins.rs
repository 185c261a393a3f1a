//! Joins with no keys, whose conditions compare the two sides by order.

use crate::harness::{Result, Route, Run, Session, trials};

trials![
    auto_counts_the_pairs,
    every_type_of_join,
    every_kind_of_value,
    empty_sides,
    work_follows_the_matches,
    pairs_outlast_a_turn,
];

const BAND: &[&str] = &["strategy_band_join"];

fn ensure_banded(run: &Run) -> Result {
    assert_eq!(run.metric("strategy_host_join"), 0, "{run}");
    run.ensure_counted(BAND)
}

/// Points, and intervals that overlap, are empty or have a null end.
async fn session(points: usize, intervals: usize) -> Result<Session> {
    Session::with(&[
        &format!("CREATE TABLE p AS SELECT value AS id, nullif(value * 37 % 101, 9) - 50 AS x FROM range({points})"),
        &format!(
            "CREATE TABLE b AS SELECT value AS id, nullif(value * 13 % 90, 26) - 45 AS lo, \
             value * 13 % 90 - 47 + nullif(value % 11, 4) AS hi FROM range({intervals})"
        ),
    ])
    .await
}

async fn every_type_of_join() -> Result {
    // The smaller side builds.
    for (points, intervals) in [(200, 30), (20, 150)] {
        let session = session(points, intervals).await?;
        let band = "x >= lo AND hi > x";
        let outer = ["", "LEFT", "RIGHT", "FULL"]
            .map(|kind| format!("SELECT p.id, b.id FROM p {kind} JOIN b ON {band}"));
        let others = [
            format!("SELECT id FROM p WHERE EXISTS (SELECT 1 FROM b WHERE {band})"),
            format!("SELECT id FROM b WHERE NOT EXISTS (SELECT 1 FROM p WHERE {band})"),
            format!("SELECT id FROM p WHERE id < 3 OR EXISTS (SELECT 1 FROM b WHERE {band})"),
            "SELECT p.id, b.id FROM p FULL JOIN b ON x < lo - 70".into(),
            "SELECT p.id, b.id FROM p FULL JOIN b ON x >= hi + 70".into(),
            "SELECT p.id, b.id FROM p, b WHERE x BETWEEN lo AND hi AND (p.id + b.id) % 3 = 0"
                .into(),
            "SELECT p.id, b.id FROM p, b WHERE x <= hi AND lo <= x + p.id % 4".into(),
        ];
        for sql in outer.iter().chain(&others) {
            session
                .same_both_ways(sql)
                .await?
                .iter()
                .try_for_each(ensure_banded)?;
        }
    }
    Ok(())
}

async fn every_kind_of_value() -> Result {
    let floats = "('-inf'), (-1.5), ('-0.0'), (0.0), (2.5), ('inf'), ('NaN'), (NULL)";
    let wide = "('-99999999999999999999999'), ('-9223372036854775809'), ('-9223372036854775808'), \
        (0), ('9223372036854775807'), ('9223372036854775808'), ('99999999999999999999999')";
    for (name, values) in [
        ("DOUBLE", floats),
        ("FLOAT", floats),
        ("DECIMAL(30, 0)", wide),
        (
            "BIGINT",
            "(-9223372036854775808), (-1), (0), (9223372036854775807), (NULL)",
        ),
        (
            "BIGINT UNSIGNED",
            "(0), (9223372036854775807), (9223372036854775808), (18446744073709551615), (NULL)",
        ),
        ("TINYINT", "(-128), (-1), (0), (127)"),
        ("DATE", "('1969-12-31'), ('1970-01-01'), ('2027-01-02')"),
        (
            "TIMESTAMP",
            "('1969-12-31T23:59:59'), ('2027-01-02T03:04:05'), (NULL)",
        ),
    ] {
        let table = format!("CREATE TABLE t (v {name}) AS VALUES {values}");
        let session = Session::with(&[&table]).await?;
        for condition in ["a.v <= b.v", "a.v > b.v", "a.v >= b.v"] {
            let sql = format!("SELECT a.v, b.v FROM t a FULL JOIN t b ON {condition}");
            session
                .same_both_ways(&sql)
                .await?
                .iter()
                .try_for_each(ensure_banded)?;
        }
    }
    Ok(())
}

async fn empty_sides() -> Result {
    let session = session(20, 10).await?;
    for (points, intervals) in [
        ("x > 99", "true"),
        ("true", "lo > 99"),
        ("x IS NULL", "lo IS NULL"),
    ] {
        let sql = format!(
            "SELECT x, lo FROM (SELECT * FROM p WHERE {points}) \
             FULL JOIN (SELECT lo, hi FROM b WHERE {intervals}) ON x BETWEEN lo AND hi"
        );
        session.same_both_ways(&sql).await?;
    }
    Ok(())
}

/// Stock DataFusion would test ten billion pairs.
async fn work_follows_the_matches() -> Result {
    let session = Session::with(&[
        "CREATE TABLE p AS SELECT value * 48271 % 100000 * 10 + 3 AS x FROM range(100000)",
        "CREATE TABLE b AS SELECT value * 7919 % 100000 * 10 AS lo, value * 7919 % 100000 * 10 + 15 AS hi FROM range(100000)",
    ])
    .await?;
    for tables in ["p JOIN b", "b JOIN p"] {
        let sql = format!("SELECT count(*), sum(x - lo) FROM {tables} ON x >= lo AND x < hi");
        let run = session.run(&sql).await?;
        ensure_banded(&run)?;
        assert_eq!(
            run.rows(),
            [format!("199999 {}", 3 * 100_000 + 13 * 99_999)]
        );
        assert!(run.metric("kernel_launches") < 1000, "{run}");
    }
    Ok(())
}

async fn pairs_outlast_a_turn() -> Result {
    let session = session(150, 1500).await?;
    session.set("cuda.memory_limit", "1200K")?;
    let sql = "SELECT p.id, count(b.id), sum(b.id) FROM p LEFT JOIN b ON x > lo AND (p.id + b.id) % 5 > 0 GROUP BY 1";
    ensure_banded(&session.same_by(Route::Streamed, sql).await?)?;
    session.ensure_memory_returns().await
}

async fn auto_counts_the_pairs() -> Result {
    let session = Session::with(&["CREATE TABLE a AS SELECT * FROM range(200000)"]).await?;
    session.set("cuda.mode", "auto")?;
    session.set_partitions(16)?;
    for (bands, is_on_device) in [
        ("(VALUES (1), (2)) b (value)", false),
        ("range(1000) b", true),
    ] {
        let sql = format!(
            "SELECT b.value, count(*) FROM a JOIN {bands} \
             ON a.value >= b.value * 200 AND a.value < b.value * 200 + 200 GROUP BY 1"
        );
        let placements = datafusion_cuda::CudaSessionExt::cuda_explain(&session.ctx, &sql).await?;
        assert!(
            placements.iter().all(|it| it.on_device == is_on_device),
            "{placements:?}"
        );
    }
    Ok(())
}
