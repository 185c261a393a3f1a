//! Aggregates whose values the device collects for stock DataFusion's accumulators, and struct keys.

use datafusion_cuda::CudaSessionExt;

use crate::harness::{Result, Route, Session, trials};

trials![
    lists_and_strings,
    approx_distinct_is_stocks_estimate,
    approximate_percentiles_are_exact,
    struct_keys,
    collected_values_spill,
    spilled_codes_keep_their_text,
];

const TABLE: &str = "CREATE TABLE t AS SELECT value AS id, nullif(value % 7, 3) AS k, nullif(value * 31 % 53, 5) AS n, \
    'a name of ' || nullif(value * 7919 % 900, 8) AS s, CAST(value % 101 AS DOUBLE) AS x FROM range(3000)";

/// Checks `calls` with and without keys, and over no rows.
async fn check(calls: &str) -> Result {
    let session = Session::with(&[TABLE]).await?;
    for route in Route::BOTH {
        for sql in [
            format!("SELECT k, {calls}, count(*) FROM t GROUP BY k"),
            format!("SELECT {calls} FROM t"),
            format!("SELECT {calls} FROM t WHERE id % 5 > 7"),
        ] {
            assert_eq!(
                session.same_by(route, &sql).await?.count("AggregateExec"),
                0
            );
        }
    }
    Ok(())
}

async fn lists_and_strings() -> Result {
    check("array_agg(n ORDER BY x DESC, id), string_agg(s, ', ' ORDER BY x DESC, id), nth_value(s, 3 ORDER BY x DESC, id)").await?;
    check("array_agg(s ORDER BY id) FILTER (WHERE k = 1), nth_value(n, -2 ORDER BY id DESC)")
        .await?;
    check("array_agg(DISTINCT n ORDER BY n DESC) AS a, array_sort(array_agg(DISTINCT s)), array_sort(array_agg(n) IGNORE NULLS)").await?;
    check("string_agg(DISTINCT s, '|' ORDER BY s), length(string_agg(s, ''))").await
}

async fn approx_distinct_is_stocks_estimate() -> Result {
    check("approx_distinct(s), approx_distinct(id), approx_distinct(n) FILTER (WHERE k = 2)")
        .await?;
    let session = Session::with(&[TABLE]).await?;
    let run = session
        .same_by(Route::Pinned, "SELECT approx_distinct(n) FROM t")
        .await?;
    assert_eq!(run.metric("host_values"), 53, "{run}");
    Ok(())
}

async fn approximate_percentiles_are_exact() -> Result {
    let session = Session::with(&[TABLE]).await?;
    let run = session
        .run(
            "SELECT k, approx_median(x), approx_percentile_cont(x, 0.9, 50), \
        approx_percentile_cont(0.25) WITHIN GROUP (ORDER BY x DESC) FROM t GROUP BY k",
        )
        .await?;
    run.ensure_on_device(Route::Streamed)?;
    let exact =
        "SELECT k, median(x), percentile_cont(x, 0.9), percentile_cont(x, 0.75) FROM t GROUP BY k";
    assert_eq!(
        run.sorted_rows(),
        session.run_stock(exact).await?.sorted_rows()
    );
    Ok(())
}

async fn struct_keys() -> Result {
    check("count(DISTINCT (n, s))").await?;
    let session = Session::with(&[TABLE]).await?;
    for sql in [
        "SELECT count(DISTINCT (k, n)) FROM t",
        "SELECT k, count(DISTINCT (n, s)) FROM t GROUP BY k",
        "SELECT named_struct('a', k, 'b', n % 3) AS pair, sum(id) FROM t GROUP BY 1",
        "SELECT count(*) FROM t WHERE (k, n) IN ((1, 31), (2, 9), (NULL, 40), (4, 18), (0, 0))",
        "SELECT count(*) FROM t WHERE (k, s) NOT IN ((1, 'a name of 719'))",
    ] {
        session.same_both_ways(sql).await?;
        session.ensure_fused(sql).await?;
    }
    Ok(())
}

async fn collected_values_spill() -> Result {
    let session = Session::with(&[&super::table(40_000, 900)]).await?;
    session.set("cuda.memory_limit", "1500K")?;
    let sql = "SELECT k, array_agg(v ORDER BY v DESC), approx_distinct(v) FROM t GROUP BY k";
    session
        .same(sql)
        .await?
        .ensure_counted(&["spilled_to_host_bytes"])?;
    // One group that the device cannot hold.
    session.set("cuda.mode", "always")?;
    session
        .same("SELECT array_agg(v ORDER BY v), approx_distinct(v) FROM t")
        .await?;
    session.ensure_memory_returns().await
}

async fn spilled_codes_keep_their_text() -> Result {
    let table = "CREATE TABLE t AS SELECT value AS id, value % 900 AS k, \
        'a name that is not inline ' || (value % 11) AS s FROM range(60000)";
    let session = Session::with(&[table, "SELECT * FROM cuda_pin('t')"]).await?;
    session.set(
        "cuda.memory_limit",
        session.ctx.cuda_memory_used()? + (1500 << 10),
    )?;
    for text in ["s", "upper(s)"] {
        let calls = format!("string_agg({text}, ',' ORDER BY id), approx_distinct({text})");
        let run = session
            .same(&format!("SELECT k, {calls} FROM t GROUP BY k"))
            .await?;
        assert!(run.reads_pin(), "{run}");
        run.ensure_counted(&["spilled_to_host_bytes"])?;
    }
    Ok(())
}
