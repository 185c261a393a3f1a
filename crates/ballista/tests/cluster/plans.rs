//! Queries that Ballista 55 alone answers wrongly, or never, give stock DataFusion's answers.

use std::path::Path;

use datafusion::prelude::SessionContext;

use crate::queries::Oracle;
use crate::{Result, analyze, rows, start};

/// No row passes this filter, and no statistics show it.
const NO_ROWS: &str = "(SELECT * FROM t WHERE v * v = 7)";
const SOME_ROWS: &str = "(SELECT * FROM t WHERE id % 7 = 1)";

/// Checks `queries` under both planners, with the plugin and with `--stock`. Each must order all its rows.
async fn agree(settings: &[&str], queries: &[String]) -> Result {
    for flags in [&[][..], &["--stock"]] {
        let (_cluster, client) = start(flags, &[flags, flags]).await?;
        let oracle = Oracle::beside(&client).await?;
        for setting in settings {
            rows(&client, &format!("SET {setting}")).await?;
        }
        for sql in queries {
            let expected = rows(&oracle.0, sql).await?;
            for is_adaptive in [true, false] {
                let planner = format!("SET ballista.planner.adaptive.enabled = {is_adaptive}");
                rows(&client, &planner).await?;
                let found = rows(&client, sql).await?;
                assert!(found == expected, "{flags:?}; {planner}; {sql}");
            }
        }
    }
    Ok(())
}

pub async fn a_union_gives_each_row_once() -> Result {
    let inputs = [
        "SELECT sum(v) FROM t".into(),
        "SELECT sum(v) FROM t UNION ALL SELECT avg(id) FROM t WHERE k = 3".into(),
        "(SELECT id FROM t ORDER BY v, id LIMIT 5)".into(),
        "SELECT row_number() OVER (ORDER BY id) FROM t WHERE id < 9".into(),
        "SELECT a + b FROM (SELECT sum(v) AS a FROM t), (SELECT sum(k) AS b FROM t)".into(),
        // The scheduler answers these two without a scan.
        "SELECT count(*) FROM t".into(),
        "SELECT 1".into(),
        format!("SELECT sum(id) FROM {NO_ROWS} GROUP BY k"),
    ];
    let queries = inputs.iter().flat_map(|input: &String| {
        let union = format!("SELECT v AS n FROM t WHERE id % 999 = 1 UNION ALL {input}");
        [
            format!("SELECT n FROM ({union}) ORDER BY n"),
            format!("SELECT n, count(*) FROM ({union}) GROUP BY n ORDER BY n"),
        ]
    });
    agree(&[], &Vec::from_iter(queries)).await
}

pub async fn a_join_gives_each_unmatched_row_once() -> Result {
    let total = "(SELECT max(v) AS most FROM t WHERE k = 3)";
    let queries = [
        format!("SELECT most, id FROM {total} LEFT JOIN t ON id + most < 0 ORDER BY id"),
        format!(
            "SELECT count(*), count(most) FROM {total} FULL JOIN t ON id + most = id * 2 OR id < most - 9999"
        ),
        format!("SELECT most FROM {total} WHERE EXISTS (SELECT 1 FROM t WHERE v < most)"),
        format!(
            "SELECT most FROM {total} WHERE NOT EXISTS (SELECT 1 FROM t WHERE id * 9999 < most)"
        ),
        "SELECT count(*), sum(a) FROM (SELECT 1 AS a) FULL JOIN (SELECT 2 AS b) ON a = b".into(),
    ];
    agree(&["datafusion.optimizer.prefer_hash_join = true"], &queries).await
}

pub async fn a_table_in_memory_keeps_its_limit() -> Result {
    agree(
        &[],
        &["SELECT * FROM (VALUES (1), (1), (1)) LIMIT 2".into()],
    )
    .await
}

fn windows() -> Vec<String> {
    let pairs = [
        // The first window's order is also the second's, but its partitions are not.
        "sum(id) OVER (PARTITION BY k, v ORDER BY id), rank() OVER (PARTITION BY k ORDER BY v)",
        "count(*) OVER (PARTITION BY k, v), lag(id) OVER (PARTITION BY k ORDER BY v, id)",
        "sum(id) OVER (PARTITION BY k, v), sum(id) OVER (PARTITION BY k)",
        "rank() OVER (PARTITION BY k ORDER BY id), rank() OVER (PARTITION BY v ORDER BY id)",
        "rank() OVER (ORDER BY k, v), rank() OVER (PARTITION BY k ORDER BY v)",
    ];
    let queries = pairs.map(|calls| format!("SELECT id, {calls} FROM {SOME_ROWS} ORDER BY id"));
    queries.into()
}

pub async fn windows_over_different_keys_get_their_order() -> Result {
    agree(&[], &windows()).await
}

/// These settings have the planners rely on the order of a shuffle in more places.
pub async fn merged_and_ordered_shuffles_keep_their_order() -> Result {
    let settings = [
        "datafusion.optimizer.prefer_existing_sort = true",
        "datafusion.execution.target_partitions = 8",
        "ballista.planner.coalesce.enabled = true",
        "ballista.planner.coalesce.target_partition_bytes = 60000",
    ];
    agree(&settings, &windows()).await
}

pub async fn a_window_takes_a_constant_key_or_no_rows() -> Result {
    let rank = "rank() OVER (PARTITION BY k ORDER BY v DESC)";
    let queries = [
        format!("SELECT id, {rank}, sum(v) OVER (PARTITION BY k) FROM t WHERE k = 2 ORDER BY id"),
        format!(
            "SELECT id, {rank} FROM (SELECT id, v, 2 AS k FROM {SOME_ROWS}) ORDER BY v DESC, id"
        ),
        format!("SELECT id, {rank}, count(*) OVER (PARTITION BY v) FROM {NO_ROWS} ORDER BY id"),
        format!(
            "SELECT k, sum(n) FROM (SELECT k, sum(v) OVER (PARTITION BY k, v ORDER BY id) AS n FROM {NO_ROWS}) GROUP BY k"
        ),
    ];
    agree(&[], &queries).await
}

/// The adaptive planner moves this sort below the union's shuffle, after that has been written.
pub async fn a_sort_above_a_finished_stage_runs() -> Result {
    let values = "(VALUES (1::bigint, 2::bigint), (4, 2), (7, 8)) AS a(id, k)";
    let sql = format!(
        "SELECT a.id * 2 AS id, a.k, v FROM {values} LEFT JOIN (SELECT * FROM t WHERE id < 300) AS b ON a.id = b.id \
         UNION ALL SELECT id * 2 + 1, k, v FROM {SOME_ROWS} ORDER BY k, id"
    );
    agree(&[], &[sql]).await
}

/// Checks `cases`, each a query and its rows, which stock DataFusion does not give. `tables` are made first.
async fn give(tables: &[String], cases: &[(&str, &str)]) -> Result {
    let mut wrong = Vec::new();
    for flags in [&[][..], &["--stock"]] {
        let (_cluster, client) = start(flags, &[flags, flags]).await?;
        for table in tables {
            rows(&client, table).await?;
        }
        for way in 0..8 {
            let settings = [
                format!("ballista.planner.adaptive.enabled = {}", way & 1 == 0),
                format!("datafusion.optimizer.prefer_hash_join = {}", way & 2 == 0),
                format!(
                    "datafusion.execution.target_partitions = {}",
                    1 + way / 4 * 2
                ),
            ];
            for setting in &settings {
                rows(&client, &format!("SET {setting}")).await?;
            }
            for (sql, expected) in cases {
                let found = rows(&client, sql).await?;
                let found = Vec::from_iter(found.iter().map(|row| row.join(" "))).join(", ");
                if found != *expected {
                    wrong.push(format!("{flags:?}; {settings:?}; {sql}: {found}"));
                }
            }
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
    Ok(())
}

/// Writes each of `files`, and gives the statement that makes them the table `name`, in order of `id`.
async fn sorted_table(folder: &Path, name: &str, files: &[String]) -> Result<String> {
    let (local, folder) = (SessionContext::new(), folder.join(name));
    let folder = folder.display();
    for (number, file) in files.iter().enumerate() {
        let copy =
            format!("COPY ({file}) TO '{folder}/{number}.parquet' OPTIONS (max_row_group_size 10)");
        rows(&local, &copy).await?;
    }
    Ok(format!(
        "CREATE EXTERNAL TABLE {name} STORED AS PARQUET WITH ORDER (id) LOCATION '{folder}/'"
    ))
}

pub async fn a_constant_that_is_padded_with_nulls_is_a_key() -> Result {
    let folder = tempfile::tempdir()?;
    let file = "SELECT value AS id, value % 3 AS k FROM range(7)".into();
    let tables = [
        sorted_table(folder.path(), "t", &[file]).await?,
        "CREATE VIEW padded AS SELECT x.id, y.k FROM t x LEFT JOIN t y ON x.id = y.id AND y.k = 2"
            .into(),
    ];
    let cases = [
        (
            "SELECT * FROM padded ORDER BY k, id",
            "2 2, 5 2, 0 NULL, 1 NULL, 3 NULL, 4 NULL, 6 NULL",
        ),
        (
            "SELECT k, count(*) FROM padded GROUP BY k ORDER BY k NULLS FIRST",
            "NULL 5, 2 2",
        ),
        (
            "SELECT sum(id) OVER (PARTITION BY k ORDER BY id) FROM padded ORDER BY id",
            "0, 1, 2, 4, 8, 7, 14",
        ),
        (
            "SELECT x.id, f FROM (SELECT id, 1 AS f FROM t WHERE k = 2) y \
             FULL JOIN t x ON x.id BETWEEN y.id AND y.id + 0.5 ORDER BY f, x.id LIMIT 3",
            "2 1, 5 1, 0 NULL",
        ),
        (
            "SELECT k, id FROM t WHERE k = 2 GROUP BY CUBE (k, id) ORDER BY k, id",
            "2 2, 2 5, 2 NULL, NULL 2, NULL 5, NULL NULL",
        ),
    ];
    give(&tables, &cases).await
}

pub async fn a_limit_keeps_its_rows_under_another_order() -> Result {
    let folder = tempfile::tempdir()?;
    let falling = "SELECT value AS id, 100 - value AS v FROM range(100)".into();
    let thirds = [0, 1, 2]
        .map(|first| format!("SELECT value AS id, value % 7 AS v FROM range({first}, 30, 3)"));
    let tables = [
        sorted_table(folder.path(), "t", &[falling]).await?,
        sorted_table(folder.path(), "u", &thirds).await?,
        "CREATE VIEW head AS SELECT * FROM t ORDER BY id LIMIT 30".into(),
    ];
    let cases = [
        ("SELECT id FROM head ORDER BY v LIMIT 2", "29, 28"),
        ("SELECT id FROM head ORDER BY id DESC LIMIT 2", "29, 28"),
        (
            "SELECT count(*) FROM (VALUES (55), (77)) s (id) JOIN head ON s.id = head.id",
            "0",
        ),
        (
            "SELECT id FROM (SELECT id FROM u WHERE v % 3 <> 1 ORDER BY id LIMIT 12) ORDER BY id DESC LIMIT 1",
            "16",
        ),
        (
            "SELECT b FROM (SELECT id, id * 10 AS b FROM t WHERE id < 10 ORDER BY id % 5, id OFFSET 7) ORDER BY b DESC",
            "90, 80, 40",
        ),
        (
            "SELECT id FROM (SELECT * FROM t ORDER BY v LIMIT 3 OFFSET 4) ORDER BY v",
            "95, 94, 93",
        ),
        ("SELECT id FROM t ORDER BY v OFFSET 97", "2, 1, 0"),
        ("SELECT v FROM u ORDER BY id LIMIT 2 OFFSET 8", "1, 2"),
    ];
    give(&tables, &cases).await
}

/// Only a stage that needs it is kept to one task.
pub async fn executors_share_a_union_of_scans() -> Result {
    let (_cluster, client) = start(&[], &[&[], &["--stock"]]).await?;
    let _oracle = Oracle::beside(&client).await?;
    let sql = "SELECT k, sum(v) FROM (SELECT k, v FROM t UNION ALL SELECT v, k FROM t) GROUP BY k";
    let nodes = analyze(&client, sql).await?;
    let partial = nodes.iter().find(|node| node.contains("mode=Partial"));
    let partial = partial.ok_or("there is no partial aggregate")?;
    let on_both = ["kernel_launches=", "time_calculating_group_ids"];
    assert!(
        on_both.iter().all(|name| partial.contains(name)),
        "{partial}"
    );
    Ok(())
}

pub async fn a_union_is_sorted_by_its_constants() -> Result {
    let tagged =
        "SELECT 'b' AS tag, id FROM t WHERE k = 3 UNION ALL SELECT 'a', id FROM t WHERE k = 4";
    let queries = [
        "SELECT 2 AS n UNION ALL SELECT 1 UNION ALL SELECT 3 ORDER BY n".into(),
        "SELECT 'b' AS tag, sum(v) FROM t UNION ALL SELECT 'a', sum(k) FROM t ORDER BY tag".into(),
        format!("{tagged} ORDER BY tag, id"),
        format!("{tagged} ORDER BY tag, id DESC LIMIT 7 OFFSET 2"),
        format!("SELECT id, rank() OVER (ORDER BY tag, id) FROM ({tagged}) ORDER BY id"),
    ];
    agree(&[], &queries).await
}

/// Ballista's parallel window cannot be planned once its input is known to have no rows.
pub async fn a_query_that_cannot_be_planned_further_fails() -> Result {
    let (_cluster, client) = start(&[], &[&[]]).await?;
    let oracle = Oracle::beside(&client).await?;
    rows(
        &client,
        "SET ballista.planner.parallel_window.enabled = true",
    )
    .await?;
    let sql = format!(
        "SELECT count(*) OVER (PARTITION BY k, v), rank() OVER (ORDER BY v) FROM {NO_ROWS}"
    );
    let error = rows(&client, &sql).await.unwrap_err().to_string();
    let (_, remedy) = error.split_once("Try ").ok_or(&*error)?;
    rows(&client, remedy).await?;
    assert_eq!(rows(&client, &sql).await?, rows(&oracle.0, &sql).await?);
    Ok(())
}

pub async fn executors_can_pull_their_tasks() -> Result {
    let (scheduler, executor) = (
        ["--scheduler-policy=pull-staged"],
        ["--task-scheduling-policy=pull-staged"],
    );
    let (_cluster, client) = start(&scheduler, &[&executor, &executor]).await?;
    let oracle = Oracle::beside(&client).await?;
    let union = "SELECT sum(v) AS n FROM t UNION ALL SELECT id FROM t WHERE id < 9 ORDER BY n";
    for sql in [union, &windows()[0]] {
        assert!(
            rows(&client, sql).await? == rows(&oracle.0, sql).await?,
            "{sql}"
        );
    }
    Ok(())
}
