//! Full sorts, and limits between device operators.

use std::sync::Arc;

use datafusion::arrow::array::AsArray;
use datafusion::execution::memory_pool::FairSpillPool;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion_cuda::CudaSessionExt;
use futures::TryStreamExt;

use super::table;
use crate::harness::{Result, Route, Run, Session, ensure, trials};
use crate::plan::nodes;

trials![
    a_top_k_does_not_reorder_the_limited_scan_below_it,
    a_limit_leaves_sorted_files_in_their_partitions,
    a_downloaded_batch_holds_only_its_own_text,
    nans_of_both_signs_go_to_the_ends,
    nulls_go_last_in_merges_too,
    any_keys_in_any_direction,
    long_text_is_refined,
    runs_spill_and_merge,
    auto_sorts_few_rows_on_the_host,
    limits_stay_on_the_device,
    a_sort_by_lists_stays_on_the_cpu,
    a_sort_follows_the_join_that_it_was_pushed_through,
];

fn ensure_sorted_on_device(run: &Run) -> Result {
    ensure!(
        run.count("CudaSortExec") == 1 && run.count("SortExec") == 0,
        "a stock sort in\n{run}"
    );
    run.ensure_counted(&["strategy_radix_sort"])
}

async fn nans_of_both_signs_go_to_the_ends() -> Result {
    for rows in [20, 2000] {
        let session = Session::with(&[&format!(
            "CREATE TABLE t AS SELECT value AS id, CASE value % 10 WHEN 3 THEN CAST('NaN' AS DOUBLE) \
             WHEN 7 THEN -CAST('NaN' AS DOUBLE) WHEN 5 THEN -0.0 ELSE value % 7 - 3.0 END AS x FROM range({rows})"
        )])
        .await?;
        for run in session
            .same_both_ways("SELECT id FROM t ORDER BY x, id")
            .await?
        {
            ensure_sorted_on_device(&run)?;
            let ids = run.rows();
            assert_eq!([&ids[0], &ids[rows - 1]], ["7", &(rows - 7).to_string()]);
        }
    }
    Ok(())
}

async fn nulls_go_last_in_merges_too() -> Result {
    let session = Session::with(&[
        "CREATE TABLE few AS VALUES (5), (NULL), (8)",
        "CREATE TABLE t AS SELECT CASE value % 3 WHEN 0 THEN 5 WHEN 2 THEN 8 END AS x FROM range(60000)",
    ])
    .await?;
    let run = session
        .same("SELECT * FROM few ORDER BY 1 DESC NULLS LAST")
        .await?;
    ensure_sorted_on_device(&run)?;
    assert_eq!(run.rows(), ["8", "5", "NULL"]);
    session.set("cuda.memory_limit", "1200K")?;
    let run = session
        .same("SELECT x FROM t ORDER BY x DESC NULLS LAST")
        .await?;
    assert!(run.metric("sorted_runs") > 1, "{run}");
    let mut rows = run.rows();
    rows.dedup();
    assert_eq!(rows, ["8", "5", "NULL"]);
    Ok(())
}

async fn any_keys_in_any_direction() -> Result {
    let session = Session::with(&[
        "CREATE TABLE t AS SELECT value AS id, nullif(value * 7919 % 23, 4) - 11 AS k, value % 3 = 0 AS flag, \
         CAST(value * 48271 % 1001 - 500 AS DECIMAL(30, 2)) AS price, 'name ' || nullif(value % 13, 2) AS s, \
         CAST(value * 31 % 17 AS REAL) / 3 AS x FROM range(15000)",
    ])
    .await?;
    for order in [
        "k DESC NULLS LAST, s NULLS FIRST, id",
        "flag, price DESC, id DESC",
        "x * k, upper(s) DESC, id",
    ] {
        for run in session
            .same_both_ways(&format!(
                "SELECT * FROM t WHERE id % 11 > 0 ORDER BY {order}"
            ))
            .await?
        {
            ensure_sorted_on_device(&run)?;
        }
    }
    Ok(())
}

async fn long_text_is_refined() -> Result {
    let session = Session::with(&[
        "CREATE TABLE t AS SELECT value AS id, CASE value % 4 \
         WHEN 0 THEN repeat('a long prefix ', 200) || (value * 7919 % 500) \
         WHEN 1 THEN repeat('a', CAST(value % 60 AS INT)) || repeat(chr(0), CAST(value % 3 AS INT)) \
         WHEN 2 THEN md5(CAST(value % 7 AS VARCHAR)) || 'é' || md5(CAST(value AS VARCHAR)) END AS s FROM range(2000)",
    ])
    .await?;
    for direction in ["", "DESC"] {
        let sql = format!("SELECT id, s FROM t ORDER BY s {direction}, id");
        ensure_sorted_on_device(&session.same_by(Route::Streamed, &sql).await?)?;
    }
    Ok(())
}

async fn runs_spill_and_merge() -> Result {
    let sql = "SELECT k, v, 'the row of ' || v AS name FROM t ORDER BY k DESC, v";
    for host_bytes in [None, Some(3 << 20)] {
        let mut runtime = RuntimeEnvBuilder::new();
        if let Some(bytes) = host_bytes {
            runtime = runtime.with_memory_pool(Arc::new(FairSpillPool::new(bytes)));
        }
        let session = Session::on(runtime.build_arc()?, "strict")?;
        session.set(
            "datafusion.execution.sort_spill_reservation_bytes",
            64 << 10,
        )?;
        session.set("datafusion.execution.batch_size", 512)?;
        session.run(&table(60_000, 100)).await?;
        for route in Route::BOTH {
            session.set("cuda.memory_limit", "none")?;
            session.take(route).await?;
            let pinned = session.ctx.cuda_memory_used()?;
            session.set("cuda.memory_limit", pinned + (1500 << 10))?;
            let run = session.same_by(route, sql).await?;
            assert!(run.metric("sorted_runs") > 1, "{run}");
            let spills = run
                .to_string()
                .lines()
                .any(|line| line.contains("spill_count") && !line.contains("spill_count=0"));
            assert_eq!(spills, host_bytes.is_some(), "{run}");
            drop(run);
            session.ensure_memory_returns_to(pinned).await?;
        }
    }
    Ok(())
}

async fn auto_sorts_few_rows_on_the_host() -> Result {
    let session = Session::with(&[&table(200_000, 10)]).await?;
    session.take(Route::Pinned).await?;
    session.set("cuda.mode", "auto")?;
    let run = session
        .same("SELECT k, sum(v) AS s FROM t GROUP BY k ORDER BY s")
        .await?;
    assert_eq!(
        (run.count("CudaSortExec"), run.metric("strategy_radix_sort")),
        (1, 0),
        "{run}"
    );
    Ok(())
}

async fn limits_stay_on_the_device() -> Result {
    let session = Session::with(&[&table(5000, 100)]).await?;
    for (rows, node) in [
        ("SELECT v FROM t ORDER BY v LIMIT 700", "CudaTopKExec"),
        (
            "SELECT v FROM t ORDER BY v LIMIT 700 OFFSET 30",
            "CudaLimitExec",
        ),
        ("SELECT v FROM t ORDER BY v OFFSET 4000", "CudaLimitExec"),
        (
            "SELECT count(*) AS v FROM t GROUP BY t.v LIMIT 700",
            "CudaLimitExec",
        ),
        (
            "SELECT v FROM t WHERE v % 2 = 0 UNION SELECT v FROM t WHERE v % 3 = 0",
            "CudaUnionExec",
        ),
        (
            "SELECT v FROM t INTERSECT SELECT v FROM t WHERE v % 3 = 0",
            "CudaJoinExec",
        ),
        (
            "SELECT v FROM t EXCEPT SELECT v FROM t WHERE v % 3 = 0",
            "CudaJoinExec",
        ),
    ] {
        let sql = format!("SELECT sum(v), max(v + 1) FROM ({rows})");
        session.same_by(Route::Streamed, &sql).await?;
        let run = session.same_by(Route::Pinned, &sql).await?;
        assert_eq!(run.count(node), 1, "{run}");
        // Kernels report their counts, and the radix sort those of its digits.
        let most = if run.metric("strategy_radix_sort") > 0 {
            10_000
        } else {
            1000
        };
        assert!(run.metric("bytes_to_host") < most, "{run}");
    }
    Ok(())
}

async fn a_sort_by_lists_stays_on_the_cpu() -> Result {
    let session =
        Session::with(&["CREATE TABLE t AS SELECT value AS v, [value] AS l FROM range(10)"])
            .await?;
    let sql = "SELECT l, row_number() OVER (ORDER BY v) FROM t ORDER BY l DESC";
    session.set("cuda.mode", "always")?;
    assert_eq!(session.same(sql).await?.count("CudaSortExec"), 0);
    assert_eq!(session.ctx.cuda_explain(sql).await?.len(), 2);
    let all = session.ctx.cuda_explain_all(sql).await?;
    let operators = Vec::from_iter(
        all.iter()
            .map(|placement| (&*placement.operator, placement.on_device)),
    );
    assert_eq!(
        operators,
        [("sort", false), ("window", true), ("scan", false)]
    );
    Ok(())
}

/// A spill writes all the buffers of each batch.
async fn a_downloaded_batch_holds_only_its_own_text() -> Result {
    let table = "CREATE TABLE t AS SELECT arrow_cast('over twelve bytes ' || value, 'Utf8View') AS s \
        FROM range(5000)";
    let session = Session::with(&[table]).await?;
    session.set("datafusion.execution.batch_size", 500)?;
    let sql = "SELECT s FROM t ORDER BY s";
    let run = session.same_by(Route::Streamed, sql).await?;
    assert!(run.batches.len() >= 10, "{run}");
    for batch in &run.batches {
        let views = batch.column(0).as_string_view();
        let held: usize = views.data_buffers().iter().map(|text| text.len()).sum();
        assert_eq!(held, views.total_buffer_bytes_used(), "{run}");
    }
    Ok(())
}

async fn a_sort_follows_the_join_that_it_was_pushed_through() -> Result {
    let (session, folder) = (Session::new("strict")?, tempfile::tempdir()?);
    for (table, rows) in [
        (
            "u",
            "SELECT value % 50 AS k, 's' || (value * 7919 % 20011) AS s FROM range(20000)",
        ),
        ("v", "SELECT value * 3 AS k FROM range(9)"),
    ] {
        let path = folder.path().join(format!("{table}.parquet"));
        session
            .write_parquet(rows, &path, super::scans::in_groups_of(5000))
            .await?;
        session.register_parquet(table, &path).await?;
    }
    for partitions in [1, 4] {
        session.set_partitions(partitions)?;
        for sql in [
            "SELECT u.s FROM u JOIN v USING (k) ORDER BY u.s",
            "SELECT s, k FROM u WHERE k NOT IN (SELECT k FROM v) ORDER BY k DESC, s",
        ] {
            let run = session.same(sql).await?;
            assert_eq!(
                ["CudaJoinExec", "CudaSortExec", "SortExec"].map(|node| run.count(node)),
                [1, 1, 0],
                "{run}"
            );
        }
    }
    Ok(())
}

/// Partitions run one after another here, so the first would take all the files.
async fn a_limit_leaves_sorted_files_in_their_partitions() -> Result {
    let (session, folder) = (Session::new("auto")?, tempfile::tempdir()?);
    session.set_partitions(3)?;
    let folder = folder.path().display();
    for file in 0..3 {
        let rows = format!("SELECT value AS id, value % 7 AS v FROM range({file}, 30, 3)");
        session
            .run(&format!("COPY ({rows}) TO '{folder}/{file}.parquet'"))
            .await?;
    }
    let table =
        format!("CREATE EXTERNAL TABLE t STORED AS PARQUET WITH ORDER (id) LOCATION '{folder}/'");
    session.run(&table).await?;
    let sql = "SELECT id FROM (SELECT id FROM t WHERE v % 3 <> 1 ORDER BY id LIMIT 12) ORDER BY id DESC LIMIT 1";
    let plan = session.ctx.sql(sql).await?.create_physical_plan().await?;
    let scan = nodes(&plan)
        .into_iter()
        .find(|node| node.children().is_empty());
    let scan = scan.ok_or("no scan")?;
    for partition in 0..3 {
        let rows = scan.execute(partition, session.ctx.task_ctx())?;
        let rows: Vec<_> = rows.try_collect().await?;
        assert_eq!(rows.iter().map(|batch| batch.num_rows()).sum::<usize>(), 10);
    }
    assert_eq!(session.run(sql).await?.rows(), ["16"]);
    Ok(())
}

async fn a_top_k_does_not_reorder_the_limited_scan_below_it() -> Result {
    let (session, folder) = (Session::new("auto")?, tempfile::tempdir()?);
    let file = folder.path().join("t.parquet").display().to_string();
    let rows = "SELECT value AS id, 100 - value AS v FROM range(100)";
    session
        .run(&format!(
            "COPY ({rows}) TO '{file}' OPTIONS (max_row_group_size 10)"
        ))
        .await?;
    session
        .run(&format!(
            "CREATE EXTERNAL TABLE t STORED AS PARQUET WITH ORDER (id) LOCATION '{file}'"
        ))
        .await?;
    let first = "(SELECT * FROM t ORDER BY id LIMIT 30) f";
    for mode in ["auto", "always"] {
        session.set("cuda.mode", mode)?;
        let top = format!("SELECT id FROM {first} ORDER BY v LIMIT 2");
        assert_eq!(session.run(&top).await?.rows(), ["29", "28"]);
        let joined =
            format!("SELECT count(*) FROM (VALUES (55), (77)) s (id) JOIN {first} ON s.id = f.id");
        assert_eq!(session.run(&joined).await?.rows(), ["0"]);
    }
    Ok(())
}
