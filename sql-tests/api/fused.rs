//! Joins whose probes the next operator makes, the keys that they determine, and the work that a query holds twice.

use crate::harness::{Result, Route, Run, Session, ensure_says, trials};

trials![
    a_star_join_into_an_aggregate_is_one_row_program,
    each_kind_of_probe_fuses,
    repeated_keys_and_an_empty_table_join_apart,
    a_failing_row_gives_its_own_error,
    samples_order_the_probes_and_write_few_rows,
    a_selective_filter_makes_the_larger_side_build,
    unique_keys_make_a_larger_side_build,
    sparse_keys_get_a_bitmap,
    determined_keys_are_read_after_grouping,
    a_subplan_that_comes_twice_runs_once,
];

/// Enough for a sample.
const MANY_ROWS: usize = 1_100_000;

/// Each of `fact`'s keys is null in some rows, and absent from its table in others.
async fn star(rows: usize) -> Result<Session> {
    let session = Session::with(&[
        &format!(
            "CREATE TABLE fact AS SELECT value AS id, nullif(value * 7919 % 105, 3) AS a, value * 31 % 52 AS b, \
             'key ' || (value % 12) AS c, value % 1000 AS v FROM range({rows})"
        ),
        "CREATE TABLE da AS SELECT value AS a, nullif(value % 4, 1) AS kind, 'the long name of ' || value AS name, \
         named_struct('n', value) AS more, CASE WHEN value % 2 = 0 THEN -0.0 ELSE 0.0 END AS zero FROM range(100)",
        "CREATE TABLE db AS SELECT value AS b, value % 5 AS region FROM range(50)",
        "CREATE TABLE dc AS SELECT 'key ' || value AS c, value AS size FROM range(10)",
        "CREATE TABLE regions AS SELECT value AS region, 'region ' || value AS place FROM range(5)",
    ])
    .await?;
    session.set("datafusion.optimizer.join_reordering", false)?;
    session.take(Route::Pinned).await?;
    Ok(session)
}

/// The kernels that each join and aggregate has launched, from the top down.
fn launches(run: &Run) -> Vec<usize> {
    let nodes = crate::plan::nodes(&run.plan).into_iter();
    let nodes = nodes.filter(|node| ["CudaJoinExec", "CudaAggregateExec"].contains(&node.name()));
    let own = nodes.map(|node| node.metrics()?.sum_by_name("kernel_launches"));
    own.map(|sum| sum.map_or(0, |sum| sum.as_usize())).collect()
}

fn rows_of_joins(run: &Run) -> Vec<Option<usize>> {
    let nodes = crate::plan::nodes(&run.plan).into_iter();
    let joins = nodes.filter(|node| node.name() == "CudaJoinExec");
    joins.map(|join| join.metrics()?.output_rows()).collect()
}

const STAR: &str =
    "fact JOIN da USING (a) JOIN db USING (b) JOIN dc USING (c) JOIN regions USING (region)";

async fn a_star_join_into_an_aggregate_is_one_row_program() -> Result {
    let session = star(5000).await?;
    for select in [
        "kind, place, sum(v * size), min(name)",
        "count(*), max(name)",
    ] {
        let sql = format!(
            "SELECT {select} FROM {STAR} WHERE name LIKE '%1%' AND v + size > 9 GROUP BY ALL"
        );
        let run = session.same(&sql).await?;
        assert_eq!(
            (run.metric("fused_probes"), rows_of_joins(&run)),
            (4, vec![None; 4]),
            "{run}"
        );
    }
    let run = session
        .same(&format!("SELECT id, name, more, place FROM {STAR}"))
        .await?;
    assert_eq!(run.metric("fused_probes"), 4, "{run}");
    assert_eq!(rows_of_joins(&run)[1..], [None; 3], "{run}");
    Ok(())
}

async fn each_kind_of_probe_fuses() -> Result {
    let session = star(5000).await?;
    for rows in [
        "SELECT v, kind AS k FROM fact LEFT JOIN da USING (a)",
        "SELECT v, more['n'] AS k FROM da RIGHT JOIN fact ON da.a = fact.a AND kind < v % 5",
        "SELECT v, name AS k FROM fact LEFT JOIN da ON da.a = fact.a AND 10 / (kind + 1) < v",
        "SELECT v, size AS k FROM fact LEFT JOIN dc USING (c)",
        "SELECT v, kind AS k FROM fact JOIN da ON nullif(da.a, 3) IS NOT DISTINCT FROM fact.a",
        "SELECT v, b AS k FROM fact WHERE b IN (SELECT region FROM db)",
        "SELECT v, a AS k FROM fact WHERE NOT EXISTS (SELECT 1 FROM da WHERE kind = fact.a)",
        "SELECT v, a AS k FROM fact WHERE NOT EXISTS (SELECT 1 FROM da WHERE da.a = fact.a AND kind <> b)",
        "SELECT v, a AS k FROM fact WHERE v = 7 OR EXISTS (SELECT 1 FROM da WHERE kind = fact.a)",
        "SELECT v, size AS k FROM fact, dc WHERE size = 3",
    ] {
        let run = session
            .same(&format!(
                "SELECT k, count(*), sum(v) FROM ({rows}) GROUP BY k"
            ))
            .await?;
        assert_eq!(
            (run.metric("fused_probes"), rows_of_joins(&run)),
            (1, vec![None]),
            "{run}"
        );
    }
    Ok(())
}

async fn repeated_keys_and_an_empty_table_join_apart() -> Result {
    let session = star(5000).await?;
    for last in [
        "JOIN db ON kind = region",
        "LEFT JOIN (SELECT * FROM db WHERE b * 2 = 1) db ON kind = db.b",
    ] {
        let sql = format!(
            "SELECT region, sum(v), count(db.b) FROM fact JOIN da USING (a) {last} GROUP BY 1"
        );
        let run = session.same(&sql).await?;
        assert!(rows_of_joins(&run).iter().all(Option::is_some), "{run}");
    }
    Ok(())
}

async fn a_failing_row_gives_its_own_error() -> Result {
    let session = star(5000).await?;
    for sql in [
        "SELECT sum(v / kind) FROM fact JOIN da USING (a) JOIN db USING (b)",
        "SELECT sum(v) FROM fact JOIN da USING (a) JOIN db ON db.b = v / kind",
        "SELECT sum(v) FROM fact JOIN da ON da.a = fact.a AND v / kind > 1 JOIN db USING (b)",
    ] {
        ensure_says(&session.error(sql).await?, &["Divide by zero"])?;
    }
    // The first row of `db`, which rows with no match read, has the region 0.
    let run = session
        .same("SELECT sum(v / region) FROM fact JOIN db ON db.b = fact.b * 5 + 1")
        .await?;
    run.ensure_counted(&["fused_probes"])
}

async fn samples_order_the_probes_and_write_few_rows() -> Result {
    let session = star(MANY_ROWS).await?;
    let sql =
        |filter| format!("SELECT kind, sum(v * size) FROM {STAR} WHERE {filter} GROUP BY kind");
    let most = session.same(&sql("place < 'region 2' AND v > 5")).await?;
    assert_eq!(rows_of_joins(&most), [None; 4], "{most}");
    // The first join leaves a twentieth of the rows. They are written, and too few for more samples.
    let few = session.same(&sql("name LIKE '%7' AND fact.a > 50")).await?;
    assert_eq!(rows_of_joins(&few)[..3], [None; 3], "{few}");
    assert!(
        rows_of_joins(&few)[3].is_some_and(|rows| rows < MANY_ROWS / 10),
        "{few}"
    );
    assert!(launches(&few)[2] < launches(&most)[2], "{few}{most}");
    Ok(())
}

async fn a_selective_filter_makes_the_larger_side_build() -> Result {
    let session = Session::with(&[
        &format!("CREATE TABLE a AS SELECT value AS k FROM range({MANY_ROWS})"),
        &format!("CREATE TABLE b AS SELECT value / 2 AS k, value / 2 % 97 AS v FROM range({MANY_ROWS} + 9)"),
    ])
    .await?;
    for (filter, repeats) in [("v < 2", 1), ("v < 50", 0)] {
        let sql = format!("SELECT sum(a.k), sum(v) FROM a JOIN b USING (k) WHERE {filter}");
        let run = session.same_by(Route::Pinned, &sql).await?;
        assert_eq!(run.metric("strategy_repeated_keys"), repeats, "{run}");
    }
    Ok(())
}

async fn unique_keys_make_a_larger_side_build() -> Result {
    let session = Session::with(&[
        &format!("CREATE TABLE a AS SELECT value / 2 AS k, value AS v FROM range({MANY_ROWS})"),
        &format!("CREATE TABLE b AS SELECT value AS k, value / 2 + 500000 AS half FROM range({MANY_ROWS} + 9)"),
    ])
    .await?;
    for (key, repeats) in [("k", 0), ("half", 1)] {
        let sql = format!("SELECT sum(v), sum(half) FROM a JOIN b ON a.k = b.{key}");
        let run = session.same_by(Route::Pinned, &sql).await?;
        assert_eq!(
            (
                run.metric("strategy_repeated_keys"),
                run.metric("fused_probes")
            ),
            (repeats, 1 - repeats),
            "{run}"
        );
    }
    Ok(())
}

async fn sparse_keys_get_a_bitmap() -> Result {
    let session =
        Session::with(&["CREATE TABLE t AS SELECT value - 20000 AS k FROM range(70000)"]).await?;
    for (keys, bitmaps) in [
        ("value * 101", 1),
        ("value / 2 * 203", 1),
        ("value * 1009", 0),
    ] {
        session
            .run(&format!(
                "CREATE OR REPLACE TABLE u AS SELECT {keys} - 19999 AS k FROM range(600)"
            ))
            .await?;
        for run in session
            .same_both_ways("SELECT t.k FROM u JOIN t USING (k)")
            .await?
        {
            assert_eq!(
                (
                    run.metric("strategy_hashed_join"),
                    run.metric("strategy_key_bitmap")
                ),
                (1, bitmaps),
                "{run}"
            );
        }
    }
    Ok(())
}

async fn determined_keys_are_read_after_grouping() -> Result {
    let session = star(5000).await?;
    session.run("CREATE VIEW wide AS SELECT a, kind, zero, name || kind AS text, repeat(name, 2) AS twice FROM da").await?;
    for (keys, rows, determined) in [
        ("text, fact.a, zero, twice", "fact JOIN wide USING (a)", 3),
        (
            "twice, wide.a, v % 2, place",
            "fact JOIN wide USING (a) JOIN regions ON kind = region",
            2,
        ),
        (
            "twice, wide.a, region",
            "fact JOIN wide USING (a) JOIN db ON kind = region",
            1,
        ),
        ("twice, kind", "fact JOIN wide USING (a)", 0),
        (
            "twice, fact.a",
            "fact LEFT JOIN wide ON fact.a = wide.a AND v < 500 + kind",
            0,
        ),
        ("twice, kind", "fact JOIN wide ON fact.a = kind", 0),
        ("ROLLUP (wide.a, twice)", "fact JOIN wide USING (a)", 0),
    ] {
        let shown = keys.replace("ROLLUP (wide.a, twice)", "wide.a, twice");
        for calls in ["sum(v)", "count(DISTINCT v), median(id)"] {
            let run = session
                .same(&format!(
                    "SELECT {shown}, {calls} FROM {rows} GROUP BY {keys}"
                ))
                .await?;
            assert_eq!(run.metric("determined_keys"), determined, "{run}");
        }
    }
    Ok(())
}

async fn a_subplan_that_comes_twice_runs_once() -> Result {
    let session = star(5000).await?;
    session
        .run("CREATE TABLE other AS SELECT id, a, b, c, v + 1 AS v FROM fact")
        .await?;
    let sums = |table: &str, value: &str| {
        format!("(SELECT kind, sum({value}) AS s FROM {table} JOIN da USING (a) GROUP BY kind)")
    };
    for route in [Route::Pinned, Route::Cached] {
        session.take(route).await?;
        session
            .same("SELECT sum(v), sum(a) FROM (SELECT * FROM fact UNION ALL SELECT * FROM other)")
            .await?;
        for (other, shared) in [
            (sums("fact", "v"), 2),
            (sums("fact", "v + 1"), 1),
            (sums("other", "v"), 0),
        ] {
            let own = sums("fact", "v");
            for sql in [
                format!(
                    "SELECT x.kind, y.kind FROM {own} x JOIN {other} y ON x.s <= y.s AND x.kind <> y.kind"
                ),
                format!("SELECT max(s) - (SELECT min(s) FROM {other}) FROM {own}"),
            ] {
                session.same(&sql).await?;
                let run = session.same(&sql).await?;
                assert_eq!(run.metric("strategy_shared"), shared, "{run}");
            }
        }
    }
    session.take(Route::Streamed).await?;
    session.ensure_memory_returns().await
}
