//! Uploads the pages of a morsel, and launches the kernels that inflate and decode them.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{DataType, FieldRef, Schema};
use datafusion::common::{Result, ScalarValue, internal_datafusion_err};

use super::direct::Direct;
use super::format::{Format, Storage};
use super::header::{DELTA, DELTA_LENGTH, DELTA_PREFIX, PageKind, SPLIT};
use super::index::append;
use super::inflate::{self, Codec, Inflater, Place};
use super::nested::LEVELS;
use super::pages::{Page, Pages};
use crate::column::{DeviceBatch, DeviceColumn, Kind, Layout, StoredColumn, upload};
use crate::device::{Block, Buffer, Stream, Uploader};
use crate::primitives::tuned;

const PAGE_THREADS: usize = tuned("PAGE_THREADS");

const FAILED: u32 = 1;
const HAS_NULLS: u32 = 2;
const HAS_LONG_TEXT: u32 = 4;
const CONSTANT: u32 = 100;
const COUNTING: u32 = 101;
const LEVELS_IN_DATA: u32 = 1;
const LEVELS_APART: u32 = 2;
/// A block writes so many rows of a constant.
const CONSTANT_PAGE_ROWS: usize = 1 << 16;
/// Kernels address a page's heap with 32 bits.
const MOST_HEAP_BYTES: u64 = 1 << 31;

/// One column of one row group.
pub(super) enum Chunk {
    Pages(Format, Pages),
    Constant(ScalarValue, usize),
    /// So many numbers, from the first on.
    Counting(i64, usize),
}

impl Chunk {
    pub fn pages(&mut self) -> Option<&mut Pages> {
        match self {
            Self::Pages(_, pages) => Some(pages),
            Self::Constant(..) | Self::Counting(..) => None,
        }
    }

    fn compressed(&self) -> Option<&[u8]> {
        match self {
            Self::Pages(_, pages) => pages.compressed(),
            Self::Constant(..) | Self::Counting(..) => None,
        }
    }
}

/// The `Page` of `decode.cuh`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct DevicePage {
    data: u64,
    levels: u64,
    dictionary: u64,
    values: u64,
    valid: u64,
    scratch: u64,
    heap: u64,
    heap_bytes: u64,
    status: u64,
    kept_levels: u64,
    row_count: u64,
    factor: i64,
    data_bytes: u32,
    level_bytes: u32,
    dictionary_values: u32,
    rows: u32,
    nulls: u32,
    encoding: u32,
    storage: u32,
    level_place: u32,
    stored_bytes: u32,
    bytes: u32,
    valid_level: u32,
    repetitions: u32,
    repetition_bytes: u32,
    is_first: u32,
}

/// The pages of all a morsel's columns, which share each launch.
#[derive(Default)]
struct Launches {
    direct: Direct,
    inflater: Inflater,
    dictionaries: Vec<DevicePage>,
    pages: Vec<DevicePage>,
    /// Those that write their values out first, and the column of each.
    heaped: Vec<(usize, DevicePage)>,
    scratch: Vec<Buffer>,
    /// One for each column, in their order.
    constants: Vec<DeviceBatch>,
}

fn pages_of<'a>(
    chunks: impl IntoIterator<Item = &'a Chunk, IntoIter: Clone>,
) -> impl Iterator<Item = (&'a Format, &'a Page)> + Clone {
    let stored = chunks.into_iter().filter_map(|chunk| match chunk {
        Chunk::Pages(format, pages) => Some(pages.list.iter().map(move |page| (format, page))),
        Chunk::Constant(..) | Chunk::Counting(..) => None,
    });
    stored.flatten()
}

/// How many rows `chunks` decode to, and which of those are wanted.
fn decoded_rows(chunks: &[Chunk]) -> (usize, Vec<Range<usize>>) {
    let (mut first, mut kept) = (0, Vec::new());
    for chunk in chunks {
        first += match chunk {
            Chunk::Pages(_, pages) => {
                for range in &pages.kept {
                    append(&mut kept, first + range.start..first + range.end);
                }
                pages.rows()
            }
            Chunk::Constant(_, rows) | Chunk::Counting(_, rows) => {
                append(&mut kept, first..first + rows);
                *rows
            }
        };
    }
    (first, kept)
}

/// What a page takes as it is stored, inflated, and for its dictionary or its scratch, where a value has so many `bytes`.
fn page_bytes((format, page): (&Format, &Page), bytes: usize) -> [usize; 3] {
    let row_bytes = match page.encoding {
        _ if page.kind == PageKind::Dictionary => bytes,
        DELTA_LENGTH | DELTA_PREFIX => 3 * size_of::<u32>(),
        _ => usize::from(format.has_levels()) * size_of::<u32>(),
    };
    let inflating = page.codec.as_ref().map_or(0, Codec::scratch_bytes);
    // Inflating is over before decoding starts, so they share the scratch.
    let scratch = inflating.max(page.values as usize * row_bytes);
    [
        page.levels.len() + page.data.len(),
        page.inflated_bytes().next_multiple_of(16),
        scratch.next_multiple_of(16),
    ]
}

/// The device memory that decoding `chunks` and storing their column take, with `more_bytes` for each value.
pub(super) fn decoding_bytes(chunks: &[Chunk], value_bytes: usize, more_bytes: usize) -> usize {
    let each = pages_of(chunks).map(|page| {
        let tables =
            page.1.codec.as_ref().map_or(0, Codec::table_bytes) + 2 * size_of::<DevicePage>();
        page_bytes(page, value_bytes).iter().sum::<usize>() + tables
    });
    let (rows, kept) = decoded_rows(chunks);
    let kept: usize = kept.iter().map(Range::len).sum();
    each.sum::<usize>()
        + usize::from(kept < rows) * rows * (value_bytes + 1)
        + kept * (2 * value_bytes + 1 + more_bytes)
}

/// The program for the usual pages, or for any.
fn program(any_page: bool) -> String {
    format!("constexpr bool ANY_PAGE = {any_page};\n#include \"decode.cuh\"\n")
}

pub(crate) fn fixed_sources() -> Vec<String> {
    let decoding = [false, true].map(program);
    Vec::from_iter(
        inflate::fixed_sources()
            .into_iter()
            .chain(decoding)
            .chain([LEVELS.into()]),
    )
}

impl DevicePage {
    fn is_usual(&self) -> bool {
        !matches!(self.encoding, DELTA | DELTA_LENGTH | DELTA_PREFIX | SPLIT)
            && self.storage != Storage::Int96 as u32
    }
}

/// Uploads all the pages in one copy, before any kernel that a later copy would have to wait for, and launches each kernel on its own.
///
/// # Safety
/// The pages must be what the kernels take, with addresses that were given out for `stream`.
unsafe fn launch(stream: &Stream, mut inflater: Inflater, rounds: &[&[DevicePage]]) -> Result<()> {
    let mut table = inflater.table();
    let mut first = table.len();
    for pages in rounds {
        table.extend_from_slice(bytemuck::cast_slice(pages));
    }
    let table = stream.upload(&table)?;
    // SAFETY: the caller vouches for the pages, and the table starts with the inflater's.
    unsafe { inflater.launch(stream, table.address())? };
    for pages in rounds.iter().filter(|pages| !pages.is_empty()) {
        let module = stream.module(&program(!pages.iter().all(DevicePage::is_usual)))?;
        let kernel = module.kernel(c"decode", Block::of(PAGE_THREADS))?;
        // SAFETY: the caller vouches for the pages, and each has a block.
        unsafe { stream.launch(&kernel, pages.len(), &[&(table.address() + first as u64)])? };
        first += size_of_val(*pages);
    }
    Ok(())
}

impl Launches {
    /// Uploads the `chunks` of column number `index`, and gives the buffers that its text may point into, unless a page
    /// does not inflate. A word for the rows of each chunk follows the `status`.
    fn add(
        &mut self,
        stream: &Stream,
        index: usize,
        (field, chunks): (&FieldRef, &[Chunk]),
        (column, kept_levels): (&DeviceColumn, Option<&Buffer>),
        status: u64,
    ) -> Result<Option<Vec<Arc<Buffer>>>> {
        let (bytes, pages) = (column.layout.kind.bytes(), pages_of(chunks));
        let [inflated, scratch] = [1, 2].map(|part| {
            pages
                .clone()
                .map(|page| page_bytes(page, bytes)[part])
                .sum::<usize>()
        });
        let is_staged = |chunk: &&Chunk| {
            let chunk = chunk.compressed();
            chunk.is_none_or(|chunk| self.direct.address_of(chunk).is_none())
        };
        let staged = pages_of(chunks.iter().filter(is_staged));
        let stored = staged.map(|page| page_bytes(page, bytes)[0]).sum();
        let constants = constants(stream, field, chunks)?;
        // Kernels load whole words, so no byte may be unwritten.
        let (inflated, scratch) = (stream.zeroed(inflated)?, stream.allocate(scratch)?);
        let (mut next_inflated, mut next_scratch, mut next_constant) = (
            inflated.address(),
            scratch.address(),
            match constants.range.is_empty() {
                true => 0,
                false => constants.values(stream, 0)?,
            },
        );
        let (mut uploader, mut row) = (Uploader::new(stream, stored)?, 0);
        let mut next_rows = |rows: usize| {
            let first = row;
            row += rows as u64;
            DevicePage {
                values: column.values.address() + first * bytes as u64,
                valid: column
                    .validity
                    .as_ref()
                    .map_or(0, |valid| valid.address() + first),
                kept_levels: kept_levels.map_or(0, |levels| levels.address() + 2 * first),
                rows: rows as u32,
                nulls: u32::MAX,
                bytes: bytes as u32,
                status,
                ..DevicePage::default()
            }
        };
        for (chunk, row_count) in chunks
            .iter()
            .zip((status..).step_by(size_of::<u32>()).skip(1))
        {
            let (format, pages) = match chunk {
                Chunk::Pages(format, pages) => (format, pages),
                Chunk::Counting(number, rows) => {
                    for first in (0..*rows).step_by(CONSTANT_PAGE_ROWS) {
                        self.pages.push(DevicePage {
                            encoding: COUNTING,
                            factor: number.wrapping_add(first as i64),
                            nulls: 0,
                            ..next_rows(CONSTANT_PAGE_ROWS.min(rows - first))
                        });
                    }
                    continue;
                }
                Chunk::Constant(value, rows) => {
                    for first in (0..*rows).step_by(CONSTANT_PAGE_ROWS) {
                        let page = next_rows(CONSTANT_PAGE_ROWS.min(rows - first));
                        let nulls = page.rows * u32::from(value.is_null());
                        self.pages.push(DevicePage {
                            encoding: CONSTANT,
                            dictionary: next_constant,
                            dictionary_values: 1,
                            nulls,
                            ..page
                        });
                    }
                    next_constant += bytes as u64;
                    continue;
                }
            };
            let (mut dictionary, mut bodies) = (DevicePage::default(), pages.bodies());
            let mut is_first = true;
            for page in &pages.list {
                let Some(body) = bodies.next().filter(|body| body.len() == page.data.end) else {
                    return Ok(None);
                };
                let is_dictionary = page.kind == PageKind::Dictionary;
                let first = self.direct.address_of(&body);
                let levels = first.unwrap_or(uploader.next_address());
                if first.is_none() {
                    uploader.write(&body)?;
                }
                let (mut data, mut data_bytes) =
                    (levels + page.data.start as u64, page.data.len() as u32);
                if let Some(codec) = &page.codec {
                    let place = Place {
                        input: data,
                        input_bytes: data_bytes,
                        output: next_inflated,
                        output_bytes: page.inflated_bytes() as u32,
                        scratch: next_scratch,
                        status,
                    };
                    self.inflater.add(codec, place);
                    (data, data_bytes) = (place.output, place.output_bytes);
                }
                let (nulls, level_place, repetition_bytes) = match page.kind {
                    PageKind::Dictionary => (u32::MAX, 0, 0),
                    PageKind::V1 { .. } => (u32::MAX, LEVELS_IN_DATA, 0),
                    PageKind::V2 {
                        nulls,
                        repetition_bytes,
                        ..
                    } => (nulls, LEVELS_APART, repetition_bytes as u32),
                };
                let own = DevicePage {
                    data,
                    data_bytes,
                    levels,
                    level_bytes: page.levels.len() as u32,
                    level_place: level_place * u32::from(format.has_levels()),
                    valid_level: format.valid_level,
                    repetitions: format.repetitions,
                    repetition_bytes,
                    row_count,
                    is_first: is_first.into(),
                    nulls,
                    dictionary: dictionary.values,
                    dictionary_values: dictionary.rows,
                    scratch: next_scratch,
                    encoding: page.encoding,
                    storage: format.storage as u32,
                    stored_bytes: format.stored_bytes,
                    factor: format.factor,
                    ..next_rows(if is_dictionary {
                        0
                    } else {
                        page.values as usize
                    })
                };
                is_first &= is_dictionary;
                if is_dictionary {
                    dictionary = DevicePage {
                        values: next_scratch,
                        valid: 0,
                        rows: page.values,
                        ..own
                    };
                    self.dictionaries.push(dictionary);
                } else if matches!(page.encoding, DELTA_PREFIX | SPLIT) {
                    self.heaped.push((index, own));
                } else {
                    self.pages.push(own);
                }
                let [_, inflated, scratch] = page_bytes((format, page), bytes);
                (next_inflated, next_scratch) = (
                    next_inflated + inflated as u64,
                    next_scratch + scratch as u64,
                );
            }
        }
        let (stored, mut heaps) = (uploader.finish()?, constants.heaps.clone());
        heaps.push(Arc::new(inflated));
        match pages.clone().all(|(_, page)| page.codec.is_some()) {
            true => self.scratch.push(stored),
            false => heaps.push(Arc::new(stored)),
        }
        self.scratch.push(scratch);
        self.constants.push(constants);
        Ok(Some(heaps))
    }

    /// Decodes the pages that need a heap, and adds those to their columns' `heaps`. It says whether all could have one.
    ///
    /// # Safety
    /// As for [`launch`].
    unsafe fn decode_heaped(
        &mut self,
        stream: &Stream,
        heaps: &mut [Vec<Arc<Buffer>>],
    ) -> Result<bool> {
        let sizes = stream.zeroed(self.heaped.len() * size_of::<u64>())?;
        let addresses = (sizes.address()..).step_by(size_of::<u64>());
        let mut pages = Vec::from_iter(self.heaped.iter().zip(addresses).map(
            |((_, page), heap_bytes)| DevicePage {
                heap_bytes,
                ..*page
            },
        ));
        // SAFETY: the caller vouches for the pages, and each has a word for its size.
        unsafe { launch(stream, Inflater::default(), &[&pages])? };
        let sizes = stream.download::<u64>(&sizes, 0, pages.len())?;
        if sizes.iter().any(|size| *size > MOST_HEAP_BYTES) {
            return Ok(false);
        }
        let mut first = 0;
        for alike in self.heaped.chunk_by(|a, b| a.0 == b.0) {
            let own = first..first + alike.len();
            let heap = stream
                .zeroed(sizes[own.clone()].iter().sum::<u64>().next_multiple_of(8) as usize)?;
            let mut next = heap.address();
            for index in own {
                (pages[index].heap, next) = (next, next + sizes[index]);
            }
            heaps[alike[0].0].push(Arc::new(heap));
            first += alike.len();
        }
        // SAFETY: each page now has the heap that it asked for.
        unsafe { launch(stream, Inflater::default(), &[&pages]).map(|()| true) }
    }
}

/// A column with the value of each of the constant `chunks`, or no column if there are none.
fn constants(stream: &Stream, field: &FieldRef, chunks: &[Chunk]) -> Result<DeviceBatch> {
    let schema = Arc::new(Schema::new([Arc::clone(field)]));
    let batches = chunks.iter().filter_map(|chunk| match chunk {
        Chunk::Constant(value, _) => Some(
            value
                .to_array()
                .and_then(|array| Ok(RecordBatch::try_new(Arc::clone(&schema), vec![array])?)),
        ),
        Chunk::Pages(..) | Chunk::Counting(..) => None,
    });
    match &batches.collect::<Result<Vec<_>>>()?[..] {
        [] => Ok(DeviceBatch::default()),
        batches => upload(stream, &schema, batches, &[0]),
    }
}

/// A column and, if its format keeps them, its levels and their number.
type Leaf = (StoredColumn, Option<(Arc<DeviceColumn>, usize)>);

/// The plain column of each field, whose chunks keep as many rows as `sizes` say, unless a page is not as it should be.
pub(super) fn decode(
    stream: &Stream,
    leaves: &[&(FieldRef, Vec<Chunk>)],
    sizes: &[usize],
) -> Result<Option<Vec<Leaf>>> {
    let status_words = 1 + sizes.len();
    let status = stream.zeroed(leaves.len() * status_words * size_of::<u32>())?;
    let chunks = leaves.iter().flat_map(|leaf| &leaf.1);
    let mut launches = Launches {
        direct: Direct::upload(stream, chunks.filter_map(Chunk::compressed))?,
        ..Launches::default()
    };
    let (mut columns, mut heaps) = (Vec::new(), Vec::new());
    for (index, (field, chunks)) in leaves.iter().enumerate() {
        assert_eq!(chunks.len(), sizes.len());
        let layout = Layout::plain(field)
            .ok_or_else(|| internal_datafusion_err!("{field} cannot be decoded"))?;
        let may_have_nulls = chunks.iter().any(|chunk| match chunk {
            Chunk::Pages(format, _) => format.has_levels(),
            Chunk::Constant(value, _) => value.is_null(),
            Chunk::Counting(..) => false,
        });
        let column = DeviceColumn::allocate(
            stream,
            &Layout {
                nullable: may_have_nulls,
                ..layout.clone()
            },
            decoded_rows(chunks).0,
        )?;
        let keeps_levels =
            matches!(chunks.first(), Some(Chunk::Pages(format, _)) if format.keeps_levels);
        let levels = keeps_levels
            .then(|| stream.zeroed(size_of::<u16>() * decoded_rows(chunks).0))
            .transpose()?;
        let status = status.address() + (index * status_words * size_of::<u32>()) as u64;
        let Some(own) = launches.add(
            stream,
            index,
            (field, chunks),
            (&column, levels.as_ref()),
            status,
        )?
        else {
            return Ok(None);
        };
        heaps.push(own);
        columns.push((DeviceColumn { layout, ..column }, levels));
    }
    // SAFETY: each page lies in its buffers, which are alive, and its rows lie in its column. The kernels
    // check all that the pages' bytes say.
    unsafe {
        launch(
            stream,
            std::mem::take(&mut launches.inflater),
            &[&launches.dictionaries, &launches.pages],
        )?;
        if !launches.heaped.is_empty() && !launches.decode_heaped(stream, &mut heaps)? {
            return Ok(None);
        }
    }
    let status = stream.download::<u32>(&status, 0, leaves.len() * status_words)?;
    let mut stored = Vec::new();
    for (index, ((mut column, levels), mut heaps)) in columns.into_iter().zip(heaps).enumerate() {
        let (own, chunks) = (
            &status[index * status_words..][..status_words],
            &leaves[index].1,
        );
        let (status, counted) = (own[0], own[1..].iter().map(|rows| *rows as usize));
        if pages_of(chunks).any(|(format, _)| format.repetitions > 0)
            && !counted.eq(sizes.iter().copied())
        {
            return Ok(None);
        }
        column.validity.take_if(|_| status & HAS_NULLS == 0);
        if status & FAILED != 0 || (!column.layout.nullable && column.validity.is_some()) {
            return Ok(None);
        }
        if status & HAS_LONG_TEXT == 0 {
            heaps = launches.constants[index].heaps.clone();
        }
        let (decoded, kept) = decoded_rows(chunks);
        let column = match decoded == kept.iter().map(Range::len).sum::<usize>() {
            true => Arc::new(column),
            false => trimmed(stream, &column, kept)?,
        };
        let levels = levels.map(|values| DeviceColumn {
            layout: Layout::of(&DataType::UInt16, Kind::U16, false),
            values,
            validity: None,
        });
        stored.push((
            StoredColumn { column, heaps },
            levels.map(Arc::new).zip(Some(decoded)),
        ));
    }
    Ok(Some(stored))
}

/// A column of the same layout that has only the `kept` rows.
fn trimmed(
    stream: &Stream,
    column: &DeviceColumn,
    kept: Vec<Range<usize>>,
) -> Result<Arc<DeviceColumn>> {
    let segments = Vec::from_iter(kept.into_iter().map(|rows| (column, rows)));
    let mut trimmed = DeviceColumn::concatenate(stream, &column.layout, &segments)?;
    // Operators are bound to the field's layout, which is nullable even where a morsel has no null.
    if let Some(trimmed) = Arc::get_mut(&mut trimmed) {
        trimmed.layout = column.layout.clone();
    }
    Ok(trimmed)
}
