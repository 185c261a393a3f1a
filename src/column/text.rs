//! Views of text, and the heaps that the long ones point into.

use std::sync::Arc;

use datafusion::arrow::array::{MAX_INLINE_VIEW_LEN, make_view};

use crate::device::{Buffer, Error, Result, Stream};
use crate::primitives::{
    RowCode, Rows, exclusive_sum, exclusive_sum_source, for_each, for_each_source,
};

/// The two words of the view of `bytes`. If they are long, `address` says where the device has them.
pub(crate) fn view_of<E: From<Error>>(
    bytes: &[u8],
    address: impl FnOnce() -> std::result::Result<u64, E>,
) -> std::result::Result<[u64; 2], E> {
    let view = make_view(bytes, 0, 0);
    Ok([
        view as u64,
        if heap_bytes(view) > 0 {
            address()?
        } else {
            (view >> 64) as u64
        },
    ])
}

/// The bytes that a view's string takes in a heap.
pub(super) fn heap_bytes(view: u128) -> usize {
    let length = view as u32;
    if length > MAX_INLINE_VIEW_LEN {
        length as usize
    } else {
        0
    }
}

/// The strings that go to a heap.
#[derive(Clone, Copy)]
pub(super) enum Strings {
    Long,
    All,
}

/// Views on the device, and the places of some strings in a heap that would hold them in order.
pub(super) struct Views<'a> {
    stream: &'a Stream,
    /// The first one's address, the words from one to the next, and the least length in the heap.
    arguments: [u64; 3],
    count: usize,
    offsets: Buffer,
    pub heap_bytes: usize,
}

/// A row program of `kernels/sql/text_heap.cuh`.
pub(super) fn heap_code(rows: &str) -> RowCode {
    RowCode::new(
        format!("#include \"text_heap.cuh\"\ntypedef {rows} Rows;\n"),
        64,
    )
}

/// The views of so many strings that follow each other in `heap`. Each of the `ends` is a distance from where
/// strings of the `mean_length` would end.
///
/// # Safety
/// The heap and the ends must be new on `stream`, and each row must have an end in the heap.
pub(super) unsafe fn views_of_ends(
    stream: &Stream,
    (ends, mean_length): (u64, u64),
    heap: &Buffer,
    rows: usize,
) -> Result<Buffer> {
    let views = stream.allocate(rows * size_of::<u128>())?;
    let fields = vec![ends, mean_length, heap.address(), views.address()];
    // SAFETY: these are the fields of `ViewsOfEnds`, and each row has a view.
    let input = unsafe { Rows::new(fields, rows) };
    for_each(stream, &heap_code("ViewsOfEnds"), &input)?;
    Ok(views)
}

/// For `count` words that lie `step` apart from `address` on: the sum of the low halves before each, followed by the
/// total, and that total. The low half of a view's first word is its length.
///
/// # Safety
/// The words must be readable on `stream`.
pub(crate) unsafe fn lengths_before(
    stream: &Stream,
    words: (u64, usize),
    count: usize,
) -> Result<(Buffer, usize)> {
    // SAFETY: measuring reads no string.
    let views = unsafe { Views::measure(stream, words, count, Strings::All)? };
    Ok((views.offsets, views.heap_bytes))
}

impl<'a> Views<'a> {
    /// # Safety
    /// `count` views, `step` words apart from `address` on, and all the text that they point to,
    /// must be readable on `stream` while the result lives.
    pub unsafe fn measure(
        stream: &'a Stream,
        (address, step): (u64, usize),
        count: usize,
        strings: Strings,
    ) -> Result<Self> {
        let least = match strings {
            Strings::Long => MAX_INLINE_VIEW_LEN + 1,
            Strings::All => 0,
        };
        let arguments = [address, step as u64, least.into()];
        // SAFETY: these are the fields of `HeapBytes`, and the caller vouches for the memory.
        let rows = unsafe { Rows::new(arguments.to_vec(), count) };
        let (offsets, bytes) = exclusive_sum(stream, &heap_code("HeapBytes"), &rows)?;
        Ok(Self {
            stream,
            arguments,
            count,
            offsets,
            heap_bytes: bytes as usize,
        })
    }

    /// Queues a copy of the long strings to a new heap.
    pub fn copy_to_heap(&self, repoints: bool) -> Result<Buffer> {
        self.copy(repoints, 0)
    }

    /// Queues a copy of all strings as Arrow lays them out: 32-bit offsets, and the bytes.
    pub fn flatten(&self) -> Result<[Buffer; 2]> {
        let offsets = self.stream.zeroed(size_of::<i32>() * (self.count + 1))?;
        let heap = self.copy(false, offsets.address() + size_of::<i32>() as u64)?;
        Ok([offsets, heap])
    }

    /// `ends` is 0, or the address of an offset for each view.
    fn copy(&self, repoints: bool, ends: u64) -> Result<Buffer> {
        let bytes = self.heap_bytes.next_multiple_of(8);
        let mut heap = self.stream.allocate(bytes)?;
        if bytes > self.heap_bytes {
            // Kernels load text by whole words.
            self.stream.fill(&mut heap, bytes - 8, 8, 0)?;
        }
        let arguments = [
            self.offsets.address(),
            heap.address(),
            repoints.into(),
            ends,
        ];
        // SAFETY: these are the fields of `HeapCopy`, and the heap has room for what was measured.
        let rows = unsafe { Rows::new([&self.arguments[..], &arguments].concat(), self.count) };
        if self.heap_bytes > 0 {
            for_each(self.stream, &heap_code("HeapCopy"), &rows)?;
        }
        Ok(heap)
    }
}

pub(super) fn fixed_sources() -> Vec<String> {
    vec![
        for_each_source(&heap_code("ViewsOfEnds")),
        exclusive_sum_source(&heap_code("HeapBytes")),
        for_each_source(&heap_code("HeapCopy")),
    ]
}

/// Gives the text of `count` entries heaps of its own, so that the `old` ones can be freed. An entry
/// has `words` words, and a view at each of `text_words`.
pub(crate) fn relocate_text(
    stream: &Stream,
    (entries, count): (&mut Buffer, usize),
    (words, text_words): (usize, &[usize]),
    old: &[Arc<Buffer>],
) -> Result<Vec<Arc<Buffer>>> {
    old.iter()
        .try_for_each(|heap| heap.read_on(stream).map(drop))?;
    let (address, mut heaps) = (entries.write_on(stream)?, Vec::new());
    for word in text_words.iter().filter(|_| !old.is_empty()) {
        let first = address + 8 * *word as u64;
        // SAFETY: the entries and the old heaps were given out for this stream, and are borrowed.
        let views = unsafe { Views::measure(stream, (first, words), count, Strings::Long)? };
        if views.heap_bytes > 0 {
            heaps.push(Arc::new(views.copy_to_heap(true)?));
        }
    }
    Ok(heaps)
}
