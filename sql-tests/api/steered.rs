//! Scans that a provider steers: by an expression adapter, an access plan or a row selection, or with the rows' numbers.

use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result as Outcome;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::datasource::physical_plan::FileScanConfig;
use datafusion::datasource::physical_plan::parquet::{ParquetAccessPlan, ParquetRowSelection};
use datafusion::datasource::source::DataSourceExec;
use datafusion::logical_expr::Operator;
use datafusion::parquet::arrow::arrow_reader::RowSelection;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{BinaryExpr, col, lit};
use datafusion::physical_expr_adapter::{PhysicalExprAdapter, PhysicalExprAdapterFactory};
use datafusion::physical_plan::{ExecutionPlan, collect};
use tempfile::TempDir;

use super::scans::in_groups_of;
use crate::harness::parquet::settle;
use crate::harness::{Result, Route, Run, Session, trials};

trials![
    an_adapter_gives_the_columns,
    access_plans_and_selections_give_the_rows,
    rows_have_their_numbers
];

type Expr = Arc<dyn PhysicalExpr>;
type Rewrite = fn(&str, &SchemaRef) -> Option<Expr>;

const SUMS: &str = "SELECT k, count(*), sum(a), sum(b) FROM t WHERE a >= 1000 GROUP BY k";

/// Replaces each expression for whose text it has another.
#[derive(Debug)]
struct Adapter(Rewrite, Option<SchemaRef>);

impl PhysicalExprAdapterFactory for Adapter {
    fn create(&self, _: SchemaRef, file: SchemaRef) -> Outcome<Arc<dyn PhysicalExprAdapter>> {
        Ok(Arc::new(Self(self.0, Some(file))))
    }
}

impl PhysicalExprAdapter for Adapter {
    fn rewrite(&self, expr: Expr) -> Outcome<Expr> {
        let replace = |part: Expr| {
            let other = self.0(&part.to_string(), self.1.as_ref().unwrap());
            Ok(other.map_or(Transformed::no(part), Transformed::yes))
        };
        expr.transform_up(replace).data()
    }
}

async fn table() -> Result<(Session, TempDir)> {
    let (session, folder) = (Session::new("always")?, TempDir::new()?);
    let (rows, path) = (
        "SELECT value % 3 AS k, value AS a, 4000 - value AS b FROM range(4000)",
        folder.path().join("t.parquet"),
    );
    session
        .write_parquet(rows, &path, in_groups_of(500))
        .await?;
    settle().await;
    session.register_parquet("t", &path).await?;
    session.take(Route::Cached).await?;
    session.set("datafusion.execution.collect_statistics", false)?;
    Ok((session, folder))
}

/// The run of `sql` over the scan that `steer` makes, which has stock's rows.
async fn steered(session: &Session, sql: &str, steer: impl Fn(&mut FileScanConfig)) -> Result<Run> {
    let mut runs = Vec::new();
    for rules in [
        Vec::new(),
        Vec::from_iter(session.ctx.state().physical_optimizers().last().cloned()),
    ] {
        let Run { logical, .. } = session.run_stock(sql).await?;
        let (state, scan) = (session.ctx.state(), |node: Arc<dyn ExecutionPlan>| {
            let source = node.downcast_ref().map(DataSourceExec::data_source);
            let Some(mut files) = source
                .and_then(|source| source.downcast_ref::<FileScanConfig>())
                .cloned()
            else {
                return Ok(Transformed::no(node));
            };
            steer(&mut files);
            Ok(Transformed::yes(
                DataSourceExec::from_data_source(files) as _
            ))
        });
        let mut plan = session
            .stock_state()
            .create_physical_plan(&logical)
            .await?
            .transform_up(scan)
            .data()?;
        for rule in rules {
            plan = rule.optimize(plan, state.config_options())?;
        }
        let batches = collect(Arc::clone(&plan), state.task_ctx()).await?;
        runs.push(Run {
            logical,
            plan,
            batches,
        });
    }
    assert_eq!(runs[1].sorted_rows(), runs[0].sorted_rows(), "{}", runs[1]);
    Ok(runs.remove(1))
}

async fn an_adapter_gives_the_columns() -> Result {
    let (session, _folder) = table().await?;
    let swapped: Rewrite = |text, file| match text {
        "a@1" => col("b", file).ok(),
        "b@2" => col("a", file).ok(),
        _ => None,
    };
    let filled: Rewrite = |text, _| (text == "b@2").then(|| lit(7_i64));
    let doubled: Rewrite = |text, file| {
        let twice = BinaryExpr::new(col("b", file).ok()?, Operator::Multiply, lit(2_i64));
        (text == "b@2").then(|| Arc::new(twice) as _)
    };
    for (rewrite, metric) in [
        (swapped, "row_groups_decoded"),
        (swapped, "columns_cached"),
        (filled, "row_groups_decoded"),
        (doubled, "row_groups_on_host"),
    ] {
        let run = steered(&session, SUMS, |scan| {
            scan.expr_adapter_factory = Some(Arc::new(Adapter(rewrite, None)))
        })
        .await?;
        run.ensure_counted(&[metric])?;
        // The cache keeps each adapter's columns apart.
        session.same(SUMS).await?;
    }
    // Stock asks no adapter here.
    let run = steered(&session, "SELECT max(b * k) FROM t", |scan| {
        scan.expr_adapter_factory = Some(Arc::new(Adapter(filled, None)))
    });
    run.await?.ensure_counted(&["columns_cached"])?;
    let whole: Rewrite = |text, _| (text == "a@1 >= 1000").then(|| lit(true));
    session.set("datafusion.execution.parquet.pushdown_filters", true)?;
    let run = steered(&session, SUMS, |scan| {
        scan.expr_adapter_factory = Some(Arc::new(Adapter(whole, None)))
    });
    assert_eq!(run.await?.count("CudaParquetExec"), 0);
    Ok(())
}

async fn access_plans_and_selections_give_the_rows() -> Result {
    let (session, _folder) = table().await?;
    let mut whole = ParquetAccessPlan::new_none(8);
    [1, 3, 5].into_iter().for_each(|group| whole.scan(group));
    let mut partial = whole.clone();
    partial.scan_selection(
        3,
        RowSelection::from_consecutive_ranges([7..9, 400..500].into_iter(), 500),
    );
    for (plan, counts) in [(whole, [2, 0]), (partial, [1, 1])] {
        let run = steered(&session, SUMS, |scan| {
            _ = scan.file_groups[0][0].extensions.insert(plan.clone())
        })
        .await?;
        assert_eq!(
            ["row_groups_decoded", "row_groups_on_host"].map(|name| run.metric(name)),
            counts,
            "{run}"
        );
    }
    let rows = ParquetRowSelection::new(RowSelection::from_consecutive_ranges(
        [1400..2600, 3000..3001].into_iter(),
        4000,
    ));
    for sql in [
        SUMS,
        "SELECT count(*) FROM t WHERE k * k >= 0",
        "SELECT max(k + 0), count(*) FROM t",
    ] {
        let run = steered(&session, sql, |scan| {
            _ = scan.file_groups[0][0].extensions.insert(rows.clone())
        })
        .await?;
        assert_eq!(
            ["row_groups_decoded", "row_groups_on_host"].map(|name| run.metric(name)),
            [2, 3],
            "{run}"
        );
    }
    Ok(())
}

async fn rows_have_their_numbers() -> Result {
    let (session, _folder) = table().await?;
    let sql = "SELECT k, sum(n * b), min(n) FROM (SELECT file_row_index() AS n, * FROM t) WHERE a >= 1234 GROUP BY k";
    for route in [Route::Streamed, Route::Cached, Route::Cached] {
        let run = session.same_by(route, sql).await?;
        assert_eq!(
            (
                run.count("CudaParquetExec"),
                run.metric("row_groups_on_host")
            ),
            (1, 0),
            "{run}"
        );
    }
    Ok(())
}
