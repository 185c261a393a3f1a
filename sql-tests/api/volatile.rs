//! Each mention of a volatile function is evaluated once for each row.

use crate::harness::{Result, Route, Session, trials};

trials![equal_calls_are_not_merged, a_filter_is_drawn_once];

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
