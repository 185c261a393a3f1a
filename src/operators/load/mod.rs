//! Makes a scan's rows resident, for a query or for a pin: each morsel is packed as it comes, and each column then merged.

mod pin;
mod read;
mod scan;
mod store;
mod tiers;

pub(crate) use pin::load_pin;
pub(crate) use scan::{Purpose, load_scan};
