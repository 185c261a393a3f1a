//! Times a query from its text to its collected batches.

use std::sync::Arc;
use std::time::Instant;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::Result;
use datafusion::physical_plan::{ExecutionPlan, collect};
use datafusion::prelude::SessionContext;
use datafusion_cuda::CudaDataFrameExt;

use crate::checksum::{Checksum, Order};

pub struct Run {
    pub plan: Arc<dyn ExecutionPlan>,
    pub batches: Vec<RecordBatch>,
    pub ms: f64,
    /// The part of `ms` before the plan was executed.
    pub planning_ms: f64,
    order: Option<Order>,
}

impl Run {
    pub async fn new(ctx: &SessionContext, sql: &str) -> Result<Self> {
        Self::of(ctx, sql, false).await
    }

    pub async fn of(ctx: &SessionContext, sql: &str, reuses_plan: bool) -> Result<Self> {
        let start = Instant::now();
        let frame = ctx.sql(sql).await?;
        let order = Order::of(frame.logical_plan());
        let (state, logical) = if reuses_plan {
            frame.reuse_plan()?
        } else {
            frame
        }
        .into_parts();
        let plan = state.create_physical_plan(&logical).await?;
        let planning_ms = ms_since(start);
        let batches = collect(plan.clone(), state.task_ctx()).await?;
        Ok(Self {
            ms: ms_since(start),
            planning_ms,
            plan,
            batches,
            order,
        })
    }

    pub fn checksum(&self) -> Result<Checksum> {
        Checksum::new(&self.batches, self.order.as_ref())
    }
}

pub fn ms_since(start: Instant) -> f64 {
    start.elapsed().as_secs_f64() * 1e3
}

pub fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

pub async fn set_mode(ctx: &SessionContext, mode: &str) -> Result<()> {
    ctx.sql(&format!("SET cuda.mode = '{mode}'"))
        .await
        .map(drop)
}

pub fn set(ctx: &SessionContext, key: &str, value: &str) -> Result<()> {
    let state = ctx.state_ref();
    state.write().config_mut().options_mut().set(key, value)
}
