//! Ordering: the priority queue, selection and sorting.

mod arrays;
mod code;
mod comparator;
mod fixed;
mod heap;
mod queue;
mod radix;
mod sample;
mod select;
mod sorter;

pub use comparator::{Ascending, Comparator, Descending};
pub use queue::PriorityQueue;

pub(crate) use code::OrderCode;
pub(super) use fixed::FIXED_ORDER;
pub(crate) use radix::{RadixSort, Values};
pub(crate) use select::{select, sort};

#[cfg(test)]
mod tests;
