//! The emulated cards. Each has one context and one memory pool, so one object is all three.

use std::cell::Cell;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use crate::memory::Heap;
use crate::settings::SETTINGS;
use crate::status::{Error, Result, refuse};
use crate::stream::Stream;

pub const MULTIPROCESSORS: usize = 3;
/// The threads of one block, and also of one multiprocessor, as on Turing.
pub const MOST_THREADS: usize = 1024;
pub const DEFAULT_SHARED_BYTES: usize = 48 << 10;
pub const MOST_SHARED_BYTES: usize = 64 << 10;

static CARDS: OnceLock<Vec<Card>> = OnceLock::new();

thread_local! {
    static BOUND: Cell<Option<&'static Card>> = const { Cell::new(None) };
}

pub struct Card {
    pub heap: Heap,
    pub streams: Mutex<Vec<&'static Stream>>,
    lost: AtomicBool,
}

impl Card {
    pub fn start_all() -> Result {
        let card = |_| Self {
            heap: Heap::new(SETTINGS.memory),
            streams: Mutex::default(),
            lost: AtomicBool::new(false),
        };
        match CARDS.get_or_init(|| (0..SETTINGS.devices).map(card).collect())[..] {
            [] => Err(Error::NoDevice),
            _ => Ok(()),
        }
    }

    pub fn all() -> Result<&'static [Self]> {
        Ok(CARDS.get().ok_or(Error::NotInitialized)?)
    }

    pub fn numbered(ordinal: i32) -> Result<&'static Self> {
        Self::all()?
            .get(ordinal as usize)
            .ok_or(Error::InvalidDevice)
    }

    pub fn bind(card: Option<&'static Self>) {
        BOUND.set(card);
    }

    /// The calling thread's card.
    pub fn current() -> Option<&'static Self> {
        BOUND.get()
    }

    /// The same, if it still works.
    pub fn bound() -> Result<&'static Self> {
        match BOUND.get() {
            Some(card) => card.check().map(|()| card),
            None => refuse(Error::InvalidContext, "this thread has no context bound"),
        }
    }

    /// Fails unless this is the calling thread's card, and it still works.
    pub fn require(&self) -> Result {
        match std::ptr::eq(self, Self::bound()?) {
            true => Ok(()),
            false => refuse(
                Error::InvalidHandle,
                "the handle belongs to another context",
            ),
        }
    }

    /// Makes all later work fail, as a fault in a kernel does.
    pub fn lose(&self) {
        self.lost.store(true, Ordering::SeqCst);
    }

    pub fn check(&self) -> Result {
        match self.lost.load(Ordering::SeqCst) {
            true => Err(Error::LaunchFailed),
            false => Ok(()),
        }
    }
}
