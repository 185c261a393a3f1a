//! Copies between host and device, through a pool of page-locked pages.
//!
//! A page goes back to the pool as soon as its copy is queued, with an event that says when it may
//! be written again. So a thread gathers into one page while its last is on the link, and no
//! thread waits for a page while it holds one.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::{ptr, slice};

use bytemuck::Pod;
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::activity::Counter;
use super::driver::call;
use super::error::{Error, Result, check};
use super::event::Event;
use super::locked::Pages;
use super::memory::{Buffer, GRAIN};
use super::stream::Stream;
use crate::copies::{COPIED, Piece, spread};

/// The bytes of a page, and the most pages, of each pool. On an H100 with PCIe 5, pages of 1 to
/// 4 MiB fill the link, and 32 let 16 threads gather while as many copies are queued.
const POOLS: [(usize, usize); 4] = [
    (2 << 20, 32),
    (512 << 10, 16),
    (128 << 10, 8),
    (32 << 10, 2),
];
const COPY_ALIGNMENT: usize = 256;

/// One of the sizes of pool. Freeing a page would wait for the whole device, so none shrinks, and
/// work that may use little host memory takes a smaller pool.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Staging(usize);

impl Staging {
    pub const LARGEST: Self = Self(0);
    pub const SMALLEST: Self = Self(POOLS.len() - 1);

    /// The largest first.
    pub fn all() -> impl Iterator<Item = Self> {
        (0..POOLS.len()).map(Self)
    }

    pub fn bytes(self) -> usize {
        POOLS[self.0].0 * POOLS[self.0].1
    }
}

pub(super) struct StagingPools([StagingPool; POOLS.len()]);

impl Default for StagingPools {
    fn default() -> Self {
        Self(POOLS.map(|(page_bytes, most_pages)| StagingPool {
            page_bytes,
            most_pages,
            state: Mutex::default(),
            returned: Condvar::new(),
        }))
    }
}

impl StagingPools {
    pub fn of(&self, size: Staging) -> &StagingPool {
        &self.0[size.0]
    }

    pub fn bytes(&self) -> usize {
        let bytes = |pool: &StagingPool| pool.state.lock().pages * pool.page_bytes;
        self.0.iter().map(bytes).sum()
    }
}

pub(super) struct StagingPool {
    page_bytes: usize,
    most_pages: usize,
    state: Mutex<PoolState>,
    returned: Condvar,
}

#[derive(Default)]
struct PoolState {
    /// Oldest copy first.
    idle: VecDeque<Page>,
    pages: usize,
}

struct Page {
    memory: *mut u8,
    copied: Event,
}

// SAFETY: one loan at a time uses the memory, which belongs to no thread.
unsafe impl Send for Page {}

impl Page {
    fn new(bytes: usize) -> Result<Self> {
        let copied = Event::new(false)?;
        let mut memory = ptr::null_mut();
        // SAFETY: the call writes one pointer, to as many bytes as are then zeroed.
        unsafe {
            check(
                call!(cuMemHostAlloc(&mut memory, bytes, 0)),
                "page-lock host memory",
            )?;
            memory.cast::<u8>().write_bytes(0, bytes);
        }
        Ok(Self {
            memory: memory.cast(),
            copied,
        })
    }
}

impl StagingPool {
    /// A page whose copy is over, else a new one, else the one that will be free first. It says whether it is free.
    fn take(&self) -> Result<(Page, bool)> {
        let (mut state, mut most_pages) = (self.state.lock(), self.most_pages);
        loop {
            let free = state
                .idle
                .iter()
                .take(2)
                .position(|page| page.copied.is_over());
            if free.is_none() && state.pages < most_pages {
                state.pages += 1;
                let error = match MutexGuard::unlocked(&mut state, || Page::new(self.page_bytes)) {
                    Ok(page) => return Ok((page, true)),
                    Err(error) => error,
                };
                state.pages -= 1;
                self.returned.notify_all();
                if state.pages == 0 {
                    return Err(error);
                }
                most_pages = 1;
            }
            match state.idle.remove(free.unwrap_or(0)) {
                Some(page) => return Ok((page, free.is_some())),
                None => self.returned.wait(&mut state),
            }
        }
    }
}

/// A page that no copy is using, on loan to one stream.
struct Loan<'a> {
    stream: &'a Stream,
    page: Option<Page>,
    memory: *mut u8,
}

impl<'a> Loan<'a> {
    fn new(stream: &'a Stream) -> Result<Self> {
        let _current = stream.device().bind()?;
        let (page, is_free) = stream.staging().take()?;
        let copied = if is_free { Ok(()) } else { page.copied.wait() };
        let loan = Self {
            stream,
            memory: page.memory,
            page: Some(page),
        };
        copied.map(|()| loan)
    }

    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the page is initialised and never freed, and this loan alone uses it.
        unsafe { slice::from_raw_parts_mut(self.memory, self.stream.staging().page_bytes) }
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        let Some(page) = self.page.take() else { return };
        // The next borrower must wait for whatever was queued with this page.
        let queue = self.stream.bind();
        if queue.and_then(|queue| page.copied.record(&queue)).is_err() {
            let _ = self.stream.synchronize();
        }
        let pool = self.stream.staging();
        pool.state.lock().idle.push_back(page);
        pool.returned.notify_one();
    }
}

/// Fills a buffer from the host, front to back, gathering small pieces into large copies.
pub(crate) struct Uploader<'a> {
    stream: &'a Stream,
    target: Buffer,
    sent: usize,
    loan: Option<Loan<'a>>,
    staged: usize,
    /// Whether its bytes count as data that crossed the link.
    is_data: bool,
}

impl<'a> Uploader<'a> {
    /// Allocates a buffer of `bytes` bytes to fill.
    pub fn new(stream: &'a Stream, bytes: usize) -> Result<Self> {
        Ok(Self {
            stream,
            target: stream.allocate(bytes.next_multiple_of(GRAIN))?,
            sent: 0,
            loan: None,
            staged: 0,
            is_data: true,
        })
    }

    /// The device address that the next byte will have.
    pub fn next_address(&self) -> u64 {
        self.target.address() + (self.sent + self.staged) as u64
    }

    /// Appends `bytes`.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.write_with(bytes.len(), |first, out: &mut [u8]| {
            out.copy_from_slice(&bytes[first..first + out.len()]);
        })
    }

    /// Appends sources of these `sizes`, on several cores if they are large. `read` fills a target from a source and an
    /// offset in that, and must not copy to or from the device.
    pub fn write_all<E: From<Error> + Send>(
        &mut self,
        sizes: impl IntoIterator<Item = usize>,
        read: impl Fn(usize, usize, &mut [u8]) -> Result<(), E> + Sync,
    ) -> Result<(), E> {
        self.flush()?;
        let pieces = Piece::all(sizes, self.stream.staging().page_bytes);
        let bytes = Piece::end(&pieces);
        let (stream, target, sent) = (self.stream, &self.target, self.sent);
        spread(pieces, |piece| {
            let mut loan = Loan::new(stream)?;
            piece.fill(loan.bytes(), &read)?;
            let (to, bytes) = ((target, sent + piece.place.start), piece.place.len());
            // SAFETY: the page is not lent again before the copy is over.
            Ok::<_, E>(unsafe { stream.send(loan.memory, to, bytes) }?)
        })?;
        COPIED.fetch_add(bytes as u64, Relaxed);
        self.count(bytes);
        Ok(())
    }

    /// Appends these `bytes` of `source`, which are not staged.
    pub fn write_locked(&mut self, source: &Arc<Pages>, bytes: Range<usize>) -> Result<()> {
        assert!(source.is_locked());
        self.flush()?;
        self.stream.queue().hold(source);
        self.stream.add(Counter::BytesUnstaged, bytes.len() as u64);
        // SAFETY: the queue holds the memory until the copy is over.
        unsafe { self.send(source[bytes.clone()].as_ptr(), bytes.len()) }
    }

    /// Appends `count` values. `fill` gets them in pieces, each with the index of its first value.
    /// All that was written before must be a whole number of such values, and `fill` must not copy
    /// to or from the device.
    pub fn write_with<T: Pod>(
        &mut self,
        count: usize,
        mut fill: impl FnMut(usize, &mut [T]),
    ) -> Result<()> {
        let (mut first, page_bytes) = (0, self.stream.staging().page_bytes);
        while first < count {
            if page_bytes - self.staged < size_of::<T>() {
                self.flush()?;
            }
            let loan = match &mut self.loan {
                Some(loan) => loan,
                none => none.insert(Loan::new(self.stream)?),
            };
            let piece = (count - first).min((page_bytes - self.staged) / size_of::<T>());
            let end = self.staged + piece * size_of::<T>();
            fill(
                first,
                bytemuck::cast_slice_mut(&mut loan.bytes()[self.staged..end]),
            );
            self.staged = end;
            first += piece;
        }
        Ok(())
    }

    /// Queues the last copy, and does not wait for it. Zeros fill the last vector.
    pub fn finish(mut self) -> Result<Buffer> {
        let bytes = self.sent + self.staged;
        self.write(&[0; GRAIN][..bytes.next_multiple_of(GRAIN) - bytes])?;
        self.flush()?;
        Ok(self.target)
    }

    fn flush(&mut self) -> Result<()> {
        let Some(loan) = self.loan.take() else {
            return Ok(());
        };
        let bytes = std::mem::take(&mut self.staged);
        COPIED.fetch_add(bytes as u64, Relaxed);
        // SAFETY: the page is not lent again before the copy is over.
        unsafe { self.send(loan.memory, bytes) }
    }

    /// # Safety
    /// As for [`Stream::send`].
    unsafe fn send(&mut self, source: *const u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the source.
        unsafe { self.stream.send(source, (&self.target, self.sent), bytes)? };
        self.count(bytes);
        Ok(())
    }

    fn count(&mut self, bytes: usize) {
        if self.is_data {
            self.stream.add(Counter::BytesToDevice, bytes as u64);
        }
        self.sent += bytes;
    }
}

impl Stream {
    /// Queues a copy to an offset in a new buffer of this stream's.
    ///
    /// # Safety
    /// So many `bytes` at `source` must be page-locked, and stay as they are until the copy is over.
    unsafe fn send(
        &self,
        source: *const u8,
        (target, offset): (&Buffer, usize),
        bytes: usize,
    ) -> Result<()> {
        target.check_range(offset, bytes)?;
        let target = target.address() + offset as u64;
        self.timed(Counter::CopyTime, |raw| {
            // SAFETY: the range lies in the buffer, and the caller vouches for the source.
            let status = unsafe { call!(cuMemcpyHtoDAsync_v2(target, source.cast(), bytes, raw)) };
            check(status, "copy to the GPU")
        })
    }

    /// Gives this stream's pool a page ahead of its use, unless it has all that it may.
    pub(super) fn add_page(&self) -> Result<()> {
        let (pool, _current) = (self.staging(), self.bind()?);
        let mut state = pool.state.lock();
        if state.pages < pool.most_pages {
            state.idle.push_back(Page::new(pool.page_bytes)?);
            state.pages += 1;
            pool.returned.notify_one();
        }
        Ok(())
    }

    /// Queues a copy of `values` to a new buffer.
    pub(crate) fn upload<T: Pod>(&self, values: &[T]) -> Result<Buffer> {
        let mut uploader = Uploader::new(self, size_of_val(values))?;
        uploader.write(bytemuck::cast_slice(values))?;
        uploader.finish()
    }

    /// The same, for what a launch reads as it does its arguments.
    pub(crate) fn upload_code(&self, words: &[u64]) -> Result<Buffer> {
        let mut uploader = Uploader::new(self, size_of_val(words))?;
        uploader.is_data = false;
        uploader.write(bytemuck::cast_slice(words))?;
        uploader.finish()
    }

    /// Waits for the work queued so far, and reads `count` values from byte `offset` of `source`.
    pub(crate) fn download<T: Pod>(
        &self,
        source: &Buffer,
        offset: usize,
        count: usize,
    ) -> Result<Vec<T>> {
        let range = offset..offset.saturating_add(count.saturating_mul(size_of::<T>()));
        source.check_range(range.start, range.len())?;
        let (mut values, mut filled) = (vec![T::zeroed(); count], 0);
        self.download_all(&[(source, range)], |_, bytes| {
            bytemuck::cast_slice_mut(&mut values)[filled..][..bytes.len()].copy_from_slice(bytes);
            filled += bytes.len();
        })?;
        Ok(values)
    }

    /// Reads ranges of bytes, with one wait for each page of them. `sink` gets each range's index
    /// and its bytes, in order and in pieces, and must not copy to or from the device.
    pub(crate) fn download_all(
        &self,
        ranges: &[(&Buffer, Range<usize>)],
        mut sink: impl FnMut(usize, &[u8]),
    ) -> Result<()> {
        let page_bytes = self.staging().page_bytes;
        // Each page's copies: the index of a range, an address in it, and a place in the page.
        let (mut pages, mut staged) = (Vec::<Vec<_>>::new(), page_bytes);
        for (index, (source, range)) in ranges.iter().enumerate() {
            source.check_range(range.start, range.len())?;
            let (address, mut next) = (source.read_on(self)?, range.start);
            while next < range.end {
                if staged == page_bytes {
                    pages.push(Vec::new());
                    staged = 0;
                }
                let (bytes, last) = ((range.end - next).min(page_bytes - staged), pages.len() - 1);
                pages[last].push((index, address + next as u64, staged..staged + bytes));
                (next, staged) = (
                    next + bytes,
                    (staged + bytes).next_multiple_of(COPY_ALIGNMENT),
                );
            }
        }
        for copies in pages {
            let mut loan = Loan::new(self)?;
            self.timed(Counter::CopyTime, |raw| {
                copies.iter().try_for_each(|(_, from, place)| {
                    // SAFETY: the range lies in its buffer and the place in the page, which is not
                    // read, or lent again, before the copy is over.
                    let status = unsafe {
                        let to = loan.memory.add(place.start);
                        call!(cuMemcpyDtoHAsync_v2(to.cast(), *from, place.len(), raw))
                    };
                    check(status, "copy from the GPU")
                })
            })?;
            self.synchronize()?;
            for (index, _, place) in copies {
                self.add(Counter::BytesToHost, place.len() as u64);
                sink(index, &loan.bytes()[place]);
            }
        }
        Ok(())
    }

    /// Waits for the work queued so far, and reads the value at the start of `source`.
    pub(crate) fn read<T: Pod>(&self, source: &Buffer) -> Result<T> {
        Ok(self.download(source, 0, 1)?[0])
    }
}
