//! Looks at the first rows of some streams, and leaves them to be read.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use datafusion::common::Result;
use futures::{StreamExt, stream};

use super::{Batch, BatchStream, Rows, in_parallel};
use crate::column::DeviceBatch;

impl Rows {
    /// Reads each stream up to its end or its first rows on the host, until together they have given over so many bytes
    /// or rows. It gives the rows that it has seen, and their batches if those are all.
    pub async fn peek(
        &mut self,
        most_bytes: usize,
        most_rows: usize,
    ) -> Result<(usize, Option<Vec<DeviceBatch>>)> {
        let streams = match self {
            Self::Resident(all) => return Ok((all.rows(), Some(vec![all.clone()]))),
            Self::Streams(streams) => streams,
        };
        let counts = Arc::<[AtomicUsize; 2]>::default();
        let read = |input: BatchStream| {
            let (mut input, counts, mut seen) = (input.fuse(), Arc::clone(&counts), Vec::new());
            async move {
                let [bytes, all_rows] = &*counts;
                while bytes.load(Relaxed) <= most_bytes
                    && all_rows.load(Relaxed) <= most_rows
                    && let Some(batch) = input.next().await
                {
                    let Ok(Batch::Device(rows)) = batch else {
                        return Ok((seen, Some(batch), input));
                    };
                    let layouts = rows.layouts().into_iter().flatten();
                    let row_bytes: usize = layouts.map(|layout| layout.kind.bytes()).sum();
                    bytes.fetch_add(rows.rows() * row_bytes.max(1), Relaxed);
                    all_rows.fetch_add(rows.rows(), Relaxed);
                    seen.push(rows);
                }
                Ok((seen, None, input))
            }
        };
        let (mut all, mut has_ended) = (Vec::new(), true);
        for (seen, next, rest) in in_parallel(std::mem::take(streams).into_iter().map(read)).await?
        {
            has_ended &= rest.is_done();
            all.extend(seen.iter().cloned());
            let seen = seen.into_iter().map(Batch::Device).map(Ok).chain(next);
            streams.push(stream::iter(seen).chain(rest).boxed());
        }
        Ok((counts[1].load(Relaxed), has_ended.then_some(all)))
    }
}
