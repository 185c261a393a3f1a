//! Runs Apache DataFusion's aggregates and top-k on NVIDIA GPUs.

mod device;
pub mod primitives;
