//! Device and page-locked memory: poisoned when new and when freed, between guard bytes.

use std::alloc::{self, Layout};
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use crate::status::{Error, Result, fatal, refuse};

pub const POISON: u8 = 0xa5;
/// Also the alignment of an allocation.
const GUARD_BYTES: usize = 256;
/// How much freed memory is kept, and watched for late writes.
const QUARANTINE_BYTES: usize = 16 << 20;

/// Whether no one has written to the `length` bytes at `address`.
///
/// # Safety
/// The bytes must be readable.
pub unsafe fn is_poison(address: usize, length: usize) -> bool {
    // SAFETY: the caller vouches for the range.
    let bytes = unsafe { std::slice::from_raw_parts(address as *const u8, length) };
    bytes.iter().fold(0, |all, byte| all | (byte ^ POISON)) == 0
}

pub struct Allocation {
    address: usize,
    size: usize,
    layout: Layout,
    freed: AtomicBool,
}

impl Allocation {
    fn new(size: usize) -> Option<Self> {
        let layout =
            Layout::from_size_align(size.checked_add(2 * GUARD_BYTES)?, GUARD_BYTES).ok()?;
        // SAFETY: the layout is not empty, and only its own bytes are written.
        let start = unsafe {
            let start = std::ptr::NonNull::new(alloc::alloc(layout))?;
            start.write_bytes(POISON, layout.size());
            start
        };
        Some(Self {
            address: start.as_ptr() as usize + GUARD_BYTES,
            size,
            layout,
            freed: AtomicBool::new(false),
        })
    }

    /// Takes the memory out of use, once its stream has come to the call that freed it.
    pub fn retire(self: Arc<Self>) {
        static QUARANTINE: Mutex<(VecDeque<Arc<Allocation>>, usize)> =
            Mutex::new((VecDeque::new(), 0));
        self.expect_poison(self.address - GUARD_BYTES, GUARD_BYTES, "before its start");
        self.expect_poison(self.address + self.size, GUARD_BYTES, "past its end");
        self.freed.store(true, Ordering::SeqCst);
        if self.size > QUARANTINE_BYTES {
            return;
        }
        // SAFETY: these are the allocation's own bytes.
        unsafe { (self.address as *mut u8).write_bytes(POISON, self.size) };
        let (kept, bytes) = &mut *QUARANTINE.lock();
        *bytes += self.layout.size();
        kept.push_back(self);
        while let Some(oldest) = kept.pop_front_if(|_| *bytes > QUARANTINE_BYTES) {
            *bytes -= oldest.layout.size();
            oldest.expect_poison(oldest.address, oldest.size, "after it was freed");
        }
    }

    fn expect_poison(&self, address: usize, length: usize, place: &str) {
        // SAFETY: callers pass the allocation's own bytes or its guards.
        if !unsafe { is_poison(address, length) } {
            fatal(format_args!(
                "a buffer of {} bytes was written {place}",
                self.size
            ));
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: `new` allocated this address with this layout.
        unsafe { alloc::dealloc((self.address - GUARD_BYTES) as *mut u8, self.layout) };
    }
}

/// The start of a range that was found to lie in one allocation.
pub struct Place(usize, Arc<Allocation>);

impl Place {
    /// The address, for work that runs now.
    pub fn pointer(&self) -> *mut u8 {
        if self.1.freed.load(Ordering::SeqCst) {
            fatal(format_args!(
                "a buffer of {} bytes was freed before a copy or fill that uses it had run",
                self.1.size
            ));
        }
        self.0 as *mut u8
    }
}

/// The allocations that no call has freed yet, by address, and their total size.
pub struct Heap {
    capacity: usize,
    live: Mutex<(BTreeMap<usize, Arc<Allocation>>, usize)>,
}

impl Heap {
    pub const fn new(capacity: usize) -> Self {
        Self {
            capacity,
            live: Mutex::new((BTreeMap::new(), 0)),
        }
    }

    pub fn available(&self) -> usize {
        self.capacity - self.live.lock().1
    }

    pub fn allocate(&self, size: usize) -> Result<usize> {
        let (allocations, used) = &mut *self.live.lock();
        if size > self.capacity - *used {
            return Err(Error::OutOfMemory);
        }
        let allocation = Allocation::new(size).ok_or(Error::OutOfMemory)?;
        let address = allocation.address;
        allocations.insert(address, Arc::new(allocation));
        *used += size;
        Ok(address)
    }

    pub fn remove(&self, address: usize) -> Result<Arc<Allocation>> {
        let (allocations, used) = &mut *self.live.lock();
        let Some(allocation) = allocations.remove(&address) else {
            return refuse(Error::InvalidValue, "the address to free is not allocated");
        };
        *used -= allocation.size;
        Ok(allocation)
    }

    pub fn contains(&self, address: usize) -> bool {
        self.holder(address).is_some()
    }

    pub fn place(&self, address: usize, length: usize) -> Result<Place> {
        match self.holder(address) {
            Some(holder) if length <= holder.address + holder.size - address => {
                Ok(Place(address, holder))
            }
            _ => refuse(
                Error::InvalidValue,
                format_args!("the {length} bytes at {address:#x} are not within an allocation"),
            ),
        }
    }

    fn holder(&self, address: usize) -> Option<Arc<Allocation>> {
        let live = self.live.lock();
        let (start, allocation) = live.0.range(..=address).next_back()?;
        (address - start <= allocation.size).then(|| Arc::clone(allocation))
    }
}
