//! The choice of back end for an algorithm over entries, and the entries that the interpreter
//! writes for its fixed kernels.

use std::sync::Arc;

use super::description::Description;
use super::scan::{allocate_items, interpret::write_entries};
use super::{RowCode, Rows};
use crate::device::{Buffer, Module, Result, Stream};

/// A chunk this small fits in the slack that every promise of memory has.
const LEAST_BYTES: usize = 64 << 10;
/// What a chunk leaves of that slack, for small buffers.
const SPARED_BYTES: usize = 128 << 10;
/// Each chunk costs a few launches and waits, and new memory costs time too. So an input has about
/// so many chunks, of a size within these bounds.
const CHUNKS: usize = 8;
const USUAL_BYTES: [usize; 2] = [64 << 20, 512 << 20];
/// A chunk takes at most one part in so many of the device's room.
const ROOM_SHARE: usize = 32;
/// Chunks have a multiple of so many rows if they can, which keeps their words aligned.
const ROW_GRAIN: usize = 128;

/// The modules of `sources`, which are generated from `code`, or `None` if the fixed kernels are
/// to do its `rows` rows. What those cannot do waits for its compile.
pub(super) fn specialised(
    stream: &Stream,
    (code, description): (&RowCode, &Description),
    sources: &[&str],
    rows: usize,
) -> Result<Option<Vec<Arc<Module>>>> {
    if code.is_interpretable() && description.is_whole() {
        return stream.specialised(sources, rows);
    }
    let modules = sources.iter().map(|source| stream.module(source));
    modules.collect::<Result<_>>().map(Some)
}

/// Interprets `code`, and gives the entry of each row that passes, one after the other, and their
/// number. There is room for all rows.
pub(super) fn all_entries(
    stream: &Stream,
    (code, rows): (&RowCode, &Rows),
    words: usize,
) -> Result<(Buffer, usize)> {
    let (all, entries) = (
        0..rows.count(),
        allocate_items(stream, rows.count(), 8 * words)?,
    );
    // SAFETY: there is room for an entry of each row.
    let count = unsafe { write_entries(stream, code, rows, all, entries.address(), [words, 1])? };
    Ok((entries, count))
}

/// The entries of an input, interpreted a stretch of rows at a time.
pub(super) struct Chunks<'a> {
    stream: &'a Stream,
    code: &'a RowCode,
    rows: &'a Rows,
    entry_bytes: usize,
    done: usize,
}

/// Entries that lie word by word. They have fewer than 2³² words in all.
pub(super) struct Chunk {
    buffer: Buffer,
    stride: usize,
    /// Not 0.
    pub count: usize,
}

impl Chunk {
    /// The `Strided` of the kernels.
    pub fn view(&self) -> [u64; 2] {
        [self.buffer.address(), self.stride as u64]
    }
}

impl<'a> Chunks<'a> {
    pub fn new(stream: &'a Stream, (code, rows): (&'a RowCode, &'a Rows), words: usize) -> Self {
        Self {
            stream,
            code,
            rows,
            entry_bytes: 8 * words.max(1),
            done: 0,
        }
    }

    /// The rows that no chunk has had yet.
    pub fn rows_left(&self) -> usize {
        self.rows.count() - self.done
    }

    /// The next entries, until the rows end. Work on so many rows `needs` at most so many bytes:
    /// if that is sure to be there for all rows, it still is while the chunk lives.
    pub fn next(&mut self, needs: impl Fn(usize) -> usize) -> Result<Option<Chunk>> {
        while self.rows_left() > 0 {
            let stride = self.affordable_rows(&needs);
            let buffer = self.stream.allocate(stride * self.entry_bytes)?;
            let range = self.done..self.rows.count().min(self.done + stride);
            self.done = range.end;
            let (target, strides) = (buffer.address(), [1, stride]);
            // SAFETY: each word has room for `stride` rows.
            let count = unsafe {
                write_entries(self.stream, self.code, self.rows, range, target, strides)?
            };
            if count > 0 {
                return Ok(Some(Chunk {
                    buffer,
                    stride,
                    count,
                }));
            }
        }
        Ok(None)
    }

    fn affordable_rows(&self, needs: impl Fn(usize) -> usize) -> usize {
        let (account, left) = (self.stream.account(), self.rows_left());
        let available = account.available();
        let most_spared = match needs(left) <= available {
            true => available,
            false => available / 4 * 3,
        };
        let all = self.rows.count().saturating_mul(self.entry_bytes);
        let mut bytes = (all / CHUNKS)
            .clamp(USUAL_BYTES[0], USUAL_BYTES[1])
            .min(account.room() / ROOM_SHARE)
            .min(left.next_multiple_of(ROW_GRAIN) * self.entry_bytes);
        let fits = |bytes: usize| {
            let needed = needs(left.min(bytes / self.entry_bytes));
            let total = bytes + needed.min(most_spared) + SPARED_BYTES;
            total <= available || account.secure(total)
        };
        while bytes > LEAST_BYTES && !fits(bytes) {
            bytes = LEAST_BYTES.max(bytes / 2);
        }
        match bytes / self.entry_bytes {
            rows @ ..ROW_GRAIN => rows.max(1),
            rows => rows - rows % ROW_GRAIN,
        }
    }
}
