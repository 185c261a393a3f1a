//! Reads ranges of a local file into memory that earlier reads have used.
//!
//! New memory costs as much as the read itself, as it is mapped and cleared first. While many threads map memory, the
//! driver's own allocations stall too. A buffer that serves often is page-locked, so that its bytes need no staging.

use std::io::{ErrorKind, Result};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use bytes::Bytes;
use datafusion::object_store::{GetResult, GetResultPayload};
use parking_lot::Mutex;

use super::HostMemory;
use crate::copies::{Piece, append, spread_over};
use crate::device::{Device, Pages};

/// The allocator reuses smaller blocks by itself.
const LEAST_KEPT_BYTES: usize = 1 << 20;
/// Sizes are rounded up to so many leading bits, so that a buffer suits similar reads.
const SIZE_BITS: u32 = 3;
/// A buffer is freed once it has been idle for so long.
const PAUSE: Duration = Duration::from_millis(500);
/// By so many uses, staging has cost more than locking and unlocking would.
const USES_TO_LOCK: usize = 6;

/// The buffers that no read uses, while a thread looks after them.
static IDLE: Mutex<Option<Vec<Idle>>> = Mutex::new(None);
/// Those in use that are worth locking.
static WORN: Mutex<Vec<Arc<Pages>>> = Mutex::new(Vec::new());

struct Idle {
    pages: Pages,
    uses: usize,
    since: Instant,
}

/// One in use. It has its pages until it is dropped.
struct Lent {
    pages: Option<Arc<Pages>>,
    uses: usize,
}

impl Idle {
    /// The smallest with room for so many `bytes`, or else one that is to give way to a larger.
    fn take(bytes: usize) -> Option<Self> {
        let mut idle = IDLE.lock();
        let all = idle.as_mut()?;
        let misfit = |index: &usize| (all[*index].pages.len() < bytes, all[*index].pages.len());
        let best = (0..all.len()).rev().min_by_key(misfit)?;
        Some(all.remove(best))
    }
}

impl Lent {
    fn new(pages: Pages, uses: usize) -> Self {
        let pages = Arc::new(pages);
        if pages.is_locked() || (uses >= USES_TO_LOCK && HostMemory::now().can_spare(pages.len())) {
            WORN.lock().push(Arc::clone(&pages));
        }
        Self {
            pages: Some(pages),
            uses,
        }
    }
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        self.pages.as_ref().map_or(&[], |pages| pages)
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        let Some(own) = self.pages.take() else { return };
        WORN.lock().retain(|other| !Arc::ptr_eq(other, &own));
        // After a failure, a copy may still hold it.
        let Some(pages) = Arc::into_inner(own) else {
            return;
        };
        let mut idle = IDLE.lock();
        let thread = || thread::Builder::new().name("cuda-reads".into());
        if idle.is_some() || thread().spawn(free_idle).is_ok() {
            idle.get_or_insert_default().push(Idle {
                pages,
                uses: self.uses,
                since: Instant::now(),
            });
        }
    }
}

fn free_idle() {
    loop {
        thread::sleep(PAUSE);
        let mut idle = IDLE.lock();
        let all = idle
            .iter_mut()
            .flat_map(|all| all.extract_if(.., |idle| idle.since.elapsed() > PAUSE));
        let _unused = Vec::from_iter(all);
        let is_over = idle.take_if(|all| all.is_empty()).is_some();
        drop(idle);
        if is_over {
            return;
        }
    }
}

/// The page-locked buffer that these `bytes` were read into, if there is one.
pub(crate) fn locked_buffer_of(bytes: &[u8], device: Device) -> Option<Arc<Pages>> {
    let holds = |pages: &&Arc<Pages>| pages.as_ptr_range().contains(&bytes.as_ptr());
    let pages = WORN.lock().iter().find(holds).cloned();
    pages.filter(|pages| pages.lock(device))
}

/// These `ranges` of the file that `read` has opened. It blocks.
pub(super) fn read_ranges(read: &GetResult, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
    let GetResultPayload::File(file, _) = &read.payload else {
        return Err(ErrorKind::Unsupported.into());
    };
    // A damaged file may name any range.
    if ranges.iter().any(|range| range.end > read.meta.size) {
        return Err(ErrorKind::UnexpectedEof.into());
    }
    let sizes = ranges
        .iter()
        .map(|range| range.end.saturating_sub(range.start) as usize);
    let read = |piece: &Piece, target: &mut [u8]| {
        piece.fill(target, |index, first, target| match ranges.get(index) {
            Some(range) => file.read_exact_at(target, range.start + first as u64),
            None => Ok(()),
        })
    };
    let bytes: usize = sizes.clone().sum();
    let mut all = if bytes < LEAST_KEPT_BYTES {
        let mut all = Vec::new();
        append(&mut all, sizes.clone(), read)?;
        Bytes::from(all)
    } else {
        Bytes::from_owner(match Idle::take(bytes) {
            Some(mut idle) if idle.pages.len() >= bytes => {
                spread_over(&mut idle.pages[..bytes], sizes.clone(), read)?;
                Lent::new(idle.pages, idle.uses + 1)
            }
            smaller => {
                let uses = smaller.map_or(1, |idle| idle.uses.min(USES_TO_LOCK - 1));
                let size = bytes.next_multiple_of(1 << (bytes.ilog2() + 1 - SIZE_BITS));
                let padded = sizes.clone().chain([size - bytes]);
                Lent::new(Pages::new(size, |all| append(all, padded, read))?, uses)
            }
        })
    };
    Ok(sizes.map(|bytes| all.split_to(bytes)).collect())
}

#[cfg(test)]
mod tests {
    use datafusion::object_store::ObjectStoreExt;
    use datafusion::object_store::local::LocalFileSystem;

    use super::*;

    #[tokio::test]
    async fn a_buffer_that_is_used_again_has_only_the_new_bytes() {
        let folder = tempfile::tempdir().unwrap();
        let all = Vec::from_iter((0..3 << 20).map(|at: u32| (at % 251) as u8));
        std::fs::write(folder.path().join("a"), &all).unwrap();
        let store = LocalFileSystem::new_with_prefix(&folder).unwrap();
        let read = store.get(&"a".into()).await.unwrap();
        for ranges in [[9..3 << 20, 0..4], [5..5, 77..2 << 20], [1..3, 2..9]] {
            for (range, bytes) in ranges.iter().zip(read_ranges(&read, &ranges).unwrap()) {
                assert!(bytes == all[range.start as usize..range.end as usize]);
            }
        }
        let past_the_end = read_ranges(&read, &[0..1, 2..1 << 60]).unwrap_err();
        assert_eq!(past_the_end.kind(), ErrorKind::UnexpectedEof);
    }
}
