//! What is resident on the device: the columns that earlier queries loaded, and those that pins keep.

mod columns;
mod files;
mod flag;
mod folders;
mod kept;
mod listing;
mod local;
mod memory_table;
mod pins;
mod plans;
mod progress;
mod segments;
mod tier;
mod version;
mod watched;
mod watcher;

pub(crate) use columns::{Cache, CacheUser, OnHost};
pub(crate) use files::{FileVersion, Variant};
pub(crate) use flag::PinnedColumn;
pub(crate) use folders::keep_listings_fresh;
pub(crate) use kept::{Basis, KeptPlan, MOST_FILES};
pub use listing::CachedColumn;
#[cfg(feature = "parquet")]
pub(crate) use local::locked_buffer_of;
pub(crate) use memory_table::{MANY_ARRAYS, map_partitions};
pub use pins::PinnedTable;
pub(crate) use pins::{Pin, Pins, find, look_up};
pub use progress::PinProgress;
pub(crate) use progress::{Planned, Reporter, Watcher};
pub(crate) use segments::{Owner, SegmentId, Segments};
pub(crate) use tier::Found;
pub(crate) use version::Version;
pub(crate) use watched::WatchedStore;
pub(crate) use watcher::HostMemory;
