//! Each mention of a volatile function is evaluated once for each row.

use crate::harness::{Result, Route, Session, trials};

trials![
    equal_calls_are_not_merged,
    a_filter_is_drawn_once,
    the_device_draws_once_for_each_row
];

const TABLE: &str = "CREATE TABLE t AS SELECT value % 2 AS k, 's' || value AS s FROM range(100000)";

/// Each of `tests` is false once in far more than 10^20 runs.
async fn ensure_hold(tests: &[&str]) -> Result {
    let session = Session::with(&[TABLE]).await?;
    for test in tests {
        for (grouping, rows) in [("", &["true"][..]), (" GROUP BY k", &["true", "true"])] {
            let sql = format!("SELECT {test} FROM t{grouping}");
            assert_eq!(
                session.same_by(Route::Streamed, &sql).await?.rows(),
                rows,
                "{sql}"
            );
        }
    }
    Ok(())
}

async fn equal_calls_are_not_merged() -> Result {
    ensure_hold(&[
        "abs(corr(random(), random())) < 0.1",
        "abs(covar_pop(random() + k, random() + k) - var_pop(k)) < 0.02",
        "sum(random()) <> avg(random()) * count(*)",
        "median(random()) <> percentile_cont(random(), 0.5)",
        "first_value(random() ORDER BY random()) <> min(random())",
    ])
    .await
}

async fn a_filter_is_drawn_once() -> Result {
    let half =
        |call| format!("abs({call} FILTER (WHERE random() < 0.5) * 1.0 / count(*) - 0.5) < 0.05");
    let calls = [
        "count(reverse(s))",
        "count(DISTINCT md5(s))",
        "count(random())",
        "count(s)",
    ];
    ensure_hold(&calls.map(half).each_ref().map(String::as_str)).await
}

async fn the_device_draws_once_for_each_row() -> Result {
    let session = Session::with(&[TABLE]).await?;
    // The aggregate's several programs, and both sides' keys, must see the same draws.
    let sample = "(SELECT s, random() AS a, random() AS b FROM t WHERE random() < 0.3)";
    let sql = format!(
        "SELECT count(*) = count(DISTINCT s), count(*) = count(DISTINCT a), abs(count(*) - 30000) < 1500, \
         abs(corr(a, b)) < 0.06, abs(avg(a) - 0.5) < 0.02, min(b) >= 0 AND max(b) < 1, sum(a) FROM {sample}"
    );
    session.take(Route::Pinned).await?;
    let runs = [session.run(&sql).await?, session.run(&sql).await?];
    for run in &runs {
        assert!(
            run.rows()[0].starts_with(&"true ".repeat(6)),
            "{:?}",
            run.rows()
        );
        assert_eq!(
            [
                run.count("CudaFilterExec"),
                run.count("FilterExec"),
                run.metric("bytes_to_host") / 1000
            ],
            [1, 0, 0],
            "{run}"
        );
    }
    assert_ne!(runs[0].rows(), runs[1].rows());
    Ok(())
}
