//! Sorted input: its order reaches whatever relies on it, and a limit above it stops early.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::error::Result as Planned;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::async_udf::{AsyncScalarUDF, AsyncScalarUDFImpl};
use datafusion::logical_expr::{
    ColumnarValue, ScalarFunctionArgs, ScalarUDFImpl, Signature, Volatility,
};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, collect,
};
use tokio::time::timeout;

use crate::harness::{Result, Route, Run, Session, ensure_says, trials};

trials![
    an_offset_gets_its_order,
    unnest_and_async_functions_pass_an_order_on,
    an_order_by_expressions_is_sorted_once,
    a_users_node_gets_the_order_that_it_had,
    a_limit_ends_what_stock_streams,
    a_constant_key_is_no_order,
    a_merge_by_each_partitions_constant_is_a_sort,
    a_limit_hides_the_errors_of_later_rows,
];

const GROUPS: &str = "SELECT value k, median(value) m FROM range(5000) GROUP BY value";
const ENDLESS: &str = "range(10000000000000)";

fn session(mode: &str, partitions: usize) -> Result<Session> {
    let session = Session::new(mode)?;
    session.set_partitions(partitions)?;
    Ok(session)
}

/// Runs `sql`, which must use the device in `strict`, and give stock's rows in stock's order, optimized once or twice.
async fn in_order(sql: &str, prepare: impl Fn(&Session)) -> Result<Vec<String>> {
    let (mut rows, mut second_passes) = (Vec::new(), 0);
    for (mode, partitions) in [("strict", 1), ("strict", 4), ("always", 1), ("always", 4)] {
        let session = session(mode, partitions)?;
        prepare(&session);
        let run = session.run(sql).await?;
        assert!(run.used_device() || mode == "always", "{run}");
        rows = run.rows();
        assert!(rows == session.run_stock(sql).await?.rows(), "{sql}\n{run}");
        // Not all of stock's own plans survive a second pass.
        let (stock, state) = (session.stock_state(), session.ctx.state());
        let stock = session.run_optimized_twice(&stock, sql).await;
        if stock.is_ok_and(|stock| stock.rows() == rows) {
            let again = session.run_optimized_twice(&state, sql).await?;
            assert!(again.rows() == rows, "{sql}\n{again}");
            second_passes += 1;
        }
    }
    assert!(second_passes > 0, "{sql}");
    Ok(rows)
}

async fn an_offset_gets_its_order() -> Result {
    let sql = format!("SELECT sum(k), count(m) FROM ({GROUPS} ORDER BY k OFFSET 4000)");
    assert_eq!(in_order(&sql, |_| ()).await?, ["4499500 1000"]);
    let ranks =
        "SELECT value k, row_number() OVER (PARTITION BY value ORDER BY value) n FROM range(5000)";
    let sql =
        format!("SELECT sum(k) FROM (SELECT k FROM ({ranks}) WHERE n = 1 ORDER BY k OFFSET 4000)");
    assert_eq!(in_order(&sql, |_| ()).await?, ["4499500"]);
    Ok(())
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Later(Signature);

impl ScalarUDFImpl for Later {
    fn name(&self) -> &str {
        "later"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, types: &[DataType]) -> Planned<DataType> {
        Ok(types[0].clone())
    }

    fn invoke_with_args(&self, _: ScalarFunctionArgs) -> Planned<ColumnarValue> {
        datafusion::common::exec_err!("it is asynchronous")
    }
}

#[async_trait]
impl AsyncScalarUDFImpl for Later {
    async fn invoke_async_with_args(&self, mut call: ScalarFunctionArgs) -> Planned<ColumnarValue> {
        Ok(call.args.remove(0))
    }
}

async fn unnest_and_async_functions_pass_an_order_on() -> Result {
    let later = AsyncScalarUDF::new(Arc::new(Later(Signature::any(1, Volatility::Volatile))));
    let later = later.into_scalar_udf();
    for column in ["unnest([m])", "later(m)"] {
        let sql = format!("SELECT k, {column} FROM ({GROUPS}) ORDER BY k");
        let rows = in_order(&sql, |session| session.ctx.register_udf(later.clone())).await?;
        assert!(rows.into_iter().eq((0..5000).map(|k| format!("{k} {k}"))));
    }
    Ok(())
}

/// DataFusion does not see that rows in this order are in this order.
async fn an_order_by_expressions_is_sorted_once() -> Result {
    // It refuses its own plan if that has a merge.
    let session = session("strict", 1)?;
    let table = "CREATE TABLE t AS SELECT value AS id, value % 3 AS k, CAST(value % 50 AS DECIMAL(9, 2)) AS d, \
        value * 7919 % 10007 AS v, arrow_cast(value % 90, 'UInt32') AS w FROM range(3000)";
    session.run(table).await?;
    for limit in ["", "LIMIT 100 OFFSET 5"] {
        let sql = format!(
            "SELECT id FROM t WHERE id <> 5 ORDER BY k, d + v DESC NULLS LAST, w / 5 <= 7 {limit}"
        );
        for route in [Route::Streamed, Route::Cached] {
            let run = session.same_by(route, &sql).await?;
            assert_eq!(run.count("SortExec"), 0, "{run}");
        }
    }
    Ok(())
}

/// Passes its input on, and declares nothing.
#[derive(Debug)]
struct Silent(Arc<dyn ExecutionPlan>);

impl DisplayAs for Silent {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("Silent")
    }
}

impl ExecutionPlan for Silent {
    fn name(&self) -> &str {
        "Silent"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.0.properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.0]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Planned<TreeNodeRecursion>,
    ) -> Planned<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(
        self: Arc<Self>,
        mut children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Planned<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self(children.remove(0))))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Planned<SendableRecordBatchStream> {
        self.0.execute(partition, context)
    }
}

async fn a_users_node_gets_the_order_that_it_had() -> Result {
    let session = session("strict", 1)?;
    let (state, logical) = session.ctx.sql(GROUPS).await?.into_parts();
    let stock = session.stock_state().create_physical_plan(&logical).await?;
    let rule = state.physical_optimizers().last().ok_or("no rules")?;
    let plan = rule.optimize(Arc::new(Silent(stock)), state.config_options())?;
    let batches = collect(plan.clone(), state.task_ctx()).await?;
    let run = Run {
        logical,
        plan,
        batches,
    };
    assert!(run.used_device(), "{run}");
    assert!(
        run.rows()
            .into_iter()
            .eq((0..5000).map(|k| format!("{k} {k}")))
    );
    Ok(())
}

async fn a_limit_ends_what_stock_streams() -> Result {
    let window = format!("SELECT value, row_number() OVER (ORDER BY value) n FROM {ENDLESS}");
    let each =
        format!("SELECT value, rank() OVER (PARTITION BY value ORDER BY value) n FROM {ENDLESS}");
    for (sql, rows) in [
        // Stock's filter holds its rows back until it has the limit's.
        (format!("SELECT * FROM ({window}) WHERE n <= 3 LIMIT 3"), 3),
        (format!("SELECT * FROM ({each}) WHERE n = 1 LIMIT 3"), 3),
        (
            format!("SELECT value, median(value) FROM {ENDLESS} GROUP BY 1 LIMIT 3"),
            3,
        ),
        (
            format!(
                "SELECT value, count(DISTINCT value % 2), sum(value) FROM {ENDLESS} GROUP BY 1 LIMIT 3"
            ),
            3,
        ),
        (
            format!("SELECT value, value % 2, count(*) FROM {ENDLESS} GROUP BY 1, 2 LIMIT 3"),
            3,
        ),
        // Its rows come to an end, and its input does not.
        (
            format!(
                "SELECT value, sum(value) FROM {ENDLESS} WHERE value < 100000 GROUP BY 1 LIMIT 80000"
            ),
            80_000,
        ),
    ] {
        for mode in ["off", "auto", "always", "strict"] {
            let session = session(mode, 1)?;
            let run = timeout(Duration::from_secs(300), session.run(&sql)).await;
            let run = run.map_err(|_| format!("{mode}: {sql} did not end"))??;
            assert_eq!(run.rows().len(), rows, "{mode}: {sql}");
        }
    }
    Ok(())
}

async fn a_constant_key_is_no_order() -> Result {
    let session = Session::with(&[&super::table(5000, 7)]).await?;
    session.set("cuda.mode", "always")?;
    let groups = "SELECT k, v % 100 AS m, sum(v) AS s FROM t WHERE k = 3 GROUP BY k, m";
    let sql = format!("SELECT k, m % 9, max(s) FROM ({groups}) GROUP BY 1, 2");
    let run = session.same_by(Route::Streamed, &sql).await?;
    assert_eq!(run.count("AggregateExec"), 0, "{run}");
    Ok(())
}

async fn a_merge_by_each_partitions_constant_is_a_sort() -> Result {
    let session = Session::with(&[&super::table(5000, 70)]).await?;
    let part = |name| format!("SELECT k, '{name}' AS part, sum(v) FROM t GROUP BY k");
    for limit in ["", "LIMIT 9"] {
        let sql = format!(
            "{} UNION ALL {} ORDER BY 1, 2 {limit}",
            part("b"),
            part("a")
        );
        let run = session.same_by(Route::Streamed, &sql).await?;
        assert_eq!(run.count("SortExec") + run.count("UnionExec"), 0, "{run}");
    }
    Ok(())
}

async fn a_limit_hides_the_errors_of_later_rows() -> Result {
    let session = session("strict", 1)?;
    // The row that fails is in the fourth batch: in a fused expression, and in one of the CPU's.
    for value in ["1 / (v - 30000)", "gcd(1 / (v - 30000), 2)"] {
        let groups = format!(
            "SELECT v, sum({value}) FROM (SELECT value AS v FROM range(1000000)) GROUP BY 1"
        );
        let run = session.same(&format!("{groups} LIMIT 20000")).await?;
        run.ensure_counted(&["strategy_reduce_by_key"])?;
        ensure_says(
            &session.error(&format!("{groups} LIMIT 40000")).await?,
            &["Divide by zero"],
        )?;
    }
    Ok(())
}
