//! Entries that wait on the device to be spilled, by every stream that comes.

use std::ops::Range;
use std::sync::Arc;

use datafusion::common::Result;
use parking_lot::Mutex;

use super::{PIECE_BYTES, Store};
use crate::codegen::Entries;
use crate::device::{Buffer, Stream};

#[derive(Default)]
pub(crate) struct Leaving(Mutex<Vec<(Arc<Source>, Range<usize>)>>);

struct Source {
    store: Arc<Store>,
    entries: Buffer,
    heaps: Vec<Arc<Buffer>>,
}

impl Leaving {
    /// The device memory with which a stream spills fastest: a piece in the order of its parts, and packed.
    pub const WORKING_BYTES: usize = 2 * PIECE_BYTES;

    /// Adds `entries` for `store`, whose text lies in `heaps`. The caller must [`Self::spill`] before its turn ends.
    pub fn push(&self, store: &Arc<Store>, entries: Entries, heaps: &[Arc<Buffer>]) {
        let count = entries.count;
        let most = (PIECE_BYTES / (8 * store.shape.layout.words)).max(1);
        let source = Arc::new(Source {
            store: Arc::clone(store),
            entries: entries.buffer,
            heaps: heaps.to_vec(),
        });
        let piece = |first: usize| (Arc::clone(&source), first..count.min(first + most));
        self.0.lock().extend((0..count).step_by(most).map(piece));
    }

    /// Spills pieces until none is left. Other streams may still be at theirs.
    pub fn spill(&self, stream: &Stream) -> Result<()> {
        let next = || self.0.lock().pop();
        while let Some((source, range)) = next() {
            stream.account().secure(Self::WORKING_BYTES);
            let piece = (&source.entries, range);
            source.store.add_range(stream, piece, &source.heaps)?;
        }
        Ok(())
    }
}
