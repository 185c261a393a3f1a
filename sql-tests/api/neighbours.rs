//! The plugin beside a user's own rules, functions and table providers.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use async_trait::async_trait;
use datafusion::arrow::compute::kernels::numeric::neg;
use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::catalog::{self, TableProvider};
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::error::Result as Planned;
use datafusion::execution::SessionStateBuilder;
use datafusion::logical_expr::{ColumnarValue, Expr, TableType, Volatility, create_udf};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_cuda::{CudaExt, CudaSessionExt};

use super::{SMALL, SMALL_SUMS, SUMS};
use crate::harness::{Result, Route, Session, trials};

trials![
    rules_before_and_after,
    a_tiny_pin_is_planned_once,
    a_function_in_a_key,
    a_provider_that_is_pinned
];

type Plan = Arc<dyn ExecutionPlan>;

/// Puts a node above each leaf, so that all the other nodes are given new children.
#[derive(Debug)]
struct WrapLeaves;

impl PhysicalOptimizerRule for WrapLeaves {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Planned<Plan> {
        let wrap = |node: Plan| match node.children().is_empty() {
            true => Ok(Transformed::yes(
                Arc::new(CooperativeExec::new(node)) as Plan
            )),
            false => Ok(Transformed::no(node)),
        };
        plan.transform_up(wrap).data()
    }

    fn name(&self) -> &str {
        "wrap_leaves"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// Counts the plans that it sees.
#[derive(Debug, Default)]
struct CountPlans(AtomicUsize);

impl PhysicalOptimizerRule for CountPlans {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Planned<Plan> {
        self.0.fetch_add(1, Ordering::Relaxed);
        Ok(plan)
    }

    fn name(&self) -> &str {
        "count_plans"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

async fn a_tiny_pin_is_planned_once() -> Result {
    let plans = Arc::new(CountPlans::default());
    let state = SessionStateBuilder::new_with_default_features()
        .with_config(SessionConfig::new().with_target_partitions(4))
        .with_physical_optimizer_rule(plans.clone())
        .with_cuda()?;
    let ctx = SessionContext::new_with_state(state.build());
    let session = Session { ctx };
    session.run(SMALL).await?;
    session.take(Route::Pinned).await?;
    plans.0.store(0, Ordering::Relaxed);
    let run = session.run(SUMS).await?;
    assert_eq!(run.sorted_rows(), SMALL_SUMS);
    assert!(!run.used_device(), "{run}");
    assert_eq!(plans.0.load(Ordering::Relaxed), 1);
    Ok(())
}

async fn rules_before_and_after() -> Result {
    let state = SessionStateBuilder::new_with_default_features()
        .with_config(SessionConfig::new().with_target_partitions(4))
        .with_physical_optimizer_rule(Arc::new(WrapLeaves))
        .with_cuda()?
        .with_physical_optimizer_rule(Arc::new(WrapLeaves));
    let ctx = SessionContext::new_with_state(state.build());
    let session = Session { ctx };
    session.set("cuda.mode", "strict")?;
    session.run(SMALL).await?;
    for route in Route::BOTH {
        session.take(route).await?;
        let run = session.run(SUMS).await?;
        assert_eq!(run.sorted_rows(), SMALL_SUMS);
        assert!(
            run.used_device() && run.count("CooperativeExec") > 0,
            "{run}"
        );
    }
    Ok(())
}

async fn a_function_in_a_key() -> Result {
    let session = Session::with(&[SMALL]).await?;
    let negate = |values: &[ColumnarValue]| Ok(neg(&values[0].to_array(1)?)?.into());
    let (integer, pure) = (DataType::Int64, Volatility::Immutable);
    let function = create_udf(
        "abs",
        vec![integer.clone()],
        integer,
        pure,
        Arc::new(negate),
    );
    session.ctx.register_udf(function);
    let sql = "SELECT abs(k), sum(v) FROM t GROUP BY 1";
    let run = session.same_by(Route::Streamed, sql).await?;
    assert_eq!(run.sorted_rows(), ["-1 1617", "-2 1650", "0 1683"]);
    Ok(())
}

#[derive(Debug)]
struct Counted {
    rows: Arc<dyn TableProvider>,
    scans: Arc<AtomicUsize>,
}

#[async_trait]
impl TableProvider for Counted {
    fn schema(&self) -> SchemaRef {
        self.rows.schema()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        session: &dyn catalog::Session,
        columns: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Planned<Plan> {
        self.scans.fetch_add(1, Ordering::Relaxed);
        self.rows.scan(session, columns, filters, limit).await
    }
}

async fn a_provider_that_is_pinned() -> Result {
    let session = Session::with(&[SMALL]).await?;
    let (rows, scans) = (session.ctx.table_provider("t").await?, Arc::default());
    let table = Counted {
        rows,
        scans: Arc::clone(&scans),
    };
    session.register("t", table)?;
    session.same_by(Route::Streamed, SUMS).await?;
    session.ctx.cuda_pin("t", &[]).await?;
    scans.store(0, Ordering::Relaxed);
    let run = session.run(SUMS).await?;
    assert_eq!(run.sorted_rows(), SMALL_SUMS);
    // That scan only shows that the rows are the same.
    assert_eq!(scans.load(Ordering::Relaxed), 1);
    run.ensure_on_device(Route::Pinned)?;
    Ok(())
}
