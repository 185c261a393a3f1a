//! The stock plan behind a device node, and plans that are changed after the plugin's rule.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::datasource::MemTable;
use datafusion::execution::disk_manager::{DiskManagerBuilder, DiskManagerMode};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::physical_plan::collect;
use datafusion::physical_plan::execution_plan::reset_plan_states;
use datafusion::physical_plan::limit::LocalLimitExec;
use datafusion::prelude::{ParquetReadOptions, col};
use datafusion_cuda::CudaSessionExt;

use super::table;
use crate::harness::{Result, Route, Run, Session, compare, trials};

trials![
    a_sorted_window_needs_no_more_memory_than_stock,
    a_value_larger_than_the_limit_allows_is_grouped,
    groups_that_fit_nowhere_start_again_on_the_cpu,
    a_second_run_sees_no_bound_of_the_first,
    a_changed_plan_still_falls_back,
    a_second_optimizer_pass_keeps_groups_whole,
];

fn limited(mode: &str, host_bytes: usize) -> Result<Session> {
    let disk = DiskManagerBuilder::default().with_mode(DiskManagerMode::Disabled);
    let runtime = RuntimeEnvBuilder::new().with_memory_limit(host_bytes, 1.0);
    Session::on(runtime.with_disk_manager_builder(disk).build_arc()?, mode)
}

/// Registers the rows of `sql` as `t`, in one partition that is declared sorted by `keys`.
async fn register_sorted(session: &Session, sql: &str, keys: &[&str]) -> Result {
    let maker = Session::new("off")?;
    maker.set_partitions(1)?;
    let rows = maker.run(sql).await?.batches;
    let order = keys.iter().map(|key| col(*key).sort(true, false)).collect();
    let table = MemTable::try_new(rows[0].schema(), vec![rows])?;
    session.register("t", table.with_sort_order(vec![order]))
}

async fn a_sorted_window_needs_no_more_memory_than_stock() -> Result {
    for mode in ["always", "auto"] {
        let session = limited(mode, 8 << 20)?;
        session.set_partitions(1)?;
        register_sorted(
            &session,
            "SELECT value / 100 AS u, value AS id FROM range(2100000)",
            &["u", "id"],
        )
        .await?;
        let ranks = "SELECT id, row_number() OVER (PARTITION BY u ORDER BY id) AS n FROM t";
        let run = session
            .same(&format!("SELECT id FROM ({ranks}) WHERE n = 1"))
            .await?;
        assert_eq!(run.rows().len(), 21_000);
        assert_eq!(run.count("CudaTopKExec"), 0, "{run}");
    }
    Ok(())
}

async fn a_value_larger_than_the_limit_allows_is_grouped() -> Result {
    for (mode, rows) in [("always", 10), ("auto", 2_100_000)] {
        let session = Session::new(mode)?;
        let text = "CASE WHEN value = 3 THEN repeat('x', 20000000) ELSE 'short' END";
        session
            .run(&format!(
                "CREATE TABLE t AS SELECT {text} AS s FROM range({rows})"
            ))
            .await?;
        session.set("cuda.memory_limit", "32M")?;
        session.ctx.cuda_ready().await?;
        let run = session
            .same("SELECT length(s), count(*) FROM t GROUP BY s")
            .await?;
        assert_eq!(
            run.sorted_rows(),
            ["20000000 1".into(), format!("5 {}", rows - 1)]
        );
        assert_eq!(run.count("CudaAggregateExec"), 1, "{run}");
        drop(run);
        session.ensure_memory_returns().await?;
    }
    Ok(())
}

async fn groups_that_fit_nowhere_start_again_on_the_cpu() -> Result {
    let session = limited("always", 2 << 20)?;
    session
        .run("CREATE TABLE t AS SELECT value % 100000 AS k, value AS id FROM range(300000)")
        .await?;
    let sql = "SELECT k, max(id) FROM t GROUP BY k ORDER BY max(id) DESC LIMIT 3";
    for (route, limit) in [(Route::Streamed, "4M"), (Route::Pinned, "4M")] {
        session.set("cuda.memory_limit", "none")?;
        session.take(route).await?;
        session.set("cuda.memory_limit", limit)?;
        let run = session.same(sql).await?;
        assert_eq!(run.rows(), ["99999 299999", "99998 299998", "99997 299997"]);
        assert_eq!(run.metric("strategy_stock"), 1, "{run}");
    }
    Ok(())
}

async fn a_second_run_sees_no_bound_of_the_first() -> Result {
    let (session, folder) = (Session::new("always")?, tempfile::tempdir()?);
    let path = format!("{}/t.parquet", folder.path().display());
    session.run(&table(200_000, 10)).await?;
    session
        .run(&format!(
            "COPY t TO '{path}' OPTIONS (max_row_group_size 10000)"
        ))
        .await?;
    session.set("datafusion.execution.parquet.pushdown_filters", true)?;
    session
        .ctx
        .register_parquet("p", &path, ParquetReadOptions::default())
        .await?;
    // The join gives its scan a bound, and the aggregate then fails for its one large value.
    session.run("CREATE TABLE s AS SELECT v, repeat('x', 1 + 3000000 * CAST(v = 0 AS INT)) AS s FROM t WHERE v % 100 = 0").await?;
    session.set("cuda.memory_limit", "2M")?;
    let run = session
        .same("SELECT length(s), sum(k) FROM s JOIN p USING (v) GROUP BY s")
        .await?;
    assert_eq!(run.metric("strategy_stock"), 1, "{run}");
    Ok(())
}

async fn a_changed_plan_still_falls_back() -> Result {
    let session = Session::new("auto")?;
    session.run(&table(2_000_000, 10)).await?;
    for sql in [
        "SELECT k, sum(v) FROM t WHERE v >= 0 GROUP BY k HAVING count(*) > 1",
        "SELECT gcd(k, 6), sum(v) AS s FROM t GROUP BY 1 ORDER BY s LIMIT 500",
        "SELECT k, v FROM t ORDER BY v LIMIT 500",
        "SELECT k, v FROM t QUALIFY row_number() OVER (PARTITION BY k ORDER BY v) = 1",
    ] {
        session.set("cuda.memory_limit", "none")?;
        let (state, logical) = session.ctx.sql(sql).await?.into_parts();
        let planned = state.create_physical_plan(&logical).await?;
        // The next query applies this limit, under which `auto` never takes the device.
        session.set("cuda.memory_limit", "2M")?;
        session.run("SELECT 1").await?;
        let plan = reset_plan_states(reset_plan_states(planned.clone())?)?;
        let batches = collect(plan.clone(), state.task_ctx()).await?;
        let run = Run {
            logical,
            plan,
            batches,
        };
        compare::with_stock(&session.stock_state(), &run).await?;
        assert!(
            run.metric("strategy_stock") > 0 && !run.used_device(),
            "{run}"
        );

        // The fallback reads the input that a later rule gave the node.
        let emptied = planned.transform_up(|node| match node.children().is_empty() {
            true => Ok(Transformed::yes(Arc::new(LocalLimitExec::new(node, 0)) as _)),
            false => Ok(Transformed::no(node)),
        });
        let batches = collect(emptied.data()?, state.task_ctx()).await?;
        assert!(batches.iter().all(|batch| batch.num_rows() == 0), "{sql}");
    }
    Ok(())
}

async fn a_second_optimizer_pass_keeps_groups_whole() -> Result {
    let session = Session::new("strict")?;
    session.set("datafusion.optimizer.prefer_existing_sort", true)?;
    let rows = "SELECT value / 7000 AS k, value AS v, value / 8.0 AS x FROM range(100000)";
    register_sorted(&session, rows, &["k"]).await?;
    for partitions in [1, 4] {
        session.set_partitions(partitions)?;
        for sql in [
            "SELECT k, sum(v) FROM t GROUP BY k",
            "SELECT k, sum(x) FROM t WHERE v % 3 = 0 GROUP BY k ORDER BY k",
            "SELECT v % 5, median(v) FROM t GROUP BY 1",
        ] {
            let run = session
                .run_optimized_twice(&session.ctx.state(), sql)
                .await?;
            compare::with_stock(&session.stock_state(), &run).await?;
            assert!(run.used_device(), "{run}");
        }
    }
    Ok(())
}
