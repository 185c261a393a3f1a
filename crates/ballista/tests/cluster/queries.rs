//! Clusters of every make-up give stock DataFusion's answers.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_cuda::{CudaExt, CudaSessionExt};
use sqllogictest::harness::Trial;
use tempfile::TempDir;
use tokio::time::{sleep, timeout};

use crate::losses::entries;
use crate::{
    Result, addresses, analyze, block_on, clients, losses, plans, program, ran_on_device, retries,
    rows, share, start,
};

/// Long enough for the emulator on a busy machine with an empty cache.
const LONGEST: Duration = Duration::from_secs(900);
const TABLE: &str = "CREATE TABLE t AS SELECT nullif(value % 41, 7) AS k, v, v / 8.0 AS x, \
    CAST(v AS DECIMAL(15, 2)) AS d, 'a longer text ' || v AS s, value AS id \
    FROM (SELECT value, nullif(value * 7919 % 2003 - 900, 0) AS v FROM range(40000))";
const SUMS: &str = "SELECT k, sum(v) FROM t GROUP BY k ORDER BY k";

pub fn trials() -> Vec<Trial> {
    macro_rules! trials {
        ($($test:path),+) => {
            vec![$(Trial::test(stringify!($test), || {
                Ok(block_on(async { timeout(LONGEST, $test()).await? })?)
            })),+]
        };
    }
    trials![
        stages_run_on_the_device,
        joins_sorts_and_windows_run_on_the_device,
        a_stage_that_only_filters_runs_on_the_device,
        a_batch_carries_only_its_own_text,
        executors_cache_what_they_decode,
        both_kinds_of_executor_share_each_stage,
        the_client_sets_the_mode_and_no_more,
        a_pin_on_the_client_changes_nothing,
        flags_apply_behind_a_stock_scheduler,
        plans::a_union_gives_each_row_once,
        plans::a_join_gives_each_unmatched_row_once,
        plans::a_table_in_memory_keeps_its_limit,
        plans::windows_over_different_keys_get_their_order,
        plans::merged_and_ordered_shuffles_keep_their_order,
        plans::a_window_takes_a_constant_key_or_no_rows,
        plans::a_sort_above_a_finished_stage_runs,
        plans::a_union_is_sorted_by_its_constants,
        plans::a_constant_that_is_padded_with_nulls_is_a_key,
        plans::a_limit_keeps_its_rows_under_another_order,
        plans::executors_share_a_union_of_scans,
        plans::a_query_that_cannot_be_planned_further_fails,
        plans::executors_can_pull_their_tasks,
        losses::a_lost_executor_ends_an_adaptive_query,
        losses::a_lost_executor_ends_a_static_query,
        retries::a_task_that_runs_again_counts_once,
        retries::a_task_that_writes_files_runs_once,
        clients::each_client_signs_with_its_own_keys,
        clients::each_client_has_its_own_statistics,
        addresses::every_port_is_on_loopback,
        addresses::another_address_is_announced,
        addresses::addresses_that_cannot_meet_are_refused,
        one_command_runs_a_cluster,
        bad_flags_are_named
    ]
}

/// The table `t` in a session without the plugin, and as files for a cluster.
pub struct Oracle(pub SessionContext, TempDir);

impl Oracle {
    pub async fn beside(client: &SessionContext) -> Result<Self> {
        let config = SessionConfig::new()
            .with_batch_size(2500)
            .set_usize("datafusion.execution.minimum_parallel_output_files", 8);
        let (local, folder) = (SessionContext::new_with_config(config), TempDir::new()?);
        rows(&local, TABLE).await?;
        share(&local, "t", folder.path(), client).await?;
        Ok(Self(local, folder))
    }

    /// Checks the answer, and gives the nodes of another run.
    async fn check(&self, client: &SessionContext, sql: &str) -> Result<Vec<String>> {
        assert_eq!(rows(client, sql).await?, rows(&self.0, sql).await?, "{sql}");
        analyze(client, sql).await
    }
}

fn on_device<'a>(nodes: &'a [String], name: &str) -> Vec<&'a String> {
    let named = nodes.iter().filter(|node| node.starts_with(name));
    named.filter(|node| ran_on_device(node)).collect()
}

async fn broadcast_nothing(client: &SessionContext) -> Result {
    for setting in [
        "ballista.optimizer.broadcast_join_threshold_bytes",
        "ballista.optimizer.broadcast_join_threshold_rows",
        "datafusion.optimizer.hash_join_single_partition_threshold",
        "datafusion.optimizer.hash_join_single_partition_threshold_rows",
    ] {
        rows(client, &format!("SET {setting} = 0")).await?;
    }
    Ok(())
}

async fn stages_run_on_the_device() -> Result {
    let (_cluster, client) = start(&[], &[&[], &[]]).await?;
    let oracle = Oracle::beside(&client).await?;
    // With no broadcast, a join relies on where the hash put the rows of its inputs.
    let join = "SELECT t.k, n, count(*) FROM (SELECT k, count(*) AS n FROM t GROUP BY k) AS c \
        JOIN t ON c.k = t.k GROUP BY t.k, n ORDER BY t.k";
    broadcast_nothing(&client).await?;
    let best_of_each = "SELECT k, id FROM t \
        QUALIFY row_number() OVER (PARTITION BY k ORDER BY v DESC, id) <= 2 ORDER BY k, id";
    for is_adaptive in [true, false] {
        let setting = format!("SET ballista.planner.adaptive.enabled = {is_adaptive}");
        rows(&client, &setting).await?;
        for (sql, node, least) in [
            (SUMS, "AggregateExec", 2),
            ("SELECT sum(d) FROM t WHERE v > 5", "AggregateExec", 2),
            ("SELECT id, s FROM t ORDER BY v, id LIMIT 7", "SortExec", 1),
            (join, "AggregateExec", 3),
            (best_of_each, "BoundedWindowAggExec", 1),
        ] {
            let nodes = oracle.check(&client, sql).await?;
            assert!(on_device(&nodes, node).len() >= least, "{nodes:#?}");
        }
        let without_state = "SELECT k, median(v), count(DISTINCT s) FROM t GROUP BY k ORDER BY k";
        oracle.check(&client, without_state).await?;
    }
    Ok(())
}

/// A stock executor takes some tasks of each stage, so rows must reach the partitions that it expects.
async fn joins_sorts_and_windows_run_on_the_device() -> Result {
    let (_cluster, client) = start(&[], &[&[], &[], &["--stock"]]).await?;
    let oracle = Oracle::beside(&client).await?;
    for setting in [
        "ballista.planner.coalesce.enabled = false",
        "datafusion.optimizer.prefer_hash_join = true",
        "datafusion.execution.target_partitions = 8",
    ] {
        rows(&client, &format!("SET {setting}")).await?;
    }
    let counts = "(SELECT v, count(*) AS n FROM t WHERE v % 3 = 0 GROUP BY v) AS c";
    let joined = |kind: &str, more: &str| {
        format!(
            "SELECT k, count(*), sum(n) FROM {counts} {kind} JOIN t ON c.v = t.v {more} \
             GROUP BY k ORDER BY k"
        )
    };
    let anti = "SELECT count(*), sum(id) FROM t WHERE NOT EXISTS \
        (SELECT 1 FROM t AS u WHERE u.id = t.v AND u.k > 3)";
    let window = "SELECT v, max(total) FROM (SELECT v, sum(v) OVER (PARTITION BY k ORDER BY id) AS total \
        FROM t) GROUP BY v ORDER BY v";
    let cases = [
        (joined("INNER", ""), "HashJoinExec"),
        (joined("LEFT", "AND k > n"), "HashJoinExec"),
        (joined("FULL", ""), "HashJoinExec"),
        (anti.into(), "HashJoinExec"),
        ("SELECT id, s FROM t ORDER BY s, id".into(), "SortExec"),
        (window.into(), "BoundedWindowAggExec"),
    ];
    for is_adaptive in [true, false] {
        let setting = format!("SET ballista.planner.adaptive.enabled = {is_adaptive}");
        rows(&client, &setting).await?;
        for (sql, node) in &cases {
            let nodes = oracle.check(&client, sql).await?;
            assert!(!on_device(&nodes, node).is_empty(), "{nodes:#?}");
        }
        broadcast_nothing(&client).await?;
        // The aggregate below a join that stays on the CPU must leave its groups where they are.
        let volatile = joined("INNER", "AND n + k > random() - 5");
        let nodes = oracle.check(&client, &volatile).await?;
        assert!(on_device(&nodes, "HashJoinExec").is_empty(), "{nodes:#?}");
        assert_eq!(on_device(&nodes, "AggregateExec").len(), 4, "{nodes:#?}");
    }
    Ok(())
}

async fn a_stage_that_only_filters_runs_on_the_device() -> Result {
    let (_cluster, client) = start(&[], &[&[], &[]]).await?;
    let oracle = Oracle::beside(&client).await?;
    broadcast_nothing(&client).await?;
    let join = "SELECT t.k, count(*), max(u.s) FROM t JOIN t AS u ON t.id = u.v \
        WHERE t.x > 3 AND u.s LIKE '%7%' GROUP BY t.k ORDER BY t.k";
    for is_adaptive in [true, false] {
        let setting = format!("SET ballista.planner.adaptive.enabled = {is_adaptive}");
        rows(&client, &setting).await?;
        let nodes = oracle.check(&client, join).await?;
        assert_eq!(on_device(&nodes, "FilterExec").len(), 2, "{nodes:#?}");
    }
    Ok(())
}

fn bytes_below(path: &Path) -> u64 {
    let own = path.metadata().map_or(0, |about| about.len());
    own + entries(path).map(|path| bytes_below(&path)).sum::<u64>()
}

/// A sort's or a merge's batch of views would else carry the text of many others.
async fn a_batch_carries_only_its_own_text() -> Result {
    // The rows are in no order of their text, which hardly compresses.
    let sorted = "SELECT arrow_cast(md5(id::text) || md5((-id)::text), 'Utf8View') AS hash \
        FROM t ORDER BY id * 7919 % 40009";
    let (text_bytes, view_bytes) = (40_000 * 64, 40_000 * 16);
    for flags in [&[][..], &["--stock"]] {
        let (cluster, client) = start(&[], &[flags]).await?;
        let oracle = Oracle::beside(&client).await?;
        rows(&client, "SET datafusion.execution.batch_size = 1000").await?;
        assert_eq!(rows(&client, sorted).await?, rows(&oracle.0, sorted).await?);
        // The last stage's files stay for the client. Those of the one before may not have gone yet.
        let written = bytes_below(cluster.executors[0].folder.path());
        let expected = text_bytes / 2..2 * (text_bytes + 2 * view_bytes);
        assert!(expected.contains(&written), "{written} bytes, {flags:?}");
        let nodes = analyze(&client, sorted).await?;
        let is_on_device = !on_device(&nodes, "SortExec").is_empty();
        assert_eq!(is_on_device, flags.is_empty(), "{nodes:#?}");
    }
    Ok(())
}

async fn executors_cache_what_they_decode() -> Result {
    for (flags, is_cached) in [(&[][..], true), (&["--cuda-cache-limit=0"], false)] {
        let (_cluster, client) = start(&[], &[flags]).await?;
        let oracle = Oracle::beside(&client).await?;
        // A file that was only just written is not cached.
        sleep(Duration::from_millis(50)).await;
        let nodes = oracle.check(&client, SUMS).await?;
        let scan = nodes.iter().find(|node| node.starts_with("DataSourceExec"));
        let scan = scan.ok_or("there is no scan")?;
        let found = ["columns_cached=", "row_groups_decoded="].map(|name| scan.contains(name));
        assert_eq!(found, [is_cached, !is_cached], "{scan}");

        for file in std::fs::read_dir(oracle.1.path().join("t"))? {
            let path = file?.path().display().to_string();
            let copy = format!("COPY (SELECT * FROM t WHERE v > 5 LIMIT 900) TO '{path}'");
            rows(&oracle.0, &copy).await?;
        }
        let folder = format!("{}/t/", oracle.1.path().display());
        for ctx in [&client, &oracle.0] {
            rows(ctx, "DROP TABLE t").await?;
            ctx.register_parquet("t", &folder, Default::default())
                .await?;
        }
        oracle.check(&client, SUMS).await?;
    }
    Ok(())
}

/// Each Final task reads the states of every Partial one, so states go both ways.
async fn both_kinds_of_executor_share_each_stage() -> Result {
    let (_cluster, client) = start(&[], &[&[], &["--stock"]]).await?;
    let oracle = Oracle::beside(&client).await?;
    rows(&client, "SET ballista.planner.coalesce.enabled = false").await?;
    let rounded = |calls: &str| {
        let calls = calls.split(';').map(|call| format!("round({call}, 6)"));
        Vec::from_iter(calls).join(", ")
    };
    let pairs = "covar_samp covar_pop corr regr_slope regr_intercept regr_r2 regr_count \
        regr_avgx regr_avgy regr_sxx regr_syy regr_sxy";
    let pairs = pairs
        .split(' ')
        .map(|name| format!("{name}(v % 13, v % 7)"));
    for calls in [
        "count(*), count(v), sum(v), sum(x), sum(d), avg(x), avg(d), min(v), max(x), max(d)".into(),
        "min(s), max(s), bool_and(v > -899), bool_or(v = 7), bit_and(v), bit_or(v), bit_xor(v)"
            .into(),
        rounded("var_samp(x);var_pop(x);stddev(x);stddev_pop(x)"),
        rounded(&Vec::from_iter(pairs).join(";")),
    ] {
        let sql = format!("SELECT k, {calls} FROM t GROUP BY k ORDER BY k");
        let nodes = oracle.check(&client, &sql).await?;
        let stages = on_device(&nodes, "AggregateExec");
        let ran_on_cpu = |node: &&String| node.contains("time_calculating_group_ids");
        assert!(
            stages.len() == 2 && stages.iter().all(ran_on_cpu),
            "{nodes:#?}"
        );
    }
    Ok(())
}

async fn a_pin_on_the_client_changes_nothing() -> Result {
    let (_cluster, client) = start(&[], &[&[]]).await?;
    let (oracle, client) = (Oracle::beside(&client).await?, client.with_cuda()?);
    assert_eq!(client.cuda_pin("t", &[]).await?.rows, 40_000);
    let nodes = oracle.check(&client, SUMS).await?;
    assert!(nodes.iter().any(|node| ran_on_device(node)), "{nodes:#?}");
    Ok(())
}

async fn the_client_sets_the_mode_and_no_more() -> Result {
    let flags = ["--cuda-mode=off", "--cuda-memory-limit=2M"];
    let (_cluster, client) = start(&[], &[&flags]).await?;
    let oracle = Oracle::beside(&client).await?;
    rows(&client, "SET cuda.device = 99").await?;
    rows(&client, "SET cuda.memory_limit = '1G'").await?;
    let many_groups = "SELECT id, min(s), max(s), sum(x) FROM t GROUP BY id ORDER BY id";
    let nodes = oracle.check(&client, many_groups).await?;
    let spilled = |node: &&String| {
        node.contains("spilled_to_host_bytes=") && !node.contains("spilled_to_host_bytes=0")
    };
    assert!(on_device(&nodes, "").iter().any(spilled), "{nodes:#?}");

    rows(&client, "SET cuda.mode = 'strict'").await?;
    let refusal = rows(&client, "SELECT array_agg(v) FROM t")
        .await
        .unwrap_err();
    assert!(refusal.to_string().contains("is strict"), "{refusal}");
    for mode in ["off", "auto"] {
        rows(&client, &format!("SET cuda.mode = '{mode}'")).await?;
        assert!(on_device(&oracle.check(&client, SUMS).await?, "").is_empty());
    }
    Ok(())
}

async fn flags_apply_behind_a_stock_scheduler() -> Result {
    let (_cluster, client) = start(&["--stock"], &[&["--cuda-mode=always"]]).await?;
    let oracle = Oracle::beside(&client).await?;
    rows(&client, "SET cuda.mode = 'off'").await?;
    let nodes = oracle.check(&client, SUMS).await?;
    assert_eq!(on_device(&nodes, "AggregateExec").len(), 2);
    Ok(())
}

async fn one_command_runs_a_cluster() -> Result {
    let sums = "SELECT k, sum(v) FROM (VALUES (1, 20), (2, 5), (1, 22)) AS t(k, v) GROUP BY k";
    let sql = format!("SET cuda.mode = 'always'; {sums}; EXPLAIN ANALYZE {sums}");
    let output = Command::new(program())
        .args(["local", "-c", &sql])
        .output()?;
    let shown = String::from_utf8(output.stdout)?;
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8(output.stderr)?
    );
    assert!(
        shown.contains("| 1 | 42 ") && shown.lines().any(ran_on_device),
        "{shown}"
    );
    Ok(())
}

async fn bad_flags_are_named() -> Result {
    for (arguments, cause) in [
        ("executor --cuda-device=99", "cuda.device is 99"),
        ("executor --cuda-mode=fast", "auto, always, strict or off"),
        (
            "executor --cuda-memory-limit=lots",
            "cuda.memory_limit is a size",
        ),
        ("executor --cuda-cache-limit=lots", "cuda.cache_limit is"),
        (
            "scheduler --stage-max-failures=2",
            "--stage-max-failures cannot be above 1",
        ),
        ("scheduler --bind-host=nowhere", "--bind-host nowhere"),
        (
            "local --cuda-devices=99 -c=SELECT(1)",
            "the executor did not start",
        ),
    ] {
        let output = Command::new(program())
            .args(arguments.split(' '))
            .output()?;
        let message = String::from_utf8(output.stderr)?;
        assert!(
            !output.status.success() && message.contains(cause),
            "{message}"
        );
    }
    Ok(())
}
