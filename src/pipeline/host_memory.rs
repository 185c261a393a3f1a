//! Accounts host memory to DataFusion's memory pool.

use std::sync::{Arc, Weak};

use datafusion::execution::memory_pool::{
    MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation,
};
use parking_lot::Mutex;

use crate::device::Staging;

/// Memory that only adds speed takes one part in so many of a pool, so that it starves no operator.
const OPTIONAL_SHARE: usize = 8;

/// The most that staging may take of `pool`, and so may the batches that wait for it.
pub(crate) fn optional_bytes(pool: &Arc<dyn MemoryPool>) -> usize {
    match pool.memory_limit() {
        MemoryLimit::Finite(bytes) => bytes / OPTIONAL_SHARE,
        MemoryLimit::Infinite | MemoryLimit::Unknown => usize::MAX,
    }
}

/// The page-locked memory that all the work on one pool and one card shares.
pub(super) struct StagingShare {
    pub staging: Staging,
    pool: Arc<dyn MemoryPool>,
    ordinal: usize,
    _reserved: MemoryReservation,
}

impl StagingShare {
    /// The share that is in use, or else the largest that `pool` grants. The smallest is used even
    /// if it is refused.
    pub fn of(pool: &Arc<dyn MemoryPool>, ordinal: usize) -> Arc<Self> {
        static IN_USE: Mutex<Vec<Weak<StagingShare>>> = Mutex::new(Vec::new());
        let mut shares = IN_USE.lock();
        shares.retain(|share| share.strong_count() > 0);
        let is_same =
            |share: &Arc<Self>| Arc::ptr_eq(&share.pool, pool) && share.ordinal == ordinal;
        if let Some(share) = shares.iter().filter_map(Weak::upgrade).find(is_same) {
            return share;
        }
        let reserved = MemoryConsumer::new("CudaStaging").register(pool);
        let is_granted = |staging: &Staging| {
            staging.bytes() <= optional_bytes(pool) && reserved.try_grow(staging.bytes()).is_ok()
        };
        let share = Arc::new(Self {
            staging: Staging::all().find(is_granted).unwrap_or(Staging::SMALLEST),
            pool: Arc::clone(pool),
            ordinal,
            _reserved: reserved,
        });
        shares.push(Arc::downgrade(&share));
        share
    }
}
