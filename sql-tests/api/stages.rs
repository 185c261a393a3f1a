//! Lone Partial and Final stages exchange DataFusion's own states, as in a distributed plan.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::{ExecutionPlan, collect, collect_partitioned};

use crate::harness::{Result, Run, Session, compare, ensure, trials};
use crate::plan::{metric, nodes};

trials![
    scalar,
    scalar_without_rows,
    grouped,
    distinct,
    logic_and_text,
    moments
];

type Plan = Arc<dyn ExecutionPlan>;

/// The values of the group `k = 0` are all null.
const TABLE: &str = "CREATE TABLE t AS SELECT k, v, v / 8.0 AS x, CAST(v AS DECIMAL(15, 2)) AS d, \
    CAST(v AS DECIMAL(30, 2)) AS wide, 'text ' || v AS s FROM (SELECT nullif(value % 6, 5) AS k, \
    CASE WHEN value % 6 > 0 THEN value * 7919 % 2003 - 900 END AS v FROM range(30000))";
const BASIC: &str = "count(*), count(v), sum(v), min(v), max(x), avg(v), sum(x), sum(d), avg(d), \
    max(d), avg(wide)";

fn is_partial(plan: &Plan) -> bool {
    let aggregate = plan.downcast_ref::<AggregateExec>();
    aggregate.is_some_and(|aggregate| *aggregate.mode() == AggregateMode::Partial)
}

/// Runs the two stages apart, with each on the device in turn, and then both.
async fn check(sql: &str) -> Result {
    let session = Session::with(&[TABLE]).await?;
    let (state, stock) = (session.ctx.state(), session.stock_state());
    let mut rules = state.physical_optimizers().iter();
    let rule = rules.find(|rule| rule.name() == "cuda").ok_or("no rule")?;
    let place = |stage: Plan, on_device| match on_device {
        true => rule.optimize(stage, state.config_options()),
        false => Ok(stage),
    };
    let expected = session.run_stock(sql).await?;
    for (partial_on_device, final_on_device) in [(true, false), (false, true), (true, true)] {
        let whole = stock.create_physical_plan(&expected.logical).await?;
        let partial = nodes(&whole).into_iter().find(|node| is_partial(node));
        let partial = partial.ok_or("no Partial stage")?.clone();
        let schema = partial.schema();
        let partial = place(partial, partial_on_device)?;
        assert_eq!(partial.schema(), schema);
        let states = collect_partitioned(partial.clone(), state.task_ctx()).await?;

        let states: Plan = MemorySourceConfig::try_new_exec(&states, schema, None)?;
        let rest = whole.transform_down(|node| match is_partial(&node) {
            true => Ok(Transformed::yes(states.clone())),
            false => Ok(Transformed::no(node)),
        })?;
        let plan = place(rest.data, final_on_device)?;
        let run = Run {
            batches: collect(plan.clone(), state.task_ctx()).await?,
            plan,
            logical: expected.logical.clone(),
        };
        compare::answers(&stock, &expected, &run).await?;
        let ran = (metric(&partial, "kernel_launches") > 0, run.used_device());
        ensure!(
            ran == (partial_on_device, final_on_device),
            "kernels ran in {ran:?}:\n{run}"
        );
    }
    Ok(())
}

async fn scalar() -> Result {
    check(&format!("SELECT {BASIC} FROM t WHERE k > 0")).await
}

async fn scalar_without_rows() -> Result {
    check(&format!("SELECT {BASIC} FROM t WHERE k > 9")).await
}

async fn grouped() -> Result {
    check(&format!("SELECT k, {BASIC} FROM t GROUP BY k")).await
}

async fn distinct() -> Result {
    check("SELECT DISTINCT k, v FROM t").await
}

async fn logic_and_text() -> Result {
    let aggregates = "bool_and(v > -900), bool_or(v = 7), bit_and(v), bit_or(v), bit_xor(v), \
        min(s), max(s), sum(v) FILTER (WHERE x > 0)";
    check(&format!("SELECT k, {aggregates} FROM t GROUP BY k")).await
}

async fn moments() -> Result {
    let aggregates = "var(x), stddev_pop(x), covar(x, v % 7), corr(x, v % 7), regr_slope(x, v % 7)";
    check(&format!("SELECT k, {aggregates} FROM t GROUP BY k")).await
}
