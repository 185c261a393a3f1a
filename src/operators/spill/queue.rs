//! Brings spilled parts back one by one, and splits those that the device still cannot hold.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use datafusion::common::Result;
use parking_lot::Mutex;

use super::middle::middles;
use super::{Part, Store};
use crate::device::{Account, Stream};
use crate::pipeline::{ALONE, Attempt, SLACK, Worker, blocking};

/// Working on a part takes about so many times its size.
const WORK_PER_BYTE: usize = 6;
/// A part reserves at most one part in so many of the device's room.
const ROOM_SHARE: usize = 4;
/// Larger parts would be no faster.
const MOST_JOINED_BYTES: usize = 16 << 20;
/// Parts are alike if their sizes differ by one part in so many.
const ALIKE_SHARE: usize = 8;
/// By then, every key is in a part of its own.
const MOST_LEVELS: u64 = 10;

/// Parts that any number of workers take from.
pub(crate) struct Queue {
    parts: Mutex<Vec<Part>>,
    /// The bytes of the least part that has been too large for its turn.
    too_large: AtomicUsize,
}

fn joined_bytes(account: &Account) -> usize {
    (account.room() / ROOM_SHARE / WORK_PER_BYTE).min(MOST_JOINED_BYTES)
}

impl Queue {
    /// Takes all that `store` has.
    pub async fn of(store: &Arc<Store>, worker: &Worker) -> Result<Arc<Self>> {
        let (store, most_bytes) = (Arc::clone(store), joined_bytes(worker.account()));
        let parts = blocking(move || store.take_parts(most_bytes)).await?;
        Ok(Arc::new(Self {
            parts: Mutex::new(parts),
            too_large: usize::MAX.into(),
        }))
    }

    /// Whether `part` is split without a try. The parts of the first hash are alike, and those that need the device alone
    /// would go one at a time. A percentile's may be one group, which no split makes smaller.
    fn is_too_large(&self, part: &Part) -> bool {
        let least = self.too_large.load(Relaxed);
        part.level == 0
            && part.shape.shares.is_none()
            && part.bytes() >= least - least / ALIKE_SHARE
    }

    /// What `work` makes of the next part. If it lacks device memory, it must have changed nothing.
    pub async fn next<T, Work>(&self, worker: &Worker, work: &Arc<Work>) -> Result<Option<T>>
    where
        T: Send + 'static,
        Work: Fn(&Stream, &Part) -> Result<Attempt<T>> + Send + Sync + 'static,
    {
        loop {
            let Some(part) = self.parts.lock().pop().map(Arc::new) else {
                return Ok(None);
            };
            let attempt = |reservation| {
                let (part, work) = (Arc::clone(&part), Arc::clone(work));
                worker.run(reservation, move |stream| work(stream, &part))
            };
            let room = worker.account().room();
            let reservation = (part.bytes() * WORK_PER_BYTE).min(room / ROOM_SHARE) + 2 * SLACK;
            if !self.is_too_large(&part) {
                if let Attempt::Done(done) = attempt(reservation).await? {
                    return Ok(Some(done));
                }
                self.too_large.fetch_min(part.bytes(), Relaxed);
                match attempt(ALONE).await? {
                    Attempt::Done(done) => return Ok(Some(done)),
                    Attempt::Full(full) if part.level >= MOST_LEVELS => return Err(full),
                    Attempt::Full(_) => {}
                }
            }
            let whole = Arc::clone(&part);
            let smaller = match blocking(move || middles(&whole)).await? {
                Some(middles) => vec![middles],
                None => {
                    worker
                        .run(reservation, move |stream| split_again(stream, &part))
                        .await?
                }
            };
            self.parts.lock().extend(smaller);
        }
    }
}

fn split_again(stream: &Stream, part: &Part) -> Result<Vec<Part>> {
    let store = part.next_store();
    for slice in part.load_slices(stream) {
        let (entries, heaps) = slice?;
        store.add(stream, &entries, &heaps)?;
    }
    store.take_parts(joined_bytes(stream.account()).min(part.bytes() / 4))
}
