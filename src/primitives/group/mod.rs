//! Aggregation: the scalar reduction and the hash map. `docs/aggregation.md` explains them.
//!
//! | Input | Strategy | Host side | Generated kernel | Fixed kernel |
//! |---|---|---|---|---|
//! | No key | Reduction tree | `reduce.rs` | `reduce.cuh` | `fixed_runs.cuh` |
//! | Few rows | Global table | `run.rs` | `group_global.cuh` | `fixed_global.cuh` |
//! | Four keys or fewer | Values that are private to a thread | `unhashed.rs` | `group_few.cuh` | None |
//! | Keys that lie together | Runs | `unhashed.rs` | `reduce_by_key.cuh` | `fixed_runs.cuh` |
//! | Keys of a small range | The global table is an array | `unhashed.rs` | `group_global.cuh` | `fixed_global.cuh` |
//! | Few keys | Shared tables | `run.rs` | `group_shared.cuh` | `fixed_shared.cuh` |
//! | Many rows and keys | Partitioned | `partition.rs` | `partition.cuh`, `group_parts.cuh` | None |
//! | Rows that spill, and hardly repeat | Ungrouped | `list.rs` | `list_entries.cuh` | The interpreter |

mod aggregator;
mod code;
mod elements;
mod list;
mod map;
mod partition;
mod progress;
mod reduce;
mod run;
mod runs;
mod sample;
mod split;
mod table;
#[cfg(test)]
mod tests;
mod unhashed;

pub use map::HashMap;
pub use reduce::reduce;

pub(crate) use aggregator::Aggregator;
pub(crate) use code::GroupCode;
pub(crate) use list::list_entries;
pub(super) use reduce::reduce_program;
pub(super) use runs::{FIXED_RUNS, fold_runs};
pub(crate) use split::{SPLIT_PARTS, split};

const FIXED_SHARED: &str = "#include \"fixed_shared.cuh\"\n";
const FIXED_GLOBAL: &str = "#include \"fixed_global.cuh\"\n";
/// The kernels that read only keys. They have no other form.
const FIXED_KEYS: &str =
    "#include \"hash_index.cuh\"\n#include \"split.cuh\"\n#include \"unhashed.cuh\"\n";
pub(super) const FIXED: [&str; 4] = [FIXED_SHARED, FIXED_RUNS, FIXED_GLOBAL, FIXED_KEYS];
