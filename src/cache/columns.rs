//! The columns that queries have loaded. A process has one cache, as servers make a session for each request.
//!
//! A column's rows come in *pieces*: a file's row groups, or the arrays of a table in memory. An entry
//! holds the pieces that one scan read, as one array, and counts against the session that used it last.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::sync::{Arc, OnceLock, Weak};
use std::thread;
use std::time::{Duration, Instant};

use datafusion::arrow::array::{Array, ArrayRef};
use datafusion::arrow::datatypes::Field;
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use super::FileVersion;
use crate::column::{Layout, StoredColumn};
use crate::device::{Account, Budget, Device, EVICTOR, lost};
use crate::pipeline::Gpu;
use crate::settings::CacheLimit;

/// How often a thread looks whether other programs need the card, while anything is cached.
const WATCHING_PAUSE: Duration = Duration::from_millis(200);
const MOST_MISSES: usize = 4096;

pub(super) static STATE: Mutex<State> = Mutex::new(State {
    entries: Vec::new(),
    misses: BTreeMap::new(),
    loads: BTreeMap::new(),
    users: 0,
    is_watched: false,
});

/// One piece of one column. It stands for the same values for as long as an entry has its owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum PieceId {
    Array(usize),
    RowGroup { file: u64, variant: u32, group: u32 },
}

#[derive(Clone)]
pub(crate) enum Owner {
    Array(Weak<dyn Array>),
    File(Arc<FileVersion>),
}

/// Some pieces of a column, in order.
pub(crate) struct Pieces {
    pub ids: Vec<PieceId>,
    pub rows: Vec<usize>,
    pub owners: Vec<Owner>,
}

pub(super) struct State {
    pub entries: Vec<Entry>,
    /// When each column, by its first piece, last found no room.
    misses: BTreeMap<u64, Instant>,
    loads: BTreeMap<PieceId, Weak<tokio::sync::Mutex<()>>>,
    users: usize,
    is_watched: bool,
}

/// The starts and ends of some ranges of rows.
type Stretches = BTreeSet<(usize, usize)>;

pub(super) struct Entry {
    pub device: Device,
    pub name: String,
    pub stored: StoredColumn,
    pub pieces: Pieces,
    places: OnceLock<HashMap<PieceId, Range<usize>>>,
    payer: Arc<Budget>,
    /// The sessions that have read it, each with the rows that it has read. No other may learn of those.
    pub readers: Vec<(Weak<Budget>, Stretches)>,
    used: Instant,
}

/// What the cache has of some pieces.
pub(crate) enum Found {
    /// Just those, in their order.
    Whole(StoredColumn),
    /// For each piece that it has: which of the columns holds it, and in which rows.
    Parts(Vec<StoredColumn>, Vec<Option<(usize, Range<usize>)>>),
}

/// One session's view of the cache of one card.
pub(crate) struct Cache {
    account: Account,
    limit: CacheLimit,
}

/// Keeps the cache alive. When the last is dropped, its memory goes back to the driver.
#[derive(Debug)]
pub(crate) struct CacheUser(());

impl PieceId {
    pub fn of_array(array: &ArrayRef) -> Self {
        Self::Array(Arc::as_ptr(array).addr())
    }

    pub fn of_row_group(file: &FileVersion, variant: u32, group: usize) -> Self {
        Self::RowGroup {
            file: file.serial,
            variant,
            group: group as u32,
        }
    }
}

impl Owner {
    pub(super) fn is_alive(&self) -> bool {
        match self {
            Self::Array(array) => array.strong_count() > 0,
            Self::File(file) => !file.is_stale(),
        }
    }
}

impl Entry {
    fn place(&self, id: &PieceId) -> Option<Range<usize>> {
        let places = self.places.get_or_init(|| {
            let ranges = self.pieces.rows.iter().scan(0, |end, rows| {
                *end += rows;
                Some(*end - rows..*end)
            });
            self.pieces.ids.iter().copied().zip(ranges).collect()
        });
        places.get(id).cloned()
    }

    fn all_rows(&self) -> Range<usize> {
        0..self.pieces.rows.iter().sum()
    }

    /// The ranges of rows that `session` has read, unless it has read none.
    pub fn read_by(&self, session: &Arc<Budget>) -> Option<&Stretches> {
        let own = self
            .readers
            .iter()
            .find(|reader| reader.0.as_ptr() == Arc::as_ptr(session));
        own.map(|reader| &reader.1)
    }

    fn note_read(&mut self, session: &Arc<Budget>, rows: Range<usize>) {
        if self.read_by(session).is_none() {
            self.readers.retain(|reader| reader.0.strong_count() > 0);
            self.readers
                .push((Arc::downgrade(session), BTreeSet::new()));
        }
        let own = self
            .readers
            .iter_mut()
            .find(|reader| reader.0.as_ptr() == Arc::as_ptr(session));
        own.map(|reader| reader.1.insert((rows.start, rows.end)));
    }

    fn is_idle(&self) -> bool {
        Arc::strong_count(&self.stored.column) == 1
    }

    fn is_of(&self, payer: Option<&Arc<Budget>>) -> bool {
        payer.is_none_or(|payer| Arc::ptr_eq(payer, &self.payer))
    }

    fn may_hold(&self, device: Device, field: &Field) -> bool {
        let layout = &self.stored.column.layout;
        self.device == device
            && layout.data_type == *field.data_type()
            && Layout::plain(field).is_some_and(|plain| plain.nullable || !layout.nullable)
    }

    /// Whether `newer` has most of what is still of use in it.
    fn gives_way_to(&self, newer: &Self) -> bool {
        let Pieces { ids, rows, owners } = &self.pieces;
        let (mut shared, mut own) = (0, 0);
        for (index, id) in ids.iter().enumerate() {
            match newer.place(id) {
                Some(_) => shared += rows[index],
                None if owners[index].is_alive() => own += rows[index],
                None => {}
            }
        }
        shared >= own
    }
}

impl State {
    /// Drops the entries whose tables or files are no more, and all if the GPU is lost.
    pub fn sweep(&mut self) {
        self.entries
            .retain(|entry| lost().is_none() && entry.pieces.owners.iter().any(Owner::is_alive));
    }

    fn bytes(&self, device: Device, payer: Option<&Arc<Budget>>) -> usize {
        let entries = self
            .entries
            .iter()
            .filter(|entry| entry.device == device && entry.is_of(payer));
        entries.map(|entry| entry.stored.bytes()).sum()
    }

    /// Drops the entry that has been unused longest, of those that no query holds and that `may_go`.
    fn evict(&mut self, device: Device, may_go: impl Fn(&Entry) -> bool) -> bool {
        let entries = self.entries.iter().enumerate();
        let idle =
            entries.filter(|(_, entry)| entry.device == device && entry.is_idle() && may_go(entry));
        let oldest = idle
            .min_by_key(|(_, entry)| entry.used)
            .map(|(index, _)| index);
        oldest
            .map(|index| self.entries.swap_remove(index))
            .is_some()
    }

    fn devices(&self) -> Vec<Device> {
        let mut devices = Vec::new();
        for entry in &self.entries {
            if !devices.contains(&entry.device) {
                devices.push(entry.device);
            }
        }
        devices
    }
}

fn watch() {
    loop {
        thread::sleep(WATCHING_PAUSE);
        let mut state = STATE.lock();
        let devices = state.devices();
        state.sweep();
        state.is_watched = !devices.is_empty();
        if !state.is_watched {
            return;
        }
        let left = state.devices();
        drop(state);
        for device in devices {
            let outcome = if left.contains(&device) {
                device.relieve()
            } else {
                device.release(0)
            };
            outcome.unwrap_or_else(|error| log::debug!("{error}"));
        }
    }
}

impl Cache {
    pub fn new(gpu: &Gpu, device: Device) -> Self {
        Self {
            account: gpu.account(device),
            limit: gpu.cache_limit,
        }
    }

    /// The most that the session's entries take.
    pub fn most_bytes(&self) -> usize {
        self.limit.of(self.account.limits()[0])
    }

    /// Brings the session's entries within its limit, and drops those that are of no more use.
    pub fn tidy(&self) {
        let (most, mut state) = (self.most_bytes(), STATE.lock());
        let (device, payer) = (self.account.device, Some(&self.account.session));
        state.sweep();
        while state.bytes(device, payer) > most && state.evict(device, |entry| entry.is_of(payer)) {
        }
    }

    /// The layout of an entry that has all of these pieces of `field`, if there is one.
    pub fn layout(&self, field: &Field, ids: &[PieceId]) -> Option<Layout> {
        let state = STATE.lock();
        let entries = state
            .entries
            .iter()
            .filter(|entry| entry.may_hold(self.account.device, field));
        let holders = entries.filter(|entry| ids.iter().all(|id| entry.place(id).is_some()));
        let entry = holders.min_by_key(|entry| entry.pieces.ids.len())?;
        Some(entry.stored.column.layout.clone())
    }

    pub fn find(&self, field: &Field, ids: &[PieceId]) -> Found {
        let (most, mut state) = (self.most_bytes(), STATE.lock());
        let (device, session) = (self.account.device, &self.account.session);
        let take = |state: &mut State, index: usize| {
            let entry = &state.entries[index];
            let moves = !entry.is_of(Some(session))
                && state.bytes(device, Some(session)) + entry.stored.bytes() <= most;
            let entry = &mut state.entries[index];
            if moves {
                entry
                    .stored
                    .buffers()
                    .for_each(|buffer| buffer.charge_to(session));
                entry.payer = Arc::clone(session);
            }
            entry.used = Instant::now();
            entry.stored.clone()
        };
        let is_whole = |entry: &Entry| entry.may_hold(device, field) && entry.pieces.ids == ids;
        if let Some(index) = state.entries.iter().position(is_whole) {
            let all = state.entries[index].all_rows();
            state.entries[index].note_read(session, all);
            return Found::Whole(take(&mut state, index));
        }
        let (mut columns, mut places) = (Vec::new(), vec![None; ids.len()]);
        let mut entries = Vec::from_iter(
            (0..state.entries.len()).filter(|index| state.entries[*index].may_hold(device, field)),
        );
        entries.sort_by_key(|index| std::cmp::Reverse(state.entries[*index].pieces.ids.len()));
        for index in entries {
            let mut is_used = false;
            for (id, place) in ids
                .iter()
                .zip(&mut places)
                .filter(|(_, place)| place.is_none())
            {
                *place = state.entries[index]
                    .place(id)
                    .map(|rows| (columns.len(), rows));
                if let Some((_, rows)) = place {
                    state.entries[index].note_read(session, rows.clone());
                    is_used = true;
                }
            }
            columns.extend(is_used.then(|| take(&mut state, index)));
        }
        Found::Parts(columns, places)
    }

    /// Waits until no other query loads a column that has one of these `firsts` as its first piece.
    pub async fn claim(mut firsts: Vec<PieceId>) -> Vec<OwnedMutexGuard<()>> {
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

    /// Keeps `stored`, whose turn has ended, if there is room. `key` names its column across queries.
    ///
    /// It displaces only entries that have not been used since it last found no room. So a cycle of
    /// columns that is larger than the cache keeps a part of itself, and a new working set moves in.
    pub fn admit(&self, key: u64, name: &str, stored: &StoredColumn, pieces: Pieces) {
        EVICTOR
            .get_or_init(|| |device, payer| STATE.lock().evict(device, |entry| entry.is_of(payer)));
        let (device, session) = (self.account.device, &self.account.session);
        let (most, card) = (self.most_bytes(), self.account.limits()[1]);
        let limits = [
            (Some(session), most),
            (None, self.limit.of(card).max(card / 2)),
        ];
        let mut entry = Entry {
            device,
            name: name.to_owned(),
            stored: stored.clone(),
            pieces,
            places: OnceLock::new(),
            payer: Arc::clone(session),
            readers: Vec::new(),
            used: Instant::now(),
        };
        entry.note_read(session, entry.all_rows());
        let (bytes, mut state) = (stored.bytes(), STATE.lock());
        // A read that found another version of a file has given rows that are not those of its pieces.
        if bytes > most || state.users == 0 || !entry.pieces.owners.iter().all(Owner::is_alive) {
            return;
        }
        state.sweep();
        state
            .entries
            .retain(|old| old.device != device || old.name != name || !old.gives_way_to(&entry));
        if state.misses.len() >= MOST_MISSES {
            state.misses.clear();
        }
        let last_miss = state.misses.insert(key, entry.used);
        for (payer, most) in limits {
            let may_go =
                |old: &Entry| old.is_of(payer) && last_miss.is_some_and(|miss| old.used < miss);
            while state.bytes(device, payer) + bytes > most {
                if !state.evict(device, may_go) {
                    return;
                }
            }
        }
        state.misses.remove(&key);
        stored
            .buffers()
            .for_each(|buffer| buffer.charge_to(session));
        state.entries.push(entry);
        if !state.is_watched {
            state.is_watched = thread::Builder::new()
                .name("cuda-cache".into())
                .spawn(watch)
                .is_ok();
        }
    }

    /// Drops the columns that the session has used, and gives the bytes that they held.
    pub fn clear(&self) -> usize {
        let (device, session) = (self.account.device, &self.account.session);
        let mut state = STATE.lock();
        let own = state.entries.extract_if(.., |entry| {
            entry.device == device && entry.read_by(session).is_some()
        });
        own.map(|entry| entry.stored.bytes()).sum()
    }

    pub(super) fn account(&self) -> &Account {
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
            state.entries.clear();
            drop(state);
            for device in devices {
                device
                    .release(0)
                    .unwrap_or_else(|error| log::debug!("{error}"));
            }
        }
    }
}
