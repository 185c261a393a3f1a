//! Window functions.

use datafusion_cuda::CudaSessionExt;

use crate::harness::{Result, Route, Run, Session, ensure, trials};

trials![
    ranks,
    values_of_other_rows,
    nulls_are_skipped,
    spreads,
    a_variance_forgets_what_left_its_frame,
    frames_of_rows_and_groups,
    frames_of_values,
    wide_frames,
    filtered_aggregates,
    bounds_do_not_wrap,
    a_float_sum_forgets_what_left_its_frame,
    a_bounded_dense_rank_sorts_few_rows,
    stacked_windows_keep_their_order,
    sorted_input_streams_on_the_cpu,
    past_the_memory_limit,
    other_functions_stay_on_the_cpu,
];

const TABLE: &str = "CREATE TABLE t AS SELECT value AS id, nullif(value * 7 % 5, 3) AS k, \
    nullif(value * 7919 % 41, 6) AS n, nullif(value * 31 % 97, 5) / 8.0 AS x, \
    CAST(value * 13 % 89 / 4.0 AS DECIMAL(9, 2)) AS price, 'a rather long name ' || nullif(value % 11, 4) AS s, \
    CAST(CAST(value * 17 % 200 AS INT) AS DATE) AS day, to_timestamp_seconds(value * 7919 % 100000) AS ts FROM range(700)";

fn ensure_on_device(run: &Run) -> Result {
    let is_stock = run
        .node_names()
        .iter()
        .any(|name| name.ends_with("WindowAggExec"));
    let on_device = run.count("CudaWindowExec") > 0 && run.metric("strategy_host_window") == 0;
    ensure!(on_device && !is_stock, "a window is stock's in\n{run}");
    Ok(())
}

/// Checks all of `calls` over each of `windows`.
async fn check(calls: &str, windows: &[&str]) -> Result {
    let session = Session::with(&[TABLE]).await?;
    for route in Route::BOTH {
        for window in windows {
            let calls = Vec::from_iter(
                calls
                    .split(';')
                    .enumerate()
                    .map(|(index, call)| format!("{call} OVER w AS c{index}")),
            );
            let sql = format!(
                "SELECT id, {} FROM t WINDOW w AS ({window})",
                calls.join(", ")
            );
            ensure_on_device(&session.same_by(route, &sql).await?)?;
        }
    }
    Ok(())
}

async fn ranks() -> Result {
    let windows = [
        "PARTITION BY k ORDER BY n DESC",
        "ORDER BY s NULLS FIRST, x",
        "PARTITION BY s, k",
    ];
    check(
        "rank(); dense_rank(); percent_rank(); cume_dist()",
        &windows,
    )
    .await?;
    check(
        "row_number(); ntile(3); ntile(1000)",
        &["PARTITION BY n ORDER BY x, id"],
    )
    .await
}

async fn values_of_other_rows() -> Result {
    let window = "PARTITION BY k ORDER BY n, id";
    check(
        "lag(s); lead(n + 1, 3, -7); lag(x, -2); lead(price, 0); lag(day, 9223372036854775807)",
        &[window],
    )
    .await?;
    let calls = "first_value(s); last_value(n); nth_value(x, 3); nth_value(id, -2)";
    check(
        calls,
        &[
            window,
            &format!("{window} ROWS BETWEEN 2 FOLLOWING AND 4 FOLLOWING"),
        ],
    )
    .await
}

async fn nulls_are_skipped() -> Result {
    let window = "PARTITION BY k ORDER BY n, id";
    let ignoring = |calls: &str| calls.replace(';', " IGNORE NULLS;") + " IGNORE NULLS";
    let shifts = "lag(s); lead(n, 3, -7); lag(CASE WHEN id % 9 = 0 THEN x END, 2); lag(x, -2); lead(id); \
        lag(nullif(k, k), 1, 5); lead(n, 1000)";
    check(&ignoring(shifts), &[window, "ORDER BY id DESC"]).await?;
    let places = "first_value(s); last_value(n); last_value(CASE WHEN id % 9 = 0 THEN price END); \
        nth_value(x, 3); nth_value(s, -2); nth_value(n, 0); first_value(nullif(k, k))";
    let frames = [
        "",
        "ROWS BETWEEN 2 FOLLOWING AND 4 FOLLOWING",
        "ROWS BETWEEN 20 PRECEDING AND 3 PRECEDING",
        "ROWS BETWEEN CURRENT ROW AND UNBOUNDED FOLLOWING",
    ]
    .map(|frame| format!("{window} {frame}"));
    check(&ignoring(places), &frames.each_ref().map(String::as_str)).await
}

async fn spreads() -> Result {
    let calls =
        "var(x); var_pop(n); stddev(id + 1e6); stddev_pop(id); var(price) FILTER (WHERE n > 20)";
    let windows = [
        "PARTITION BY k",
        "PARTITION BY k ORDER BY n",
        "PARTITION BY k ORDER BY id ROWS BETWEEN 40 PRECEDING AND 3 FOLLOWING",
    ];
    check(calls, &windows).await
}

/// Stock DataFusion takes the values that leave out of its moments, and so loses the later frames.
async fn a_variance_forgets_what_left_its_frame() -> Result {
    let session = Session::with(&["CREATE TABLE t (id INT, x DOUBLE) AS VALUES (1, 1e30), (2, 1), (3, 2), (4, 'inf'), (5, 3), (6, 7)"]).await?;
    let run = session.run("SELECT s FROM (SELECT id, var(x) OVER (ORDER BY id ROWS 1 PRECEDING) AS s FROM t) WHERE id % 3 = 0").await?;
    ensure_on_device(&run)?;
    assert_eq!(run.sorted_rows(), ["0.5", "8"]);
    Ok(())
}

const AGGREGATES: &str = "count(*); count(n); sum(n); sum(x); avg(x); avg(price); min(s); max(x)";

async fn frames_of_rows_and_groups() -> Result {
    let windows = [
        "",
        "PARTITION BY k",
        "PARTITION BY k ORDER BY id ROWS UNBOUNDED PRECEDING",
        "PARTITION BY k ORDER BY id ROWS BETWEEN 40 PRECEDING AND 3 PRECEDING",
        "PARTITION BY k ORDER BY id ROWS BETWEEN 1 FOLLOWING AND UNBOUNDED FOLLOWING",
        "PARTITION BY k ORDER BY n GROUPS BETWEEN 2 PRECEDING AND 1 FOLLOWING",
    ];
    check(AGGREGATES, &windows).await
}

async fn frames_of_values() -> Result {
    let windows = [
        "PARTITION BY k ORDER BY n",
        "PARTITION BY k ORDER BY n RANGE BETWEEN 3 PRECEDING AND 1 PRECEDING",
        "ORDER BY n DESC RANGE BETWEEN 2 PRECEDING AND 5 FOLLOWING",
        "ORDER BY x NULLS FIRST RANGE BETWEEN 0.25 FOLLOWING AND 1.5 FOLLOWING",
        "ORDER BY price RANGE BETWEEN 1.25 PRECEDING AND CURRENT ROW",
        "PARTITION BY k ORDER BY day DESC RANGE BETWEEN INTERVAL '1 month' PRECEDING AND INTERVAL '3 days' FOLLOWING",
        "ORDER BY ts RANGE INTERVAL '2 hours' PRECEDING",
    ];
    check("count(*); sum(id)", &windows).await
}

async fn filtered_aggregates() -> Result {
    let calls = "count(*) FILTER (WHERE n > 20); sum(price) FILTER (WHERE x < 3); avg(x) FILTER (WHERE n % 9 = 0); \
        min(s) FILTER (WHERE n > 35); max(day) FILTER (WHERE s IS NULL); count(s) FILTER (WHERE false)";
    check(
        calls,
        &[
            "PARTITION BY k",
            "PARTITION BY k ORDER BY n",
            "ORDER BY id ROWS BETWEEN 3 PRECEDING AND 1 FOLLOWING",
        ],
    )
    .await
}

async fn wide_frames() -> Result {
    let session = Session::with(&[
        "CREATE TABLE t AS SELECT value AS id, value * 48271 % 100003 AS v FROM range(40000)",
    ])
    .await?;
    for rows in [31, 32, 1023, 1100, 35000] {
        let sql = format!(
            "SELECT id, max(v) OVER w, sum(v) OVER w FROM t WINDOW w AS (ORDER BY id DESC ROWS BETWEEN {rows} PRECEDING AND 1 FOLLOWING)"
        );
        ensure_on_device(&session.same_by(Route::Pinned, &sql).await?)?;
    }
    Ok(())
}

async fn bounds_do_not_wrap() -> Result {
    let session = Session::with(&[
        "CREATE TABLE six AS SELECT value AS v FROM range(6)",
        "CREATE TABLE tiny (v TINYINT, u TINYINT UNSIGNED) AS VALUES (120, 250), (127, 255), (-128, 0), (-120, 3), (NULL, NULL)",
    ])
    .await?;
    let sql = "SELECT count(*) OVER (ORDER BY v DESC ROWS BETWEEN 2147483645 PRECEDING AND 2147483645 FOLLOWING) FROM six";
    for run in session.same_both_ways(sql).await? {
        ensure_on_device(&run)?;
        assert_eq!(run.rows(), ["6"; 6]);
    }
    for key in ["v", "v DESC", "v NULLS FIRST", "u", "u DESC NULLS LAST"] {
        for frame in [
            "CURRENT ROW AND 10 FOLLOWING",
            "10 PRECEDING AND 5 PRECEDING",
            "5 FOLLOWING AND 10 FOLLOWING",
        ] {
            let sql =
                format!("SELECT v, count(*) OVER (ORDER BY {key} RANGE BETWEEN {frame}) FROM tiny");
            ensure_on_device(&session.same(&sql).await?)?;
        }
    }
    Ok(())
}

/// Stock DataFusion subtracts the values that leave, and so gives 0 and NaN for the later frames.
async fn a_float_sum_forgets_what_left_its_frame() -> Result {
    let session = Session::with(&["CREATE TABLE t (id INT, x DOUBLE) AS VALUES (1, 1e30), (2, 1), (3, 2), (4, 'inf'), (5, 3), (6, 4)"]).await?;
    let run = session.run("SELECT s FROM (SELECT id, sum(x) OVER (ORDER BY id ROWS 1 PRECEDING) AS s FROM t) WHERE id % 3 = 0").await?;
    ensure_on_device(&run)?;
    assert_eq!(run.sorted_rows(), ["3", "7"]);
    Ok(())
}

async fn a_bounded_dense_rank_sorts_few_rows() -> Result {
    let session = Session::with(&[TABLE]).await?;
    for window in [
        "PARTITION BY k ORDER BY n DESC",
        "PARTITION BY k ORDER BY x, s",
        "ORDER BY price",
    ] {
        let sql = format!(
            "SELECT id, r FROM (SELECT id, dense_rank() OVER ({window}) AS r FROM t) WHERE r <= 3"
        );
        session.same_by(Route::Streamed, &sql).await?;
        let run = session.same_by(Route::Pinned, &sql).await?;
        ensure_on_device(&run)?;
        run.ensure_counted(&["strategy_bounded_ranks"])?;
        let text = run.to_string();
        let window = text
            .lines()
            .find(|line| line.contains("CudaWindowExec"))
            .ok_or("no window")?;
        assert!(!window.contains("output_rows=700"), "{run}");
    }
    Ok(())
}

async fn stacked_windows_keep_their_order() -> Result {
    let session = Session::with(&[TABLE]).await?;
    for sql in [
        "SELECT id, sum(n) OVER (PARTITION BY k), rank() OVER (PARTITION BY k ORDER BY x), lag(n) OVER (ORDER BY id DESC) FROM t ORDER BY id",
        "SELECT id, first_value(n) OVER (ORDER BY id), lead(n) OVER (ORDER BY id DESC), nth_value(n, 2) OVER (ORDER BY id DESC) FROM t",
        "SELECT k, id, row_number() OVER (PARTITION BY k ORDER BY id) FROM t ORDER BY k, id",
        "SELECT k, sum(x) / sum(sum(x)) OVER () FROM t GROUP BY k",
    ] {
        for run in session.same_both_ways(sql).await? {
            ensure_on_device(&run)?;
        }
    }
    Ok(())
}

async fn sorted_input_streams_on_the_cpu() -> Result {
    let session = Session::new("always")?;
    let sql = "SELECT value, sum(value) OVER (ORDER BY value ROWS 2 PRECEDING) FROM range(1000000000000) LIMIT 3";
    assert_eq!(session.same(sql).await?.count("CudaWindowExec"), 0);
    Ok(())
}

async fn past_the_memory_limit() -> Result {
    let session = Session::with(&[&super::table(70_000, 50)]).await?;
    for route in Route::BOTH {
        session.set("cuda.memory_limit", "none")?;
        session.take(route).await?;
        let pinned = session.ctx.cuda_memory_used()?;
        session.set("cuda.memory_limit", pinned + (1500 << 10))?;
        for (calls, strategy) in [
            ("sum(v) OVER w, lag(v) OVER w", "key_ranges"),
            ("cume_dist() OVER w", "key_ranges"),
            (
                "avg(v / 8.0) OVER (PARTITION BY k % 2)",
                "strategy_host_window",
            ),
            ("count(*) OVER ()", "strategy_host_window"),
        ] {
            let run = session
                .same_by(
                    route,
                    &format!("SELECT v, {calls} FROM t WINDOW w AS (PARTITION BY k ORDER BY v)"),
                )
                .await;
            run?.ensure_counted(&[strategy])?;
        }
        session.ensure_memory_returns_to(pinned).await?;
    }
    Ok(())
}

async fn other_functions_stay_on_the_cpu() -> Result {
    let session = Session::with(&[&super::table(500, 7)]).await?;
    session.set("cuda.mode", "always")?;
    for call in [
        "corr(v, k)",
        "median(v)",
        "array_agg(v)",
        "count(DISTINCT v) FILTER (WHERE v > 9)",
    ] {
        let sql =
            format!("SELECT v, {call} OVER (PARTITION BY k ORDER BY v ROWS 3 PRECEDING) FROM t");
        let run = session.same(&sql).await?;
        assert_eq!(run.count("CudaWindowExec"), 0, "{run}");
    }
    Ok(())
}
