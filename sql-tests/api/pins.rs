//! Pinned tables: a cache that planning finds, and that never outlives the truth.

use std::path::Path;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Int64Array, RecordBatch};
use datafusion::datasource::MemTable;
use datafusion_cuda::CudaSessionExt;

use super::{SMALL, SMALL_SUMS, SUMS, table};
use crate::harness::{Result, Route, Run, Session, ensure_says, trials};

trials![
    sql_functions_pin_list_and_unpin,
    a_watcher_sees_a_pin_begin_grow_and_end,
    a_pinned_query_uploads_no_rows,
    a_pin_holds_the_columns_asked_for,
    columns_of_other_types_are_left_out_and_named,
    views_prepared_statements_and_dataframes_use_the_pin,
    writes_drop_the_pin,
    a_change_to_any_batch_drops_the_pin,
    a_dropped_or_replaced_table_loses_its_pin,
    a_running_plan_keeps_its_pin,
    names_resolve_as_in_sql,
    a_pin_belongs_to_its_session,
    a_change_of_files_drops_the_pin,
    a_file_is_pinned_by_its_name,
    a_pin_is_a_flag_on_cached_columns,
    expressions_inside_a_parquet_scan_fuse,
    scans_that_a_pin_would_not_speed_up_are_right,
];

async fn pinned_small() -> Result<Session> {
    let session = Session::with(&[SMALL]).await?;
    session.ctx.cuda_pin("t", &[]).await?;
    Ok(session)
}

async fn ensure_sums(session: &Session, sql: &str, route: Route, rows: &[&str]) -> Result {
    let run = session.run(sql).await?;
    assert_eq!(run.sorted_rows(), rows, "{sql}");
    run.ensure_on_device(route)
}

async fn sql_functions_pin_list_and_unpin() -> Result {
    let session = Session::with(&[SMALL]).await?;
    let columns = "SELECT table_name, rows, bytes > 0, replace(columns, ' ', ''), skipped_columns";
    // Pinning again replaces the copy.
    for function in ["cuda_pin('t')", "cuda_pin('t')", "cuda_tables()"] {
        let run = session.run(&format!("{columns} FROM {function}")).await?;
        assert_eq!(run.rows(), ["t 100 true k,v (empty)"]);
    }
    let bytes = session.ctx.cuda_tables().await?[0].bytes;
    assert!(session.ctx.cuda_memory_used()? >= bytes);
    ensure_sums(&session, SUMS, Route::Pinned, &SMALL_SUMS).await?;

    let unpin = "SELECT table_name, unpinned FROM cuda_unpin('t')";
    assert_eq!(session.run(unpin).await?.rows(), ["t true"]);
    assert_eq!(session.run(unpin).await?.rows(), ["t false"]);
    assert!(session.pinned().await?.is_empty());
    assert_eq!(session.ctx.cuda_memory_used()?, 0);
    ensure_sums(&session, SUMS, Route::Streamed, &SMALL_SUMS).await
}

async fn a_watcher_sees_a_pin_begin_grow_and_end() -> Result {
    let session = Session::with(&[SMALL]).await?;
    let (sender, reports) = std::sync::mpsc::channel();
    session.ctx.cuda_watch_pins(move |progress| {
        assert_eq!((progress.table, progress.expected_rows), ("t", Some(100)));
        sender.send((progress.rows, progress.is_over)).unwrap();
    })?;
    session.ctx.cuda_pin("t", &[]).await?;
    let reports = Vec::from_iter(reports.try_iter());
    assert_eq!(reports[0], (0, false));
    assert_eq!(reports[reports.len() - 2..], [(100, false), (100, true)]);
    Ok(())
}

async fn a_pinned_query_uploads_no_rows() -> Result {
    let session = Session::with(&[&table(50_000, 10)]).await?;
    let [streamed, pinned] = session.same_both_ways(SUMS).await?;
    assert!(streamed.metric("bytes_to_device") >= 50_000, "{streamed}");
    assert!(pinned.metric("bytes_to_device") < 10_000, "{pinned}");
    Ok(())
}

async fn a_pin_holds_the_columns_asked_for() -> Result {
    let session = Session::with(&[SMALL]).await?;
    let pin = session.ctx.cuda_pin("t", &["v"]).await?;
    assert_eq!((pin.rows, pin.columns), (100, vec!["v".to_string()]));
    ensure_sums(&session, "SELECT sum(v) FROM t", Route::Pinned, &["4950"]).await?;
    ensure_sums(&session, SUMS, Route::Streamed, &SMALL_SUMS).await?;
    session
        .run("SELECT * FROM cuda_pin('t', 'v', 'k', 'v')")
        .await?;
    ensure_sums(&session, SUMS, Route::Pinned, &SMALL_SUMS).await
}

async fn columns_of_other_types_are_left_out_and_named() -> Result {
    let lists = "CREATE TABLE u AS SELECT [arrow_cast(v, 'Float16')] AS list, k, v FROM t";
    let session = Session::with(&[SMALL, lists]).await?;
    let pin = session.ctx.cuda_pin("u", &[]).await?;
    assert_eq!(pin.columns, ["k", "v"]);
    assert_eq!(pin.skipped_columns, ["list"]);
    let sums = "SELECT k, sum(v) FROM u GROUP BY k";
    ensure_sums(&session, sums, Route::Pinned, &SMALL_SUMS).await?;
    let top = "SELECT list FROM u ORDER BY v DESC LIMIT 1";
    ensure_sums(&session, top, Route::Streamed, &["[99]"]).await
}

async fn views_prepared_statements_and_dataframes_use_the_pin() -> Result {
    for pin_first in [true, false] {
        let session = Session::with(&[SMALL]).await?;
        if pin_first {
            session.take(Route::Pinned).await?;
        }
        session
            .run("CREATE VIEW inner_view AS SELECT v, k FROM t")
            .await?;
        session
            .run("CREATE VIEW sums AS SELECT k, sum(v) FROM inner_view GROUP BY k")
            .await?;
        let prepare = "PREPARE p(BIGINT) AS SELECT k, sum(v) FROM t WHERE v >= $1 GROUP BY k";
        session.run(prepare).await?;
        let (state, frame) = session.ctx.sql(SUMS).await?.into_parts();
        for route in [Route::Pinned, Route::Streamed, Route::Pinned] {
            session.take(route).await?;
            ensure_sums(&session, "SELECT * FROM sums", route, &SMALL_SUMS).await?;
            ensure_sums(&session, "EXECUTE p(0)", route, &SMALL_SUMS).await?;
            ensure_sums(&session, "EXECUTE p(98)", route, &["0 99", "2 98"]).await?;
            let run = Run::new(&state, frame.clone()).await?;
            assert_eq!(run.sorted_rows(), SMALL_SUMS);
            run.ensure_on_device(route)?;
        }
        session.run("INSERT INTO t VALUES (0, 1000)").await?;
        ensure_sums(&session, "EXECUTE p(100)", Route::Streamed, &["0 1000"]).await?;
    }
    Ok(())
}

async fn writes_drop_the_pin() -> Result {
    for mode in ["strict", "off"] {
        for (write, sum) in [
            ("INSERT INTO t VALUES (0, 50)", "5000"),
            ("INSERT INTO t SELECT k, sum(v) FROM t GROUP BY k", "9900"),
            ("UPDATE t SET v = 1", "100"),
            ("DELETE FROM t WHERE v > 2", "3"),
            ("EXPLAIN ANALYZE INSERT INTO t VALUES (0, 50)", "5000"),
        ] {
            let session = pinned_small().await?;
            session.set("cuda.mode", mode)?;
            session.run(write).await?;
            session.set("cuda.mode", "strict")?;
            ensure_sums(&session, "SELECT sum(v) FROM t", Route::Streamed, &[sum]).await?;
            assert!(session.pinned().await?.is_empty(), "{write}");
            session.take(Route::Pinned).await?;
            ensure_sums(&session, "SELECT sum(v) FROM t", Route::Pinned, &[sum]).await?;
        }
    }
    let session = pinned_small().await?;
    let rows = session.ctx.table("t").await?;
    rows.write_table("t", Default::default()).await?;
    ensure_sums(&session, "SELECT sum(v) FROM t", Route::Streamed, &["9900"]).await
}

async fn a_change_to_any_batch_drops_the_pin() -> Result {
    let batch = |value: i64| {
        RecordBatch::try_from_iter([("v", Arc::new(Int64Array::from(vec![value])) as ArrayRef)])
    };
    let (one, two) = (batch(1)?, batch(2)?);
    // Other threads check the larger table.
    for batches in [3, 4000] {
        let table = MemTable::try_new(one.schema(), vec![vec![one.clone(); batches]; 5])?;
        let partitions = table.batches.clone();
        let session = Session::new("strict")?;
        session.register("t", table)?;
        let sql = "SELECT sum(v) FROM t";
        for (changes, partition) in partitions.iter().enumerate() {
            session.take(Route::Pinned).await?;
            let sum = 5 * batches + changes;
            ensure_sums(&session, sql, Route::Pinned, &[&sum.to_string()]).await?;
            partition.write().await[batches - 1] = two.clone();
            ensure_sums(&session, sql, Route::Streamed, &[&(sum + 1).to_string()]).await?;
            assert!(session.pinned().await?.is_empty());
        }
    }
    Ok(())
}

async fn a_dropped_or_replaced_table_loses_its_pin() -> Result {
    let session = pinned_small().await?;
    session.run("DROP TABLE t").await?;
    assert!(session.pinned().await?.is_empty());
    assert_eq!(session.ctx.cuda_memory_used()?, 0);

    let session = pinned_small().await?;
    session
        .run("CREATE OR REPLACE TABLE t AS SELECT k, v + 1 AS v FROM t")
        .await?;
    ensure_sums(&session, "SELECT sum(v) FROM t", Route::Streamed, &["5050"]).await?;
    assert!(session.pinned().await?.is_empty());

    let session = pinned_small().await?;
    let few = session.run("SELECT * FROM t WHERE v < 3").await?;
    session.register_batches("t", vec![few.batches])?;
    ensure_sums(&session, "SELECT sum(v) FROM t", Route::Streamed, &["3"]).await
}

async fn a_running_plan_keeps_its_pin() -> Result {
    let session = pinned_small().await?;
    let plan = session.ctx.sql(SUMS).await?.create_physical_plan().await?;
    assert!(session.ctx.cuda_unpin("t").await?);
    let batches = datafusion::physical_plan::collect(plan.clone(), session.ctx.task_ctx()).await?;
    let run = Run {
        plan,
        batches,
        ..session.run(SUMS).await?
    };
    assert_eq!(run.sorted_rows(), SMALL_SUMS);
    run.ensure_on_device(Route::Pinned)
}

async fn names_resolve_as_in_sql() -> Result {
    let other = r#"CREATE TABLE s."T" AS SELECT v * 2 AS "V" FROM t"#;
    let session = Session::with(&[SMALL, "CREATE SCHEMA s", other]).await?;
    session
        .run(r#"SELECT * FROM cuda_pin('s."T"', 'V')"#)
        .await?;
    let sum = r#"SELECT sum(x."V") FROM datafusion.s."T" AS x"#;
    ensure_sums(&session, sum, Route::Pinned, &["9900"]).await?;
    ensure_sums(&session, SUMS, Route::Streamed, &SMALL_SUMS).await?;
    session.ctx.cuda_pin("datafusion.public.T", &[]).await?;
    ensure_sums(&session, SUMS, Route::Pinned, &SMALL_SUMS).await?;
    assert!(session.ctx.cuda_unpin("t").await?);
    assert_eq!(session.pinned().await?.len(), 1);
    Ok(())
}

async fn a_pin_belongs_to_its_session() -> Result {
    let session = pinned_small().await?;
    let other = Session::with(&["CREATE TABLE t AS VALUES (1), (2)"]).await?;
    assert!(other.pinned().await?.is_empty());
    ensure_sums(
        &other,
        "SELECT sum(column1) FROM t",
        Route::Streamed,
        &["3"],
    )
    .await?;
    ensure_sums(&session, SUMS, Route::Pinned, &SMALL_SUMS).await
}

async fn write_file(session: &Session, path: &Path, rows: usize) -> Result {
    let rows = format!("SELECT value % 3 AS k, value AS v FROM range({rows})");
    session
        .run(&format!("COPY ({rows}) TO '{}'", path.display()))
        .await?;
    Ok(())
}

/// A session whose `t` is a folder with one Parquet file, `a.parquet`, of the small table.
async fn over_parquet(folder: &Path) -> Result<Session> {
    let session = Session::new("strict")?;
    write_file(&session, &folder.join("a.parquet"), 100).await?;
    // DataFusion itself must see the folder's changes.
    session
        .run("SET datafusion.runtime.list_files_cache_limit = '0K'")
        .await?;
    let location = format!("{}/", folder.display());
    session
        .ctx
        .register_parquet("t", location, Default::default())
        .await?;
    Ok(session)
}

async fn a_change_of_files_drops_the_pin() -> Result {
    let folder = tempfile::tempdir()?;
    let session = over_parquet(folder.path()).await?;
    for (change, sums) in [
        ("add", ["0 1686", "1 1618", "2 1652"]),
        ("rewrite", ["0 1701", "1 1629", "2 1665"]),
        ("remove", SMALL_SUMS),
        ("insert", ["0 1684", "1 1617", "2 1650"]),
    ] {
        session.same_by(Route::Pinned, SUMS).await?;
        let file = folder.path().join("b.parquet");
        match change {
            "add" => write_file(&session, &file, 4).await?,
            "rewrite" => write_file(&session, &file, 10).await?,
            "remove" => std::fs::remove_file(file)?,
            _ => drop(session.run("INSERT INTO t VALUES (0, 1)").await?),
        }
        ensure_sums(&session, SUMS, Route::Streamed, &sums).await?;
        assert!(session.pinned().await?.is_empty(), "{change}");
    }
    Ok(())
}

async fn a_file_is_pinned_by_its_name() -> Result {
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("Trips.parquet");
    let ctx = Session::new("strict")?.ctx.enable_url_table();
    let session = Session { ctx };
    write_file(&session, &file, 100).await?;
    session
        .run(&format!("SELECT * FROM cuda_pin('{}')", file.display()))
        .await?;
    let sums = format!("SELECT k, sum(v) FROM '{}' GROUP BY k", file.display());
    ensure_sums(&session, &sums, Route::Pinned, &SMALL_SUMS).await?;
    write_file(&session, &file, 4).await?;
    ensure_sums(&session, &sums, Route::Streamed, &["0 3", "1 1", "2 2"]).await
}

async fn expressions_inside_a_parquet_scan_fuse() -> Result {
    let folder = tempfile::tempdir()?;
    let session = over_parquet(folder.path()).await?;
    for pushdown in [false, true] {
        session.set("datafusion.execution.parquet.pushdown_filters", pushdown)?;
        for sql in [
            "SELECT sum(v * 2), max(v * 2) FROM t",
            "SELECT v * k AS p, v FROM t ORDER BY p DESC, v LIMIT 3",
            "SELECT k, sum(v) FROM t WHERE v % 7 > 2 GROUP BY k",
        ] {
            let [_, pinned] = session.same_both_ways(sql).await?;
            session.ensure_fused(sql).await?;
            let stock_work = pinned.count("DataSourceExec") + pinned.count("FilterExec");
            assert_eq!(stock_work, 0, "{pinned}");
        }
    }
    Ok(())
}

async fn scans_that_a_pin_would_not_speed_up_are_right() -> Result {
    let session = pinned_small().await?;
    for sql in [
        "SELECT * FROM t",
        "SELECT v FROM t WHERE k = 1",
        "SELECT v FROM t LIMIT 3",
    ] {
        let run = session.same(sql).await?;
        assert!(!run.reads_pin(), "{run}");
    }
    assert_eq!(
        session.same("SELECT count(*) FROM t").await?.rows(),
        ["100"]
    );
    session.run("CREATE VIEW w AS SELECT * FROM t").await?;
    let refusal = session.error("SELECT * FROM cuda_pin('w')").await?;
    ensure_says(&refusal, &["view"])?;
    let mut words = refusal.split(|c: char| !c.is_alphanumeric());
    assert!(words.any(|word| word == "t"), "{refusal}");
    Ok(())
}

async fn a_pin_is_a_flag_on_cached_columns() -> Result {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("t.parquet").display().to_string();
    let copy = format!("COPY (SELECT value % 7 AS k, value AS v FROM range(50000)) TO '{path}'");
    let table = format!("CREATE EXTERNAL TABLE t STORED AS PARQUET LOCATION '{path}'");
    let (one, other) = (
        Session::with(&[&copy, &table]).await?,
        Session::with(&[&table]).await?,
    );
    // A file that is only just written is not cached.
    tokio::time::sleep(std::time::Duration::from_millis(50)).await;
    one.same_by(Route::Cached, SUMS).await?;
    other.take(Route::Cached).await?;
    let cached: usize = one
        .ctx
        .cuda_cache()
        .await?
        .iter()
        .map(|column| column.bytes)
        .sum();
    for session in [&one, &other] {
        assert_eq!(session.ctx.cuda_pin("t", &[]).await?.bytes, cached);
        assert_eq!(session.ctx.cuda_memory_used()?, cached);
    }
    assert_eq!(
        (
            one.ctx.cuda_cache().await?.len(),
            one.ctx.cuda_clear_cache().await?
        ),
        (0, 0)
    );
    one.ctx.cuda_unpin("t").await?;
    assert_eq!(one.ctx.cuda_memory_used()?, 0);
    // The other's flag keeps the columns, and a plain scan finds them.
    let run = one.same_by(Route::Cached, SUMS).await?;
    assert_eq!(
        [run.metric("columns_cached"), run.metric("columns_loaded")],
        [2, 0],
        "{run}"
    );
    drop(run);
    other.ctx.cuda_unpin("t").await?;
    let run = one.same_by(Route::Cached, SUMS).await?;
    assert_eq!(run.metric("columns_loaded"), 2, "{run}");
    Ok(())
}
