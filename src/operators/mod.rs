//! The work that ends a pipeline: aggregates, top-k, sorts, windows, joins, unions, unnests, limits, and the loading of resident rows.

mod aggregate;
mod filter;
mod join;
mod limit;
mod load;
mod sort;
mod spill;
mod top_k;
mod union;
mod unnest;
mod window;

pub(crate) use aggregate::Aggregate;
pub(crate) use filter::Filter;
pub(crate) use join::{Join, KeyFilter, LEFT, RIGHT, sieved};
pub(crate) use limit::Limit;
pub(crate) use load::{Purpose, load_pin, load_scan};
pub(crate) use sort::Sort;
pub(crate) use top_k::TopK;
pub(crate) use union::Union;
pub(crate) use unnest::Unnest;
pub(crate) use window::Window;
