//! Joins: every type, and the faults that other engines have shipped.

use std::time::Duration;

use datafusion::physical_plan::execute_stream;
use datafusion::prelude::ParquetReadOptions;
use datafusion_cuda::CudaSessionExt;
use futures::StreamExt;

use crate::harness::{Result, Route, Run, Session, ensure, ensure_says, trials};
use crate::plan::{metric, nodes};

trials![
    faults_of_other_engines,
    every_type_on_every_kind_of_table,
    keys_of_every_type_match_across_encodings,
    cross_and_nested_loop_joins,
    rows_stay_on_the_device_between_operators,
    the_smaller_side_builds,
    a_large_table_is_built_by_regions,
    pairs_come_in_bounded_batches,
    a_limit_ends_a_join_of_billions,
    the_tables_keys_keep_rows_off_the_link,
    unions_stay_on_the_device,
    a_scan_on_the_cpu_still_prunes,
    an_error_is_stocks_and_only_of_a_row_that_joins,
    a_needed_order_keeps_a_join_on_the_cpu,
    a_dropped_join_frees_its_memory,
    explain_lists_scans_only_when_asked,
];

const STOCK_JOINS: [&str; 4] = [
    "HashJoinExec",
    "NestedLoopJoinExec",
    "CrossJoinExec",
    "SortMergeJoinExec",
];

fn ensure_joined_on_device(run: &Run) -> Result {
    let stock: usize = STOCK_JOINS.iter().map(|name| run.count(name)).sum();
    ensure!(
        stock == 0 && run.count("CudaJoinExec") > 0,
        "a join is stock's in\n{run}"
    );
    run.ensure_counted(&[
        "strategy_dense_join",
        "strategy_hashed_join",
        "strategy_band_join",
    ])
}

/// Compares `sql` with stock: streamed, pinned, and with each of the tables `l` and `r` pinned alone.
async fn same_every_way(session: &Session, sql: &str) -> Result<Vec<Run>> {
    let mut runs = Vec::new();
    for pinned in [&[][..], &["l"], &["r"], &["l", "r"]] {
        session.take(Route::Streamed).await?;
        for table in pinned {
            session.ctx.cuda_pin(table, &[]).await?;
        }
        let run = session.same(sql).await?;
        ensure_joined_on_device(&run)?;
        ensure!(
            run.count("CudaScanExec") >= pinned.len(),
            "a pin is not read in\n{run}"
        );
        runs.push(run);
    }
    Ok(runs)
}

pub(super) async fn tables(left: &str, right: &str) -> Result<Session> {
    Session::with(&[
        &format!("CREATE TABLE l AS {left}"),
        &format!("CREATE TABLE r AS {right}"),
    ])
    .await
}

async fn faults_of_other_engines() -> Result {
    let dictionary = |values| {
        format!("SELECT arrow_cast(column1, 'Dictionary(Int32, Utf8)') AS k FROM (VALUES {values})")
    };
    let pairs =
        |values| format!("SELECT column1 AS k, CAST(column2 AS INT) AS v FROM (VALUES {values})");
    let exists = "SELECT v FROM l WHERE EXISTS (SELECT 1 FROM r WHERE l.k = r.k AND l.v <> r.v)";
    for (left, right, sql, rows) in [
        (
            pairs("(1, 4), (1, 9)"),
            pairs("(1, 4), (1, NULL)"),
            "SELECT v FROM l WHERE v NOT IN (SELECT v FROM r)",
            &[][..],
        ),
        (
            pairs("(1, 4), (1, 9), (1, NULL)"),
            pairs("(1, 4)"),
            "SELECT v FROM l WHERE v NOT IN (SELECT v FROM r)",
            &["9"],
        ),
        (
            pairs("(1, 9), (1, NULL)"),
            pairs("(1, 4)"),
            "SELECT v FROM l WHERE v NOT IN (SELECT v FROM r WHERE k > 1)",
            &["9", "NULL"],
        ),
        (
            pairs("(7, NULL), (NULL, NULL)"),
            pairs("(7, NULL), (NULL, NULL)"),
            "SELECT l.k FROM l JOIN r ON l.k = r.k AND (l.v IS NOT DISTINCT FROM r.v)",
            &["7"],
        ),
        (
            pairs("(3, 50)"),
            pairs("(3, 20), (3, 80)"),
            "SELECT l.v, r.v FROM l FULL JOIN r ON l.k = r.k AND l.v > r.v",
            &["50 20", "NULL 80"],
        ),
        (
            pairs("(3, 5)"),
            pairs("(3, 6), (3, 7), (3, 8)"),
            "SELECT l.v, r.v FROM l LEFT JOIN r ON l.k = r.k AND l.v > r.v",
            &["5 NULL"],
        ),
        (pairs("(1, 9)"), pairs("(1, NULL), (1, 0)"), exists, &["9"]),
        (pairs("(1, 9)"), pairs("(1, 0), (1, NULL)"), exists, &["9"]),
        (
            dictionary("('a'), ('c')"),
            dictionary("('a'), ('d')"),
            "SELECT l.k, r.k FROM l LEFT JOIN r ON l.k = r.k",
            &["a a", "c NULL"],
        ),
    ] {
        for run in same_every_way(&tables(&left, &right).await?, sql).await? {
            assert_eq!(run.sorted_rows(), rows, "{sql}");
        }
    }
    Ok(())
}

/// A query of each join type, on `test`.
pub(super) fn of_every_type(test: &str) -> Vec<String> {
    let pairs = ["INNER", "LEFT", "RIGHT", "FULL"]
        .map(|kind| format!("SELECT l.v, r.v, r.s FROM l {kind} JOIN r ON {test}"));
    let singles = [("LEFT", "l"), ("RIGHT", "r")]
        .into_iter()
        .flat_map(|(side, table)| {
            ["SEMI", "ANTI"].map(|kind| {
                format!("SELECT {table}.v, {table}.s FROM l {side} {kind} JOIN r ON {test}")
            })
        });
    let marks = [("l", "r"), ("r", "l")].map(|(own, other)| {
        format!(
            "SELECT v FROM {own} WHERE v % 5 = 0 OR EXISTS (SELECT 1 FROM {other} WHERE {test})"
        )
    });
    pairs.into_iter().chain(singles).chain(marks).collect()
}

pub(super) fn rows_with(key: &str, rows: usize) -> String {
    format!(
        "SELECT nullif({key}, 3) AS k, value AS v, 'a text that is not inline ' || (value % 7) AS s FROM range({rows})"
    )
}

async fn every_type_on_every_kind_of_table() -> Result {
    let mut types = std::collections::BTreeSet::new();
    for (key, strategy, repeats) in [
        ("value", "strategy_dense_join", false),
        ("value / 3", "strategy_dense_join", true),
        ("value * 79190000171 - 5", "strategy_hashed_join", false),
        ("value % 40 * 79190000171", "strategy_hashed_join", true),
    ] {
        let session = tables(
            &rows_with(&key.replace("value", "(value + 30)"), 100),
            &rows_with(key, 120),
        )
        .await?;
        for test in ["l.k = r.k", "l.k = r.k AND (l.v + r.v) % 4 > 0"] {
            for sql in of_every_type(test) {
                for run in session.same_both_ways(&sql).await? {
                    ensure_joined_on_device(&run)?;
                    run.ensure_counted(&[strategy])?;
                    assert_eq!(run.metric("strategy_repeated_keys") > 0, repeats, "{run}");
                    let plan = run.to_string();
                    types.extend(
                        plan.split("join_type=")
                            .nth(1)
                            .and_then(|rest| Some(rest.split_once(',')?.0.to_owned())),
                    );
                }
            }
        }
    }
    assert_eq!(types.len(), 10, "{types:?}");
    Ok(())
}

async fn keys_of_every_type_match_across_encodings() -> Result {
    let columns = "CAST(n AS TINYINT) AS tiny, CAST(n AS INT) AS whole, n % 2 = 0 AS flag, CAST(n AS DECIMAL(30, 2)) AS money, \
        CASE n WHEN 5 THEN -0.0 * side WHEN 6 THEN 'NaN'::DOUBLE ELSE n END AS x, to_timestamp(n) AS moment, \
        'a text that is not inline ' || n AS s, arrow_cast('c' || n, 'Dictionary(Int8, Utf8)') AS coded, \
        CASE n WHEN 7 THEN 9223372036854775807 WHEN 8 THEN -9223372036854775808 ELSE n END AS far, value AS v";
    let side = |shift: i32, side: i32| {
        format!(
            "SELECT {columns} FROM (SELECT value, nullif(value % 12 + {shift}, 4) AS n, {side} AS side FROM range(60))"
        )
    };
    let session = tables(&side(-2, 1), &side(3, -1)).await?;
    for keys in [
        "tiny",
        "money",
        "x",
        "moment",
        "s",
        "coded",
        "far",
        "tiny, whole",
        "flag, s, x",
        "whole, far",
    ] {
        let equal = |operator| {
            Vec::from_iter(
                keys.split(", ")
                    .map(|key| format!("(l.{key} {operator} r.{key})")),
            )
            .join(" AND ")
        };
        same_every_way(
            &session,
            &format!("SELECT l.v, r.v, r.coded FROM l JOIN r ON {}", equal("=")),
        )
        .await?;
        let sql = format!(
            "SELECT l.v, r.v FROM l LEFT JOIN r ON {}",
            equal("IS NOT DISTINCT FROM")
        );
        session
            .same_both_ways(&sql)
            .await?
            .iter()
            .try_for_each(ensure_joined_on_device)?;
    }
    for operator in ["INTERSECT", "EXCEPT"] {
        same_every_way(
            &session,
            &format!("SELECT s, whole FROM l {operator} SELECT s, whole FROM r"),
        )
        .await?;
    }
    same_every_way(
        &session,
        "SELECT l.v, r.v FROM l JOIN r ON l.tiny + 1 = r.far",
    )
    .await
    .map(drop)
}

async fn cross_and_nested_loop_joins() -> Result {
    let session = tables(&rows_with("value", 30), &rows_with("value * 2", 9)).await?;
    same_every_way(&session, "SELECT l.v, r.s FROM l, r").await?;
    for sql in of_every_type("l.k < r.k - 4") {
        same_every_way(&session, &sql).await?;
    }
    Ok(())
}

async fn rows_stay_on_the_device_between_operators() -> Result {
    let session = tables(&rows_with("value % 500", 40_000), &rows_with("value", 400)).await?;
    let sql = "SELECT r.s, sum(l.v * n) AS total FROM l JOIN r ON l.k = r.k \
        JOIN (SELECT k, count(*) AS n FROM l GROUP BY k HAVING sum(v) > 0) g ON g.k = r.k \
        WHERE l.v > (SELECT avg(v) FROM r) GROUP BY r.s ORDER BY total DESC LIMIT 3";
    for run in same_every_way(&session, sql).await? {
        assert_eq!(
            (run.count("CudaJoinExec"), run.count("AggregateExec")),
            (2, 0),
            "{run}"
        );
        assert!(run.metric("bytes_to_host") < 4000, "{run}");
    }
    Ok(())
}

async fn the_smaller_side_builds() -> Result {
    let session = tables(&rows_with("value % 50", 5000), &rows_with("value", 50)).await?;
    session.set("datafusion.optimizer.join_reordering", false)?;
    for sql in of_every_type("l.k = r.k") {
        let run = session.same_by(Route::Pinned, &sql).await?;
        ensure_joined_on_device(&run)?;
        assert_eq!(run.metric("strategy_repeated_keys"), 0, "{run}");
    }
    Ok(())
}

async fn a_large_table_is_built_by_regions() -> Result {
    let key = "nullif(value / 2 % 1000000, 77) * 79190000171";
    let session = tables(&rows_with(key, 2_200_000), &rows_with(key, 5000)).await?;
    session.set("datafusion.optimizer.join_reordering", false)?;
    let sql = "SELECT count(*), sum(l.v * r.v) FROM l JOIN r ON l.k = r.k";
    let run = session.same_by(Route::Streamed, sql).await?;
    run.ensure_counted(&["strategy_partitioned"])
}

async fn pairs_come_in_bounded_batches() -> Result {
    // One row's pairs take several turns.
    let session = tables(&rows_with("value / 2990", 3000), &rows_with("value / 3", 9)).await?;
    session.set("datafusion.optimizer.join_reordering", false)?;
    session.set("cuda.memory_limit", "1200K")?;
    for test in [
        "l.k = r.k",
        "l.k = r.k AND l.v = r.v * 300",
        "l.k = r.k AND l.v + r.v > 2990",
    ] {
        for sql in of_every_type(test) {
            let run = session.same_by(Route::Streamed, &sql).await?;
            ensure_joined_on_device(&run)?;
            assert_eq!(run.metric("strategy_host_join"), 0, "{run}");
        }
    }
    session.ensure_memory_returns().await
}

async fn a_limit_ends_a_join_of_billions() -> Result {
    let session = Session::new("strict")?;
    let rows = if session.is_emulated().await? {
        1000
    } else {
        60_000
    };
    let session = tables(&rows_with("0", rows), &rows_with("0", 70_000)).await?;
    for route in Route::BOTH {
        session.set("cuda.memory_limit", "none")?;
        session.take(route).await?;
        session.set(
            "cuda.memory_limit",
            if rows > 1000 { "256M" } else { "24M" },
        )?;
        let run = session
            .run("SELECT l.v, r.v FROM l JOIN r USING (k) LIMIT 5")
            .await?;
        ensure_joined_on_device(&run)?;
        assert_eq!(run.rows().len(), 5);
        let few = if rows > 1000 { 70_000 } else { 700 };
        let run = session
            .run(&format!(
                "SELECT count(*) FROM l JOIN r USING (k) WHERE r.v < {few}"
            ))
            .await?;
        ensure_joined_on_device(&run)?;
        assert_eq!(run.rows(), [(rows * few).to_string()]);
    }
    Ok(())
}

async fn the_tables_keys_keep_rows_off_the_link() -> Result {
    let right = "SELECT value - 500 AS k, value * 48271 * 79190000171 AS v FROM range(200000)";
    let session = tables(&rows_with("value * 100 - 500", 2000), right).await?;
    session.set_partitions(1)?;
    let run = session
        .same_by(
            Route::Streamed,
            "SELECT sum(r.v), count(*) FROM l JOIN r USING (k)",
        )
        .await?;
    ensure_joined_on_device(&run)?;
    assert!(run.metric("bytes_to_device") < 700_000, "{run}");
    Ok(())
}

async fn unions_stay_on_the_device() -> Result {
    let session = tables(&rows_with("value % 500", 20_000), &rows_with("value", 400)).await?;
    let union = "SELECT k, sum(v) AS v FROM l GROUP BY k UNION ALL SELECT r.k, l.v FROM l JOIN r USING (k) \
        UNION ALL SELECT NULL, v * 2 FROM r WHERE v > 7";
    let sql = format!("SELECT k % 3, sum(v), count(*) FROM ({union}) GROUP BY 1");
    for run in same_every_way(&session, &sql).await? {
        assert_eq!(
            (run.count("CudaUnionExec"), run.count("UnionExec")),
            (1, 0),
            "{run}"
        );
        assert!(run.metric("bytes_to_host") < 4000, "{run}");
    }
    assert_eq!(session.same(union).await?.count("UnionExec"), 1);
    Ok(())
}

async fn a_scan_on_the_cpu_still_prunes() -> Result {
    let (session, folder) = (Session::new("strict")?, tempfile::tempdir()?);
    let path = format!("{}/r.parquet", folder.path().display());
    session.set_partitions(1)?;
    let rows = "SELECT value AS k, 'k' || (100000 + value) AS s FROM range(20000)";
    session
        .run(&format!(
            "COPY ({rows}) TO '{path}' OPTIONS (max_row_group_size 1000)"
        ))
        .await?;
    session
        .ctx
        .register_parquet("r", &path, ParquetReadOptions::default())
        .await?;
    session
        .run("CREATE TABLE l AS SELECT k, s FROM r WHERE k BETWEEN 4500 AND 5500")
        .await?;
    for keys in ["k", "s", "k, s"] {
        let run = session
            .same(&format!("SELECT sum(r.k) FROM l JOIN r USING ({keys})"))
            .await?;
        ensure_joined_on_device(&run)?;
        let scan = nodes(&run.plan)
            .into_iter()
            .rfind(|node| node.children().is_empty())
            .ok_or("no scan")?;
        assert!(
            scan.metrics().and_then(|metrics| metrics.output_rows()) <= Some(2000),
            "{run}"
        );
    }
    Ok(())
}

async fn an_error_is_stocks_and_only_of_a_row_that_joins() -> Result {
    let session = tables(&rows_with("value + 10", 5), &rows_with("value", 100)).await?;
    for route in Route::BOTH {
        session.take(route).await?;
        for sql in [
            "SELECT l.v FROM l JOIN r ON l.k = r.k AND 1 / (r.v - l.v - 10) > 0",
            "SELECT l.v FROM l JOIN r ON l.k = r.k WHERE 100 / (r.v - 12) <> 7",
            "SELECT l.v FROM l JOIN r ON l.k = 100 / r.v",
        ] {
            ensure_says(&session.error(sql).await?, &["Divide by zero"])?;
        }
        let run = session
            .run("SELECT count(*) FROM l JOIN r ON l.k = r.k WHERE 100 / (r.v - 50) <> 7")
            .await?;
        assert_eq!(run.rows(), ["5"]);
        ensure_joined_on_device(&run)?;
    }
    Ok(())
}

async fn a_needed_order_keeps_a_join_on_the_cpu() -> Result {
    let session = tables(&rows_with("value * 3", 50), "SELECT 1").await?;
    session.set_partitions(1)?;
    let sql = "SELECT value, s FROM l JOIN range(1000) ON k = value ORDER BY value";
    ensure_says(
        &session.error(sql).await?,
        &["strict", "result needs the order"],
    )?;
    session.set("cuda.mode", "always")?;
    let run = session.same(sql).await?;
    assert_eq!(
        (run.count("HashJoinExec"), run.count("SortExec")),
        (1, 0),
        "{run}"
    );
    ensure_says(
        &session.ctx.cuda_explain_all(sql).await?[0].reason,
        &["order"],
    )
}

async fn a_dropped_join_frees_its_memory() -> Result {
    let session = tables(&rows_with("value % 10", 1000), "SELECT 1").await?;
    let sql = "SELECT count(*) FROM l JOIN range(10000000000000) ON k = value % 1000000";
    let (state, logical) = session.ctx.sql(sql).await?.into_parts();
    let plan = state.create_physical_plan(&logical).await?;
    let mut rows = execute_stream(plan.clone(), state.task_ctx())?;
    while metric(&plan, "bytes_to_device") < 100_000 {
        ensure!(
            tokio::time::timeout(Duration::from_millis(50), rows.next())
                .await
                .is_err(),
            "it ended"
        );
    }
    assert!(metric(&plan, "strategy_dense_join") > 0);
    drop(rows);
    session.ensure_memory_returns().await
}

async fn explain_lists_scans_only_when_asked() -> Result {
    let session = tables(
        &rows_with("value", 5),
        "SELECT value AS k, [arrow_cast(value, 'Float16')] AS list FROM range(5)",
    )
    .await?;
    let sums = "SELECT sum(v) FROM l JOIN r USING (k)";
    let listed = async |arguments: String| {
        session
            .run(&format!(
                "SELECT operator, runs_on FROM cuda_explain({arguments})"
            ))
            .await
    };
    assert_eq!(
        listed(format!("'{sums}'")).await?.rows(),
        ["aggregate gpu", "join gpu"]
    );
    assert_eq!(
        listed(format!("'{sums}', 'all'")).await?.rows(),
        ["aggregate gpu", "join gpu", "scan cpu", "scan cpu"]
    );
    ensure_says(
        &session
            .error(&format!("SELECT * FROM cuda_explain('{sums}', 'some')"))
            .await?,
        &["'all'", "some"],
    )?;
    session.set("cuda.mode", "always")?;
    let lists = "SELECT v, list FROM l JOIN r USING (k)";
    assert_eq!(session.same(lists).await?.count("HashJoinExec"), 1);
    ensure_says(
        &session.ctx.cuda_explain_all(lists).await?[0].reason,
        &["List"],
    )
}
