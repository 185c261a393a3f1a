//! Uploads the chunks that were read into page-locked memory from where they lie, with their pages' headers.

use std::ops::Range;
use std::sync::Arc;

use crate::cache::locked_buffer_of;
use crate::device::{Buffer, Result, Stream, Uploader};

#[derive(Default)]
pub(super) struct Direct {
    _buffer: Option<Buffer>,
    /// Addresses on the host, in order, and where each run starts on the device.
    runs: Vec<(Range<usize>, u64)>,
}

fn addresses(bytes: &[u8]) -> Range<usize> {
    bytes.as_ptr().addr()..bytes.as_ptr().addr() + bytes.len()
}

impl Direct {
    /// Those of `chunks` that need no staging. Neighbours share a copy.
    pub fn upload<'a>(stream: &Stream, chunks: impl Iterator<Item = &'a [u8]>) -> Result<Self> {
        let locked = |chunk| Some((addresses(chunk), locked_buffer_of(chunk, stream.device())?));
        let mut runs = Vec::from_iter(chunks.filter_map(locked));
        if runs.is_empty() {
            return Ok(Self::default());
        }
        runs.sort_unstable_by_key(|run| run.0.start);
        runs.dedup_by(|next, run| {
            let continues = next.0.start <= run.0.end && Arc::ptr_eq(&next.1, &run.1);
            if continues {
                run.0.end = run.0.end.max(next.0.end);
            }
            continues
        });
        let mut uploader = Uploader::new(stream, runs.iter().map(|run| run.0.len()).sum())?;
        let mut placed = Vec::new();
        for (run, memory) in runs {
            let (first, address) = (run.start - memory.as_ptr().addr(), uploader.next_address());
            uploader.write_locked(&memory, first..first + run.len())?;
            placed.push((run, address));
        }
        Ok(Self {
            _buffer: Some(uploader.finish()?),
            runs: placed,
        })
    }

    /// Where these `bytes` lie on the device, if they went there.
    pub fn address_of(&self, bytes: &[u8]) -> Option<u64> {
        let own = addresses(bytes);
        let earlier = self.runs.partition_point(|run| run.0.start <= own.start);
        let (run, address) = self.runs[..earlier].last()?;
        (own.end <= run.end).then(|| address + (own.start - run.start) as u64)
    }
}
