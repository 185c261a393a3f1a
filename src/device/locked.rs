//! Page-locked host memory that outlasts a copy. The link reads it where it lies.

use std::sync::mpsc::{self, Sender};
use std::sync::{LazyLock, OnceLock};
use std::{fmt, ops, thread};

use super::context::Device;
use super::driver::{call, sys};
use super::error::{Result, check};
use super::exit::delaying;

const PAGE_BYTES: usize = 4096;

/// Bytes on pages of their own. Locking them once they are written is five times as fast as the driver's own allocation.
pub(crate) struct Pages {
    memory: Vec<u8>,
    range: ops::Range<usize>,
    /// The card that has locked them for all cards, unless the host refused.
    device: OnceLock<Option<Device>>,
}

/// Unlocking waits for the whole device, so a thread of its own does it.
static UNLOCKING: LazyLock<Sender<(Device, Vec<u8>, usize)>> = LazyLock::new(|| {
    let (sender, all) = mpsc::channel();
    let unlock = |(device, mut memory, start): (Device, Vec<u8>, usize)| {
        let outcome = delaying(|| {
            let _current = device.bind()?;
            // SAFETY: the memory's owner is gone, and with it every copy that held it.
            let status = unsafe { call!(cuMemHostUnregister(memory[start..].as_mut_ptr().cast())) };
            check(status, "unlock host memory")
        });
        // The driver would take whatever came to lie there for locked.
        if outcome.is_err() && super::lost().is_none() {
            memory.leak();
        }
    };
    let thread = thread::Builder::new().name("cuda-unlock".into());
    let _ = thread.spawn(move || all.iter().for_each(unlock));
    sender
});

impl Pages {
    /// The bytes that `append` adds to a vector. They must be just so many.
    pub fn new<E>(
        bytes: usize,
        append: impl FnOnce(&mut Vec<u8>) -> Result<(), E>,
    ) -> Result<Self, E> {
        let mut memory = Vec::<u8>::with_capacity(bytes + 2 * PAGE_BYTES);
        let start = memory.as_ptr().addr().wrapping_neg() % PAGE_BYTES;
        memory.resize(start, 0);
        append(&mut memory)?;
        assert_eq!(memory.len(), start + bytes);
        memory.resize(start + bytes.next_multiple_of(PAGE_BYTES), 0);
        Ok(Self {
            memory,
            range: start..start + bytes,
            device: OnceLock::new(),
        })
    }

    /// Says whether they are locked. It tries only once.
    pub fn lock(&self, device: Device) -> bool {
        let lock = || {
            let (_current, bytes) = (device.bind()?, self.len().next_multiple_of(PAGE_BYTES));
            let first = self.as_ptr().cast_mut().cast();
            // SAFETY: these are whole pages of the vector, which is freed only once they are unlocked.
            let status = unsafe {
                call!(cuMemHostRegister_v2(
                    first,
                    bytes,
                    sys::CU_MEMHOSTREGISTER_PORTABLE
                ))
            };
            check(status, "page-lock host memory").map(|()| device)
        };
        self.device.get_or_init(|| lock().ok()).is_some()
    }

    pub fn is_locked(&self) -> bool {
        self.device.get().is_some_and(Option::is_some)
    }
}

impl ops::DerefMut for Pages {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.memory[self.range.clone()]
    }
}

impl ops::Deref for Pages {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.memory[self.range.clone()]
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if let Some(device) = self.device.take().flatten()
            && let Err(unsent) =
                UNLOCKING.send((device, std::mem::take(&mut self.memory), self.range.start))
        {
            std::mem::forget(unsent);
        }
    }
}

impl fmt::Debug for Pages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pages({} bytes)", self.len())
    }
}
