//! Joins, aggregates, sorts and windows whose rows leave the device, and come back.

use datafusion_cuda::CudaSessionExt;

use crate::harness::{Result, Route, Run, Session, trials};

trials![
    a_split_join_keeps_every_type,
    not_in_is_split,
    a_large_side_with_no_row_leaves_the_other_unread,
    a_join_far_past_a_small_limit_goes_to_the_host,
    a_merge_keeps_every_type_in_order,
    equal_keys_come_once_each,
    windows_take_whole_partitions,
    rows_leave_packed,
    groups_leave_packed,
    a_table_of_many_pieces_leaves_whole,
    the_text_of_a_joins_table_is_not_copied_again,
];

/// Each width, with ranges of few bits and of all, and with nulls.
const COLUMNS: [(&str, &str); 14] = [
    ("flag", "nullif(value % 3, 2) = 0"),
    ("tiny", "CAST(value * 31 % 256 - 128 AS TINYINT)"),
    ("small", "CAST(nullif(value * 7 % 1000, 3) - 2000 AS INT)"),
    ("same", "CAST(-5 AS BIGINT) + value / 1000000"),
    (
        "far",
        "CASE value % 3 WHEN 0 THEN 9223372036854775807 - value WHEN 1 THEN value - 9223372036854775807 END",
    ),
    (
        "high",
        "arrow_cast(value, 'UInt64') + arrow_cast('18446744073709000000', 'UInt64')",
    ),
    (
        "price",
        "CAST(value * 48271 % 100001 - 50000 AS DECIMAL(30, 2))",
    ),
    (
        "wide",
        "CAST(value - 4000 AS DECIMAL(38, 0)) * CAST('100000000000000000000' AS DECIMAL(21, 0))",
    ),
    (
        "widest",
        "arrow_cast(nullif(value, 9) - 77, 'Decimal256(60, 3)')",
    ),
    ("single", "CAST(value % 17 AS REAL) / 3"),
    (
        "x",
        "CASE value % 50 WHEN 3 THEN CAST('NaN' AS DOUBLE) WHEN 7 THEN -CAST('NaN' AS DOUBLE) WHEN 5 THEN -0.0 \
         WHEN 9 THEN NULL ELSE value % 50 - 20.0 END",
    ),
    (
        "name",
        "'a name that is not inline ' || nullif(value % 53, 2)",
    ),
    (
        "text",
        "repeat('é', CAST(value % 11 AS INT)) || nullif(value * 7919 % 9001, 77)",
    ),
    (
        "coded",
        "arrow_cast('code ' || nullif(value % 47, 5), 'Dictionary(Int32, Utf8)')",
    ),
];

async fn with_every_type() -> Result<Session> {
    let columns = COLUMNS
        .map(|(name, value)| format!("{value} AS {name}"))
        .join(", ");
    let session = Session::with(&[&format!(
        "CREATE TABLE t AS SELECT value AS id, {columns} FROM range(14000)"
    )])
    .await?;
    session.set("datafusion.execution.batch_size", 500)?;
    Ok(session)
}

/// Runs `queries` with 1.2 MB of room: streamed, with the rows that leave on disk, and pinned, with them in memory.
async fn past_the_limit(session: &Session, queries: &[String]) -> Result<Vec<Run>> {
    let mut runs = Vec::new();
    for (route, host_limit) in [(Route::Streamed, "0"), (Route::Pinned, "25%")] {
        session.set("cuda.memory_limit", "none")?;
        session.take(route).await?;
        session.set(
            "cuda.memory_limit",
            session.ctx.cuda_memory_used()? + (1200 << 10),
        )?;
        session.set("cuda.host_cache_limit", host_limit)?;
        for sql in queries {
            let run = session.same(sql).await?;
            run.ensure_counted(&["spilled_to_host_bytes"])?;
            assert_eq!(run.metric("spilled_rows") > 0, host_limit == "0", "{run}");
            // Parts run side by side, and one goes to the host if it finds that the others hold the memory just then.
            let (on_host, parts) = (run.metric("strategy_host_join"), run.metric("join_parts"));
            assert!(on_host <= parts / 10, "{run}");
            assert_eq!(run.metric("strategy_host_window"), 0, "{run}");
            runs.push(run);
        }
    }
    Ok(runs)
}

async fn a_split_join_keeps_every_type() -> Result {
    let queries = [
        "a.text = b.text",
        "a.id = b.small + 2000 AND a.name < b.coded",
    ]
    .map(|test| format!("SELECT * FROM t a FULL JOIN t b ON {test}"));
    for run in past_the_limit(&with_every_type().await?, &queries).await? {
        assert!(run.metric("join_parts") > 1, "{run}");
    }
    Ok(())
}

async fn not_in_is_split() -> Result {
    let session = Session::with(&[
        "CREATE TABLE l AS SELECT nullif(value, 5) * 79190000171 AS k, value AS v FROM range(30000)",
        "CREATE TABLE r AS SELECT nullif(value, 20000) * 3 * 79190000171 AS k, value AS v FROM range(40000)",
    ])
    .await?;
    // The right side has a null, none, one row, and no row.
    let queries = ["true", "v <> 20000", "v * v = 49", "v * v = 50"].map(|test| {
        format!("SELECT count(*), sum(v) FROM l WHERE k NOT IN (SELECT k FROM r WHERE {test})")
    });
    let runs = past_the_limit(&session, &queries).await?;
    let counts = runs[..4]
        .iter()
        .map(|run| run.rows()[0].split(' ').next().map(String::from));
    assert_eq!(
        Vec::from_iter(counts.flatten()),
        ["0", "19999", "29998", "30000"]
    );
    Ok(())
}

async fn a_large_side_with_no_row_leaves_the_other_unread() -> Result {
    let session =
        Session::with(&["CREATE TABLE t AS SELECT value AS k FROM range(100000)"]).await?;
    session.set("cuda.mode", "always")?;
    session.set("cuda.memory_limit", "4M")?;
    session.set("datafusion.optimizer.join_reordering", false)?;
    let endless = "SELECT unnest([value]) AS k FROM range(1000000000000) WHERE value * value = 50";
    let sql = format!(
        "SELECT count(*) FROM (SELECT k FROM t WHERE k * k = 50) l JOIN ({endless}) r USING (k)"
    );
    session.take(Route::Streamed).await?;
    let run = session.run(&sql).await?;
    assert_eq!(
        (run.count("CudaJoinExec"), run.rows()),
        (1, vec!["0".into()]),
        "{run}"
    );
    Ok(())
}

async fn a_join_far_past_a_small_limit_goes_to_the_host() -> Result {
    let table =
        "CREATE TABLE t AS SELECT nullif(value, 5) AS k, value * 0.5 AS x FROM range(500000)";
    let session = Session::with(&[table, "SET cuda.memory_limit = '1200K'"]).await?;
    session.set("datafusion.optimizer.join_reordering", false)?;
    // A scan's size is known before any row has been spilled.
    let union = "(SELECT * FROM t UNION ALL SELECT * FROM t WHERE k = 7)";
    for (left, spills) in [("t", false), (union, true)] {
        let sql = format!(
            "SELECT count(*), sum(a.x), sum(b.x) FROM {left} a FULL JOIN t b ON a.k = b.k + 1000"
        );
        let run = session.same_by(Route::Streamed, &sql).await?;
        assert_eq!(
            [run.metric("strategy_host_join"), run.metric("join_parts")],
            [1, 0],
            "{run}"
        );
        assert_eq!(run.metric("spilled_to_host_bytes") > 0, spills, "{run}");
    }
    session.ensure_memory_returns().await
}

async fn a_merge_keeps_every_type_in_order() -> Result {
    let orders = [
        "x, id",
        "x DESC NULLS LAST, tiny, id DESC",
        "flag DESC, name NULLS FIRST, far DESC, id",
        "coded DESC, text, id",
        "single * 2, widest DESC",
    ];
    let queries = orders.map(|order| format!("SELECT * FROM t ORDER BY {order}"));
    for run in past_the_limit(&with_every_type().await?, &queries).await? {
        assert!(run.metric("key_ranges") > 1, "{run}");
    }
    Ok(())
}

async fn equal_keys_come_once_each() -> Result {
    let session = Session::with(&[
        "CREATE TABLE t AS SELECT value AS id, value % 2 AS k, value * 0.5 AS x FROM range(90000)",
    ])
    .await?;
    let queries = ["k", "id", "id DESC"]
        .map(|order| format!("SELECT count(*), sum(id), sum(x) FROM (SELECT * FROM t ORDER BY {order} OFFSET 45000) WHERE k = 1"));
    past_the_limit(&session, &queries).await.map(drop)
}

async fn windows_take_whole_partitions() -> Result {
    let queries = ["x", "coded, id / 5000", "text"].map(|keys| {
        format!(
            "SELECT *, rank() OVER w, sum(price) OVER w, lag(text) OVER w FROM t \
             WINDOW w AS (PARTITION BY {keys} ORDER BY tiny DESC, id)"
        )
    });
    for run in past_the_limit(&with_every_type().await?, &queries).await? {
        assert!(run.metric("key_ranges") > 1, "{run}");
    }
    Ok(())
}

async fn rows_leave_packed() -> Result {
    let table = "CREATE TABLE t AS SELECT value * 7919 % 120011 AS id, CAST(value % 8 AS DECIMAL(30, 0)) AS v FROM range(120000)";
    let session = Session::with(&[table]).await?;
    for run in past_the_limit(&session, &["SELECT * FROM t ORDER BY id".into()]).await? {
        // A row has 24 bytes in Arrow, and needs 17 bits and 3. Some leave twice.
        assert!(run.metric("spilled_to_host_bytes") < 120000 * 6, "{run}");
    }
    Ok(())
}

async fn groups_leave_packed() -> Result {
    let session = with_every_type().await?;
    session.set("cuda.memory_limit", "1200K")?;
    for keys in [
        "id, flag, tiny, small",
        "far, high, x",
        "name, id, text",
        "coded, wide",
    ] {
        let sql = format!(
            "SELECT {keys}, sum(price), max(name), min(text), count(x) FROM t GROUP BY {keys}"
        );
        session
            .same_by(Route::Streamed, &sql)
            .await?
            .ensure_counted(&["spilled_to_host_bytes"])?;
    }
    let table =
        "CREATE TABLE u AS SELECT value AS id, 'key ' || (value % 10) AS s FROM range(200000)";
    session.run(table).await?;
    let run = session
        .same_by(
            Route::Streamed,
            "SELECT id, s, count(*) FROM u GROUP BY id, s",
        )
        .await?;
    // An entry has four words or more, and one when it is packed. Each small block has a head.
    assert!(
        (1..200000 * 16).contains(&run.metric("spilled_to_host_bytes")),
        "{run}"
    );
    Ok(())
}

/// Its streams share the pieces.
async fn a_table_of_many_pieces_leaves_whole() -> Result {
    let session = Session::new("strict")?;
    session.set_partitions(4)?;
    session.set("cuda.memory_limit", "48M")?;
    let sums = Vec::from_iter((0..12).map(|more| format!("sum(value + {more}) AS s{more}")));
    let sql = format!(
        "SELECT count(*), min(k), max(k), sum(length(k) * s0), sum(s11), sum(n) FROM \
         (SELECT 'a key that is not inline ' || (value % 170000) AS k, count(DISTINCT value % 3) AS n, {} \
         FROM range(200000) GROUP BY k)",
        sums.join(", ")
    );
    let run = session.same_by(Route::Streamed, &sql).await?;
    assert!(run.metric("spilled_to_host_bytes") > 8 << 20, "{run}");
    drop(run);
    session.ensure_memory_returns().await
}

/// Each morsel brings all the table's text, of which the groups use a little, or each string many times.
async fn the_text_of_a_joins_table_is_not_copied_again() -> Result {
    let session = Session::with(&[
        "CREATE TABLE d AS SELECT value AS k, repeat('text ', 200) || value AS s FROM range(1500)",
        "CREATE TABLE f AS SELECT value AS id, value % 20 AS k FROM range(600000)",
    ])
    .await?;
    session.set("cuda.memory_limit", "16M")?;
    let mut passes = Vec::new();
    for keys in ["length(s)", "s", "s, id % 15000"] {
        let sql = format!(
            "SELECT count(*), max(n) FROM (SELECT count(*) AS n FROM d JOIN f USING (k) GROUP BY {keys})"
        );
        let run = session.same_by(Route::Streamed, &sql).await?;
        assert_eq!(run.metric("spilled_to_host_bytes"), 0, "{run}");
        passes.push(run.metric("strategy_global_table") + run.metric("strategy_shared_table"));
    }
    // A copy merges the groups into a new table.
    assert!(
        passes
            .iter()
            .all(|own| (20..passes[0] * 5 / 4).contains(own)),
        "{passes:?}"
    );
    Ok(())
}
