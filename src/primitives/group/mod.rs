//! Aggregation: the scalar reduction and the hash map. Each input takes one or more strategies.
//!
//! | Counter | When | Host side | Generated kernel | Fixed kernel |
//! |---|---|---|---|---|
//! | `Reduce` | There is no key | `reduce.rs` | `reduce.cuh` | `fixed_runs.cuh` |
//! | `Private` | A sample shows at most four keys, and a value has 3 to 8 words | `unhashed.rs` | `group_few.cuh` | None |
//! | `ReduceByKey` | Equal keys lie together, by the plan or by a sample | `unhashed.rs` | `reduce_by_key.cuh` | `fixed_runs.cuh` |
//! | `SharedTable` | Tried before the rest, unless rows are few | `run.rs` | `group_shared.cuh` | `fixed_shared.cuh` |
//! | `Partitioned` | Keys overflowed shared memory, many rows are left, and entries are narrow | `partition.rs` | `partition.cuh`, `group_parts.cuh` | None |
//! | `GlobalTable` | Whatever is left | `run.rs` | `group_global.cuh` | `fixed_global.cuh` |
//! | `Array` | As that, for keys of 13 to 26 bits that leave at most two places a row | `unhashed.rs` | The same | The same |
//! | `Ungrouped` | Groups spill, and rows hardly repeat | `list.rs` | `list_entries.cuh` | The interpreter |
//!
//! Samples and arrays are for resident rows, which come as one input. Runs that are not proved distinct go on into
//! a table. The global table starts small: when it is full, the kernel stops, the host indexes its entries in a
//! larger one, and the kernel goes on.
//!
//! For a shared table, each block counts the keys of its first rows, and lays out its memory for that many. The
//! room that few keys leave holds up to 256 copies of each accumulator, so that threads seldom contend. Without
//! such room, a warp keeps a hot key's accumulators in registers. A table that fills after 8 rows a key or more, as
//! with sorted keys, is flushed. One that fills sooner starts again with fewer copies, or leaves its rows to the
//! next strategy.
//!
//! Until a query's kernels are compiled, the interpreter writes the rows' entries to scratch memory a chunk at a
//! time, and the fixed kernels read them by a description of their words (`description.cuh`). Both forms have one
//! table layout and one hash, so each input of a table may take either. An entry of over 1,015 words has no
//! description, and waits for its generated kernels, as the calls of the public API do.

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

pub(crate) use aggregator::{Aggregator, SAMPLED_FROM_ROWS};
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
