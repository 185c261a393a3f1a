//! The work that ends a pipeline: aggregates, top-k, joins, unions, and the loading of resident rows.

mod aggregate;
mod join;
mod load;
mod spill;
mod top_k;
mod union;

pub(crate) use aggregate::Aggregate;
pub(crate) use join::{Join, KeyFilter, LEFT, RIGHT};
pub(crate) use load::{load_pin, load_scan, storing_sources};
pub(crate) use top_k::TopK;
pub(crate) use union::Union;
