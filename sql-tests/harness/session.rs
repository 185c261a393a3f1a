//! A session with the plugin, and what a query did in it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::array::RecordBatch;
use datafusion::catalog::TableProvider;
use datafusion::common::TableReference;
use datafusion::datasource::{MemTable, TableType};
use datafusion::execution::memory_pool::{MemoryLimit, UnboundedMemoryPool};
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::display::DisplayableExecutionPlan;
use datafusion::physical_plan::{ExecutionPlan, collect};
use datafusion::physical_planner::DefaultPhysicalPlanner;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_cuda::{CudaExt, CudaSessionExt};

use super::{Result, cells, compare, ensure, machine};
use crate::plan;

/// Where a query finds its tables.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    Streamed,
    Pinned,
    /// Through the cache, which is off on the other routes.
    Cached,
}

impl Route {
    pub const BOTH: [Self; 2] = [Self::Streamed, Self::Pinned];
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// A query that has run.
#[derive(Clone)]
pub struct Run {
    pub logical: LogicalPlan,
    pub plan: Arc<dyn ExecutionPlan>,
    pub batches: Vec<RecordBatch>,
}

impl Run {
    pub async fn new(
        state: &SessionState,
        logical: LogicalPlan,
    ) -> datafusion::error::Result<Self> {
        let plan = state.create_physical_plan(&logical).await?;
        let batches = collect(plan.clone(), state.task_ctx()).await?;
        Ok(Self {
            logical,
            plan,
            batches,
        })
    }

    /// The rows, as sqllogictest files show them.
    pub fn rows(&self) -> Vec<String> {
        let rows = cells::rows(&self.batches).expect("the rows can be shown");
        rows.iter().map(|row| row.join(" ")).collect()
    }

    pub fn sorted_rows(&self) -> Vec<String> {
        let mut rows = self.rows();
        rows.sort();
        rows
    }

    pub fn metric(&self, name: &str) -> usize {
        plan::metric(&self.plan, name)
    }

    pub fn used_device(&self) -> bool {
        self.metric("kernel_launches") > 0
    }

    pub fn node_names(&self) -> Vec<&str> {
        let nodes = plan::nodes(&self.plan);
        nodes.into_iter().map(|node| node.name()).collect()
    }

    pub fn count(&self, node: &str) -> usize {
        self.node_names().iter().filter(|&&n| n == node).count()
    }

    pub fn reads_pin(&self) -> bool {
        self.count("CudaScanExec") > 0
    }

    /// Checks that at least one of these metrics is above zero.
    pub fn ensure_counted(&self, metrics: &[&str]) -> Result {
        let counted = metrics.iter().any(|name| self.metric(name) > 0);
        ensure!(counted, "none of {metrics:?} was counted in\n{self}");
        Ok(())
    }

    /// Checks that kernels ran, on data that came by `route`.
    pub fn ensure_on_device(&self, route: Route) -> Result {
        ensure!(self.used_device(), "no kernel ran in\n{self}");
        let is_cached = self.metric("columns_loaded") + self.metric("columns_cached") > 0;
        let as_asked =
            self.reads_pin() == (route == Route::Pinned) && (is_cached || route != Route::Cached);
        ensure!(as_asked, "the data was not {route} in\n{self}");
        Ok(())
    }
}

impl fmt::Display for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plan = DisplayableExecutionPlan::with_metrics(self.plan.as_ref());
        for line in plan.indent(false).to_string().lines() {
            writeln!(f, "    {line:.500}")?;
        }
        Ok(())
    }
}

#[derive(Clone)]
pub struct Session {
    pub ctx: SessionContext,
}

impl Session {
    /// A session with four target partitions, whatever the machine, and no cache.
    pub fn new(mode: &str) -> Result<Self> {
        Self::on(Arc::default(), mode)
    }

    pub fn on(runtime: Arc<RuntimeEnv>, mode: &str) -> Result<Self> {
        let config = SessionConfig::new().with_target_partitions(4);
        let ctx = SessionContext::new_with_config_rt(config, runtime).with_cuda()?;
        let session = Self { ctx };
        session.set("cuda.mode", mode)?;
        session.set("cuda.back_end", &*machine::BACK_END)?;
        session.set("cuda.cache_limit", "0")?;
        Ok(session)
    }

    /// A session in mode `strict` that has run `statements`.
    pub async fn with(statements: &[&str]) -> Result<Self> {
        let session = Self::new("strict")?;
        for statement in statements {
            session.run(statement).await?;
        }
        Ok(session)
    }

    pub fn set(&self, key: &str, value: impl ToString) -> Result {
        let state = self.ctx.state_ref();
        let mut state = state.write();
        let options = state.config_mut().options_mut();
        Ok(options.set(key, &value.to_string())?)
    }

    pub fn set_partitions(&self, partitions: usize) -> Result {
        self.set("datafusion.execution.target_partitions", partitions)
    }

    pub fn register(&self, name: &str, table: impl TableProvider) -> Result {
        self.ctx.deregister_table(name)?;
        self.ctx.register_table(name, Arc::new(table))?;
        Ok(())
    }

    /// Registers partitions of batches, the first of which has one at least.
    pub fn register_batches(&self, name: &str, partitions: Vec<Vec<RecordBatch>>) -> Result {
        self.register(
            name,
            MemTable::try_new(partitions[0][0].schema(), partitions)?,
        )
    }

    /// This session's state, in mode `off`. It has no memory limit, under which stock's sort fails now and then.
    pub fn stock_state(&self) -> SessionState {
        let mut state = self.ctx.state();
        let options = state.config_mut().options_mut();
        options.set("cuda.mode", "off").expect("off is a mode");
        if !matches!(
            state.runtime_env().memory_pool.memory_limit(),
            MemoryLimit::Finite(_)
        ) {
            return state;
        }
        let runtime = RuntimeEnv {
            memory_pool: Arc::new(UnboundedMemoryPool::default()),
            ..RuntimeEnv::clone(state.runtime_env())
        };
        SessionStateBuilder::from(state)
            .with_runtime_env(runtime.into())
            .build()
    }

    pub async fn is_emulated(&self) -> Result<bool> {
        let device = self.ctx.cuda_device().await?;
        Ok(device.name().to_lowercase().contains("emulat"))
    }

    pub async fn run(&self, sql: &str) -> datafusion::error::Result<Run> {
        let (state, logical) = self.ctx.sql(sql).await?.into_parts();
        Run::new(&state, logical).await
    }

    pub async fn run_stock(&self, sql: &str) -> datafusion::error::Result<Run> {
        let logical = self.ctx.sql(sql).await?.into_unoptimized_plan();
        Run::new(&self.stock_state(), logical).await
    }

    /// Runs `sql` as a provider does that delegates to it: the optimizer sees its plan once more.
    pub async fn run_optimized_twice(
        &self,
        state: &SessionState,
        sql: &str,
    ) -> datafusion::error::Result<Run> {
        let logical = self.ctx.sql(sql).await?.into_unoptimized_plan();
        let plan = state.create_physical_plan(&logical).await?;
        let plan =
            DefaultPhysicalPlanner::default().optimize_physical_plan(plan, state, |_, _| ())?;
        let batches = collect(plan.clone(), state.task_ctx()).await?;
        Ok(Run {
            logical,
            plan,
            batches,
        })
    }

    /// The text of the error that `sql` must end in.
    pub async fn error(&self, sql: &str) -> Result<String> {
        match self.run(sql).await {
            Ok(run) => Err(format!("no error from {sql}\n{run}").into()),
            Err(error) => Ok(error.to_string()),
        }
    }

    /// Runs a query, and checks that its answer is stock DataFusion's.
    pub async fn same(&self, sql: &str) -> Result<Run> {
        let checked = async {
            let run = self.run(sql).await?;
            compare::with_stock(&self.stock_state(), &run).await?;
            Result::Ok(run)
        };
        checked.await.map_err(|e| format!("{sql}\n{e}").into())
    }

    /// As [`Self::same`], and checks that kernels ran on data that came by `route`.
    pub async fn same_by(&self, route: Route, sql: &str) -> Result<Run> {
        self.take(route).await?;
        let run = self.same(sql).await?;
        run.ensure_on_device(route)?;
        Ok(run)
    }

    /// Runs [`Self::same_by`] streamed, then pinned.
    pub async fn same_both_ways(&self, sql: &str) -> Result<[Run; 2]> {
        Ok([
            self.same_by(Route::Streamed, sql).await?,
            self.same_by(Route::Pinned, sql).await?,
        ])
    }

    /// Unpins all tables, or pins those that are not pinned yet.
    pub async fn take(&self, route: Route) -> Result {
        let pinned = self.pinned().await?;
        self.set(
            "cuda.cache_limit",
            if route == Route::Cached { "50%" } else { "0" },
        )?;
        if route != Route::Pinned {
            for name in &pinned {
                self.ctx.cuda_unpin(name).await?;
            }
            return Ok(());
        }
        let catalog = self.ctx.catalog("datafusion").ok_or("no catalog")?;
        let schema = catalog.schema("public").ok_or("no schema")?;
        for name in schema.table_names() {
            let is_view = schema.table_type(&name).await? == Some(TableType::View);
            let name = TableReference::bare(name).to_quoted_string();
            if !is_view && !pinned.contains(&name) {
                self.ctx.cuda_pin(&name, &[]).await?;
            }
        }
        Ok(())
    }

    /// The names of the pinned tables, sorted.
    pub async fn pinned(&self) -> Result<Vec<String>> {
        let tables = self.ctx.cuda_tables().await?;
        let mut names: Vec<_> = tables.into_iter().map(|table| table.name).collect();
        names.sort();
        Ok(names)
    }

    /// Checks that the session comes to hold no memory. Work that was dropped may need a moment to
    /// notice.
    pub async fn ensure_memory_returns(&self) -> Result {
        self.ensure_memory_returns_to(0).await
    }

    /// The same, but for so many bytes on the device.
    pub async fn ensure_memory_returns_to(&self, bytes: usize) -> Result {
        let pool = &self.ctx.runtime_env().memory_pool;
        let held = || {
            self.ctx
                .cuda_memory_used()
                .map(|used| (used, pool.reserved()))
        };
        for _ in 0..6000 {
            if held()? == (bytes, 0) {
                return Ok(());
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Err(format!("{:?} bytes stay in use on the device and the host", held()?).into())
    }

    /// Checks that the query has an operator for the device, and that no expression under one is left
    /// to the CPU.
    pub async fn ensure_fused(&self, sql: &str) -> Result {
        let mut placements = self.ctx.cuda_explain_all(sql).await?;
        placements.retain(|placement| placement.operator != "scan");
        ensure!(
            !placements.is_empty(),
            "no operator for the device in {sql}"
        );
        for placement in placements {
            ensure!(placement.on_device, "on the CPU: {}", placement.reason);
            let left = placement.cpu_expressions;
            ensure!(left.is_empty(), "left to the CPU: {left:?}");
        }
        Ok(())
    }
}
