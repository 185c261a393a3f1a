//! Packs entries for the host, by leaving out the bits that they all share.

use std::ffi::CStr;
use std::sync::Arc;

use parking_lot::Mutex;

use super::EntryLayout;
use super::gather::launch;
use super::text::heap_bytes;
use crate::device::{Buffer, Result, Stream, Words};

pub(super) const ENTRY_BITS: &str = "#include \"entry_bits.cuh\"\n";
/// A thread that compares takes so many entries.
const COMPARED_ENTRIES: usize = 8;

/// What some entries have in one of their words.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Seen {
    first: u64,
    /// The bits from the lowest to the highest in which any differs from that.
    mask: u64,
    /// Whether it starts a view, of which some point into a heap.
    is_long: bool,
}

#[derive(Debug)]
pub(crate) struct EntryPacking {
    /// That of the packed entries. Views that point into a heap stay whole, and come first.
    pub layout: EntryLayout,
    whole_words: usize,
    /// Both are empty if entries stay as they are. Each field is a `BitField` of the kernels.
    seen: Vec<Seen>,
    fields: Vec<[u64; 4]>,
}

fn spanning(bits: u64) -> u64 {
    match bits {
        0 => 0,
        _ => u64::MAX >> bits.leading_zeros() & u64::MAX << bits.trailing_zeros(),
    }
}

fn bits_of(fields: &[[u64; 4]]) -> u64 {
    fields.iter().map(|field| field[3]).sum()
}

impl EntryPacking {
    /// The one that leaves entries of `layout` as they are.
    pub fn none(layout: &EntryLayout) -> Arc<Self> {
        Arc::new(Self {
            layout: layout.clone(),
            whole_words: layout.words,
            seen: Vec::new(),
            fields: Vec::new(),
        })
    }

    /// One that holds so many `entries` of `layout` too. It takes the place of the `last`, unless that does.
    ///
    /// Packings only widen, so a store has few of them. Each costs a copy and a launch for every part that comes back.
    pub fn covering(
        stream: &Stream,
        last: &Mutex<Option<Arc<Self>>>,
        layout: &EntryLayout,
        (entries, count): (&Buffer, usize),
    ) -> Result<Arc<Self>> {
        let is_none = |packing: &Arc<Self>| packing.fields.is_empty();
        if let Some(none) = last.lock().clone().filter(is_none) {
            return Ok(none);
        }
        let (words, address) = (layout.words, entries.read_on(stream)?);
        let found = stream.zeroed(size_of::<[u64; 3]>() * words)?;
        // SAFETY: the buffer has so many entries, and each of their words has three results.
        unsafe {
            launch(
                stream,
                (ENTRY_BITS, c"compare_entries"),
                count.div_ceil(COMPARED_ENTRIES),
                &[&address, &count, &words, &found.address()],
            )?;
        }
        let found = stream.download::<[u64; 3]>(&found, 0, words)?.into_iter();
        let mut last = last.lock();
        let earlier = last.take();
        if let Some(none) = earlier.clone().filter(is_none) {
            return Ok(Arc::clone(last.insert(none)));
        }
        let seen = found
            .enumerate()
            .map(|(word, [first, differences, length])| {
                let before = earlier.as_ref().map(|earlier| earlier.seen[word]);
                let before = before.unwrap_or(Seen {
                    first,
                    mask: 0,
                    is_long: false,
                });
                let is_long = layout.text_words.contains(&word) && heap_bytes(length.into()) > 0;
                Seen {
                    mask: spanning(before.mask | differences | (before.first ^ first)),
                    is_long: before.is_long || is_long,
                    ..before
                }
            });
        let seen = Vec::from_iter(seen);
        let same = earlier.filter(|earlier| earlier.seen == seen);
        Ok(Arc::clone(
            last.insert(same.unwrap_or_else(|| Self::new(layout, seen))),
        ))
    }

    fn new(whole: &EntryLayout, mut seen: Vec<Seen>) -> Arc<Self> {
        let long = (0..whole.words).filter(|word| seen[*word].is_long);
        let long = Vec::from_iter(long.flat_map(|word| [word, word + 1]));
        long.iter().for_each(|word| seen[*word].mask = u64::MAX);
        let others = (0..whole.words).filter(|word| !long.contains(word));
        let fields = long.iter().copied().chain(others).map(|word| {
            let Seen { first, mask, .. } = seen[word];
            let (shift, bits) = (mask.trailing_zeros() % u64::BITS, mask.count_ones());
            [word as u64, first, shift.into(), bits.into()]
        });
        let fields = Vec::from_iter(fields);
        let bits = bits_of(&fields);
        let layout = EntryLayout {
            words: bits.div_ceil(u64::BITS.into()).max(1) as usize,
            text_words: (0..long.len()).step_by(2).collect(),
        };
        if layout.words >= whole.words {
            return Self::none(whole);
        }
        Arc::new(Self {
            layout,
            whole_words: whole.words,
            seen,
            fields,
        })
    }

    /// The bits that it keeps of an entry, unless it keeps all.
    pub fn bits(&self) -> u64 {
        bits_of(&self.fields)
    }

    /// What so many packed `words` take when they are whole.
    pub fn whole_bytes(&self, words: usize) -> usize {
        words / self.layout.words * self.whole_words * size_of::<u64>()
    }

    /// So many `entries`, which it covers, as it packs them.
    pub fn pack(&self, stream: &Stream, entries: Buffer, count: usize) -> Result<Buffer> {
        if self.fields.is_empty() {
            return Ok(entries);
        }
        let packed = stream.allocate(size_of::<u64>() * self.layout.words * count)?;
        let addresses = [entries.read_on(stream)?, packed.address()];
        // SAFETY: both buffers have so many entries.
        unsafe { self.run(stream, c"pack_entries", count, addresses)? };
        Ok(packed)
    }

    /// Writes the entries in so many `words` that it has `packed` to `whole`, from byte `offset` on.
    pub fn unpack(
        &self,
        stream: &Stream,
        (packed, words): (&Buffer, usize),
        (whole, offset): (&mut Buffer, usize),
    ) -> Result<()> {
        let bytes = self.whole_bytes(words);
        if self.fields.is_empty() {
            return stream.copy((packed, 0), (whole, offset), bytes);
        }
        assert!(size_of::<u64>() * words <= packed.len() && offset + bytes <= whole.len());
        let addresses = [
            whole.write_on(stream)? + offset as u64,
            packed.read_on(stream)?,
        ];
        // SAFETY: both buffers have so many entries.
        unsafe {
            self.run(
                stream,
                c"unpack_entries",
                words / self.layout.words,
                addresses,
            )
        }
    }

    /// # Safety
    /// The `addresses` must be those of so many whole entries, and of as many packed ones.
    unsafe fn run(
        &self,
        stream: &Stream,
        kernel: &'static CStr,
        count: usize,
        addresses: [u64; 2],
    ) -> Result<()> {
        let fields = stream.upload(&self.fields)?;
        let sizes = [count, self.whole_words, self.layout.words].map(|size| size as u64);
        let packing = Words([&[fields.address()][..], &sizes, &addresses].concat());
        // SAFETY: these are the fields of `Packing`.
        unsafe { launch(stream, (ENTRY_BITS, kernel), count, &[&packing]) }
    }
}
