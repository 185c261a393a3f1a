//! Lets long work on a blocking thread see that its query has been dropped.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use datafusion::common::{DataFusionError, Result};

thread_local! {
    static CURRENT: RefCell<Token> = const { RefCell::new(Token(None)) };
}

/// Held by whatever waits for some work. Dropping it cancels that.
#[derive(Default)]
pub(crate) struct Waiter(Arc<()>);

/// Ties a thread's work to its waiter.
#[derive(Clone)]
pub(crate) struct Token(Option<Weak<()>>);

impl Waiter {
    pub fn token(&self) -> Token {
        Token(Some(Arc::downgrade(&self.0)))
    }
}

impl Token {
    pub fn current() -> Self {
        CURRENT.with_borrow(Self::clone)
    }

    /// Runs `work`, in which [`check`] asks this token.
    pub fn run<T>(self, work: impl FnOnce() -> T) -> T {
        struct Restore(Option<Weak<()>>);
        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT.set(Token(self.0.take()));
            }
        }
        let _earlier = Restore(CURRENT.replace(self).0);
        work()
    }
}

/// Fails if nothing waits for this thread's work any more. No turn is tried again after that error.
pub(crate) fn check() -> Result<()> {
    let waiters = CURRENT.with_borrow(|token| token.0.as_ref().map(Weak::strong_count));
    match waiters {
        Some(0) => Err(DataFusionError::External("the query was cancelled".into())),
        _ => Ok(()),
    }
}
