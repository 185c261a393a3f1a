//! Each strategy runs on the input that it is for, and gives stock DataFusion's answer.

use datafusion::datasource::MemTable;
use datafusion::prelude::col;

use super::{SUMS, table};
use crate::harness::{Result, Route, Session, trials};

trials![
    few_keys_use_the_shared_table,
    many_keys_grow_the_table_or_partition,
    millions_of_keys_are_partitioned,
    keys_that_turn_from_few_to_many,
    four_keys_need_no_table,
    clustered_keys_need_no_table,
    keys_of_a_small_range_index_an_array,
    many_groups_of_text_and_of_costly_aggregates,
    sorted_input_is_reduced_by_key_and_keeps_its_order,
    a_small_k_uses_the_queue,
    a_large_k_sorts,
    top_k_of_the_worst_order_and_of_ties,
    rows_past_the_cutoff_stay_on_the_host,
    a_row_past_the_cutoff_still_fails,
    text_uploads_little_beside_its_bytes,
    a_top_k_of_few_groups_bounds_them_first,
    a_top_k_of_many_groups_ranks_streamed_rows_once,
    much_text_comes_back_as_offsets,
];

const ROWS: usize = 200_000;
const AGGREGATES: &str = "SELECT k, count(*), sum(v), min(v), max(v % 1000 / 8.0), avg(v), \
    sum(CAST(-v AS DECIMAL(20, 4))) FROM t GROUP BY k";
pub const MANY_GROUPS: [&str; 3] = ["table_growths", "strategy_partitioned", "strategy_array"];

/// A session with two partitions, so that the streamed chunks of each grow large.
async fn session(table: &str) -> Result<Session> {
    let session = Session::new("strict")?;
    session.set_partitions(2)?;
    session.run(table).await?;
    Ok(session)
}

async fn check(session: &Session, sql: &str, metrics: &[&str]) -> Result {
    let runs = session.same_both_ways(sql).await?;
    runs.iter().try_for_each(|run| run.ensure_counted(metrics))
}

async fn few_keys_use_the_shared_table() -> Result {
    for keys in [1, 100] {
        let session = session(&table(ROWS, keys)).await?;
        check(&session, AGGREGATES, &["strategy_shared_table"]).await?;
    }
    Ok(())
}

async fn many_keys_grow_the_table_or_partition() -> Result {
    check(
        &session(&table(ROWS, 150_001)).await?,
        AGGREGATES,
        &MANY_GROUPS,
    )
    .await
}

async fn millions_of_keys_are_partitioned() -> Result {
    let session = session(&table(4_000_000, 2_000_003)).await?;
    session.set("cuda.back_end", "compiled")?;
    let sql = format!("{SUMS} HAVING sum(v) % 100 = 0");
    let run = session.same_by(Route::Pinned, &sql).await?;
    run.ensure_counted(&["strategy_partitioned"])
}

/// A session in which `t` is pinned, with enough rows for a sample of its keys.
async fn sampled(key: &str) -> Result<Session> {
    let session = Session::new("strict")?;
    session.set_partitions(1)?;
    session
        .run(&format!(
            "CREATE TABLE t AS SELECT {key} AS k, value * 48271 % 1009 AS v FROM range(1100000)"
        ))
        .await?;
    session.take(Route::Pinned).await?;
    Ok(session)
}

async fn four_keys_need_no_table() -> Result {
    for (key, is_private) in [
        ("nullif(value % 4, 2)", 1),
        (
            "CASE WHEN value % 100000 = 7 THEN 5 + value % 3 ELSE value % 3 END",
            1,
        ),
        ("value % 5", 0),
        ("value / 100000", 0),
    ] {
        let session = sampled(key).await?;
        session.set("cuda.back_end", "compiled")?;
        let run = session
            .same("SELECT k, count(*), sum(v), max(v), sum(v * v) FROM t WHERE v > 3 GROUP BY k")
            .await?;
        // A card has so many threads that each meets few rows of so small a table.
        if key != "value / 100000" || session.is_emulated().await? {
            assert_eq!(run.metric("strategy_private"), is_private, "{run}");
        }
    }
    Ok(())
}

async fn clustered_keys_need_no_table() -> Result {
    for (key, by_runs, by_table) in [
        ("value / 3 * 1000", true, false),
        ("(value / 4 + 100000) % 275000 * 1000", true, false),
        ("value / 4 % 200000 * 1000", true, true),
        ("value / 8 * 7919 % 100003 * 1000", true, true),
        ("value * 7919 % 100003 * 1000", false, true),
    ] {
        let run = sampled(key)
            .await?
            .same("SELECT k, sum(v) AS s FROM t WHERE v > 3 GROUP BY k HAVING s % 50 = 0")
            .await?;
        let tables = run.ensure_counted(&["strategy_global_table", "strategy_partitioned"]);
        assert_eq!(
            (run.metric("strategy_reduce_by_key") > 0, tables.is_ok()),
            (by_runs, by_table),
            "{run}"
        );
    }
    Ok(())
}

async fn keys_of_a_small_range_index_an_array() -> Result {
    let session = session("CREATE TABLE t AS SELECT nullif(value * 7919 % 15000 - 9, 0) AS k, value AS v FROM range(30000)").await?;
    for sql in [
        AGGREGATES,
        "SELECT DISTINCT k FROM t",
        "SELECT count(DISTINCT k), sum(v) FROM t",
    ] {
        let run = session.same_by(Route::Pinned, sql).await?;
        assert_eq!(
            (
                run.metric("strategy_array"),
                run.metric("strategy_global_table")
            ),
            (1, 0),
            "{run}"
        );
    }
    Ok(())
}

async fn keys_that_turn_from_few_to_many() -> Result {
    let table = "CREATE TABLE t AS SELECT CASE WHEN value < 150000 THEN value % 4 \
        ELSE value * 4294967296 END AS k, value AS v FROM range(270000)";
    check(&session(table).await?, SUMS, &MANY_GROUPS).await
}

async fn many_groups_of_text_and_of_costly_aggregates() -> Result {
    let text = "CREATE TABLE u AS SELECT 'a key of more than twelve bytes ' || k AS k, \
        CAST(v AS VARCHAR) AS s, v FROM t";
    let session = session(&table(150_000, 110_001)).await?;
    session.run(text).await?;
    check(
        &session,
        "SELECT k, min(s), count(*) FROM u GROUP BY k",
        &MANY_GROUPS,
    )
    .await?;
    for sql in [
        "SELECT k % 1000, median(v), count(DISTINCT v % 50), var_pop(v) FROM t GROUP BY 1",
        "SELECT k, s FROM u ORDER BY k DESC, s LIMIT 500",
        "SELECT k, v FROM t QUALIFY row_number() OVER (PARTITION BY k % 5000 ORDER BY v) <= 2",
    ] {
        session.same_both_ways(sql).await?;
    }
    Ok(())
}

async fn sorted_input_is_reduced_by_key_and_keeps_its_order() -> Result {
    // Groups of one row, groups that span batches, and a group of nulls.
    let rows = "SELECT CASE WHEN value < 500 THEN value WHEN value < 59000 THEN value / 20000 + 500 \
        END AS k, value * 7919 % 1009 AS v FROM range(60000)";
    let session = Session::new("strict")?;
    session.set_partitions(1)?;
    let batches = session.run(rows).await?.batches;
    let table = MemTable::try_new(batches[0].schema(), vec![batches])?;
    session.register(
        "t",
        table.with_sort_order(vec![vec![col("k").sort(true, false)]]),
    )?;
    // With several partitions, stock keeps the order only under these settings.
    session.set("datafusion.optimizer.prefer_existing_sort", true)?;
    session.set("datafusion.optimizer.repartition_file_scans", false)?;
    let sql = format!("{AGGREGATES} ORDER BY k");
    for partitions in [1, 4] {
        session.set_partitions(partitions)?;
        let stock = session.run_stock(&sql).await?;
        assert_eq!(stock.count("SortExec"), 0, "{stock}");
        let streamed = session.same_by(Route::Streamed, &sql).await?;
        streamed.ensure_counted(&["strategy_reduce_by_key"])?;
        assert_eq!(streamed.count("SortExec"), 0, "{streamed}");
        session.same_by(Route::Pinned, &sql).await?;
        // Sorted by the first key alone.
        let partly = "SELECT k, v % 3, sum(v) FROM t GROUP BY 1, 2 ORDER BY k";
        session.same_both_ways(partly).await?;
    }
    Ok(())
}

fn top(k: usize) -> String {
    format!("SELECT k, v FROM t ORDER BY k DESC, v LIMIT {k}")
}

async fn a_small_k_uses_the_queue() -> Result {
    let session = session(&table(ROWS, 5000)).await?;
    session.set("cuda.back_end", "compiled")?;
    for k in [1, 33, 1024] {
        check(&session, &top(k), &["strategy_priority_queue"]).await?;
    }
    Ok(())
}

async fn a_large_k_sorts() -> Result {
    let session = session(&table(60_000, 5000)).await?;
    session.same_both_ways(&top(1025)).await?;
    for k in [20_000, 100_000] {
        check(&session, &top(k), &["strategy_sort"]).await?;
    }
    Ok(())
}

async fn top_k_of_the_worst_order_and_of_ties() -> Result {
    for keys in ["value AS k, value", "7 AS k, value * 0"] {
        let table = format!("CREATE TABLE t AS SELECT {keys} AS v FROM range(60000)");
        let session = session(&table).await?;
        for (back_end, strategy) in [
            ("interpreted", "strategy_sort"),
            ("compiled", "strategy_priority_queue"),
        ] {
            session.set("cuda.back_end", back_end)?;
            check(&session, &top(100), &[strategy]).await?;
            check(&session, &top(20_000), &["strategy_sort"]).await?;
        }
    }
    Ok(())
}

async fn rows_past_the_cutoff_stay_on_the_host() -> Result {
    // The best rows, their ties and the nulls all come long after the first cutoff.
    let keys = "CREATE TABLE u AS SELECT v, n, CAST(n AS VARCHAR) AS s, \
        CASE WHEN n < 3 THEN -0.0 WHEN n < 6 THEN 0.0 WHEN n > 4996 THEN 'NaN'::DOUBLE ELSE n END AS f \
        FROM (SELECT v, nullif(v % 5000, 77) AS n FROM t)";
    let session = session(&table(2 * ROWS, 1)).await?;
    session.run(keys).await?;
    for key in ["n", "s", "f"] {
        for order in ["ASC", "DESC NULLS LAST", "ASC NULLS FIRST", "DESC"] {
            for k in [3, 150] {
                let sql = format!("SELECT * FROM u ORDER BY {key} {order}, v LIMIT {k}");
                let run = session.same_by(Route::Streamed, &sql).await?;
                // A null is no cutoff.
                if k == 150 || !["ASC NULLS FIRST", "DESC"].contains(&order) {
                    assert!(run.metric("bytes_to_device") < 4 * ROWS, "{sql}\n{run}");
                }
            }
        }
    }
    Ok(())
}

async fn a_row_past_the_cutoff_still_fails() -> Result {
    let session = session("CREATE TABLE t AS SELECT value AS v FROM range(100000)").await?;
    for sql in [
        "SELECT v FROM t WHERE 1 / (v - 99000) < 5 ORDER BY v LIMIT 3",
        "SELECT v FROM t ORDER BY v, 1 / (v - 99000) LIMIT 3",
    ] {
        assert!(
            session.error(sql).await?.contains("Divide by zero"),
            "{sql}"
        );
    }
    Ok(())
}

async fn text_uploads_little_beside_its_bytes() -> Result {
    let text = |length| {
        format!(
            "CREATE OR REPLACE TABLE t AS SELECT \
             arrow_cast(lpad(CAST(value % 50 AS VARCHAR), {length}, 'x'), 'Utf8') AS k FROM range({ROWS})"
        )
    };
    // The mean length is exact, rounded down, rounded up, and far from most.
    for (length, bytes_a_row) in [
        ("5", 5.1),
        ("5 + value % 4 / 3", 7.4),
        ("6 - value % 4 / 3", 7.9),
        ("value / 150000 * 40", 14.1),
    ] {
        let session = session(&text(length)).await?;
        let sql = "SELECT k, count(*) FROM t GROUP BY k";
        let run = session.same_by(Route::Streamed, sql).await?;
        let bytes = run.metric("bytes_to_device") as f64;
        assert!(bytes < bytes_a_row * ROWS as f64, "{length}\n{run}");
    }
    Ok(())
}

async fn a_top_k_of_few_groups_bounds_them_first() -> Result {
    let table = "CREATE TABLE t AS SELECT value AS id, nullif(value % 300, 7) AS k, \
        nullif(value * 7919 % 41, 6) / 2.0 AS x, 'a rather long name ' || (value % 11) AS s FROM range(20000)";
    let session = session(table).await?;
    for (call, order) in [
        ("rank", "x DESC"),
        ("rank", "s, x"),
        ("row_number", "x, id"),
    ] {
        let sql = format!(
            "SELECT *, {call}() OVER (PARTITION BY k ORDER BY {order}) AS n FROM t WHERE id % 9 > 0 QUALIFY n <= 3"
        );
        let run = session.same_by(Route::Pinned, &sql).await?;
        assert_eq!(run.count("CudaTopKExec"), 1, "{run}");
        run.ensure_counted(&["strategy_bounded_ranks"])?;
    }
    Ok(())
}

async fn a_top_k_of_many_groups_ranks_streamed_rows_once() -> Result {
    let session = session(&table(60_000, 15_013)).await?;
    let sql = "SELECT v, k + 1, row_number() OVER (PARTITION BY k ORDER BY v) AS n FROM t \
        WHERE v % 9 > 0 QUALIFY n <= 2";
    let run = session.same_by(Route::Streamed, sql).await?;
    // Only the result comes back, and no row's number.
    let result = run.rows().len() * (3 * 8 + 3);
    assert!(run.metric("bytes_to_host") < result + 1000, "{run}");
    for limit in ["8M", "4M"] {
        session.set("cuda.memory_limit", limit)?;
        session.same_by(Route::Streamed, sql).await?;
    }
    Ok(())
}

async fn much_text_comes_back_as_offsets() -> Result {
    const ROWS: usize = 40_000;
    for (data_type, text) in [
        (
            "Utf8",
            "substr('ünïcödé, and then rather more', 1, value % 29)",
        ),
        ("Binary", "nullif(CAST(value % 99 AS VARCHAR), '5')"),
        ("Utf8", "nullif(left('a', value % 2), 'a')"),
    ] {
        let table = format!(
            "CREATE TABLE t AS SELECT value AS k, arrow_cast({text}, '{data_type}') AS s FROM range({ROWS})"
        );
        let session = session(&table).await?;
        let bytes = "SELECT sum(octet_length(CAST(s AS VARCHAR))) FROM t";
        let bytes: usize = session.run_stock(bytes).await?.rows()[0].parse()?;
        for run in session
            .same_both_ways("SELECT k, s FROM t GROUP BY k, s")
            .await?
        {
            let views = 16 * ROWS;
            assert!(run.metric("bytes_to_host") < views + bytes, "{run}");
        }
    }
    Ok(())
}
