//! Makes a card the calling thread's, as nearly every driver call requires.
//!
//! The thread may be the user's, where the CUDA runtime, and so PyTorch, takes its device from the
//! current context. So it gets its own back.

use std::marker::PhantomData;

use super::driver::{self, Handle};
use super::error::{Result, check};

/// While it lives, driver calls on this thread go to its card.
#[must_use]
pub(super) struct Current {
    earlier: Option<Handle>,
    thread: PhantomData<*const ()>,
}

impl Current {
    /// `context` is the primary context of the card `ordinal`, and is never released.
    pub fn new(context: Handle, ordinal: usize) -> Result<Self> {
        let mut earlier = Handle::default();
        // SAFETY: the call writes one handle.
        let status = unsafe { driver::cuCtxGetCurrent(&mut earlier) };
        check(status, "select the GPU")?;
        if earlier != context {
            // SAFETY: the context is never released.
            let status = unsafe { driver::cuCtxSetCurrent(context) };
            check(status, "select the GPU")?;
        }
        // To the runtime, no context means the first card, so that one can stay.
        let stays = earlier == context || (earlier == Handle::default() && ordinal == 0);
        Ok(Self {
            earlier: (!stays).then_some(earlier),
            thread: PhantomData,
        })
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        if let Some(earlier) = self.earlier {
            // SAFETY: it was this thread's context a moment ago, or is none.
            unsafe { driver::cuCtxSetCurrent(earlier) };
        }
    }
}
