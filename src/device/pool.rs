//! What the memory pool takes of the card, and gives back to other programs.

use std::sync::{Arc, OnceLock};

use super::budget::Budget;
use super::context::Device;
use super::driver::{call, sys};
use super::error::{Result, check};

/// One part in so many of the card's memory is left for kernels' code and for gaps in the pool.
const SPARE_SHARE: usize = 32;
/// The card is short of memory with less than one part in so many free.
const SHORT_SHARE: usize = 16;

/// Frees the cached column on a card that has been unused longest, of one session or of any. It says
/// whether there was one that no query holds.
pub(crate) type Evictor = fn(Device, Option<&Arc<Budget>>) -> bool;

pub(crate) static EVICTOR: OnceLock<Evictor> = OnceLock::new();

impl Device {
    pub(super) fn evict(&self, payer: Option<&Arc<Budget>>) -> bool {
        EVICTOR.get().is_some_and(|evict| evict(*self, payer))
    }

    /// Gives the memory that the pool holds unused back to the card, until it holds `bytes` in all.
    pub(super) fn trim_to(&self, bytes: usize) -> Result<()> {
        let _current = self.bind()?;
        // SAFETY: the pool is valid, and trimming leaves live allocations alone.
        let status = unsafe { call!(cuMemPoolTrimTo(self.0.pool.0, bytes)) };
        check(status, "trim its pool")
    }

    /// The same, after a wait for the frees of streams that have ended. Until then they count as in use.
    pub(crate) fn release(&self, bytes: usize) -> Result<()> {
        let _current = self.bind()?;
        self.limit_spares(0)?;
        let queues = self.0.idle_queues.lock().clone();
        for queue in queues {
            // SAFETY: the handle lives for ever.
            let status = unsafe { call!(cuStreamSynchronize(queue.raw.0)) };
            check(status, "finish its work")?;
        }
        self.trim_to(bytes)
    }

    /// The bytes of the card that this process has taken for data, used or not.
    pub(crate) fn pooled(&self) -> Result<usize> {
        let (_current, mut pooled) = (self.bind()?, 0_u64);
        // SAFETY: the pool is valid, and the call writes one value.
        let status = unsafe {
            call!(cuMemPoolGetAttribute(
                self.0.pool.0,
                sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT,
                (&raw mut pooled).cast()
            ))
        };
        check(status, "measure its pool").map(|()| pooled as usize)
    }

    /// The card's free bytes, and the pool's. The card's budget is limited to their sum.
    fn free_and_pooled(&self) -> Result<(usize, usize)> {
        let (_current, mut free, mut total) = (self.bind()?, 0, 0);
        // SAFETY: the call writes only the values passed to it.
        let status = unsafe { call!(cuMemGetInfo_v2(&mut free, &mut total)) };
        check(status, "measure its memory")?;
        let pooled = self.pooled()?;
        let usable = (free + pooled).min(self.0.memory_bytes);
        self.0.budget.set_limit(Some(usable - usable / SPARE_SHARE));
        Ok((free, pooled))
    }

    /// Limits the card's budget to what other programs leave of it now.
    pub(crate) fn measure_memory(&self) -> Result<()> {
        self.free_and_pooled().map(drop)
    }

    /// While the card is short of memory and no query is at work, gives back what is unused, then what is cached.
    pub(crate) fn relieve(&self) -> Result<()> {
        let least = self.0.memory_bytes / SHORT_SHARE;
        while self.0.budget.turns() == 0
            && let (free, pooled) = self.free_and_pooled()?
            && free < least
        {
            self.release(pooled.saturating_sub(2 * least))?;
            if self.free_and_pooled()?.0 < least && !self.evict(None) {
                break;
            }
        }
        Ok(())
    }
}
