//! The columns that queries have loaded. A process has one cache, as servers make a session for each request.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};
use std::time::Instant;

use datafusion::arrow::datatypes::{Field, Fields};
use datafusion::execution::memory_pool::MemoryReservation;
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use super::tier::{Entry, Found, Held, Limit, Tier};
use super::watcher::{HostMemory, watch};
use super::{Owner, SegmentId, Segments};
use crate::column::{Encoding, HostColumn, Layout, Range, StoredColumn};
use crate::device::{Account, Budget, Device, EVICTOR, lost};
use crate::pipeline::Gpu;
use crate::settings::MemoryLimit;

const MOST_STREAMED: usize = 4096;

pub(super) static STATE: Mutex<State> = Mutex::new(State {
    on_device: Tier::new(),
    on_host: Tier::new(),
    loads: BTreeMap::new(),
    streamed: BTreeSet::new(),
    users: 0,
    is_watched: false,
});

pub(super) struct State {
    pub on_device: Tier<StoredColumn>,
    pub on_host: Tier<OnHost>,
    loads: BTreeMap<SegmentId, Weak<tokio::sync::Mutex<()>>>,
    /// The first file or array, and the name, of each column that has been too large for the card.
    streamed: BTreeSet<(String, String)>,
    users: usize,
    pub is_watched: bool,
}

/// A column of the host's tier, and its share of DataFusion's memory pool.
pub(crate) type OnHost = Arc<(HostColumn, MemoryReservation)>;

/// One session's view of the cache of one card.
pub(crate) struct Cache {
    account: Account,
    limit: MemoryLimit,
    host_limit: MemoryLimit,
}

/// Keeps the cache alive. When the last is dropped, its memory goes back to the driver.
#[derive(Debug)]
pub(crate) struct CacheUser(());

impl Held for StoredColumn {
    fn layout(&self) -> &Layout {
        &self.column.layout
    }

    fn bytes(&self) -> usize {
        self.bytes()
    }

    fn is_idle(&self) -> bool {
        Arc::strong_count(&self.column) == 1
    }

    fn charge_to(&self, session: &Arc<Budget>) {
        self.buffers().for_each(|buffer| buffer.charge_to(session));
    }
}

impl Held for OnHost {
    fn layout(&self) -> &Layout {
        &self.0.layout
    }

    fn bytes(&self) -> usize {
        self.0.bytes()
    }

    fn is_idle(&self) -> bool {
        Arc::strong_count(self) == 1
    }
}

impl State {
    /// Drops the entries whose tables or files are no more, and all if the GPU is lost.
    pub fn sweep(&mut self) {
        if lost().is_some() {
            (self.on_device, self.on_host) = (Tier::new(), Tier::new());
        }
        self.on_device.sweep();
        self.on_host.sweep();
    }

    pub fn devices(&self) -> Vec<Device> {
        let mut devices = Vec::new();
        for entry in &self.on_device.entries {
            if !devices.contains(&entry.device) {
                devices.push(entry.device);
            }
        }
        devices
    }
}

impl Cache {
    pub fn new(gpu: &Gpu, device: Device) -> Self {
        Self {
            account: gpu.account(device),
            limit: gpu.cache_limit,
            host_limit: gpu.host_cache_limit,
        }
    }

    /// The most that the session's entries take on the card.
    pub fn most_bytes(&self) -> usize {
        self.limit.of(self.account.limits()[0])
    }

    fn most_host_bytes(&self) -> usize {
        match self.limit.is_zero() {
            true => 0,
            false => self.host_limit.of(HostMemory::now().total),
        }
    }

    fn is_own<T: Held>(&self, entry: &Entry<T>) -> bool {
        entry.device == self.account.device && entry.is_of(Some(&self.account.session))
    }

    /// Brings the session's entries within its limits, and drops those that are of no more use.
    pub fn tidy(&self) {
        let (most, mut state, now) = (self.most_bytes(), STATE.lock(), Some(Instant::now()));
        state.sweep();
        state
            .on_device
            .shrink(most, |entry| self.is_own(entry), now);
        if !state.on_host.entries.is_empty() {
            state
                .on_host
                .shrink(self.most_host_bytes(), |entry| self.is_own(entry), now);
        }
    }

    /// The layout of an entry on the card that has all of these segments of `field`, and can serve as it is.
    pub fn layout(&self, field: &Field, ids: &[SegmentId]) -> Option<Layout> {
        let state = STATE.lock();
        let holder = state.on_device.holder(self.account.device, field, ids)?;
        Some(holder.layout().clone()).filter(|layout| !layout.is_packed)
    }

    /// A range of the integers in these segments of `field`, if one entry has them all.
    pub fn range(&self, field: &Field, ids: &[SegmentId]) -> Option<Range> {
        let (state, device) = (STATE.lock(), self.account.device);
        let on_host = || Some(state.on_host.holder(device, field, ids)?.layout());
        match state
            .on_device
            .holder(device, field, ids)
            .map(Held::layout)
            .or_else(on_host)?
            .encoding
        {
            Encoding::Narrow(range) => Some(range),
            _ => None,
        }
    }

    /// Whether each of these segments of `field` is in some tier.
    pub fn has(&self, field: &Field, ids: &[SegmentId]) -> bool {
        let (state, device) = (STATE.lock(), self.account.device);
        ids.chunks(1).all(|id| {
            state.on_device.has(device, field, id) || state.on_host.has(device, field, id)
        })
    }

    /// The column on the card that has just these segments of `field`.
    pub fn find_whole(&self, field: &Field, ids: &[SegmentId]) -> Option<StoredColumn> {
        let most = self.most_bytes();
        STATE
            .lock()
            .on_device
            .find_whole(&self.account, most, field, ids)
    }

    pub fn find(&self, field: &Field, ids: &[SegmentId]) -> Found<StoredColumn> {
        let most = self.most_bytes();
        STATE.lock().on_device.find(&self.account, most, field, ids)
    }

    pub fn find_on_host(&self, field: &Field, ids: &[SegmentId]) -> Found<OnHost> {
        STATE.lock().on_host.find(&self.account, 0, field, ids)
    }

    /// Notes that these `fields` of a scan whose first segment has that `owner` stream, and says whether one has before.
    pub fn note_streamed(owner: &Owner, fields: &Fields) -> bool {
        let source = match owner {
            Owner::File(file) => file.url.clone(),
            Owner::Array(array) => format!("{:p}", array.as_ptr()),
        };
        let (streamed, mut is_repeated) = (&mut STATE.lock().streamed, false);
        for field in fields {
            is_repeated |= !streamed.insert((source.clone(), field.name().clone()));
        }
        while streamed.len() > MOST_STREAMED {
            streamed.pop_first();
        }
        is_repeated
    }

    /// Waits until no other query loads a column that has one of these `firsts` as its first segment.
    pub async fn claim(mut firsts: Vec<SegmentId>) -> Vec<OwnedMutexGuard<()>> {
        // All take their locks in one order.
        firsts.sort();
        firsts.dedup();
        let mut claims = Vec::new();
        for first in firsts {
            let lock = {
                let loads = &mut STATE.lock().loads;
                loads.retain(|_, lock| lock.strong_count() > 0);
                let lock = loads
                    .get(&first)
                    .and_then(Weak::upgrade)
                    .unwrap_or_default();
                loads.insert(first, Arc::downgrade(&lock));
                lock
            };
            claims.push(lock.lock_owned().await);
        }
        claims
    }

    /// Keeps `stored`, whose turn has ended, if there is room.
    pub fn admit(&self, name: &str, stored: &StoredColumn, segments: Segments) {
        EVICTOR.get_or_init(|| {
            |device, payer| {
                let may_go = |entry: &Entry<_>| entry.device == device && entry.is_of(payer);
                STATE.lock().on_device.evict(may_go).is_some()
            }
        });
        let (entry, mut state) = (
            Entry::new(&self.account, name, stored.clone(), segments),
            STATE.lock(),
        );
        if let Some(entry) = entry.filter(|_| state.users > 0) {
            state.sweep();
            self.within_limits(|limits| state.on_device.admit(entry, limits));
            watch(&mut state);
        }
    }

    fn within_limits<T>(&self, work: impl FnOnce(&[Limit<StoredColumn>]) -> T) -> T {
        let card = self.account.limits()[1];
        work(&[
            (self.most_bytes(), &|entry| self.is_own(entry)),
            (self.limit.of(card).max(card / 2), &|entry| {
                entry.device == self.account.device
            }),
        ])
    }

    /// Makes room on the card for about so many `bytes`, and says whether there is.
    pub fn has_room(&self, key: u64, bytes: usize) -> bool {
        self.within_limits(|limits| STATE.lock().on_device.make_room(key, bytes, limits))
    }

    /// Whether the card has had too little room for the columns that the session reads.
    pub fn is_crowded(&self) -> bool {
        STATE.lock().on_device.is_crowded(&self.account.session)
    }

    /// Makes room on the host for about so many `bytes`, and says whether there is. The tier takes at most `most` of them.
    pub fn has_host_room(&self, key: u64, bytes: usize, most: usize) -> bool {
        let most = most.min(self.most_host_bytes());
        most > 0
            && HostMemory::now().can_spare(bytes)
            && STATE
                .lock()
                .on_host
                .make_room(key, bytes, &[(most, &|_| true)])
    }

    /// As [`Self::admit`], after [`Self::has_host_room`].
    pub fn admit_to_host(&self, most: usize, name: &str, column: OnHost, segments: Segments) {
        let most = most.min(self.most_host_bytes());
        let (entry, mut state) = (
            Entry::new(&self.account, name, column, segments),
            STATE.lock(),
        );
        if let Some(entry) = entry.filter(|_| state.users > 0) {
            state.on_host.admit(entry, &[(most, &|_| true)]);
            watch(&mut state);
        }
    }

    /// Drops the columns that the session has used, and gives the bytes that they held.
    pub fn clear(&self) -> usize {
        let mut state = STATE.lock();
        state.streamed.clear();
        state.on_device.clear(&self.account) + state.on_host.clear(&self.account)
    }

    pub fn account(&self) -> &Account {
        &self.account
    }
}

impl Default for CacheUser {
    fn default() -> Self {
        STATE.lock().users += 1;
        Self(())
    }
}

impl Drop for CacheUser {
    fn drop(&mut self) {
        let mut state = STATE.lock();
        state.users -= 1;
        if state.users == 0 {
            let devices = state.devices();
            (state.on_device, state.on_host) = (Tier::new(), Tier::new());
            drop(state);
            for device in devices {
                device
                    .release(0)
                    .unwrap_or_else(|error| log::debug!("{error}"));
            }
        }
    }
}
