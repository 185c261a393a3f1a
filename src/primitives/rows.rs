//! Row programs: the input of every algorithm. `kernels/common/common.cuh` describes their C++ side.

use super::tuning::tuned;
use crate::device::Words;

/// The code of a row program.
#[derive(Clone, Debug)]
pub(crate) struct RowCode {
    /// CUDA source, includes and all, that defines `Rows` and whatever else the algorithm names.
    pub source: String,
    /// About how many bytes of registers one row takes.
    pub row_bytes: usize,
}

impl RowCode {
    /// A thread loads one row at a time if it has so many bytes.
    pub const BYTES_IN_FLIGHT: usize = tuned("BYTES_IN_FLIGHT");
    /// How many rows a thread should load at a time: a power of two.
    pub(super) fn rows_in_flight(&self) -> usize {
        const MOST: usize = tuned("ROWS_IN_FLIGHT");
        1 << (Self::BYTES_IN_FLIGHT / self.row_bytes.max(1))
            .clamp(1, MOST)
            .ilog2()
    }
}

/// The input of one run of a row program.
#[derive(Clone, Debug)]
pub(crate) struct Rows {
    arguments: Words,
    count: usize,
}

impl Rows {
    /// # Safety
    /// `arguments` must be the `Rows` struct of the code that these rows are used with, and valid
    /// for `count` rows on the stream that they are used on, until that work has been queued.
    pub unsafe fn new(arguments: Vec<u64>, count: usize) -> Self {
        Self {
            arguments: Words(arguments),
            count,
        }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub(super) fn arguments(&self) -> &Words {
        &self.arguments
    }
}
