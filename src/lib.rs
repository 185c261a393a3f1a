//! Runs Apache DataFusion's joins, aggregates, sorts and windows on NVIDIA GPUs.
//!
//! ```
//! use datafusion::prelude::SessionContext;
//! use datafusion_cuda::CudaExt;
//!
//! # #[tokio::main]
//! # async fn main() -> datafusion::error::Result<()> {
//! let ctx = SessionContext::new().with_cuda()?;
//! let query = "SELECT value % 3 AS k, count(*) FROM range(1000) GROUP BY k";
//! assert_eq!(ctx.sql(query).await?.count().await?, 3);
//! # Ok(())
//! # }
//! ```
//!
//! [`CudaExt`] adds the plugin to a session. [`CudaSessionExt`] pins tables in device memory and
//! explains where queries run. [`primitives`] has the GPU algorithms on their own, [`distributed`]
//! serves engines that run plans in stages, and [`check_setup`] says what a machine lacks.

#![warn(missing_docs, clippy::undocumented_unsafe_blocks)]
// Only the Parquet scan uses the cache's file versions, and some of what a scan may be asked for.
#![cfg_attr(not(feature = "parquet"), allow(dead_code, unused_imports))]

mod cache;
mod cancel;
mod chunks;
mod codegen;
mod column;
mod copies;
mod device;
pub mod distributed;
mod ir;
#[cfg(test)]
mod layers;
mod operators;
mod pipeline;
mod plan;
mod planner;
pub mod primitives;
mod printed;
mod session;
mod settings;
mod source;

pub use cache::{CachedColumn, PinProgress, PinnedTable};
pub use column::Tensor;
pub use device::{SetupCheck, add_kernels, add_nvrtc, exit_at_once, find_gpu};
pub use planner::Placement;
pub use session::{
    ArrowDeviceArray, CudaDataFrameExt, CudaExt, CudaSessionExt, DeviceArray, DeviceTable,
};
#[doc(hidden)]
pub use source::{CsvFiles, CsvLayout, Parser};

/// Checks the driver, NVRTC, each card and the kernel cache. It gets the cards ready for queries, so it blocks: for
/// some seconds on a machine where this version has not yet compiled its kernels.
pub fn check_setup() -> Vec<SetupCheck> {
    device::check_setup(plan::fixed_sources)
}

/// Compiles the kernels that run every query into an existing `folder`, for [`add_kernels`]. An architecture is such as
/// 90 for `sm_90`, and those that NVRTC does not know are left out. It needs no card, and takes about a minute of a core for each.
pub fn compile_kernels(
    folder: &std::path::Path,
    architectures: &[i32],
) -> Result<(), primitives::Error> {
    device::compile_into(folder, architectures, &plan::fixed_sources())
}

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
