//! A query over cached files keeps its physical plan, which is never stale. Each test runs in a child, as a column
//! that leaves the cache takes all such plans with it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use async_trait::async_trait;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::arrow::util::display::array_value_to_string;
use datafusion::catalog::{self, TableProvider};
use datafusion::common::config::ConfigOptions;
use datafusion::execution::SessionStateBuilder;
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;
use datafusion_cuda::{CudaDataFrameExt, CudaSessionExt};
use futures::TryStreamExt;
use futures::future::try_join_all;
use tempfile::TempDir;

use super::child::in_children;
use crate::harness::parquet::settle;
use crate::harness::{Result, Route, Run, Session, compare};

in_children![
    any_change_plans_anew,
    copies_run_at_once_and_fall_back,
    only_some_plans_are_kept,
    a_changing_table_of_a_snapshots_name_keeps_no_plan,
    each_run_has_its_own_subqueries,
    a_scan_that_waits_for_a_join_is_loaded_whole_at_last,
];

/// Counts physical plans.
#[derive(Debug, Default)]
struct Plannings(AtomicUsize);

impl PhysicalOptimizerRule for Plannings {
    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        _: &ConfigOptions,
    ) -> datafusion::error::Result<Arc<dyn ExecutionPlan>> {
        self.0.fetch_add(1, Relaxed);
        Ok(plan)
    }

    fn name(&self) -> &str {
        "plannings"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

struct Lake {
    session: Session,
    folder: TempDir,
    plannings: Arc<Plannings>,
}

const TOP: &str = "WITH s AS (SELECT a.k, sum(b.v) AS s FROM t a JOIN t b USING (v) GROUP BY a.k) \
    SELECT x.k, y.s FROM s x JOIN s y ON x.s <= y.s ORDER BY y.s DESC, x.k LIMIT 3";

impl Lake {
    async fn new() -> Result<Self> {
        let (session, plannings) = (Session::new("always")?, Arc::<Plannings>::default());
        let state = SessionStateBuilder::from(session.ctx.state())
            .with_physical_optimizer_rule(plannings.clone());
        *session.ctx.state_ref().write() = state.build();
        session.take(Route::Cached).await?;
        let lake = Self {
            session,
            folder: TempDir::new()?,
            plannings,
        };
        lake.write("p=1/a", 0..50).await?;
        let path = lake.folder.path().display();
        lake.session
            .run(&format!(
                "CREATE EXTERNAL TABLE t STORED AS PARQUET LOCATION '{path}/'"
            ))
            .await?;
        Ok(lake)
    }

    async fn write(&self, name: &str, rows: std::ops::Range<usize>) -> Result {
        let (path, (start, end)) = (self.folder.path().display(), (rows.start, rows.end));
        let rows =
            format!("SELECT 'key ' || (value % 7) AS k, value AS v FROM range({start}, {end})");
        self.session
            .run(&format!("COPY ({rows}) TO '{path}/{name}.parquet'"))
            .await?;
        settle().await;
        Ok(())
    }

    async fn run(&self, sql: &str) -> Result<Run> {
        let frame = self.session.ctx.sql(sql).await?;
        let logical = frame.logical_plan().clone();
        let (state, reused) = frame.reuse_plan()?.into_parts();
        Ok(Run {
            logical,
            ..Run::new(&state, reused).await?
        })
    }

    /// Checks the answer of each of some runs of `sql`, and says which were planned.
    async fn planned<const RUNS: usize>(&self, sql: &str) -> Result<[bool; RUNS]> {
        let mut planned = [false; RUNS];
        for is_planned in &mut planned {
            let before = self.plannings.0.load(Relaxed);
            let run = self.run(sql).await?;
            *is_planned = self.plannings.0.load(Relaxed) > before;
            compare::with_stock(&self.session.stock_state(), &run).await?;
        }
        Ok(planned)
    }
}

async fn any_change_plans_anew() -> Result {
    let lake = Lake::new().await?;
    for change in 0..7 {
        match change {
            1 => lake.write("p=1/b", 50..70).await?,
            2 => lake.write("p=1/a", 5..20).await?,
            3 => lake.write("p=2/a", 100..120).await?,
            4 => std::fs::remove_file(lake.folder.path().join("p=1/b.parquet"))?,
            5 => lake.session.set("datafusion.execution.batch_size", 5)?,
            6 => assert!(lake.session.ctx.cuda_clear_cache().await? > 0),
            _ => {}
        }
        let planned = lake.planned::<4>(TOP).await?;
        assert!(planned[0] && !planned[3], "{change}: {planned:?}");
    }
    lake.session.ctx.cuda_clear_cache().await?;
    lake.session.ensure_memory_returns().await
}

async fn copies_run_at_once_and_fall_back() -> Result {
    let lake = Lake::new().await?;
    lake.planned::<3>(TOP).await?;
    let alone = lake.run(TOP).await?;
    assert!(alone.metric("strategy_shared") > 0, "{alone}");
    for run in try_join_all((0..6).map(|_| lake.run(TOP))).await? {
        assert_eq!(
            (run.rows(), run.metric("columns_cached")),
            (alone.rows(), alone.metric("columns_cached"))
        );
    }
    // Stock has the last word on a row that fails, each time.
    let failing = "SELECT a.k, sum(1 / (b.v - 9)) FROM t a JOIN t b USING (v) GROUP BY a.k";
    for _ in 0..4 {
        let error = lake.run(failing).await.err().ok_or("no error")?;
        assert!(error.to_string().contains("Divide by zero"), "{error}");
    }
    Ok(())
}

async fn only_some_plans_are_kept() -> Result {
    let lake = Lake::new().await?;
    lake.session
        .run("CREATE TABLE m AS SELECT * FROM t")
        .await?;
    lake.write("p=2/a", 100..120).await?;
    for (sql, is_kept) in [
        ("SELECT min(v + 1), max(k) FROM t WHERE p = '2'", true),
        (
            "SELECT k, rank() OVER (ORDER BY sum(v)) FROM t GROUP BY k",
            true,
        ),
        ("SELECT count(*) FROM t", false),
        (
            "SELECT sum(v) FROM t WHERE v > (SELECT avg(v) FROM t)",
            true,
        ),
        ("SELECT sum(v) FROM m", false),
    ] {
        assert_eq!(
            lake.planned::<4>(sql).await?[3],
            !is_kept,
            "{}",
            lake.run(sql).await?
        );
    }
    Ok(())
}

/// A user's table that moves on to other files, under the name of the provider of `deltalake`.
#[derive(Debug)]
struct DeltaScan {
    snapshot: AtomicUsize,
    versions: [Arc<dyn TableProvider>; 2],
}

#[async_trait]
impl TableProvider for DeltaScan {
    fn schema(&self) -> SchemaRef {
        self.versions[0].schema()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        session: &dyn catalog::Session,
        columns: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> datafusion::error::Result<Arc<dyn ExecutionPlan>> {
        let version = &self.versions[self.snapshot.load(Relaxed)];
        version.scan(session, columns, &[], None).await
    }
}

async fn a_changing_table_of_a_snapshots_name_keeps_no_plan() -> Result {
    let (old, new) = (Lake::new().await?, Lake::new().await?);
    new.write("p=1/a", 50..70).await?;
    let (ctx, other) = (&old.session.ctx, &new.session.ctx);
    let table = Arc::new(DeltaScan {
        snapshot: 0.into(),
        versions: [
            ctx.table_provider("t").await?,
            other.table_provider("t").await?,
        ],
    });
    ctx.register_table("d", table.clone())?;
    let sql = "SELECT k, sum(v) FROM d GROUP BY k";
    old.planned::<4>(sql).await?;
    old.run(sql).await?.ensure_counted(&["columns_cached"])?;
    table.snapshot.store(1, Relaxed);
    assert_eq!(old.planned::<1>(sql).await?, [true]);
    Ok(())
}

async fn each_run_has_its_own_subqueries() -> Result {
    let lake = Lake::new().await?;
    let sql = "SELECT max(v + (SELECT sum(v) + random() FROM t)) FROM t";
    let start = async || {
        let frame = lake.session.ctx.sql(sql).await?.reuse_plan()?;
        Result::Ok(frame.execute_stream().await?)
    };
    let mut values = Vec::new();
    // A stream that is not read yet keeps the plan from the next run.
    for (streams, plannings) in [
        (1, None),
        (1, None),
        (1, Some(0)),
        (3, Some(2)),
        (1, Some(0)),
    ] {
        let before = lake.plannings.0.load(Relaxed);
        for mut rows in try_join_all((0..streams).map(|_| start())).await? {
            let batch = rows.try_next().await?.ok_or("no row")?;
            values.push(array_value_to_string(batch.column(0), 0)?.parse::<f64>()?);
        }
        let planned = lake.plannings.0.load(Relaxed) - before;
        assert!(
            plannings.is_none_or(|expected| planned == expected),
            "{planned}"
        );
    }
    values.sort_by(f64::total_cmp);
    assert!(values.is_sorted_by(|a, b| a < b), "{values:?}");
    assert!(
        values.iter().all(|value| value.floor() == 1274.),
        "{values:?}"
    );
    Ok(())
}

async fn a_scan_that_waits_for_a_join_is_loaded_whole_at_last() -> Result {
    let lake = Lake::new().await?;
    let folder = TempDir::new()?;
    let path = folder.path().join("f.parquet");
    let path = path.display();
    for sql in [
        format!(
            "COPY (SELECT value AS v FROM range(4000) ORDER BY v) TO '{path}' OPTIONS (max_row_group_size 100)"
        ),
        format!("CREATE EXTERNAL TABLE f STORED AS PARQUET LOCATION '{path}'"),
    ] {
        lake.session.run(&sql).await?;
    }
    settle().await;
    let sql = "SELECT k, sum(f.v) FROM t JOIN f USING (v) GROUP BY k";
    lake.run(sql)
        .await?
        .ensure_counted(&["row_groups_pruned_dynamically"])?;
    assert!(!lake.planned::<5>(sql).await?[4]);
    Ok(())
}
