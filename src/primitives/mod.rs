//! The GPU algorithms under the SQL operators, usable on their own.
//!
//! Each call takes a [`Stream`], queues its work there, and waits only where it returns something
//! to the host. From asynchronous code, call them on a blocking thread.

mod accumulator;
mod back_end;
mod description;
mod group;
mod join;
mod keys;
mod operator;
mod order;
mod rows;
mod scan;
#[cfg(test)]
mod tests;
mod tuning;
mod vec;

pub use crate::device::{Counter, Device, Error, Stream};
pub use group::{HashMap, reduce};
pub use join::JoinTable;
pub use operator::{Max, Min, Operator, Sum};
pub use order::{Ascending, Comparator, Descending, PriorityQueue};
pub use vec::{DeviceVec, Element};

pub(crate) use accumulator::Accumulator;
pub(crate) use group::{
    Aggregator, GroupCode, SAMPLED_FROM_ROWS, SPLIT_PARTS, list_entries, split,
};
pub(crate) use join::{BuildRows, JoinIndex, Matches};
pub(crate) use keys::KeyWord;
pub(crate) use order::{OrderCode, RadixSort, Values, select, sort};
pub(crate) use rows::{RowCode, Rows};
pub(crate) use scan::{
    ROW_THREADS, RangeFold, Scan, compact, compact_source, exclusive_sum, exclusive_sum_source,
    for_each, for_each_source, reduce_by_key,
};
pub(crate) use tuning::tuned;

/// The sources of this layer's fixed kernels.
pub(crate) fn fixed_sources() -> Vec<String> {
    let sorts = [
        RadixSort::of::<u32, Ascending>(),
        RadixSort::of::<u64, Ascending>(),
    ];
    let mut sources = scan::interpret::fixed_sources();
    sources.extend(group::FIXED.map(String::from));
    sources.push(order::FIXED_ORDER.into());
    sources.extend(sorts.into_iter().flatten().map(RadixSort::into_source));
    sources.extend(RangeFold::fixed_sources());
    sources.extend(JoinIndex::fixed_sources());
    sources
}
