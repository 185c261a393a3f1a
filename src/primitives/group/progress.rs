//! How far the aggregation of one input has come. `kernels/group/progress.cuh` is the device's side.

use bytemuck::{Pod, Zeroable};

use super::code::Shape;
use crate::device::{Buffer, Result, Stream, Words};

/// What a launch tells the host.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Report {
    pub added: usize,
    steps_left: usize,
    pub refused: usize,
    pub crowded: usize,
}

pub(super) struct Progress {
    /// A report, then a word for each warp.
    buffer: Buffer,
    reported: bool,
    /// The steps that all warps have done without noting it in the buffer.
    skipped: usize,
    rows: usize,
    /// The threads of every launch on this input.
    pub threads: usize,
    /// No more rows than these are still to do.
    pub rows_left: usize,
}

impl Progress {
    /// For blocks of `shape`, at most one for each multiprocessor.
    pub fn new(stream: &Stream, rows: usize, shape: Shape) -> Result<Self> {
        let blocks = rows.div_ceil(shape.threads * shape.items);
        let threads = shape.threads * blocks.min(stream.device().multiprocessors());
        Ok(Self {
            buffer: stream.zeroed(size_of::<Report>() + threads / 32 * 8)?,
            reported: false,
            skipped: 0,
            rows,
            threads,
            rows_left: rows,
        })
    }

    /// The address of [`Report::added`].
    pub fn added(&self) -> u64 {
        self.buffer.address()
    }

    /// The kernel argument, with a clear report.
    pub fn view(&mut self, stream: &Stream) -> Result<Words> {
        if std::mem::take(&mut self.reported) {
            stream.fill(&mut self.buffer, 0, size_of::<Report>(), 0)?;
        }
        let report = self.buffer.address();
        let done = report + size_of::<Report>() as u64;
        let steps = self.rows.div_ceil(self.threads);
        let sizes = [self.skipped, steps, self.rows].map(|size| size as u64);
        Ok(Words([&[report, done][..], &sizes].concat()))
    }

    /// Waits for the last launch, and takes its report.
    pub fn report(&mut self, stream: &Stream) -> Result<Report> {
        let report: Report = stream.read(&self.buffer)?;
        self.reported = true;
        self.rows_left = self.rows.min(report.steps_left * self.threads);
        Ok(report)
    }

    /// Notes that every thread has done `steps` more rows.
    pub fn advance(&mut self, steps: usize) {
        self.skipped += steps;
        self.rows_left = self.rows_left.saturating_sub(steps * self.threads);
    }
}
