//! One tier of the cache: the columns that lie on the card, or in host memory.
//!
//! An entry holds some segments of a column as one array, and counts against the session that used it last.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Range, RangeInclusive};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use datafusion::arrow::datatypes::Field;
use datafusion::common::HashMap;

use super::kept::DropsPlans;
use super::{Owner, PinnedColumn, SegmentId, Segments};
use crate::column::Layout;
use crate::device::{Account, Budget, Device};

const MOST_MISSES: usize = 4096;

/// A column as a tier holds it.
pub(crate) trait Held: Clone {
    fn layout(&self) -> &Layout;
    fn bytes(&self) -> usize;
    /// Whether no query holds it.
    fn is_idle(&self) -> bool;
    fn charge_to(&self, _session: &Arc<Budget>) {}
}

pub(super) struct Tier<T> {
    pub entries: Vec<Entry<T>>,
    /// When each column, by its key, last found no room.
    misses: BTreeMap<u64, Instant>,
    /// The sessions of which it has had to refuse a column, or to drop one.
    crowded: Vec<Weak<Budget>>,
}

/// The starts and ends of some ranges of rows.
type Stretches = BTreeSet<(usize, usize)>;

pub(super) struct Entry<T> {
    pub device: Device,
    pub name: String,
    pub stored: T,
    pub bytes: usize,
    pub segments: Segments,
    /// All its segments lie within this, which spares most entries a search.
    span: RangeInclusive<SegmentId>,
    places: OnceLock<HashMap<SegmentId, Range<usize>>>,
    payer: Arc<Budget>,
    /// The sessions that have read it, each with the rows that it has read. No other may learn of those.
    readers: Vec<(Weak<Budget>, Stretches)>,
    used: Instant,
    /// The flag of a pinned entry. That counts against no limit of the cache, and goes only with its pins.
    pub pin: Option<Weak<PinnedColumn>>,
    plans: DropsPlans,
}

/// What a tier has of some segments.
pub(crate) struct Found<T> {
    pub columns: Vec<T>,
    /// For each segment that it has: which of the columns holds it, and in which rows.
    pub places: Vec<Option<(usize, Range<usize>)>>,
}

impl<T> Found<T> {
    pub fn none_of(segments: usize) -> Self {
        Self {
            columns: Vec::new(),
            places: vec![None; segments],
        }
    }

    /// The numbers of the segments that it lacks.
    pub fn missing(&self) -> Vec<usize> {
        (0..self.places.len())
            .filter(|segment| self.places[*segment].is_none())
            .collect()
    }
}

fn span(ids: &[SegmentId]) -> Option<RangeInclusive<SegmentId>> {
    Some(*ids.iter().min()?..=*ids.iter().max()?)
}

impl<T: Held> Entry<T> {
    /// One that `account` has read, unless there are no `segments`.
    pub fn new(account: &Account, name: &str, stored: T, segments: Segments) -> Option<Self> {
        let all = Stretches::from([(0, segments.rows.iter().sum())]);
        Some(Self {
            device: account.device,
            name: name.to_owned(),
            bytes: stored.bytes(),
            stored,
            span: span(&segments.ids)?,
            segments,
            places: OnceLock::new(),
            payer: Arc::clone(&account.session),
            readers: vec![(Arc::downgrade(&account.session), all)],
            used: Instant::now(),
            pin: None,
            plans: DropsPlans::default(),
        })
    }

    fn place(&self, id: &SegmentId) -> Option<Range<usize>> {
        if !self.span.contains(id) {
            return None;
        }
        let places = self.places.get_or_init(|| {
            let ranges = self.segments.rows.iter().scan(0, |end, rows| {
                *end += rows;
                Some(*end - rows..*end)
            });
            self.segments.ids.iter().copied().zip(ranges).collect()
        });
        places.get(id).cloned()
    }

    /// The ranges of rows that `session` has read, unless it has read none, or they are pinned.
    pub fn read_by(&self, session: &Arc<Budget>) -> Option<&Stretches> {
        let own = self
            .readers
            .iter()
            .find(|reader| reader.0.as_ptr() == Arc::as_ptr(session));
        own.filter(|_| self.pin.is_none()).map(|reader| &reader.1)
    }

    fn note_read(&mut self, session: &Arc<Budget>, rows: Range<usize>) {
        if self.pin.is_none() && self.read_by(session).is_none() {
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

    pub fn is_of(&self, payer: Option<&Arc<Budget>>) -> bool {
        payer.is_none_or(|payer| Arc::ptr_eq(payer, &self.payer))
    }

    fn overlaps(&self, span: &RangeInclusive<SegmentId>) -> bool {
        self.span.start() <= span.end() && span.start() <= self.span.end()
    }

    fn may_hold(&self, device: Device, field: &Field) -> bool {
        let layout = self.stored.layout();
        self.device == device
            && layout.data_type == *field.data_type()
            && Layout::plain(field).is_some_and(|plain| plain.nullable || !layout.nullable)
    }

    /// Whether `newer` has most of what is still of use in it.
    fn gives_way_to(&self, newer: &Self) -> bool {
        let Segments { ids, rows, owners } = &self.segments;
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

impl<T: Held> Tier<T> {
    pub const fn new() -> Self {
        Self {
            entries: Vec::new(),
            misses: BTreeMap::new(),
            crowded: Vec::new(),
        }
    }

    /// Drops the entries whose tables, files or pins are no more.
    pub fn sweep(&mut self) {
        self.entries.retain(|entry| {
            entry.segments.owners.iter().any(Owner::is_alive)
                && entry.pin.as_ref().is_none_or(|pin| pin.strong_count() > 0)
        });
    }

    pub fn bytes(&self, counts: impl Fn(&Entry<T>) -> bool) -> usize {
        self.entries
            .iter()
            .filter(|entry| entry.pin.is_none() && counts(entry))
            .map(|entry| entry.bytes)
            .sum()
    }

    /// Drops the entry that has been unused longest, of those that no query holds and that `may_go`. Gives its bytes.
    pub fn evict(&mut self, may_go: impl Fn(&Entry<T>) -> bool) -> Option<usize> {
        let entries = self.entries.iter().enumerate();
        let idle = entries.filter(|(_, entry)| entry.stored.is_idle() && may_go(entry));
        let oldest = idle.min_by_key(|(_, entry)| entry.used)?.0;
        let entry = self.entries.swap_remove(oldest);
        self.note_crowded(&entry.payer);
        Some(entry.bytes)
    }

    pub fn is_crowded(&self, session: &Arc<Budget>) -> bool {
        self.crowded
            .iter()
            .any(|other| other.as_ptr() == Arc::as_ptr(session))
    }

    fn note_crowded(&mut self, session: &Arc<Budget>) {
        if !self.is_crowded(session) {
            self.crowded.retain(|other| other.strong_count() > 0);
            self.crowded.push(Arc::downgrade(session));
        }
    }

    /// Evicts until the entries that `count` take at most so many bytes, and says whether they do. Only those go that
    /// have not been used `since`.
    pub fn shrink(
        &mut self,
        most: usize,
        counts: impl Fn(&Entry<T>) -> bool,
        since: Option<Instant>,
    ) -> bool {
        let mut bytes = self.bytes(&counts);
        while bytes > most {
            match self.evict(|entry| counts(entry) && Some(entry.used) < since) {
                Some(freed) => bytes -= freed,
                None => return false,
            }
        }
        true
    }

    /// The numbers of the entries that may have some of these segments of `field`.
    fn candidates(&self, device: Device, field: &Field, ids: &[SegmentId]) -> Vec<usize> {
        let Some(span) = span(ids) else {
            return Vec::new();
        };
        let suits = |index: &usize| {
            self.entries[*index].overlaps(&span) && self.entries[*index].may_hold(device, field)
        };
        (0..self.entries.len()).filter(suits).collect()
    }

    /// The least entry that has all these segments of `field`.
    pub fn holder(&self, device: Device, field: &Field, ids: &[SegmentId]) -> Option<&T> {
        let entries = self
            .candidates(device, field, ids)
            .into_iter()
            .map(|index| &self.entries[index]);
        let holders = entries.filter(|entry| ids.iter().all(|id| entry.place(id).is_some()));
        Some(&holders.min_by_key(|entry| entry.segments.ids.len())?.stored)
    }

    /// Whether it has each of these segments of `field`.
    pub fn has(&self, device: Device, field: &Field, ids: &[SegmentId]) -> bool {
        let entries = self.candidates(device, field, ids);
        ids.iter().all(|id| {
            entries
                .iter()
                .any(|index| self.entries[*index].place(id).is_some())
        })
    }

    /// The entry of just these segments of `field`, in their order. The session may be charged up to `most` bytes.
    pub fn find_whole(
        &mut self,
        account: &Account,
        most: usize,
        field: &Field,
        ids: &[SegmentId],
    ) -> Option<T> {
        let is_whole =
            |entry: &Entry<T>| entry.segments.ids == ids && entry.may_hold(account.device, field);
        let index = self.entries.iter().position(is_whole)?;
        let entry = &mut self.entries[index];
        entry.note_read(&account.session, 0..entry.segments.rows.iter().sum());
        Some(self.take(account, most, index))
    }

    /// As [`Self::find_whole`], from any entries.
    pub fn find(
        &mut self,
        account: &Account,
        most: usize,
        field: &Field,
        ids: &[SegmentId],
    ) -> Found<T> {
        let (mut found, mut entries) = (
            Found::none_of(ids.len()),
            self.candidates(account.device, field, ids),
        );
        entries.sort_by_key(|index| std::cmp::Reverse(self.entries[*index].segments.ids.len()));
        for index in entries {
            let (entry, mut is_used) = (&mut self.entries[index], false);
            for (id, place) in ids
                .iter()
                .zip(&mut found.places)
                .filter(|of| of.1.is_none())
            {
                if let Some(rows) = entry.place(id) {
                    entry.note_read(&account.session, rows.clone());
                    (*place, is_used) = (Some((found.columns.len(), rows)), true);
                }
            }
            found
                .columns
                .extend(is_used.then(|| self.take(account, most, index)));
        }
        found
    }

    fn take(
        &mut self,
        Account {
            device, session, ..
        }: &Account,
        most: usize,
        index: usize,
    ) -> T {
        let is_own = |entry: &Entry<T>| entry.device == *device && entry.is_of(Some(session));
        let moves = self.entries[index].pin.is_none()
            && !is_own(&self.entries[index])
            && self.bytes(is_own) + self.entries[index].bytes <= most;
        let entry = &mut self.entries[index];
        if moves {
            entry.stored.charge_to(session);
            entry.payer = Arc::clone(session);
        }
        entry.used = Instant::now();
        entry.stored.clone()
    }

    /// Whether so many `bytes` can be added, where each of `limits` bounds the entries that it counts.
    ///
    /// They displace only entries that have not been used since their `key` last found no room. So a cycle of
    /// columns that is larger than the tier keeps a part of itself, and a new working set moves in.
    pub fn make_room(&mut self, key: u64, bytes: usize, limits: &[Limit<T>]) -> bool {
        if self.misses.len() >= MOST_MISSES {
            self.misses.clear();
        }
        let last_miss = self.misses.remove(&key);
        let fits = limits.iter().all(|(most, _)| bytes <= *most)
            && limits
                .iter()
                .all(|(most, counts)| self.shrink(most - bytes, counts, last_miss));
        if !fits {
            self.misses.insert(key, Instant::now());
        }
        fits
    }

    /// Adds `entry` in the place of those that it outdates, if there is room.
    pub fn admit(&mut self, entry: Entry<T>, limits: &[Limit<T>]) {
        // A read that found another version of a file has given rows that are not those of its segments.
        if !entry.segments.owners.iter().all(Owner::is_alive) {
            return;
        }
        if limits.iter().all(|(most, _)| entry.bytes <= *most) {
            let is_outdated = |old: &mut Entry<T>| {
                old.pin.is_none()
                    && old.device == entry.device
                    && old.name == entry.name
                    && old.gives_way_to(&entry)
            };
            for mut old in self.entries.extract_if(.., is_outdated) {
                old.plans.only_of = Some(old.name);
            }
        }
        if self.make_room(SegmentId::key(&entry.segments.ids), entry.bytes, limits) {
            if entry.pin.is_none() {
                entry.stored.charge_to(&entry.payer);
            }
            self.entries.push(entry);
        } else {
            self.note_crowded(&entry.payer);
        }
    }

    /// Drops the columns that `account` has used, and gives the bytes that they held.
    pub fn clear(
        &mut self,
        Account {
            device, session, ..
        }: &Account,
    ) -> usize {
        let own = self.entries.extract_if(.., |entry| {
            entry.device == *device && entry.read_by(session).is_some()
        });
        let bytes = own.map(|entry| entry.bytes).sum();
        self.crowded
            .retain(|other| other.as_ptr() != Arc::as_ptr(session));
        bytes
    }
}

/// The most bytes that some entries may take, and which those are.
pub(super) type Limit<'a, T> = (usize, &'a dyn Fn(&Entry<T>) -> bool);
