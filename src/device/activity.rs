use std::sync::atomic::{AtomicU64, Ordering};

/// Something that a [`Stream`](super::Stream) counts: the work it did, and the strategies taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Counter {
    /// Bytes copied from the host.
    BytesToDevice,
    /// Those of them that lay in page-locked memory, and so were not staged.
    BytesUnstaged,
    /// Bytes copied to the host.
    BytesToHost,
    /// Kernels launched.
    KernelLaunches,
    /// Nanoseconds that copies took on the device. Only the SQL operators' streams time them.
    CopyTime,
    /// Nanoseconds that kernels took on the device. Only the SQL operators' streams time them.
    KernelTime,
    /// Nanoseconds spent waiting for kernels to be compiled, or loaded from the cache.
    CompileTime,
    /// Inputs folded by the scalar reduction.
    Reduce,
    /// Inputs folded by runs of equal keys.
    ReduceByKey,
    /// Inputs aggregated in shared memory, in whole or in part.
    SharedTable,
    /// Inputs aggregated in the global hash table, in whole or in part.
    GlobalTable,
    /// Times that a hash table grew.
    TableGrowths,
    /// Inputs split by hash, and aggregated or put in a join table part by part.
    Partitioned,
    /// Selections finished by the priority queue.
    PriorityQueue,
    /// Selections finished by sorting.
    Sort,
    /// Join tables that are arrays.
    DenseJoin,
    /// Join tables that are hash tables.
    HashedJoin,
    /// Join tables in which a key may repeat.
    RepeatedKeys,
    /// Join tables that are sorted, and searched for a range.
    BandJoin,
    /// Arrays sorted by the radix sort.
    RadixSort,
    /// Windows that dropped the rows beyond a rank before their sort.
    BoundedRanks,
    /// Rows, or distinct values, for which the host evaluated an expression amid work on the device.
    HostValues,
    /// Launches for which the interpreter was chosen.
    Interpreted,
    /// Launches for which generated kernels were chosen.
    Specialised,
    /// The most bytes that its session held, beside the cache, after one of its allocations.
    PeakBytes,
    /// Join tables whose slots have a bitmap of the keys before them.
    KeyBitmap,
    /// Inputs aggregated in an array with a place for each key, in whole or in part.
    Array,
    /// Inputs of a few keys of which each thread kept values of its own.
    Private,
    /// Inputs that were spilled as they came, since their keys hardly repeated.
    Ungrouped,
}

/// The values of all counters.
#[derive(Debug, Default)]
pub(super) struct Activity([AtomicU64; Counter::Ungrouped as usize + 1]);

impl Activity {
    pub fn add(&self, counter: Counter, amount: u64) {
        self.0[counter as usize].fetch_add(amount, Ordering::Relaxed);
    }

    pub fn raise(&self, counter: Counter, value: u64) {
        self.0[counter as usize].fetch_max(value, Ordering::Relaxed);
    }

    pub fn get(&self, counter: Counter) -> u64 {
        self.0[counter as usize].load(Ordering::Relaxed)
    }

    pub fn take(&self, counter: Counter) -> u64 {
        self.0[counter as usize].swap(0, Ordering::Relaxed)
    }
}
