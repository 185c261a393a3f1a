//! Lone Partial and Final stages exchange DataFusion's own states, as in a distributed plan.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::{ExecutionPlan, collect, collect_partitioned};
use datafusion_cuda::distributed::{StageRewriter, stage_rule};

use crate::harness::{Result, Run, Session, cells, compare, ensure, ensure_says, trials};
use crate::plan::{metric, nodes};

trials![
    scalar,
    scalar_without_rows,
    grouped,
    distinct,
    logic_and_text,
    moments,
    each_partition_of_a_stage_keeps_its_rows,
    a_lone_filter_takes_the_device_where_its_rows_may_move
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
    let rule = stage_rule();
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
    let single = ["var", "var_pop", "stddev", "stddev_pop"].map(|name| format!("{name}(x)"));
    let pairs = "covar covar_pop corr regr_slope regr_intercept regr_r2 regr_count regr_avgx \
        regr_avgy regr_sxx regr_syy regr_sxy";
    let pairs = pairs.split(' ').map(|name| format!("{name}(x, v % 7)"));
    let aggregates = Vec::from_iter(pairs.chain(single)).join(", ");
    check(&format!("SELECT k, {aggregates} FROM t GROUP BY k")).await?;
    check(&format!("SELECT {aggregates} FROM t")).await
}

async fn each_partition_of_a_stage_keeps_its_rows() -> Result {
    let session = Session::with(&[TABLE]).await?;
    let (state, stock) = (session.ctx.state(), session.stock_state());
    let by_partition = async |plan: &Plan| {
        let mut partitions = Vec::new();
        for batches in collect_partitioned(plan.clone(), state.task_ctx()).await? {
            let mut rows = cells::rows(&batches)?;
            rows.sort();
            partitions.push(rows);
        }
        Result::Ok(partitions)
    };
    let sums = "SELECT v, sum(d) AS total FROM t GROUP BY v";
    for sql in [
        sums.to_owned(),
        format!("SELECT v, median(total) FROM ({sums} HAVING sum(d) > 0) GROUP BY v"),
        "SELECT k, v FROM t QUALIFY rank() OVER (PARTITION BY k ORDER BY v) <= 2".into(),
    ] {
        let logical = stock.create_logical_plan(&sql).await?;
        let expected = by_partition(&stock.create_physical_plan(&logical).await?).await?;
        let plan = stock.create_physical_plan(&logical).await?;
        let plan = stage_rule().optimize(plan, state.config_options())?;
        assert!(expected.iter().filter(|rows| !rows.is_empty()).count() > 1);
        assert!(by_partition(&plan).await? == expected, "{sql}");
        assert!(metric(&plan, "kernel_launches") > 0, "{sql}");
    }
    Ok(())
}

async fn a_lone_filter_takes_the_device_where_its_rows_may_move() -> Result {
    let folder = tempfile::tempdir()?;
    let location = folder.path().display();
    let copies = [0, 1, 2].map(|file| format!("COPY t TO '{location}/{file}.parquet'"));
    let files = format!("CREATE EXTERNAL TABLE p STORED AS PARQUET LOCATION '{location}/'");
    let session = Session::with(&[TABLE, &copies[0], &copies[1], &copies[2], &files]).await?;
    let (state, stock) = (session.ctx.state(), session.stock_state());
    let rewriter = StageRewriter::default();
    let run = async |sql: &str, keeps_partitions| {
        let logical = stock.create_logical_plan(sql).await?;
        let (plan, runtime) = (
            stock.create_physical_plan(&logical).await?,
            state.runtime_env(),
        );
        let options = state.config_options();
        let plan = rewriter.rewrite(plan, keeps_partitions, options, runtime.clone())?;
        let batches = collect(plan.clone(), state.task_ctx()).await?;
        Result::Ok(Run {
            batches,
            plan,
            logical,
        })
    };
    let every_column = "SELECT * FROM p WHERE v % 7 = 1 OR v IS NULL";
    for (sql, keeps_partitions, is_on_device) in [
        (every_column, false, true),
        (every_column, true, false),
        (
            "SELECT upper(s), d * 2 FROM p WHERE s LIKE '%9%' AND k > 1",
            false,
            true,
        ),
        ("SELECT 1 FROM p WHERE v * v = 4", false, true),
        ("SELECT s FROM p WHERE v * v < 0", false, true),
        ("SELECT s FROM p WHERE v > random() - 1000", false, true),
        (
            "SELECT s FROM p WHERE v + 1000 > length(uuid())",
            false,
            false,
        ),
        ("SELECT k FROM p WHERE k * k = 4 LIMIT 3", false, false),
    ] {
        let run = run(sql, keeps_partitions).await?;
        compare::answers(&stock, &session.run_stock(sql).await?, &run).await?;
        ensure!(run.used_device() == is_on_device, "{sql}:\n{run}");
    }
    let failure = run("SELECT s FROM p WHERE 5 / v > 1", false).await.err();
    ensure_says(
        &failure.ok_or("it did not fail")?.to_string(),
        &["Divide by zero"],
    )
}
