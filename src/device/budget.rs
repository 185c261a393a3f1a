//! Shares out device memory, so that queries wait for it and never for each other.
//!
//! Work runs in [`Turn`]s. A turn is promised its memory before it starts, and waits for nothing
//! after that, so it always ends. What outlasts a turn is either a pin, or was allowed by
//! [`Account::try_keep`], and both leave room for the next turn. The cache's memory is given up
//! wherever that lets work go ahead.

use std::sync::Arc;
use std::{fmt, ptr};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::back_end::Choice;
use super::context::Device;
use super::error::{Error, Result};
use crate::settings::MemoryLimit;

/// Pins leave queries a sixteenth of the memory, within these bounds.
pub(crate) const LEAST_ROOM: usize = 1 << 20;
const MOST_LEFT_BY_PINS: usize = 1 << 30;
/// Enough for the largest morsels of several streams, and for spilling what is kept.
const LEFT_BY_QUERIES: usize = 1 << 30;
const UNLIMITED: i64 = i64::MAX / 4;

static FREED: Notify = Notify::const_new();

/// The device memory that a session, or all sessions on a card, hold and may hold.
#[derive(Debug, Default)]
pub(crate) struct Budget {
    ledger: Mutex<Ledger>,
    /// The limit, if that is a part of the card, whose size is known only once it is open.
    share: Mutex<Option<MemoryLimit>>,
    /// Those that wait for a turn, in the order of their coming.
    queue: tokio::sync::Mutex<()>,
    /// How a session's streams run their row programs.
    pub choice: Choice,
}

/// Bytes. They are signed because one turn can free what another, still running, has allocated.
#[derive(Clone, Debug, Default)]
struct Ledger {
    limit: Option<i64>,
    allocated: i64,
    /// The most that was allocated since the pool last gave memory back to the card.
    peak: i64,
    /// Held outside turns, and the parts of that which are pinned, and cached.
    settled: i64,
    pinned: i64,
    cached: i64,
    promised: i64,
    turns: usize,
}

fn signed(bytes: usize) -> i64 {
    bytes.min(UNLIMITED as usize) as i64
}

impl Ledger {
    fn limit(&self) -> i64 {
        self.limit.unwrap_or(UNLIMITED)
    }

    fn free(&self) -> i64 {
        (self.limit() - self.settled - self.promised).max(0)
    }

    fn room(&self) -> i64 {
        (self.limit() - self.pinned).max(0)
    }

    fn left_by_pins(&self) -> i64 {
        (self.limit() / 16).clamp(signed(LEAST_ROOM), signed(MOST_LEFT_BY_PINS))
    }

    /// Whether a turn has no need of the cache's memory. One that is alone takes more as it goes, and one that
    /// others leave too little waits for them.
    fn suits(&self, reservation: i64) -> bool {
        self.free() >= reservation
            || (self.turns == 0 && self.free() >= self.room() / 2)
            || (self.turns > 0 && self.free() + self.promised >= reservation.max(self.room() / 4))
    }

    fn without_cache(&self) -> Self {
        Self {
            settled: self.settled - self.cached,
            cached: 0,
            ..self.clone()
        }
    }

    fn hold(&mut self, bytes: i64, cached: i64) {
        self.allocated += bytes;
        self.settled += bytes;
        self.cached += cached;
    }

    /// What a turn can have now. Only the end of another turn is sure to free more.
    fn offer(&self, reservation: i64) -> Option<i64> {
        (self.free() >= reservation || self.turns == 0).then(|| self.free().min(reservation))
    }
}

impl Budget {
    /// The bytes that it holds, but for the cache.
    pub fn used(&self) -> usize {
        let ledger = self.ledger.lock();
        (ledger.allocated - ledger.cached).max(0) as usize
    }

    pub(super) fn turns(&self) -> usize {
        self.ledger.lock().turns
    }

    pub fn limit(&self) -> Option<usize> {
        self.ledger.lock().limit.map(|limit| limit as usize)
    }

    pub fn apply(&self, limit: Option<MemoryLimit>) {
        let mut known = self.share.lock();
        let share = limit.filter(|limit| matches!(limit, MemoryLimit::Share(_)));
        if std::mem::replace(&mut *known, share) != share || share.is_none() {
            self.set_limit(limit.map(|limit| limit.of(usize::MAX)));
        }
    }

    pub fn set_limit(&self, limit: Option<usize>) {
        let limit = limit.map(signed);
        if std::mem::replace(&mut self.ledger.lock().limit, limit) != limit {
            FREED.notify_waiters();
        }
    }
}

/// One stream's use of a card. Its memory counts in the budgets of its session and of the card.
#[derive(Clone, Debug)]
pub(crate) struct Account {
    pub session: Arc<Budget>,
    pub device: Device,
    /// The turn that the stream is in. Its allocations come out of that, and its frees go to it.
    turn: Arc<Mutex<Option<Arc<Mutex<Turn>>>>>,
}

impl PartialEq for Account {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.session, &other.session) && ptr::eq(self.device.0, other.device.0)
    }
}

async fn once_freed<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    loop {
        let freed = FREED.notified();
        match attempt() {
            Some(value) => return value,
            None => freed.await,
        }
    }
}

impl Account {
    pub fn new(session: Arc<Budget>, device: Device) -> Self {
        if let Some(share) = &*session.share.lock() {
            session.set_limit(Some(share.of(device.0.memory_bytes)));
        }
        Self {
            session,
            device,
            turn: Arc::default(),
        }
    }

    fn ledgers<T>(&self, work: impl FnOnce([&mut Ledger; 2]) -> T) -> T {
        let mut session = self.session.ledger.lock();
        work([&mut session, &mut self.device.0.budget.ledger.lock()])
    }

    fn change(&self, change: impl FnMut(&mut Ledger)) {
        self.ledgers(|ledgers| ledgers.into_iter().for_each(change));
    }

    fn least(&self, measure: impl Fn(&Ledger) -> i64) -> usize {
        self.ledgers(|[session, card]| measure(session).min(measure(card))) as usize
    }

    /// Has the cache give up columns until both ledgers are `enough`, if that would make them so.
    fn make_room(&self, is_enough: impl Fn(&Ledger) -> bool) {
        let lacks = |ledger: &mut Ledger| {
            ledger.cached > 0 && !is_enough(ledger) && is_enough(&ledger.without_cache())
        };
        loop {
            let payer = match self.ledgers(|ledgers| ledgers.map(lacks)) {
                [true, _] => Some(&self.session),
                [false, true] => None,
                [false, false] => return,
            };
            if !self.device.evict(payer) {
                return;
            }
        }
    }

    fn in_turn<T>(&self, work: impl FnOnce(Option<&mut Turn>) -> T) -> T {
        work(
            self.turn
                .lock()
                .as_ref()
                .map(|turn| turn.lock())
                .as_deref_mut(),
        )
    }

    /// Runs `work` in `turn`.
    pub fn run<T>(&self, turn: Turn, work: impl FnOnce() -> T) -> T {
        self.run_in(Some(Arc::new(Mutex::new(turn))), || {
            if self.device.0.budget.turns() > 1 {
                self.device.note_streaming();
            }
            let result = work();
            if let Some(bytes) = self.most_pooled()
                && let Err(error) = self.device.trim_in_a_pause(bytes.max(0) as usize)
            {
                log::debug!("{error}");
            }
            result
        })
    }

    /// Runs `work` in the turn that `other` is in.
    pub fn run_beside<T>(&self, other: &Self, work: impl FnOnce() -> T) -> T {
        let turn = other.turn.lock().clone();
        self.run_in(turn, work)
    }

    fn run_in<T>(&self, turn: Option<Arc<Mutex<Turn>>>, work: impl FnOnce() -> T) -> T {
        struct Ending<'a>(&'a Account, Option<Arc<Mutex<Turn>>>);
        impl Drop for Ending<'_> {
            fn drop(&mut self) {
                std::mem::swap(&mut *self.0.turn.lock(), &mut self.1);
            }
        }
        let _ending = Ending(self, std::mem::replace(&mut *self.turn.lock(), turn));
        work()
    }

    /// The memory that pins leave to queries.
    pub fn room(&self) -> usize {
        self.least(Ledger::room)
    }

    /// The memory that nothing but the cache holds, within the session's limit and the card's.
    pub fn free(&self) -> usize {
        self.least(|ledger| (ledger.limit() - ledger.allocated + ledger.cached).max(0))
    }

    /// The same, without the cache's.
    pub(super) fn unallocated(&self) -> usize {
        self.least(|ledger| (ledger.limit() - ledger.allocated).max(0))
    }

    /// The memory that the session may use, and that all on the card may.
    pub fn limits(&self) -> [usize; 2] {
        self.ledgers(|[session, card]| {
            [session.limit().min(card.limit()), card.limit()].map(|bytes| bytes as usize)
        })
    }

    /// What the pool may hold after a turn, if it may hold too much. With no limit, unused memory
    /// takes half the card at most, which leaves other programs a share.
    fn most_pooled(&self) -> Option<i64> {
        self.ledgers(|[session, card]| match session.limit {
            Some(limit) => Some(limit + (card.allocated - session.allocated).max(0)),
            None => {
                let most = card.allocated + card.limit() / 2;
                (card.peak > most).then(|| {
                    card.peak = most;
                    most
                })
            }
        })
    }

    fn promise(&self, reservation: usize) -> Option<Turn> {
        self.make_room(|ledger| ledger.suits(signed(reservation)));
        self.ledgers(|[session, card]| {
            let bytes = card.offer(session.offer(signed(reservation))?)?;
            for ledger in [session, card] {
                ledger.promised += bytes;
                ledger.turns += 1;
            }
            Some(Turn {
                account: self.clone(),
                promised: bytes,
                left: bytes,
            })
        })
    }

    /// A turn, unless it would have to wait.
    pub fn turn_now(&self, reservation: usize) -> Option<Turn> {
        let queues = [&self.session.queue, &self.device.0.budget.queue];
        let _first_in_line = (queues[0].try_lock().ok()?, queues[1].try_lock().ok()?);
        self.promise(reservation)
    }

    /// A turn with `reservation` bytes, or if there never are so many, one alone with all that there are.
    /// Others queue behind this future, so it must be polled to its end, or dropped.
    pub async fn turn(&self, reservation: usize) -> Turn {
        let _first_of_session = self.session.queue.lock().await;
        once_freed(|| {
            self.make_room(|ledger| ledger.suits(signed(reservation)));
            self.session.ledger.lock().offer(signed(reservation))
        })
        .await;
        let _first_on_card = self.device.0.budget.queue.lock().await;
        once_freed(|| self.promise(reservation)).await
    }

    /// What the stream can allocate. In a turn, that much is sure.
    pub fn available(&self) -> usize {
        let left = self.in_turn(|turn| Some(turn?.left as usize));
        left.unwrap_or_else(|| self.least(Ledger::free))
    }

    /// Makes sure, without waiting, that the stream's turn can allocate `bytes` more.
    pub fn secure(&self, bytes: usize) -> bool {
        self.in_turn(|turn| turn.is_some_and(|turn| turn.secure(signed(bytes))))
    }

    /// Gives other turns what the stream's could still allocate beyond `bytes`.
    pub fn release_above(&self, bytes: usize) {
        self.in_turn(|turn| {
            if let Some(turn) = turn
                && let spare @ 1.. = turn.left - signed(bytes)
            {
                self.change(|ledger| ledger.promised -= spare);
                (turn.promised, turn.left) = (turn.promised - spare, turn.left - spare);
                FREED.notify_waiters();
            }
        });
    }

    /// Whether what the stream's turn now holds may outlast it. Queries leave turns a quarter of what pins and
    /// the cache leave, or up to half where that is little.
    pub fn try_keep(&self) -> bool {
        self.settle_if(|ledger, more| {
            let rest = ledger.room() - ledger.cached;
            let for_turns = (rest / 4).max(signed(LEFT_BY_QUERIES).min(rest - rest / 2));
            ledger.settled + more - ledger.pinned - ledger.cached <= rest - for_turns
        })
    }

    /// Lets what the stream's turn now holds outlast it as part of a pin.
    pub fn keep_for_pin(&self) -> Result<()> {
        let fits =
            |ledger: &Ledger, more| ledger.settled + more + ledger.left_by_pins() <= ledger.limit();
        self.settle_if(fits)
            .then_some(())
            .ok_or_else(|| self.refusal_of_pin())
    }

    fn refusal_of_pin(&self) -> Error {
        self.refusal(format_args!(
            "{} bytes must stay free for queries",
            self.least(Ledger::left_by_pins)
        ))
    }

    fn settle_if(&self, is_allowed: impl Fn(&Ledger, i64) -> bool) -> bool {
        self.in_turn(|turn| {
            let Some(turn) = turn else { return true };
            let more = turn.promised - turn.left;
            self.make_room(|ledger| more <= 0 || is_allowed(ledger, more));
            self.ledgers(|ledgers| {
                if more > 0 && !ledgers.iter().all(|ledger| is_allowed(ledger, more)) {
                    return false;
                }
                for ledger in ledgers {
                    ledger.settled += more;
                    ledger.promised -= more;
                }
                turn.promised = turn.left;
                true
            })
        })
    }

    /// Counts `bytes`, which the card counts already, as a pin of the session, for as long as the result lives.
    pub fn pin(&self, bytes: usize) -> Result<Pinned> {
        let pinned = Pinned::new(Holder::Session(Arc::clone(&self.session)), bytes);
        self.make_room(|ledger| ledger.settled + ledger.left_by_pins() <= ledger.limit());
        let fits = |ledger: &Ledger| ledger.left_by_pins() <= ledger.room();
        if fits(&self.session.ledger.lock()) {
            return Ok(pinned);
        }
        drop(pinned);
        Err(self.refusal_of_pin())
    }

    /// The same for `bytes` that it has kept, and that are not in the cache.
    pub fn pin_kept(&self, bytes: usize) -> Pinned {
        Pinned::new(Holder::Account(self.clone()), bytes)
    }

    /// An error that says what was `needed`, and what there is.
    pub(super) fn refusal(&self, needed: impl fmt::Display) -> Error {
        let used = self.session.used();
        let usable = self.device.0.budget.limit().unwrap_or(0);
        let unpin = match self.session.ledger.lock().pinned {
            0 => "",
            _ => ", or unpin a table",
        };
        Error::OutOfMemory(match self.session.limit() {
            Some(limit) if limit <= usable => format!(
                "{needed}, {used} are in use, and cuda.memory_limit is {limit}. Raise the limit{unpin}"
            ),
            _ => format!(
                "{needed}, and the card has {usable} for this process, of which this session uses \
                 {used}. Use fewer columns{unpin}"
            ),
        })
    }

    pub(super) fn take(&self, size: usize) -> Result<()> {
        let bytes = signed(size);
        let is_taken = self.in_turn(|turn| {
            let is_promised = match turn {
                Some(turn) => turn
                    .secure(bytes)
                    .then(|| turn.left -= bytes)
                    .map(|()| true),
                None => {
                    self.make_room(|ledger| ledger.free() >= bytes);
                    Some(false)
                }
            };
            self.ledgers(|ledgers| {
                let settled = if is_promised? { 0 } else { bytes };
                (ledgers[0].free() >= settled).then(|| {
                    for ledger in ledgers {
                        ledger.settled += settled;
                        ledger.allocated += bytes;
                        ledger.peak = ledger.peak.max(ledger.allocated);
                    }
                })
            })
        });
        is_taken.ok_or_else(|| self.refusal(format_args!("{size} more bytes are needed")))
    }

    /// Moves `size` bytes that outlasted their turn to the cache of `payer`, from that of `earlier` or else from
    /// this account's session. With no payer they are freed.
    pub(super) fn charge(&self, size: usize, earlier: Option<&Budget>, payer: Option<&Budget>) {
        let bytes = signed(size);
        let (was_cached, is_cached) = (earlier.map_or(0, |_| bytes), payer.map_or(0, |_| bytes));
        earlier
            .unwrap_or(&self.session)
            .ledger
            .lock()
            .hold(-bytes, -was_cached);
        if let Some(payer) = payer {
            payer.ledger.lock().hold(bytes, bytes);
        }
        self.device
            .0
            .budget
            .ledger
            .lock()
            .hold(is_cached - bytes, is_cached - was_cached);
        FREED.notify_waiters();
    }

    pub(super) fn give_back(&self, size: usize) {
        let bytes = signed(size);
        let to_turn = self.in_turn(|turn| turn.map(|turn| turn.left += bytes).is_some());
        self.change(|ledger| {
            ledger.allocated -= bytes;
            ledger.settled -= if to_turn { 0 } else { bytes };
        });
        if !to_turn {
            FREED.notify_waiters();
        }
    }
}

/// See [`Account::pin`] and [`Device::pin`].
#[derive(Debug)]
pub(crate) struct Pinned(Holder, i64);

#[derive(Debug)]
enum Holder {
    Session(Arc<Budget>),
    Card(Device),
    Account(Account),
}

impl Device {
    /// Counts `bytes` of the card's cache as pinned, for as long as the result lives.
    pub(crate) fn pin(self, bytes: usize) -> Pinned {
        Pinned::new(Holder::Card(self), bytes)
    }
}

impl Pinned {
    fn new(holder: Holder, bytes: usize) -> Self {
        let pinned = Self(holder, signed(bytes));
        pinned.count(pinned.1);
        pinned
    }

    fn count(&self, bytes: i64) {
        let (budget, held, cached) = match &self.0 {
            Holder::Session(session) => (&**session, bytes, 0),
            Holder::Card(device) => (&device.0.budget, 0, -bytes),
            Holder::Account(account) => return account.change(|ledger| ledger.pinned += bytes),
        };
        let mut ledger = budget.ledger.lock();
        ledger.hold(held, cached);
        ledger.pinned += bytes;
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        self.count(-self.1);
        FREED.notify_waiters();
    }
}

/// Memory that is promised to one piece of work.
#[derive(Debug)]
pub(crate) struct Turn {
    account: Account,
    promised: i64,
    left: i64,
}

impl Turn {
    fn secure(&mut self, bytes: i64) -> bool {
        let more = bytes - self.left;
        if more > 0 {
            self.account.make_room(|ledger| ledger.free() >= more);
        }
        more <= 0
            || self.account.ledgers(|ledgers| {
                let is_free = ledgers.iter().all(|ledger| ledger.free() >= more);
                if is_free {
                    ledgers
                        .into_iter()
                        .for_each(|ledger| ledger.promised += more);
                    (self.promised, self.left) = (self.promised + more, bytes);
                }
                is_free
            })
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.account.change(|ledger| {
            ledger.settled += self.promised - self.left;
            ledger.promised -= self.promised;
            ledger.turns -= 1;
        });
        FREED.notify_waiters();
    }
}
