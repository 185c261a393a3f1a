//! Large inputs and large queries. The emulator runs the first at a small size.

use std::time::{Duration, Instant};

use datafusion_cuda::CudaSessionExt;

use super::SMALL;
use crate::harness::{Result, Route, Session, ensure, ensure_says, trials};

trials![
    no_count_of_rows_wraps,
    no_count_of_groups_wraps,
    more_groups_than_the_limit_holds,
    a_query_past_a_limit_has_a_reason_at_once,
    a_query_below_the_limits_compiles,
    rows_of_many_columns_are_carried,
    no_text_of_the_users_reaches_a_kernel,
];

async fn sized(emulated: u64, real: u64) -> Result<(Session, u64)> {
    let session = Session::new("strict")?;
    session.set_partitions(8)?;
    let size = if session.is_emulated().await? {
        emulated
    } else {
        real
    };
    Ok((session, size))
}

async fn no_count_of_rows_wraps() -> Result {
    let (session, rows) = sized(100_000, 5_000_000_000).await?;
    let sql = format!("SELECT value % 2, count(*) FROM range({rows}) GROUP BY ROLLUP (value % 2)");
    let run = session.run(&sql).await?;
    let half = rows / 2;
    assert_eq!(
        run.sorted_rows(),
        [
            format!("0 {half}"),
            format!("1 {half}"),
            format!("NULL {rows}")
        ]
    );
    run.ensure_on_device(Route::Streamed)
}

/// Each of `groups` keys is in `times` rows.
async fn ensure_groups(session: &Session, groups: u64, times: u64) -> Result<usize> {
    let rows = groups * times;
    let sql = format!(
        "SELECT count(*), sum(k), min(n), max(n) FROM \
         (SELECT value % {groups} AS k, count(*) AS n FROM range({rows}) GROUP BY k)"
    );
    let run = session.run(&sql).await?;
    assert_eq!(
        run.rows(),
        [format!(
            "{groups} {} {times} {times}",
            groups * (groups - 1) / 2
        )]
    );
    run.ensure_on_device(Route::Streamed)?;
    Ok(run.metric("spilled_to_host_bytes"))
}

async fn no_count_of_groups_wraps() -> Result {
    let (session, groups) = sized(50_000, 1_200_000_000).await?;
    ensure_groups(&session, groups, 1).await.map(drop)
}

async fn more_groups_than_the_limit_holds() -> Result {
    let (session, groups) = sized(50_000, 50_000_000).await?;
    session.set(
        "cuda.memory_limit",
        if groups > 50_000 { "64M" } else { "1M" },
    )?;
    assert!(ensure_groups(&session, groups, 2).await? >= 16 * groups as usize);
    Ok(())
}

fn list(count: usize, item: impl Fn(usize) -> String) -> String {
    Vec::from_iter((1..=count).map(item)).join(", ")
}

fn nested(session: &Session, depth: usize) -> Result<String> {
    session.set("datafusion.sql_parser.recursion_limit", 1000)?;
    Ok((0..depth).fold("v".to_owned(), |inner, n| format!("nullif({inner}, {n})")))
}

async fn a_query_past_a_limit_has_a_reason_at_once() -> Result {
    let session = Session::with(&[SMALL]).await?;
    let (keys, calls) = (
        |n| list(n, |n| format!("v * {}", n + 1)),
        |n| list(n, |n| format!("bit_xor(v % {n})")),
    );
    for (sql, reason) in [
        (
            format!("SELECT count(*) FROM t GROUP BY {}", keys(401)),
            "1 to 400",
        ),
        (
            format!("SELECT {} FROM t GROUP BY k", calls(400)),
            "1 to 400",
        ),
        (
            format!("SELECT v FROM t ORDER BY {} LIMIT 1", keys(128)),
            "127 fit",
        ),
    ] {
        let logical = session.ctx.sql(&sql).await?.into_unoptimized_plan();
        let start = Instant::now();
        session.stock_state().create_physical_plan(&logical).await?;
        let stock = start.elapsed();
        let placement = session.ctx.cuda_explain(&sql).await?.remove(0);
        let took = start.elapsed() - stock;
        println!("planning took {stock:?}, and {took:?} with the refusal");
        ensure_says(&placement.reason, &[reason])?;
        ensure!(
            took < 5 * stock + Duration::from_secs(1),
            "the refusal took {took:?}"
        );
    }
    let deep = nested(&session, 101)?;
    let long = format!("v IN ({})", list(2100, |n| format!("k + {n}")));
    for expression in [deep, long] {
        let sql = format!("SELECT max({expression}) FROM t");
        let placement = session.ctx.cuda_explain(&sql).await?.remove(0);
        assert_eq!(placement.cpu_expressions.len(), 1, "{placement:?}");
        session.same_by(Route::Streamed, &sql).await?;
    }
    Ok(())
}

async fn a_query_below_the_limits_compiles() -> Result {
    let words =
        "CREATE TABLE words AS SELECT k, 'a text that is not inline ' || (v * 977) AS s FROM t";
    let session = Session::with(&[SMALL, words]).await?;
    session.set("cuda.back_end", "compiled")?;
    let deep = nested(&session, 98)?;
    let distinct = |count| {
        let calls = list(count, |n| format!("count(DISTINCT v * {})", n + 1));
        format!("SELECT {calls} FROM t GROUP BY k")
    };
    for sql in [
        format!(
            "SELECT count(*) FROM t GROUP BY {}",
            list(390, |n| format!("v * {n}"))
        ),
        format!(
            "SELECT {} FROM t GROUP BY k",
            list(390, |n| format!("max(v * {n})"))
        ),
        format!(
            "SELECT {} FROM t GROUP BY k",
            list(98, |n| format!("sum(v / {n}.0)"))
        ),
        format!(
            "SELECT v FROM t ORDER BY {} LIMIT 1",
            list(120, |n| format!("v * {}", n + 1))
        ),
        format!(
            "SELECT max({deep}) FROM t WHERE v IN ({})",
            list(20_000, |n| (3 * n).to_string())
        ),
        format!(
            "SELECT k, count(*) FROM words WHERE {} GROUP BY k",
            Vec::from_iter((0..400).map(|n| format!("s LIKE '%{n}%7'"))).join(" OR ")
        ),
        format!(
            "SELECT k FROM words ORDER BY {} LIMIT 1",
            list(55, |n| format!("substr(s, {n})"))
        ),
        format!(
            "SELECT count(*) FROM words GROUP BY {}",
            list(55, |n| format!("substr(s, {n})"))
        ),
        // Each call has a small program of its own.
        distinct(20),
    ] {
        session.ensure_fused(&sql).await?;
        session.same_by(Route::Streamed, &sql).await?;
    }
    session.set("cuda.back_end", "interpreted")?;
    session
        .same_by(Route::Streamed, &distinct(390))
        .await
        .map(drop)
}

async fn rows_of_many_columns_are_carried() -> Result {
    let wide = |count| list(count, |n| format!("nullif(value * {n} % 11, 3) AS c{n}"));
    let tables = [("a", 1400), ("b", 900)].map(|(name, count)| {
        format!(
            "CREATE TABLE {name} AS SELECT value AS id, {} FROM range(40)",
            wide(count)
        )
    });
    let session = Session::with(&[SMALL, &tables[0], &tables[1]]).await?;
    session.set("cuda.mode", "always")?;
    for sql in [
        "SELECT * FROM a ORDER BY id DESC",
        "SELECT * FROM b JOIN t ON b.id = t.k",
        "SELECT * FROM t LEFT JOIN b ON b.id = t.k AND c1 > 2",
    ] {
        session.same_by(Route::Streamed, sql).await?;
    }
    // Steps compute each column, so this one is past the limit on operations. It must not fail while it runs.
    session
        .same("SELECT * FROM a WHERE c2 > 1 ORDER BY id DESC")
        .await
        .map(drop)
}

/// Programs are cached by their source, so the second query compiles only if its text changes one.
async fn no_text_of_the_users_reaches_a_kernel() -> Result {
    let mut compile_times = Vec::new();
    for (name, literal) in [
        ("plain", "plain"),
        ("\"\"; }\n#error */ '", "''\"); }\n#error /*\\"),
    ] {
        let table = format!(
            "CREATE TABLE t AS SELECT value % 3 AS \"k{name}\", '{literal}' || value AS \"s{name}\" FROM range(99)"
        );
        let sql = format!(
            "SELECT \"k{name}\", max(coalesce(nullif(\"s{name}\", '{literal}'), '{literal}!')) AS \"m{name}\" FROM t \
             WHERE \"s{name}\" <> '{literal}7' GROUP BY 1 ORDER BY 2 LIMIT 2"
        );
        let session = Session::with(&[&table]).await?;
        session.set("cuda.back_end", "compiled")?;
        session.ensure_fused(&sql).await?;
        compile_times.push(
            session
                .same_by(Route::Streamed, &sql)
                .await?
                .metric("compile_time"),
        );
    }
    // DataFusion counts each timer that was touched as a nanosecond.
    assert!(compile_times[1] < 1000, "{compile_times:?}");
    Ok(())
}
