//! Page-locked host memory that outlasts a copy. The link reads it where it lies.

use std::sync::LazyLock;
use std::sync::mpsc::{self, Sender};
use std::{fmt, ops, ptr, slice, thread};

use super::context::Device;
use super::driver::{Handle, call};
use super::error::{Result, check};
use super::exit::delaying;
use super::stream::Stream;

pub(crate) struct Locked {
    device: Device,
    memory: Handle<u8>,
    bytes: usize,
}

/// A free waits for the whole device, so a thread of its own makes them all.
static FREES: LazyLock<Sender<(Device, Handle<u8>)>> = LazyLock::new(|| {
    let (sender, frees) = mpsc::channel::<(Device, Handle<u8>)>();
    let free = |(device, memory): (Device, Handle<u8>)| {
        let _current = device.bind()?;
        // SAFETY: the memory's owner is gone, and with it every copy that held it.
        let status = unsafe { call!(cuMemFreeHost(memory.0.cast())) };
        check(status, "free host memory")
    };
    let work = move || frees.iter().for_each(|it| _ = delaying(|| free(it)));
    let _ = thread::Builder::new().name("cuda-free".into()).spawn(work);
    sender
});

impl Locked {
    /// So many `bytes`, all 0.
    pub fn new(stream: &Stream, bytes: usize) -> Result<Self> {
        let (_current, mut memory) = (stream.bind()?, ptr::null_mut());
        // SAFETY: the call writes one pointer, to as many bytes as are then zeroed.
        unsafe {
            let status = call!(cuMemHostAlloc(&mut memory, bytes.max(1), 0));
            check(status, "page-lock host memory")?;
            memory.cast::<u8>().write_bytes(0, bytes);
        }
        Ok(Self {
            device: stream.device(),
            memory: Handle(memory.cast()),
            bytes,
        })
    }
}

impl ops::Deref for Locked {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are initialised, and the device only reads them.
        unsafe { slice::from_raw_parts(self.memory.0, self.bytes) }
    }
}

impl ops::DerefMut for Locked {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above. A copy shares the ownership, so none is running.
        unsafe { slice::from_raw_parts_mut(self.memory.0, self.bytes) }
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        let _ = FREES.send((self.device, self.memory));
    }
}

impl fmt::Debug for Locked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Locked({} bytes)", self.bytes)
    }
}
