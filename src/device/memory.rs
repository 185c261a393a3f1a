//! Device memory: stream-ordered, and counted against a budget.

use std::fmt;
use std::ptr;
use std::sync::Arc;

use parking_lot::Mutex;

use super::budget::Budget;
use super::driver::call;
use super::error::{Error, Result, check};
use super::stream::{Home, Queue, Stream};

/// Allocations are whole multiples of this, so a kernel may load the last bytes as a full vector.
pub(crate) const GRAIN: usize = 16;

/// Untyped device memory. It is freed after the last work that was given its address.
pub(crate) struct Buffer {
    address: u64,
    bytes: usize,
    /// The size of its block.
    capacity: usize,
    /// The stream that writes the buffer, and the others that have read it since.
    home: Arc<Home>,
    readers: Mutex<Vec<Arc<Home>>>,
    /// The session whose cache it counts in, if any.
    payer: Mutex<Option<Arc<Budget>>>,
}

fn padded(bytes: usize) -> usize {
    bytes.max(1).saturating_add(GRAIN - 1) / GRAIN * GRAIN
}

impl Stream {
    /// Allocates `bytes` of uninitialised memory.
    pub(crate) fn allocate(&self, bytes: usize) -> Result<Buffer> {
        let (device, size) = (self.device(), padded(bytes));
        if size > device.0.memory_bytes {
            let needed = format_args!("{size} more bytes are needed");
            return Err(self.account().refusal(needed));
        }
        // The driver refuses if another program has taken memory since it was last measured, or the pool has gaps.
        // A refusal can itself leave the pool larger, so only an eviction earns a third try.
        for tries in 1.. {
            if let Some(buffer) = self.try_allocate(bytes)? {
                return Ok(buffer);
            }
            device.measure_memory()?;
            let may_succeed = tries == 1 || device.evict(None);
            device.release(0)?;
            if !may_succeed {
                break;
            }
        }
        let needed = format_args!("the driver refused {size} more bytes");
        Err(self.account().refusal(needed))
    }

    /// There is none if the budget has room, and the driver has not.
    fn try_allocate(&self, bytes: usize) -> Result<Option<Buffer>> {
        let size = padded(bytes);
        self.account().take(size)?;
        self.note_allocation();
        let (capacity, spare) = self.device().0.spares.take(size, self.queue());
        match spare.map_or_else(|| self.allocate_from_pool(capacity), Ok) {
            Ok(address) => Ok(Some(Buffer {
                address,
                bytes,
                capacity,
                home: Arc::clone(self.home()),
                readers: Mutex::default(),
                payer: Mutex::default(),
            })),
            Err(error) => {
                self.account().give_back(size);
                match error {
                    Error::OutOfMemory(_) => Ok(None),
                    error => Err(error),
                }
            }
        }
    }

    fn allocate_from_pool(&self, size: usize) -> Result<u64> {
        let (queue, device) = (self.bind()?, self.device());
        device.limit_spares(self.account().unallocated())?;
        let mut address = 0;
        // SAFETY: both handles live for ever, and the call writes one address.
        let status = unsafe {
            call!(cuMemAllocFromPoolAsync(
                &mut address,
                size,
                device.0.pool.0,
                queue.raw.0
            ))
        };
        check(status, "allocate memory").map(|()| address)
    }

    /// Allocates `bytes` of zeros.
    pub(crate) fn zeroed(&self, bytes: usize) -> Result<Buffer> {
        let mut buffer = self.allocate(bytes)?;
        self.fill(&mut buffer, 0, bytes, 0)?;
        Ok(buffer)
    }

    /// Sets `bytes` bytes of `target`, from `offset` on, to `value`.
    pub(crate) fn fill(
        &self,
        target: &mut Buffer,
        offset: usize,
        bytes: usize,
        value: u8,
    ) -> Result<()> {
        target.check_range(offset, bytes)?;
        if bytes == 0 {
            return Ok(());
        }
        let address = target.write_on(self)? + offset as u64;
        // SAFETY: the range lies in the buffer, which is freed after this work.
        let status = unsafe { call!(cuMemsetD8Async(address, value, bytes, self.bind()?.raw.0)) };
        check(status, "clear memory")
    }

    /// Copies `bytes` bytes from an offset in one buffer to an offset in another.
    pub(crate) fn copy(
        &self,
        (source, from): (&Buffer, usize),
        (target, to): (&mut Buffer, usize),
        bytes: usize,
    ) -> Result<()> {
        source.check_range(from, bytes)?;
        target.check_range(to, bytes)?;
        if bytes == 0 {
            return Ok(());
        }
        let from = source.read_on(self)? + from as u64;
        let to = target.write_on(self)? + to as u64;
        // SAFETY: both ranges lie in their buffers, which are freed after this work.
        let status = unsafe { call!(cuMemcpyDtoDAsync_v2(to, from, bytes, self.bind()?.raw.0)) };
        check(status, "copy device memory")
    }
}

impl Buffer {
    pub fn len(&self) -> usize {
        self.bytes
    }

    /// The address, for work on the stream that allocated or last wrote the buffer, before any
    /// other stream has read it.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The address, for work on `stream` that only reads. That work follows the last write.
    pub fn read_on(&self, stream: &Stream) -> Result<u64> {
        if !Arc::ptr_eq(stream.home(), &self.home) {
            let mut readers = self.readers.lock();
            if !readers
                .iter()
                .any(|reader| Arc::ptr_eq(reader, stream.home()))
            {
                self.check_device(stream)?;
                follow(stream.queue(), &self.home)?;
                readers.retain(|reader| !reader.is_over());
                readers.push(Arc::clone(stream.home()));
            }
        }
        Ok(self.address)
    }

    /// The address, for work on `stream` that writes. That work follows every earlier use.
    pub fn write_on(&mut self, stream: &Stream) -> Result<u64> {
        self.check_device(stream)?;
        for user in self.readers.get_mut().iter().chain([&self.home]) {
            follow(stream.queue(), user)?;
        }
        if *stream.account() != self.home.account {
            stream.account().take(padded(self.bytes))?;
            self.home.account.give_back(padded(self.bytes));
        }
        self.readers.get_mut().clear();
        self.home = Arc::clone(stream.home());
        Ok(self.address)
    }

    /// Counts the buffer, whose turn has ended, in the cache of the session `payer` from now on.
    pub fn charge_to(&self, payer: &Arc<Budget>) {
        let mut own = self.payer.lock();
        let earlier = own.replace(Arc::clone(payer));
        self.home
            .account
            .charge(padded(self.bytes), earlier.as_deref(), Some(payer));
    }

    pub(super) fn check_range(&self, offset: usize, bytes: usize) -> Result<()> {
        if offset
            .checked_add(bytes)
            .is_some_and(|end| end <= self.bytes)
        {
            return Ok(());
        }
        Err(Error::InvalidInput(format!(
            "{bytes} bytes at offset {offset} lie outside a buffer of {}",
            self.bytes
        )))
    }

    fn check_device(&self, stream: &Stream) -> Result<()> {
        if ptr::eq(stream.device().0, self.home.account.device.0) {
            return Ok(());
        }
        Err(Error::InvalidInput(
            "the data and the stream are on different GPUs".into(),
        ))
    }

    fn free(&mut self) -> Result<()> {
        let users = self.readers.get_mut().iter().chain([&self.home]);
        let mut busy = users.filter(|user| !user.is_idle());
        let last = busy.next();
        let queue = last.unwrap_or(&self.home).queue;
        busy.try_for_each(|user| follow(queue, user))?;
        self.home
            .account
            .device
            .free((self.address, self.capacity), queue, last.is_none())
    }
}

/// Makes later work on `queue` follow all that the stream of `other` has queued.
fn follow(queue: &Queue, other: &Home) -> Result<()> {
    if ptr::eq(queue, other.queue) || other.is_idle() {
        return Ok(());
    }
    let _current = other.account.device.bind()?;
    queue.follow(other.queue)
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Err(error) = self.free() {
            log::debug!("{error}");
        }
        let (account, bytes) = (&self.home.account, padded(self.bytes));
        match self.payer.get_mut() {
            Some(payer) => account.charge(bytes, Some(payer), None),
            None => account.give_back(bytes),
        }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.bytes)
    }
}
