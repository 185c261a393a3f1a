//! The single-pass scan, and what is built on it.

mod arrays;
mod by_key;
pub(super) mod interpret;
mod prefix;
mod range_fold;
mod store;

pub(crate) use by_key::reduce_by_key;
pub(crate) use prefix::{Scan, exclusive_sum, exclusive_sum_source};
pub(crate) use range_fold::RangeFold;
pub(crate) use store::{compact, compact_source, for_each, for_each_source};

pub(super) use arrays::{definitions, unzip};

use super::RowCode;
use super::tuning::tuned;
use crate::device::{Buffer, Result, Stream};

/// The threads of a block that runs a row program.
pub(crate) const ROW_THREADS: usize = tuned("ROW_THREADS");
const HELD_BYTES: usize = tuned("HELD_BYTES");

/// How many rows a thread takes at a time, if it holds `bytes` of results for each.
pub(super) fn rows_held(code: &RowCode, bytes: usize) -> usize {
    (HELD_BYTES / bytes.max(1)).clamp(1, code.rows_in_flight())
}

/// The source of the kernel in `header`, over the rows of `code`.
pub(super) fn row_kernel(code: &RowCode, rows_per_thread: usize, header: &str) -> String {
    format!(
        "{}\nconstexpr int ROWS_PER_THREAD = {rows_per_thread};\n#include \"{header}\"\n",
        code.source()
    )
}

/// Room for `count` items of `bytes` each. A size that overflows is refused like any too large.
pub(super) fn allocate_items(stream: &Stream, count: usize, bytes: usize) -> Result<Buffer> {
    stream.allocate(count.saturating_mul(bytes))
}

/// The greatest odd number of items, up to `most`, that each thread can have in a tile.
pub(super) fn odd_share(tile_bytes: usize, threads: usize, bytes: usize, most: usize) -> usize {
    ((tile_bytes / (threads * bytes)).clamp(1, most) - 1) | 1
}

/// The cleared states of `kernels/scan/look_back.cuh`, and a word for the kernel's total.
struct Tiles {
    buffer: Buffer,
}

impl Tiles {
    const FIRST: usize = 128;

    /// The bytes of `tiles` states, for values of `value_bytes`.
    fn bytes(tiles: usize, value_bytes: usize) -> usize {
        (tiles * (16 + 2 * value_bytes)).next_multiple_of(Self::FIRST)
    }

    fn new(stream: &Stream, bytes: usize) -> Result<Self> {
        let buffer = stream.zeroed(Self::FIRST + bytes)?;
        Ok(Self { buffer })
    }

    fn states(&self) -> u64 {
        self.buffer.address() + Self::FIRST as u64
    }

    fn total(&self) -> u64 {
        self.buffer.address()
    }

    /// Waits for the kernel.
    fn read_total(&self, stream: &Stream) -> Result<usize> {
        Ok(stream.read::<u64>(&self.buffer)? as usize)
    }
}

#[cfg(test)]
mod tests;
