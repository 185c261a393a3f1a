//! Makes a card the calling thread's, as nearly every driver call requires.
//!
//! The thread may be the user's, where the CUDA runtime, and so PyTorch, takes its device from the
//! current context. So it gets its own back.

use super::driver::{Handle, call, sys};
use super::error::{Result, check};

/// While it lives, driver calls on this thread go to its card.
#[must_use]
pub(super) struct Current {
    earlier: Option<sys::CUcontext>,
}

impl Current {
    /// `context` is the primary context of the card `ordinal`, and is never released.
    pub fn new(Handle(context): Handle<sys::CUctx_st>, ordinal: usize) -> Result<Self> {
        let mut earlier = std::ptr::null_mut();
        // SAFETY: the call writes one handle.
        let status = unsafe { call!(cuCtxGetCurrent(&mut earlier)) };
        check(status, "select the GPU")?;
        if earlier != context {
            // SAFETY: the context is never released.
            let status = unsafe { call!(cuCtxSetCurrent(context)) };
            check(status, "select the GPU")?;
        }
        // To the runtime, no context means the first card, so that one can stay.
        let stays = earlier == context || (earlier.is_null() && ordinal == 0);
        Ok(Self {
            earlier: (!stays).then_some(earlier),
        })
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        if let Some(earlier) = self.earlier {
            // SAFETY: it was this thread's context a moment ago, or is none.
            unsafe { call!(cuCtxSetCurrent(earlier)) };
        }
    }
}
