//! Reads ranges of a local file into memory that earlier reads have used.
//!
//! New memory costs as much as the read itself, as it is mapped and cleared first. While many threads map memory, the
//! driver's own allocations stall too.

use std::io::{ErrorKind, Result};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::thread;
use std::time::{Duration, Instant};

use bytes::Bytes;
use datafusion::object_store::{GetResult, GetResultPayload};
use parking_lot::Mutex;

use crate::copies::gather;

/// The allocator reuses smaller blocks by itself.
const LEAST_KEPT_BYTES: usize = 1 << 20;
/// A buffer is freed once it has been idle for so long.
const PAUSE: Duration = Duration::from_millis(500);

/// The buffers, and since when each is idle, while a thread looks after them.
type Idle = Option<Vec<(Instant, Vec<u8>)>>;

static IDLE: Mutex<Idle> = Mutex::new(None);

struct Buffer(Vec<u8>);

impl Buffer {
    fn with_capacity(bytes: usize) -> Self {
        if bytes < LEAST_KEPT_BYTES {
            return Self(Vec::with_capacity(bytes));
        }
        let idle = IDLE.lock().as_mut().and_then(Vec::pop);
        let idle = idle
            .map(|idle| idle.1)
            .filter(|idle| idle.capacity() >= bytes);
        Self(idle.unwrap_or_else(|| Vec::with_capacity(bytes.next_power_of_two())))
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.0.capacity() < LEAST_KEPT_BYTES {
            return;
        }
        let mut idle = IDLE.lock();
        let thread = || thread::Builder::new().name("cuda-reads".into());
        if idle.is_some() || thread().spawn(free_idle).is_ok() {
            let own = (Instant::now(), std::mem::take(&mut self.0));
            idle.get_or_insert_default().push(own);
        }
    }
}

fn free_idle() {
    loop {
        thread::sleep(PAUSE);
        let mut idle = IDLE.lock();
        let all = idle
            .iter_mut()
            .flat_map(|all| all.extract_if(.., |idle| idle.0.elapsed() > PAUSE));
        let _unused = Vec::from_iter(all);
        let is_over = idle.take_if(|all| all.is_empty()).is_some();
        drop(idle);
        if is_over {
            return;
        }
    }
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
    let mut buffer = Buffer::with_capacity(sizes.clone().sum());
    gather((&mut buffer.0, 0), sizes.clone(), |piece, target| {
        piece.fill(target, |index, first, target| {
            file.read_exact_at(target, ranges[index].start + first as u64)
        })
    })?;
    let mut all = Bytes::from_owner(buffer);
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
