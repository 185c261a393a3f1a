//! A hash table of groups, with the text that its entries point to.

use std::sync::{Arc, Weak};

use datafusion::common::Result;

use crate::codegen::{Bindings, Entries, Program, TableCode};
use crate::column::{DeviceBatch, relocate_text};
use crate::device::{Buffer, Stream};
use crate::pipeline::SLACK;
use crate::primitives::Aggregator;

/// Heaps of uploaded text may come to this much before the text that no group uses is dropped.
const SPARE_HEAP_BYTES: usize = 256 << 20;
/// Or to one part in so many of the device's room.
const SPARE_SHARE: usize = 16;

/// The memory that text in some entries may point into.
#[derive(Clone, Default)]
pub(super) struct Heaps(pub Vec<Arc<Buffer>>);

impl Heaps {
    pub fn extend(&mut self, heaps: Vec<Arc<Buffer>>) {
        // The passes over one batch all bring its heaps.
        let recent = self.0.len().saturating_sub(2 * heaps.len());
        for heap in heaps {
            if !self.0[recent..].iter().any(|held| Arc::ptr_eq(held, &heap)) {
                self.0.push(heap);
            }
        }
    }

    fn bytes(&self) -> usize {
        self.0.iter().map(|heap| heap.len()).sum()
    }

    /// Replaces the heaps with ones that hold only the text of `entries`.
    pub fn shrink_to(
        &mut self,
        stream: &Stream,
        entries: &mut Entries,
        code: &TableCode,
    ) -> Result<()> {
        let layout = (code.entry_words(), &code.text_words[..]);
        self.0 = relocate_text(
            stream,
            (&mut entries.buffer, entries.count),
            layout,
            &self.0,
        )?;
        Ok(())
    }
}

pub(super) struct GroupTable {
    code: TableCode,
    aggregator: Aggregator,
    heaps: Heaps,
    /// The bytes of the heaps when they last held nothing spare.
    live_bytes: usize,
    /// The heaps that it dropped then, by address. One that comes again has another holder, such as a join's table.
    dropped: Vec<Weak<Buffer>>,
    /// See [`Aggregator::add_whole`].
    pub takes_whole: bool,
}

impl GroupTable {
    pub fn new(code: &TableCode) -> Self {
        Self {
            code: code.clone(),
            aggregator: Aggregator::new(&code.group),
            heaps: Heaps::default(),
            live_bytes: 0,
            dropped: Vec::new(),
            takes_whole: false,
        }
    }

    pub fn add(
        &mut self,
        stream: &Stream,
        program: &Program,
        batch: &DeviceBatch,
        bindings: Bindings,
    ) -> Result<()> {
        let is_whole = std::mem::take(&mut self.takes_whole);
        let (left, heaps) = program.run(stream, batch, bindings, |code, rows| match is_whole {
            true => self.aggregator.add_whole(stream, code, rows),
            false => self.aggregator.add(stream, code, rows).map(|()| None),
        })?;
        match left {
            Some(left) => return self.merge(stream, &left.into(), heaps),
            None => self.heaps.extend(heaps),
        }
        Ok(())
    }

    /// Adds entries of a table like this one, whose text lies in `heaps`.
    pub fn merge(
        &mut self,
        stream: &Stream,
        entries: &Entries,
        heaps: Vec<Arc<Buffer>>,
    ) -> Result<()> {
        let bindings = Bindings {
            entries: Some(entries),
            ..Bindings::default()
        };
        self.add(
            stream,
            &self.code.merge()?,
            &DeviceBatch::of_heaps(heaps),
            bindings,
        )
    }

    pub fn groups(&self) -> usize {
        self.aggregator.groups()
    }

    /// See [`Aggregator::tight_bytes`].
    pub fn tight_bytes(&self, rows: usize) -> usize {
        self.aggregator.tight_bytes(rows)
    }

    /// See [`Aggregator::most_bytes`].
    pub fn most_bytes(&self, rows: usize) -> usize {
        self.aggregator.most_bytes(rows)
    }

    /// Keeps the heaps in proportion to the groups, if there is sure to be the memory for that. It
    /// is for uploaded input, whose text is never a dictionary's code.
    pub fn drop_spare_text(&mut self, stream: &Stream) -> Result<()> {
        if self.code.text_words.is_empty() {
            self.heaps.0.clear();
        }
        let (account, bytes) = (stream.account(), self.freeable_bytes());
        let spare = SPARE_HEAP_BYTES.min(account.room() / SPARE_SHARE);
        let merging_bytes = self.most_bytes(0) + SLACK;
        if bytes <= 2 * self.live_bytes + spare || !account.secure(merging_bytes) {
            return Ok(());
        }
        let (mut entries, mut heaps) =
            std::mem::replace(self, Self::new(&self.code)).finish(stream)?;
        // Many groups may share one string, and each would get a copy.
        let all = (&entries.buffer, entries.count);
        let copied = self.code.layout().copied_bytes(stream, all, &heaps.0)?;
        if copied < bytes && account.secure(copied + merging_bytes) {
            self.dropped = heaps.0.iter().map(Arc::downgrade).collect();
            self.dropped.sort_by_key(Weak::as_ptr);
            heaps.shrink_to(stream, &mut entries, &self.code)?;
        }
        self.live_bytes = heaps.bytes();
        self.merge(stream, &entries, heaps.0)
    }

    /// The bytes of the heaps that have not outlasted being dropped.
    fn freeable_bytes(&self) -> usize {
        let is_new = |heap: &&Arc<Buffer>| {
            let found = self
                .dropped
                .binary_search_by_key(&Arc::as_ptr(heap), Weak::as_ptr);
            found.is_err()
        };
        self.heaps.0.iter().filter(is_new).map(|it| it.len()).sum()
    }

    pub fn finish(self, stream: &Stream) -> Result<(Entries, Heaps)> {
        Ok((self.aggregator.finish(stream)?.into(), self.heaps))
    }
}

/// One array of all of `parts`, whose entries have `words` words.
pub(super) fn concatenate(
    stream: &Stream,
    mut parts: Vec<Entries>,
    words: usize,
) -> Result<Entries> {
    if parts.len() == 1 {
        return Ok(parts.remove(0));
    }
    let (count, bytes) = (
        parts.iter().map(|part| part.count).sum::<usize>(),
        8 * words,
    );
    let (mut buffer, mut offset) = (stream.allocate(count * bytes)?, 0);
    for part in parts {
        stream.copy((&part.buffer, 0), (&mut buffer, offset), part.count * bytes)?;
        offset += part.count * bytes;
    }
    Ok(Entries { buffer, count })
}
