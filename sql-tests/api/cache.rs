//! The cache of columns. A process has one, so each test runs in a child.

use std::fs;
use std::path::Path;

use datafusion_cuda::CudaSessionExt;

use futures::future::try_join_all;
use tempfile::TempDir;

use super::child::in_children;
use super::scans::{in_groups_of, rows};
use super::table;
use crate::harness::parquet::settle;
use crate::harness::{Result, Route, Run, Session, ensure, ensure_says};

in_children![
    a_second_query_uploads_nothing,
    files_that_change_are_read_again,
    tables_that_change_are_read_again,
    an_append_loads_only_the_new_rows,
    a_file_is_one_entry_for_all_sessions,
    queries_that_miss_at_once_load_once,
    a_cycle_does_not_thrash_and_new_work_moves_in,
    it_gives_way_to_queries_and_pins,
    it_goes_with_the_last_context,
    its_limit_is_checked,
    auto_fills_it_in_a_first_run,
    it_gets_the_row_groups_that_a_join_leaves,
];

const SUMS: &str = "SELECT k, sum(v), max(s) FROM t GROUP BY k";

async fn caching() -> Result<Session> {
    let session = Session::new("strict")?;
    session.take(Route::Cached).await?;
    Ok(session)
}

async fn write(session: &Session, path: &Path, range: std::ops::Range<usize>) -> Result {
    session
        .write_parquet(&rows(range), path, in_groups_of(500))
        .await?;
    settle().await;
    Ok(())
}

fn counts(run: &Run) -> (usize, usize) {
    (run.metric("columns_loaded"), run.metric("columns_cached"))
}

async fn cached_bytes(session: &Session) -> Result<usize> {
    Ok(session
        .ctx
        .cuda_cache()
        .await?
        .iter()
        .map(|column| column.bytes)
        .sum())
}

async fn a_second_query_uploads_nothing() -> Result {
    let (session, folder) = (caching().await?, TempDir::new()?);
    let path = folder.path().join("t.parquet");
    write(&session, &path, 0..3000).await?;
    for is_file in [false, true] {
        match is_file {
            true => session.register_parquet("t", &path).await?,
            false => drop(
                session
                    .run(&format!("CREATE TABLE t AS {}", rows(0..3000)))
                    .await?,
            ),
        }
        assert_eq!(counts(&session.same(SUMS).await?), (3, 0));
        let run = session.same(SUMS).await?;
        assert_eq!(
            (counts(&run), run.metric("bytes_to_device")),
            ((0, 3), 0),
            "{run}"
        );
        assert_eq!(
            counts(&session.same("SELECT k, max(id) FROM t GROUP BY k").await?),
            (1, 1)
        );
        // Pruning leaves a part of what is cached.
        assert_eq!(
            counts(
                &session
                    .same("SELECT s, sum(v) FROM t WHERE id < 600 OR id > 2900 GROUP BY s")
                    .await?
            ),
            (0, 3)
        );
        ensure_says(
            &session.ctx.cuda_explain_all(SUMS).await?[1].reason,
            &["cached"],
        )?;

        let source = if is_file {
            format!("file://{}", path.canonicalize()?.display())
        } else {
            "memory".into()
        };
        let listed = session
            .run("SELECT source, column_name, rows, CAST(bytes AS INT) / 1000 FROM cuda_cache()")
            .await?
            .sorted_rows();
        assert_eq!(
            listed,
            ["id 3000 6", "k 3000 3", "s 3000 3", "v 3000 6"]
                .map(|column| format!("{source} {column}"))
        );
        assert!(session.pinned().await?.is_empty());
        session.ensure_memory_returns().await?;
    }
    let bytes = cached_bytes(&session).await?;
    assert_eq!(
        session
            .run("SELECT * FROM cuda_clear_cache()")
            .await?
            .rows(),
        [bytes.to_string()]
    );
    assert_eq!(counts(&session.same(SUMS).await?), (3, 0));
    session.set("cuda.cache_limit", "0")?;
    assert_eq!(
        (
            counts(&session.same(SUMS).await?),
            cached_bytes(&session).await?
        ),
        ((3, 0), 0)
    );
    Ok(())
}

/// Checks that `sql` gives what mode `off` gives now, which may be an error.
async fn as_stock(session: &Session, sql: &str) -> Result {
    let outcomes = [session.run(sql).await, session.run_stock(sql).await];
    let [ours, stock] = outcomes.map(|run| run.ok().map(|run| run.sorted_rows()));
    ensure!(ours == stock, "{ours:?}, where stock has {stock:?}");
    Ok(())
}

async fn files_that_change_are_read_again() -> Result {
    for lists_anew in [false, true] {
        let (session, folder) = (caching().await?, TempDir::new()?);
        if lists_anew {
            session
                .run("SET datafusion.runtime.list_files_cache_limit = '0K'")
                .await?;
        }
        let [a, b] = ["a.parquet", "b.parquet"].map(|name| folder.path().join(name));
        // Uncompressed and plain, files of other values have one size and one footer.
        let write = async |path: &Path, factor: usize| {
            let sql = format!(
                "SELECT value % 7 AS k, value * {factor} % 1009 AS v, 'text' AS s FROM range(1009)"
            );
            session
                .write_parquet(
                    &sql,
                    path,
                    in_groups_of(2000)
                        .set_compression(datafusion::parquet::basic::Compression::UNCOMPRESSED)
                        .set_dictionary_enabled(false),
                )
                .await
        };
        write(&a, 3).await?;
        session.register_parquet("t", folder.path()).await?;
        session.register_parquet("one", &a).await?;
        for step in 0..8 {
            settle().await;
            for table in ["t", "one"] {
                as_stock(&session, &SUMS.replace("FROM t", &format!("FROM {table}"))).await?;
            }
            let time = fs::metadata(&a)?.modified()?;
            match step {
                0 => write(&a, 5).await?,
                1 => {
                    write(&a, 11).await?;
                    fs::File::options()
                        .write(true)
                        .open(&a)?
                        .set_modified(time)?;
                }
                2 | 4 => write(&b, 13 + step).await?,
                3 => fs::rename(&b, &a)?,
                5 => self::write(&session, &a, 0..700).await?,
                _ => drop(fs::remove_file(&b)),
            }
            for table in ["t", "one"] {
                as_stock(&session, &SUMS.replace("FROM t", &format!("FROM {table}"))).await?;
            }
        }
        session.same(&SUMS.replace("FROM t", "FROM one")).await?;
        assert_eq!(
            counts(&session.same(&SUMS.replace("FROM t", "FROM one")).await?),
            (0, 3)
        );
    }
    Ok(())
}

async fn tables_that_change_are_read_again() -> Result {
    let (session, mut answers) = (caching().await?, Vec::new());
    for change in [
        &format!("CREATE TABLE t AS {}", rows(0..1000)),
        "UPDATE t SET v = v + 1 WHERE k = 2",
        "DELETE FROM t WHERE v > 900",
        "INSERT INTO t VALUES (1, 99, -5, 'new')",
        &format!("CREATE OR REPLACE TABLE t AS {}", rows(1..1001)),
    ] {
        session.run(change).await?;
        let run = session.same(SUMS).await?;
        assert!(
            counts(&run).0 > 0 && !answers.contains(&run.sorted_rows()),
            "{run}"
        );
        answers.push(run.sorted_rows());
    }
    session.run("DROP TABLE t").await?;
    assert_eq!(cached_bytes(&session).await?, 0);
    Ok(())
}

async fn an_append_loads_only_the_new_rows() -> Result {
    let (session, folder) = (caching().await?, TempDir::new()?);
    write(&session, &folder.path().join("b.parquet"), 0..20_000).await?;
    for is_file in [false, true] {
        match is_file {
            true => session.register_parquet("t", folder.path()).await?,
            false => drop(
                session
                    .run(&format!("CREATE TABLE t AS {}", rows(0..20_000)))
                    .await?,
            ),
        }
        let first = session.same(SUMS).await?.metric("bytes_to_device");
        session.run("INSERT INTO t VALUES (1, 300, -70000, 'a text that sorts last'), (2, 4, 5, 'a new text')").await?;
        settle().await;
        let run = session.same(SUMS).await?;
        assert!(
            run.metric("bytes_to_device") < first / 10
                && run.metric("row_groups_decoded") == usize::from(is_file),
            "{run}"
        );
        assert_eq!(session.same(SUMS).await?.metric("bytes_to_device"), 0);
        assert_eq!(
            session
                .ctx
                .cuda_cache()
                .await?
                .iter()
                .map(|column| column.rows)
                .sum::<usize>(),
            3 * 20_002
        );
    }
    Ok(())
}

async fn a_file_is_one_entry_for_all_sessions() -> Result {
    let (first, folder) = (caching().await?, TempDir::new()?);
    let [real, link] = ["real", "link"].map(|name| folder.path().join(name));
    write(&first, &real.join("t.parquet"), 0..3000).await?;
    std::os::unix::fs::symlink(&real, &link)?;
    for (index, path) in [
        real.join("t.parquet"),
        real.clone(),
        link.join("t.parquet"),
        real.join("../real/./t.parquet"),
    ]
    .iter()
    .enumerate()
    {
        let session = caching().await?;
        session.register_parquet("t", path).await?;
        assert_eq!(
            counts(&session.same(SUMS).await?).0,
            if index == 0 { 3 } else { 0 }
        );
        assert_eq!(session.ctx.cuda_cache().await?.len(), 3);
    }
    Ok(())
}

async fn queries_that_miss_at_once_load_once() -> Result {
    let (session, folder) = (caching().await?, TempDir::new()?);
    write(&session, &folder.path().join("t.parquet"), 0..5000).await?;
    session.register_parquet("t", folder.path()).await?;
    let runs = try_join_all((0..6).map(|_| session.same(SUMS))).await?;
    assert_eq!(
        runs.iter()
            .map(|run| run.metric("row_groups_decoded"))
            .sum::<usize>(),
        10
    );
    Ok(())
}

async fn a_cycle_does_not_thrash_and_new_work_moves_in() -> Result {
    let session = caching().await?;
    let columns = Vec::from_iter((0..6).map(|index| format!("value * {index}.5 AS c{index}")));
    session
        .run(&format!(
            "CREATE TABLE t AS SELECT {} FROM range(10000)",
            columns.join(", ")
        ))
        .await?;
    // It holds three of the columns.
    session.set("cuda.cache_limit", "250K")?;
    let hits = async |columns: std::ops::Range<usize>| {
        let mut hits = 0;
        for column in columns {
            hits += counts(
                &session
                    .same(&format!("SELECT max(c{column} + 1) FROM t"))
                    .await?,
            )
            .1;
            assert!(cached_bytes(&session).await? <= 250 << 10);
        }
        Result::Ok(hits)
    };
    assert_eq!(
        [hits(0..6).await?, hits(0..6).await?, hits(0..6).await?],
        [0, 3, 3]
    );
    hits(3..6).await?;
    hits(3..6).await?;
    assert_eq!(hits(3..6).await?, 3);
    Ok(())
}

async fn it_gives_way_to_queries_and_pins() -> Result {
    let session = caching().await?;
    session.run("CREATE TABLE u AS SELECT value * 0.5 AS a, value * 1.5 AS b, value * 2.5 AS c FROM range(250000)").await?;
    session.run(&table(40_000, 39_989)).await?;
    session.set("cuda.memory_limit", "8M")?;
    session.set("cuda.cache_limit", "100%")?;
    session.set_partitions(1)?;
    let fill = async || {
        for column in ["a", "b"] {
            session
                .same(&format!("SELECT max({column} + 1) FROM u"))
                .await?;
        }
        assert_eq!(cached_bytes(&session).await? / 100_000, 40);
        Result::Ok(())
    };
    fill().await?;
    let run = session
        .same("SELECT k, sum(v), min(v) FROM t GROUP BY k")
        .await?;
    assert!(
        run.metric("spilled_to_host_bytes") == 0 && cached_bytes(&session).await? < 4_000_000,
        "{run}"
    );
    session.ctx.cuda_clear_cache().await?;
    fill().await?;
    let pin = session.ctx.cuda_pin("u", &["b", "c"]).await?;
    assert!(cached_bytes(&session).await? + pin.bytes < 8 << 20);
    assert_eq!(session.ctx.cuda_memory_used()?, pin.bytes);
    Ok(())
}

async fn it_goes_with_the_last_context() -> Result {
    let (first, folder) = (caching().await?, TempDir::new()?);
    write(&first, &folder.path().join("t.parquet"), 0..3000).await?;
    first.register_parquet("t", folder.path()).await?;
    first.same(SUMS).await?;
    let mut last = first;
    for is_overlapping in [true, false] {
        let next = match is_overlapping {
            true => caching().await?,
            false => {
                drop(last);
                caching().await?
            }
        };
        last = next;
        last.register_parquet("t", folder.path()).await?;
        assert_eq!(
            counts(&last.same(SUMS).await?),
            if is_overlapping { (0, 3) } else { (3, 0) }
        );
    }
    Ok(())
}

async fn its_limit_is_checked() -> Result {
    let session = caching().await?;
    for limit in ["0", "0%", "12.5 %", "100%", "3 GiB", "4096"] {
        session
            .run(&format!("SET cuda.cache_limit = '{limit}'"))
            .await?;
    }
    for limit in ["101%", "-1%", "NaN%", "half", ""] {
        ensure_says(
            &session
                .error(&format!("SET cuda.cache_limit = '{limit}'"))
                .await?,
            &["cuda.cache_limit is a size"],
        )?;
    }
    session.run(&table(10_000, 7)).await?;
    let run = session.same(super::SUMS).await?;
    assert_eq!(
        (run.count("CudaMemoryExec"), cached_bytes(&session).await?),
        (0, 0)
    );
    ensure_says(
        &session.ctx.cuda_explain_all(super::SUMS).await?[1].reason,
        &["the cache cannot hold"],
    )
}

async fn auto_fills_it_in_a_first_run() -> Result {
    let session = caching().await?;
    session.run(&table(1_000_000, 7)).await?;
    session.set("cuda.mode", "auto")?;
    session.set_partitions(1)?;
    session.ctx.cuda_ready().await?;
    for expected in [(2, 0), (0, 2)] {
        let run = session.same(super::SUMS).await?;
        assert_eq!(
            (counts(&run), run.metric("strategy_stock")),
            (expected, 0),
            "{run}"
        );
    }
    Ok(())
}

async fn it_gets_the_row_groups_that_a_join_leaves() -> Result {
    let (session, folder) = (caching().await?, TempDir::new()?);
    write(&session, &folder.path().join("t.parquet"), 0..8000).await?;
    session.register_parquet("t", folder.path()).await?;
    // The last keys are in no row.
    for (keys, decoded, pruned) in [
        ("2400, 2600", 2, 14),
        ("2400, 2600", 0, 14),
        ("2900, 3100", 1, 14),
        ("9000, 9100", 0, 16),
    ] {
        session
            .run(&format!(
                "CREATE OR REPLACE TABLE few AS SELECT value AS id FROM range({keys})"
            ))
            .await?;
        let run = session
            .same("SELECT k, sum(v), max(s) FROM few JOIN t USING (id) GROUP BY k")
            .await?;
        let groups =
            ["row_groups_decoded", "row_groups_pruned_dynamically"].map(|name| run.metric(name));
        assert_eq!(groups, [decoded, pruned], "{run}");
    }
    Ok(())
}
