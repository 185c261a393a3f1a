//! The work that ends a pipeline: aggregates, top-k, and the loading of a pin.

mod aggregate;
mod load;
mod spill;
mod top_k;

pub(crate) use aggregate::Aggregate;
pub(crate) use load::load;
pub(crate) use top_k::TopK;
