//! The plugin's calls on a DataFrame.

use std::any::Any;

use async_trait::async_trait;
use datafusion::common::Result;
use datafusion::dataframe::DataFrame;

use super::handover::{DeviceTable, to_device};
use super::pin::pins_of;
use super::sealed::Sealed;
use crate::planner::{Optimized, PinPlanner};
use crate::settings::{CudaOptions, Mode};

/// What a DataFrame of a session with the plugin can do.
#[async_trait]
pub trait CudaDataFrameExt: Sized + Sealed {
    /// The same query, with the optimized plan that it had the last time, if its tables, functions and settings
    /// are still the same. Call it just before the query runs: what is added to it later is optimized apart.
    fn reuse_plan(self) -> Result<Self>;

    /// Runs the query, and leaves its rows on the GPU for another library. In mode `auto`, all that can runs there.
    async fn to_device(self) -> Result<DeviceTable>;
}

#[async_trait]
impl CudaDataFrameExt for DataFrame {
    async fn to_device(self) -> Result<DeviceTable> {
        let (state, query) = self.into_parts();
        to_device(&state, &query).await
    }

    fn reuse_plan(self) -> Result<Self> {
        let (state, query) = self.into_parts();
        let planner: &dyn Any = state.query_planner().as_ref();
        let optimized = match CudaOptions::of(state.config_options()).mode {
            Mode::Off => None,
            _ if !planner.is::<PinPlanner>() => None,
            _ => pins_of(&state)?.plans.optimized(&state, &query)?,
        };
        let plan = optimized.map_or(query, |(plan, is_reused, kept)| {
            Optimized::hide(plan, is_reused, kept)
        });
        Ok(Self::new(state, plan))
    }
}
