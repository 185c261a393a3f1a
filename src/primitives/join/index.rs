//! A map from 64-bit keys to the values of their rows. `kernels/join/join_table.cuh` describes it.

use std::ffi::CStr;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::device::{Block, Buffer, Counter, Error, Parameter, Result, Stream};
use crate::primitives::scan::{allocate_items, definitions, exclusive_sum_source};
use crate::primitives::tuning::tuned;
use crate::primitives::{Element, ROW_THREADS, RowCode, Rows, exclusive_sum};

const MOST_SLOTS: usize = tuned("JOIN_MOST_SLOTS");
const SPARSE_BYTES: usize = tuned("JOIN_SPARSE_BYTES");
const TINY_SLOTS: usize = tuned("JOIN_TINY_SLOTS");
const LEAST_SLOTS: usize = tuned("JOIN_LEAST_SLOTS");
const CLUSTER_FROM_BYTES: usize = tuned("JOIN_CLUSTER_FROM_BYTES");
const DENSE_ROW_BYTES: usize = tuned("JOIN_DENSE_ROW_BYTES");
const BITMAP_ROW_BYTES: usize = tuned("JOIN_BITMAP_ROW_BYTES");
const DENSE_BYTES: usize = tuned("JOIN_DENSE_BYTES");

const WIDE: u64 = 1;
const HASHED: u64 = 2;
const REPEATS: u64 = 4;
const BITMAP: u64 = 8;
const SLOT_BYTES: usize = 16;
/// The spare slots of a tiny table take at most one part in so many of the device's room.
const TINY_ROOM_SHARE: usize = 64;
/// So much do slots that have a bitmap.
const BITMAP_ROOM_SHARE: usize = 16;

/// The `JoinView` of the kernels.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
struct View {
    kind: u64,
    slots: u64,
    least: u64,
    span: u64,
    capacity: u64,
    values: u64,
    base: u64,
}

/// The addresses of a build's arrays. With no `values`, a row's value is its number. With no
/// `valid`, every row has a key.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct BuildRows {
    pub keys: u64,
    pub values: u64,
    pub valid: u64,
    pub count: usize,
}

#[derive(Debug)]
pub(crate) struct JoinIndex {
    program: String,
    value_bytes: usize,
    view: View,
    slots: Buffer,
    values: Option<Buffer>,
}

/// The matches of some probe rows, which are numbered in the order of those rows.
pub(crate) struct Matches {
    /// The address of each row's word.
    words: u64,
    rows: usize,
    /// The number of each row's first match, unless each has exactly one.
    offsets: Option<Buffer>,
    pub count: usize,
}

fn count_rows() -> RowCode {
    RowCode::new(
        "#include \"join_table.cuh\"\ntypedef CountRows Rows;",
        size_of::<u64>(),
    )
}

fn check_count(rows: usize) -> Result<()> {
    let refusal = || format!("a join table holds {} rows at most", u32::MAX);
    u32::try_from(rows)
        .map(drop)
        .map_err(|_| Error::OutOfMemory(refusal()))
}

impl JoinIndex {
    pub const VIEW_WORDS: usize = size_of::<View>() / size_of::<u64>();
    /// About the most device memory that building takes for each row.
    pub const ROW_BYTES: usize = DENSE_ROW_BYTES + 12;

    fn program<K: Element, V: Element>() -> Result<String> {
        const {
            assert!(
                size_of::<K>() <= 8 && size_of::<V>() <= 8,
                "keys and values have at most 8 bytes"
            )
        };
        let (types, key, value) = (definitions::<K>(&[V::DEFINITION])?, K::NAME, V::NAME);
        Ok(format!(
            "{types}typedef {key} Key;\ntypedef {value} Value;\n#include \"join_build.cuh\"\n"
        ))
    }

    /// The kernels of an index of words.
    pub(in crate::primitives) fn fixed_sources() -> Vec<String> {
        let counts = exclusive_sum_source(&count_rows());
        Self::program::<u64, u64>()
            .into_iter()
            .chain([counts])
            .collect()
    }

    /// Builds the index, and waits to learn the keys' range and whether any repeats.
    ///
    /// # Safety
    /// Each array of `rows` must hold `count` elements of its type, for `stream`.
    pub unsafe fn new<K: Element, V: Element>(stream: &Stream, rows: BuildRows) -> Result<Self> {
        // SAFETY: the caller vouches for the rows.
        let index = unsafe { Self::build::<K, V>(stream, rows, true)? };
        Ok(index.expect("its keys may repeat"))
    }

    /// The same, but there is none if a key repeats, unless one `may_repeat`.
    ///
    /// # Safety
    /// As for [`Self::new`].
    pub unsafe fn build<K: Element, V: Element>(
        stream: &Stream,
        mut rows: BuildRows,
        may_repeat: bool,
    ) -> Result<Option<Self>> {
        check_count(rows.count)?;
        let report = stream.zeroed(6 * size_of::<u64>())?;
        let (repeats, total) = (report.address() + 32, report.address() + 40);
        let mut index = Self {
            program: Self::program::<K, V>()?,
            value_bytes: size_of::<V>(),
            view: View::default(),
            slots: stream.allocate(0)?,
            values: None,
        };
        // SAFETY: the caller vouches for the rows. `lay_out` makes room for every key between the
        // bounds, or a slot for each row, and `ranks` and `values` have an element for each row.
        unsafe {
            index.launch(
                stream,
                c"join_bounds",
                rows.count,
                &[&rows, &report.address()],
            )?;
            let bounds = stream.read::<[u64; 4]>(&report)?;
            let [(least, span), (base, value_span)] = [0, 2].map(|at| {
                let least = (!bounds[at]).min(bounds[at + 1]);
                (least ^ 1 << 63, bounds[at + 1] - least)
            });
            index.view = View {
                least,
                span,
                base,
                ..View::default()
            };
            let is_wide = value_span >= u32::MAX.into();
            index.lay_out(stream, rows.count, if is_wide { WIDE } else { 0 })?;

            let _copies = index
                .is_large()
                .then(|| index.cluster::<K>(stream, &mut rows))
                .transpose()?;
            if value_span < u64::MAX {
                index.launch(
                    stream,
                    c"join_insert",
                    rows.count,
                    &[&rows, &index.view, &repeats],
                )?;
                if stream.read::<[u64; 5]>(&report)?[4] == 0 {
                    return Ok(Some(index.noted(stream)));
                }
            }
            if !may_repeat {
                return Ok(None);
            }
            index.lay_out(stream, rows.count, WIDE | REPEATS)?;
            let (ranks, values) = (
                stream.allocate(4 * rows.count)?,
                stream.allocate(8 * rows.count)?,
            );
            index.view.values = index.values.insert(values).address();
            let (view, step) = (index.view, 1 + usize::from(index.view.kind & HASHED != 0));
            let (first, words) = (
                view.slots + 8 * (step as u64 - 1),
                if step == 1 {
                    index.slots.len() / 8
                } else {
                    view.capacity as usize + 1
                },
            );
            index.launch(
                stream,
                c"join_count",
                rows.count,
                &[&rows, &view, &ranks.address()],
            )?;
            index.launch(
                stream,
                c"join_allot",
                words,
                &[&first, &words, &step, &total],
            )?;
            index.launch(
                stream,
                c"join_scatter",
                rows.count,
                &[&rows, &view, &ranks.address()],
            )?;
        }
        Ok(Some(index.noted(stream)))
    }

    /// An index whose only key, 0, has `count` words as its `values`. A word may stand for any stretch of them.
    pub fn of_one_key(stream: &Stream, values: Buffer, count: usize) -> Result<Self> {
        assert!(values.len() >= count * size_of::<u64>());
        check_count(count)?;
        let slots = stream.upload(&[count as u64])?;
        Ok(Self {
            program: Self::program::<u64, u64>()?,
            value_bytes: size_of::<u64>(),
            view: View {
                kind: WIDE | REPEATS,
                slots: slots.address(),
                values: values.address(),
                ..View::default()
            },
            slots,
            values: Some(values),
        })
    }

    /// Whether most lookups go to the card's memory.
    pub fn misses_cache(&self) -> bool {
        self.slots.len() > CLUSTER_FROM_BYTES / 2
    }

    fn is_large(&self) -> bool {
        self.view.kind & HASHED != 0
            && self.view.capacity as usize * SLOT_BYTES > CLUSTER_FROM_BYTES
    }

    /// Points `rows` at copies, which it gives, in about the order of their slots.
    ///
    /// # Safety
    /// As for [`Self::new`].
    unsafe fn cluster<K>(&self, stream: &Stream, rows: &mut BuildRows) -> Result<[Buffer; 2]> {
        let sizes = stream.zeroed(ROW_THREADS * size_of::<u32>())?;
        // SAFETY: there is a size for each region.
        unsafe {
            self.launch(
                stream,
                c"join_census",
                rows.count,
                &[rows, &self.view, &sizes.address()],
            )?
        };
        let (mut starts, mut count) = (stream.download::<u32>(&sizes, 0, ROW_THREADS)?, 0);
        for start in &mut starts {
            count += std::mem::replace(start, count);
        }
        let (next, count) = (stream.upload(&starts)?, count as usize);
        let copies = [
            stream.allocate(count * size_of::<K>())?,
            stream.allocate(count * self.value_bytes)?,
        ];
        let [keys, values] = copies.each_ref().map(Buffer::address);
        // SAFETY: the copies have room for each row that has a key.
        unsafe {
            self.launch(
                stream,
                c"join_cluster",
                rows.count,
                &[rows, &self.view, &next.address(), &keys, &values],
            )?
        };
        *rows = BuildRows {
            keys,
            values,
            valid: 0,
            count,
        };
        stream.note(Counter::Partitioned);
        Ok(copies)
    }

    /// Makes empty slots for `rows` rows, whose words are of `kind`.
    fn lay_out(&mut self, stream: &Stream, rows: usize, kind: u64) -> Result<()> {
        let word_bytes = if kind & WIDE == 0 { 4 } else { 8 };
        let dense_bytes = (self.view.span as usize)
            .saturating_add(1)
            .saturating_mul(word_bytes);
        let sparse = (SPARSE_BYTES / SLOT_BYTES).clamp(rows * LEAST_SLOTS, rows * MOST_SLOTS);
        let tiny = TINY_SLOTS.min(stream.account().room() / TINY_ROOM_SHARE / SLOT_BYTES);
        let capacity = 1 + sparse.max(tiny.min(4 * rows * MOST_SLOTS));
        let (kind, bytes) = match dense_bytes <= DENSE_BYTES.max(rows * DENSE_ROW_BYTES) {
            true => (kind, dense_bytes),
            false => (kind | WIDE | HASHED, (capacity + 1) * SLOT_BYTES),
        };
        // The earlier slots go first.
        self.slots = stream.allocate(0)?;
        let bitmap = self.bitmap_words() * size_of::<u32>();
        // It is beyond what a build is sure to have.
        let has_bitmap = kind & HASHED != 0
            && bitmap <= rows * BITMAP_ROW_BYTES
            && bytes + bitmap <= stream.account().room() / BITMAP_ROOM_SHARE
            && stream
                .account()
                .secure(bytes + bitmap + rows * 2 * SLOT_BYTES);
        let (kind, bytes) = if has_bitmap {
            (kind | BITMAP, bytes + bitmap)
        } else {
            (kind, bytes)
        };
        self.slots = stream.zeroed(bytes)?;
        self.view = View {
            kind,
            slots: self.slots.address(),
            capacity: capacity as u64,
            ..self.view
        };
        Ok(())
    }

    fn noted(self, stream: &Stream) -> Self {
        stream.note(if self.view.kind & HASHED == 0 {
            Counter::DenseJoin
        } else {
            Counter::HashedJoin
        });
        stream.add(Counter::KeyBitmap, (self.view.kind & BITMAP != 0).into());
        if self.has_repeats() {
            stream.note(Counter::RepeatedKeys);
        }
        self
    }

    /// # Safety
    /// As for [`Stream::launch`].
    unsafe fn launch(
        &self,
        stream: &Stream,
        name: &'static CStr,
        items: usize,
        arguments: &[&dyn Parameter],
    ) -> Result<()> {
        let kernel = stream
            .module(&self.program)?
            .kernel(name, Block::of(ROW_THREADS))?;
        // Blocks that loop drift apart, and so would not keep to one region of the slots at a time.
        let blocks = match [c"join_insert", c"join_count", c"join_scatter"].contains(&name)
            && self.is_large()
        {
            true => items.div_ceil(ROW_THREADS),
            false => kernel.blocks_for(items, 1),
        };
        // SAFETY: the caller vouches for the arguments.
        unsafe { stream.launch(&kernel, blocks, arguments) }
    }

    /// Whether a key may have several values.
    pub fn has_repeats(&self) -> bool {
        self.view.kind & REPEATS != 0
    }

    /// The `JoinView` for work on `stream`. Its first word is its kind.
    pub fn view(&self, stream: &Stream) -> Result<[u64; Self::VIEW_WORDS]> {
        for buffer in self.values.iter().chain([&self.slots]) {
            buffer.read_on(stream)?;
        }
        Ok(bytemuck::cast(self.view))
    }

    /// The least and the greatest key, as signed integers.
    pub fn bounds(&self) -> [i64; 2] {
        [0, self.view.span].map(|distance| self.view.least.wrapping_add(distance) as i64)
    }

    fn bitmap_words(&self) -> usize {
        self.view.span as usize / u32::BITS as usize + 1
    }

    /// The least key, and a bit for each from there on that says whether the table has it, unless that takes over `most_bits`.
    pub fn bitmap(&self, stream: &Stream, most_bits: usize) -> Result<Option<(u64, Vec<u32>)>> {
        if self.view.span >= most_bits as u64 {
            return Ok(None);
        }
        let words = self.bitmap_words();
        let (bits, view, count) = (
            stream.allocate(words * size_of::<u32>())?,
            self.view(stream)?,
            words * 32,
        );
        // SAFETY: there is a bit for each key.
        unsafe {
            self.launch(
                stream,
                c"join_bitmap",
                count,
                &[&view, &count, &bits.address()],
            )?
        };
        Ok(Some((self.view.least, stream.download(&bits, 0, words)?)))
    }

    /// The word of each of `count` keys.
    ///
    /// # Safety
    /// `keys` must be the address of so many keys of the index's type, for `stream`.
    pub(super) unsafe fn find(&self, stream: &Stream, keys: u64, count: usize) -> Result<Buffer> {
        let (words, view) = (
            allocate_items(stream, count, size_of::<u64>())?,
            self.view(stream)?,
        );
        // SAFETY: there is a word for each key.
        unsafe {
            self.launch(
                stream,
                c"join_find",
                count,
                &[&view, &keys, &count, &words.address()],
            )?
        };
        Ok(words)
    }

    /// Numbers the matches of `rows` rows. If `all_match`, no word is 0.
    ///
    /// # Safety
    /// `words` must be the address of this index's word for each row, for `stream`, while the result is used.
    pub unsafe fn matches(
        &self,
        stream: &Stream,
        words: u64,
        rows: usize,
        all_match: bool,
    ) -> Result<Matches> {
        if all_match && !self.has_repeats() {
            return Ok(Matches {
                words,
                rows,
                offsets: None,
                count: rows,
            });
        }
        let arguments = [&self.view(stream)?[..], &[words]].concat();
        // SAFETY: these are the fields of `CountRows`.
        let (offsets, count) = exclusive_sum(stream, &count_rows(), &unsafe {
            Rows::new(arguments, rows)
        })?;
        Ok(Matches {
            words,
            rows,
            offsets: Some(offsets),
            count: count as usize,
        })
    }

    /// For a `range` of the matches: each one's probe row as a `u64`, and its value.
    pub fn pairs(
        &self,
        stream: &Stream,
        matches: &Matches,
        range: Range<usize>,
    ) -> Result<[Buffer; 2]> {
        assert!(range.end <= matches.count);
        let (count, view) = (range.len(), self.view(stream)?);
        let rows = allocate_items(stream, count, size_of::<u64>())?;
        let values = allocate_items(stream, count, self.value_bytes)?;
        let offsets = matches.offsets.as_ref().map_or(0, Buffer::address);
        // SAFETY: the maker of the matches vouches for their words, and both arrays hold the range.
        unsafe {
            self.launch(
                stream,
                c"join_pairs",
                count,
                &[
                    &view,
                    &matches.words,
                    &offsets,
                    &matches.rows,
                    &range.start,
                    &count,
                    &rows.address(),
                    &values.address(),
                ],
            )?;
        }
        Ok([rows, values])
    }
}

impl Matches {
    /// Whether match number n is that of row n.
    pub fn is_one_each(&self) -> bool {
        self.offsets.is_none()
    }
}
