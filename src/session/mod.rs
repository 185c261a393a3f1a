//! Registration, and the Rust twins of the SQL functions.

mod cache;
mod explain;
mod frame;
mod functions;
mod handover;
mod pin;
mod rebuild;

use std::sync::{Arc, Weak};

use async_trait::async_trait;
use datafusion::common::{Result, plan_err};
use datafusion::execution::SessionStateBuilder;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::{DataFrame, SessionConfig, SessionContext};

pub use self::frame::CudaDataFrameExt;
pub use self::handover::{ArrowDeviceArray, DeviceArray, DeviceTable};
use self::pin::pins_of;
use self::rebuild::{for_rule_lists, has_prepared_statements, rebuilt};
use crate::cache::{CachedColumn, PinProgress, PinnedTable, Pins, Watcher, keep_listings_fresh};
use crate::column::Tensor;
use crate::plan;
use crate::planner::{CudaRule, Extent, PinPlanner, Placement};
use crate::primitives::Device;
use crate::settings::{CudaOptions, Mode};

/// Only this crate implements its traits, so that they can gain methods.
mod sealed {
    pub trait Sealed {}

    impl Sealed for datafusion::prelude::DataFrame {}
    impl Sealed for datafusion::prelude::SessionContext {}
    impl Sealed for datafusion::execution::SessionStateBuilder {}
}

/// Adds the plugin to a session.
pub trait CudaExt: Sized + sealed::Sealed {
    /// Registers the `cuda.*` settings, the `cuda_*` SQL functions and the planning rule. It does
    /// not touch the GPU, and a second call changes nothing.
    ///
    /// On a builder, call it after `with_config` and `with_query_planner`. On a context, call it
    /// before `PREPARE`: it is an error after that, as the statements would be lost.
    fn with_cuda(self) -> Result<Self>;
}

impl CudaExt for SessionStateBuilder {
    fn with_cuda(mut self) -> Result<Self> {
        let config = self.config().get_or_insert_with(SessionConfig::new);
        let has_pins = config.get_extension::<Pins>().is_some();
        // A config that was copied from another session has that session's pins, and no rule.
        let (mut has_rule, is_ours) = (false, |rule: &_| CudaRule::cast(rule).is_some());
        for_rule_lists(&mut self, |rules| has_rule |= rules.iter().any(is_ours));
        if has_pins && has_rule {
            return Ok(self);
        }
        for_rule_lists(&mut self, |rules| rules.retain(|rule| !is_ours(rule)));
        keep_listings_fresh(self.runtime_env().get_or_insert_default());
        let config = self.config().get_or_insert_with(SessionConfig::new);
        let pins = Arc::new(Pins::default());
        config.set_extension(Arc::clone(&pins));
        CudaOptions::from_env()?.register(config.options_mut());
        self.table_functions()
            .get_or_insert_default()
            .extend(functions::all());
        let planner = PinPlanner::new(self.query_planner().take(), Arc::clone(&pins));
        let rule = CudaRule::new(Arc::clone(&pins.budget), Extent::Query);
        Ok(self
            .with_query_planner(Arc::new(planner))
            .with_physical_optimizer_rule(Arc::new(rule)))
    }
}

impl CudaExt for SessionContext {
    fn with_cuda(self) -> Result<Self> {
        let shared = self.state_ref();
        let mut state = shared.write();
        if pins_of(&state).is_err() {
            if has_prepared_statements(&state) {
                return plan_err!(
                    "with_cuda() would drop this context's prepared statements. Call it before PREPARE, or DEALLOCATE them first"
                );
            }
            *state = rebuilt(&state, CudaExt::with_cuda)?;
        }
        drop(state);
        Ok(self)
    }
}

/// What a session can do once it has the plugin.
#[async_trait]
pub trait CudaSessionExt: sealed::Sealed {
    /// Copies `columns` of `table` to device memory, or all of them if there are none. It replaces
    /// an earlier pin of the table.
    async fn cuda_pin(&self, table: &str, columns: &[&str]) -> Result<PinnedTable>;

    /// Frees the device's copy of `table`, and says whether there was one.
    async fn cuda_unpin(&self, table: &str) -> Result<bool>;

    /// The tables that are pinned.
    async fn cuda_tables(&self) -> Result<Vec<PinnedTable>>;

    /// The columns on the card that this session's queries have read.
    async fn cuda_cache(&self) -> Result<Vec<CachedColumn>>;

    /// Drops those columns, returns their memory to the driver, and gives the bytes that they held.
    async fn cuda_clear_cache(&self) -> Result<usize>;

    /// Where each aggregate, top-k, join, sort and window of the query `sql` would run, and why. It waits until the
    /// GPU is ready, and executes nothing.
    async fn cuda_explain(&self, sql: &str) -> Result<Vec<Placement>>;

    /// The same for its unions, limits and scans too.
    async fn cuda_explain_all(&self, sql: &str) -> Result<Vec<Placement>>;

    /// The same for a DataFrame's `plan`: in the short form, or for `all` its operators and scans.
    async fn cuda_explain_plan(&self, plan: &LogicalPlan, all: bool) -> Result<Vec<Placement>>;

    /// Opens the GPU that `cuda.device` names. The error says what is missing.
    async fn cuda_device(&self) -> Result<Device>;

    /// Starts that GPU and loads its kernels in the background, unless `cuda.mode` is `off`. It returns at once.
    /// Call it where large queries are to be expected, so that the first one finds the card ready.
    fn start_cuda(&self) -> Result<()>;

    /// Starts that GPU, and waits until it can run any query at once. On a new machine, that compiles its kernels.
    async fn cuda_ready(&self) -> Result<Device>;

    /// A table of copies of `tensors`, each with the name of its column. A matrix becomes a column of lists. They
    /// are copied on the card, after all the work that is queued there.
    ///
    /// # Safety
    /// Each must describe memory of that card, which stays allocated until the future has ended. It must not be dropped before.
    async unsafe fn cuda_from_device(&self, tensors: Vec<(String, Tensor)>) -> Result<DataFrame>;

    /// The bytes of device memory that the session's pins and running queries hold.
    fn cuda_memory_used(&self) -> Result<usize>;

    /// The session's plans that may still be in use.
    #[doc(hidden)]
    fn cuda_plans(&self) -> Vec<Weak<dyn ExecutionPlan>>;

    /// Shows each of the session's later plans to `watcher`, unless it has one already.
    #[doc(hidden)]
    fn cuda_watch_plans(
        &self,
        watcher: impl Fn(&Arc<dyn ExecutionPlan>) + Send + Sync + 'static,
    ) -> Result<()>;

    /// Has the session's later pins report to `watcher`, in place of any earlier one. It is called
    /// from any thread, and must not block.
    fn cuda_watch_pins(&self, watcher: impl Fn(PinProgress) + Send + Sync + 'static) -> Result<()>;
}

#[async_trait]
impl CudaSessionExt for SessionContext {
    async fn cuda_pin(&self, table: &str, columns: &[&str]) -> Result<PinnedTable> {
        pin::pin(&self.state(), table, columns).await
    }

    async fn cuda_unpin(&self, table: &str) -> Result<bool> {
        let state = self.state();
        pins_of(&state)?.unpin(&state, table).await
    }

    async fn cuda_tables(&self) -> Result<Vec<PinnedTable>> {
        let state = self.state();
        Ok(pins_of(&state)?.list(&state).await)
    }

    async fn cuda_cache(&self) -> Result<Vec<CachedColumn>> {
        cache::list(&self.state())
    }

    async fn cuda_clear_cache(&self) -> Result<usize> {
        cache::clear(&self.state()).await
    }

    async fn cuda_explain(&self, sql: &str) -> Result<Vec<Placement>> {
        explain::explain(&self.state(), sql, false).await
    }

    async fn cuda_explain_all(&self, sql: &str) -> Result<Vec<Placement>> {
        explain::explain(&self.state(), sql, true).await
    }

    async fn cuda_explain_plan(&self, plan: &LogicalPlan, all: bool) -> Result<Vec<Placement>> {
        explain::explain_plan(&self.state(), plan, all).await
    }

    async fn cuda_device(&self) -> Result<Device> {
        let state = self.state();
        pins_of(&state)?.gpu(&state).open().await
    }

    fn start_cuda(&self) -> Result<()> {
        let state = self.state();
        let gpu = pins_of(&state)?.gpu(&state);
        if CudaOptions::of(state.config_options()).mode != Mode::Off {
            plan::start(&gpu);
        }
        Ok(())
    }

    async fn cuda_ready(&self) -> Result<Device> {
        let state = self.state();
        plan::ready(&pins_of(&state)?.gpu(&state)).await
    }

    async unsafe fn cuda_from_device(&self, tensors: Vec<(String, Tensor)>) -> Result<DataFrame> {
        let state = self.state();
        // SAFETY: the caller vouches for the tensors.
        self.read_table(unsafe { handover::from_device(&state, tensors) }.await?)
    }

    fn cuda_memory_used(&self) -> Result<usize> {
        let pins = pins_of(&self.state_ref().read())?;
        pins.forget_dropped();
        Ok(pins.budget.used())
    }

    fn cuda_plans(&self) -> Vec<Weak<dyn ExecutionPlan>> {
        pins_of(&self.state_ref().read())
            .map_or(Vec::new(), |pins| pins.planned.plans.lock().clone())
    }

    fn cuda_watch_plans(
        &self,
        watcher: impl Fn(&Arc<dyn ExecutionPlan>) + Send + Sync + 'static,
    ) -> Result<()> {
        pins_of(&self.state_ref().read())?
            .planned
            .watcher
            .get_or_init(|| Box::new(watcher));
        Ok(())
    }

    fn cuda_watch_pins(&self, watcher: impl Fn(PinProgress) + Send + Sync + 'static) -> Result<()> {
        *pins_of(&self.state_ref().read())?.watcher.lock() = Some(Watcher(Arc::new(watcher)));
        Ok(())
    }
}
