//! Moves entries, and the long strings that they point to, between the device and the host.

use std::borrow::Cow;
use std::sync::Arc;

use datafusion::common::Result;

use super::text::{Strings, Views, heap_bytes};
use crate::device::{self, Buffer, Stream, Uploader};

/// The words of an entry, and where views lie in it.
#[derive(Clone, Debug)]
pub(crate) struct EntryLayout {
    pub words: usize,
    pub text_words: Vec<usize>,
}

/// Entries on the host. Their long strings follow each other in `text`, in the order of their
/// views, whose addresses mean nothing.
#[derive(Clone, Debug, Default)]
pub(crate) struct HostEntries {
    pub words: Vec<u64>,
    pub text: Vec<u8>,
}

/// Entries as they came from the device, to be cut into [`HostEntries`].
pub(crate) struct Fetched<'a> {
    layout: &'a EntryLayout,
    words: Vec<u64>,
    /// For each view of an entry: the long strings, and how many of their bytes are taken.
    texts: Vec<(Vec<u8>, usize)>,
    taken_words: usize,
}

impl EntryLayout {
    /// The bytes of text that the view at `word` of `entry` points to.
    pub fn text_bytes(entry: &[u64], word: usize) -> usize {
        heap_bytes(entry[word].into())
    }

    /// The long strings of each view in the `count` entries of `buffer`, whose text lies in `heaps`.
    fn measure<'a>(
        &'a self,
        stream: &'a Stream,
        (buffer, count): (&'a Buffer, usize),
        heaps: &'a [Arc<Buffer>],
    ) -> impl Iterator<Item = device::Result<Views<'a>>> {
        let words = self.text_words.iter().filter(|_| !heaps.is_empty());
        words.map(move |word| {
            heaps
                .iter()
                .try_for_each(|heap| heap.read_on(stream).map(drop))?;
            let address = buffer.read_on(stream)? + 8 * *word as u64;
            // SAFETY: the entries and the heaps were given out for this stream, and are borrowed.
            unsafe { Views::measure(stream, (address, self.words), count, Strings::Long) }
        })
    }

    /// The bytes that those would take if each entry had a copy of its own.
    pub fn copied_bytes(
        &self,
        stream: &Stream,
        entries: (&Buffer, usize),
        heaps: &[Arc<Buffer>],
    ) -> Result<usize> {
        let all = self.measure(stream, entries, heaps);
        all.map(|views| Ok(views?.heap_bytes)).sum()
    }

    /// Downloads the `count` entries of `buffer`, whose text lies in `heaps`. It gives up if there
    /// are several, and one of their views has over `most_text` bytes in all.
    pub fn fetch(
        &self,
        stream: &Stream,
        (buffer, count): (&Buffer, usize),
        heaps: &[Arc<Buffer>],
        most_text: usize,
    ) -> Result<Option<Fetched<'_>>> {
        let mut texts = Vec::new();
        for views in self.measure(stream, (buffer, count), heaps) {
            let views = views?;
            if views.heap_bytes > most_text && count > 1 {
                return Ok(None);
            }
            let heap = views.copy_to_heap(false)?;
            texts.push((stream.download(&heap, 0, views.heap_bytes)?, 0));
        }
        Ok(Some(Fetched {
            layout: self,
            words: stream.download(buffer, 0, count * self.words)?,
            texts,
            taken_words: 0,
        }))
    }

    /// Queues the copy of some blocks of entries to one array, and gives it and its heaps. The
    /// blocks have `words` words and `text` bytes in all, and are read twice if there is text.
    pub fn upload<'a, Blocks: Iterator<Item = Result<Cow<'a, HostEntries>>>>(
        &self,
        stream: &Stream,
        (words, text): (usize, usize),
        blocks: impl Fn() -> Blocks,
    ) -> Result<(Buffer, Vec<Arc<Buffer>>)> {
        let mut heaps = Vec::new();
        if text > 0 {
            let mut heap = Uploader::new(stream, text)?;
            blocks().try_for_each(|block| Result::<_>::Ok(heap.write(&block?.text)?))?;
            heaps.push(Arc::new(heap.finish()?));
        }
        let mut address = heaps.first().map_or(0, |heap| heap.address());
        let mut entries = Uploader::new(stream, 8 * words)?;
        for block in blocks() {
            let mut block = block?;
            if !block.text.is_empty() {
                for entry in block.to_mut().words.chunks_mut(self.words) {
                    for &word in &self.text_words {
                        if let bytes @ 1.. = Self::text_bytes(entry, word) {
                            entry[word + 1] = address;
                            address += bytes as u64;
                        }
                    }
                }
            }
            entries.write(bytemuck::cast_slice(&block.words))?;
        }
        Ok((entries.finish()?, heaps))
    }
}

impl Fetched<'_> {
    /// The next entries: up to `count`, and no more than reach `most_bytes` of text.
    pub fn take(&mut self, mut count: usize, most_bytes: usize) -> HostEntries {
        let EntryLayout { words, text_words } = self.layout;
        let (left, mut text) = (&self.words[self.taken_words..], Vec::new());
        if !self.texts.is_empty() {
            for (index, entry) in left.chunks(*words).take(count).enumerate() {
                for (word, (strings, taken)) in text_words.iter().zip(&mut self.texts) {
                    let bytes = EntryLayout::text_bytes(entry, *word);
                    text.extend_from_slice(&strings[*taken..*taken + bytes]);
                    *taken += bytes;
                }
                if text.len() >= most_bytes {
                    count = index + 1;
                    break;
                }
            }
            text.shrink_to_fit();
        }
        self.taken_words += count * words;
        HostEntries {
            words: left[..count * words].to_vec(),
            text,
        }
    }
}
