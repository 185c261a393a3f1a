//! Aggregation: the scalar reduction and the hash map. `docs/aggregation.md` explains them.
//!
//! | Input | Strategy | Host side | Kernel |
//! |---|---|---|---|
//! | No key | Reduction tree | `reduce.rs` | `reduce.cuh` |
//! | Few rows | Global table | `aggregator.rs` | `group_global.cuh` |
//! | Few keys | Shared tables | `aggregator.rs` | `group_shared.cuh` |
//! | Many rows and keys | Partitioned | `partition.rs` | `partition.cuh`, `group_parts.cuh` |
//! | Rows that spill, and hardly repeat | Ungrouped | `list.rs` | `list_entries.cuh` |

mod aggregator;
mod code;
mod elements;
mod list;
mod map;
mod partition;
mod progress;
mod reduce;
mod split;
mod table;
#[cfg(test)]
mod tests;

pub use map::HashMap;
pub use reduce::reduce;

pub(crate) use aggregator::Aggregator;
pub(crate) use code::GroupCode;
pub(crate) use list::list_entries;
pub(super) use reduce::reduce_program;
pub(crate) use split::{SPLIT_PARTS, split};
