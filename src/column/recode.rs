//! Stores rows in another encoding. No kernel depends on a column's type.

use std::ffi::CStr;
use std::ops;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::bits::Field;
use super::{DeviceBatch, DeviceColumn, Dictionary, Encoding, Kind, Layout, Range};
use crate::device::{Block, Buffer, Kernel, Result, Stream};
use crate::primitives::{ROW_THREADS, tuned};

pub(super) const RECODE: &str = "#include \"recode.cuh\"\n";
const BLOCK_ROWS: usize = tuned("RECODE_ROWS");
/// A thread that measures takes so many rows at least, as its block's reduction is long.
const MEASURED_ROWS: usize = 32;

/// Some rows of a column.
pub(crate) struct Stretch<'a> {
    pub column: &'a DeviceColumn,
    pub rows: ops::Range<usize>,
    /// For text that goes to another dictionary: the new codes of these rows, or of the old dictionary's
    /// entries, and where they start.
    pub codes: Option<(&'a Buffer, usize)>,
}

/// So many `rows` on the device. Each value is a place in `table`, if there is one, and else has `offset` added.
pub(super) struct Source {
    pub values: Field,
    pub valid: Option<Field>,
    pub table: u64,
    pub offset: i128,
    pub rows: usize,
}

/// The `Stretch` of the kernel.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Tile {
    values: u64,
    valid: u64,
    table: u64,
    offset: [u64; 2],
    first: u64,
    rows: u32,
    bits: u16,
    validity_bits: u16,
}

fn kernel(stream: &Stream, name: &'static CStr) -> Result<Kernel> {
    stream.module(RECODE)?.kernel(name, Block::of(ROW_THREADS))
}

fn least(layout: &Layout) -> i128 {
    match layout.encoding {
        Encoding::Narrow(range) => range.least,
        _ => 0,
    }
}

impl Stretch<'_> {
    /// What stores it in `layout`.
    fn source(&self, stream: &Stream, layout: &Layout) -> Result<Source> {
        let Self {
            column,
            rows,
            codes,
        } = self;
        let old = &column.layout;
        let mut values = Field::of(stream, &column.values, old.bits(), rows.start)?;
        let valid = column.validity.as_ref();
        let valid = valid.map(|valid| Field::of(stream, valid, old.validity_bits(), rows.start));
        let codes = codes.map(|(codes, first)| Field::of(stream, codes, layout.bits(), first));
        let table = match (&old.encoding, codes.transpose()?) {
            (Encoding::Dictionary(_), Some(codes)) => codes.first / 8,
            (Encoding::Dictionary(old), None) if layout.encoding == Encoding::Plain => {
                old.views.read_on(stream)?
            }
            (_, codes) => {
                values = codes.unwrap_or(values);
                0
            }
        };
        Ok(Source {
            values,
            valid: valid.transpose()?,
            table,
            offset: least(old).wrapping_sub(least(layout)),
            rows: rows.len(),
        })
    }
}

impl Source {
    /// The tiles that store it from row `first` on.
    fn tiles(&self, first: usize) -> impl Iterator<Item = Tile> {
        (0..self.rows).step_by(BLOCK_ROWS).map(move |row| {
            let valid = self.valid.unwrap_or_default().from(row);
            Tile {
                values: self.values.from(row).first,
                valid: valid.first,
                table: self.table,
                offset: bytemuck::cast(self.offset),
                first: (first + row) as u64,
                rows: BLOCK_ROWS.min(self.rows - row) as u32,
                bits: self.values.bits as u16,
                validity_bits: valid.bits as u16,
            }
        })
    }
}

impl DeviceColumn {
    /// One column of all the `stretches`, in the encoding of `layout` and not packed. It is nullable only if one of
    /// them has nulls.
    ///
    /// # Safety
    /// The stretches must lie in their columns and codes, and the encoding must hold all their values.
    pub unsafe fn recode(
        stream: &Stream,
        layout: &Layout,
        stretches: &[Stretch],
    ) -> Result<Arc<Self>> {
        let layout = Layout {
            is_packed: false,
            ..layout.clone()
        };
        let sources = stretches
            .iter()
            .map(|stretch| stretch.source(stream, &layout));
        let sources = sources.collect::<Result<Vec<_>>>()?;
        // SAFETY: the caller vouches for them.
        unsafe {
            Self::of_sources(stream, &layout, &sources, layout.data_type.is_nested()).map(Arc::new)
        }
    }

    /// The same, of `sources`. A null's value becomes 0, unless it `keeps_values`.
    ///
    /// # Safety
    /// Their arrays must be readable on `stream`.
    pub(super) unsafe fn of_sources(
        stream: &Stream,
        layout: &Layout,
        sources: &[Source],
        keeps_values: bool,
    ) -> Result<Self> {
        let nullable = sources.iter().any(|source| source.valid.is_some());
        let (mut rows, mut tiles) = (0, Vec::new());
        for source in sources {
            tiles.extend(source.tiles(rows));
            rows += source.rows;
        }
        let all = Self::allocate(
            stream,
            &Layout {
                nullable,
                ..layout.clone()
            },
            rows,
        )?;
        // The tiles of one source follow from its first.
        let tiles_on_device = (sources.len() > 1)
            .then(|| stream.upload_code(bytemuck::cast_slice(&tiles)))
            .transpose()?;
        let [table, valid] = [&tiles_on_device, &all.validity]
            .map(|buffer| buffer.as_ref().map_or(0, Buffer::address));
        let Some(first) = tiles.first() else {
            return Ok(all);
        };
        let (bytes, keeps_values) = (layout.stored().bytes() as u32, u32::from(keeps_values));
        // SAFETY: the caller vouches for the sources, and the new column has a row for each of theirs.
        unsafe {
            stream.launch(
                &kernel(stream, c"recode")?,
                tiles.len(),
                &[
                    &table,
                    first,
                    &rows,
                    &all.values.address(),
                    &valid,
                    &bytes,
                    &keeps_values,
                ],
            )?;
        }
        Ok(all)
    }
}

impl DeviceBatch {
    /// The same rows, with every column plain.
    pub fn plain(mut self, stream: &Stream) -> Result<Self> {
        if self
            .layouts()
            .iter()
            .flatten()
            .all(|layout| layout.encoding == Encoding::Plain)
        {
            return Ok(self);
        }
        for column in self.columns.iter_mut().flatten() {
            let layout = Layout {
                encoding: Encoding::Plain,
                ..column.layout.clone()
            };
            let all = Stretch {
                column,
                rows: self.range.clone(),
                codes: None,
            };
            // SAFETY: the range lies in the batch's columns.
            *column = unsafe { DeviceColumn::recode(stream, &layout, &[all])? };
        }
        Ok(Self {
            range: 0..self.rows(),
            derived: Vec::new(),
            ..self
        })
    }

    /// For each column that stores integers and is not packed, a range of what it stores. It waits for them.
    pub fn ranges(&self, stream: &Stream) -> Result<Vec<Option<Range>>> {
        let all_of = |column: &Option<Arc<DeviceColumn>>| {
            let layout = &column.as_ref()?.layout;
            layout.stored().range().filter(|_| !layout.is_packed)
        };
        let mut ranges = Vec::from_iter(self.columns.iter().map(all_of));
        let is_measured = |range: &Range| range.bits() > 1;
        let measured =
            (0..ranges.len()).filter(|index| ranges[*index].as_ref().is_some_and(is_measured));
        let (measured, kernel) = (Vec::from_iter(measured), kernel(stream, c"measure")?);
        let (rows, blocks) = (self.rows(), kernel.blocks_for(self.rows(), MEASURED_ROWS));
        let each = blocks * size_of::<[i128; 2]>();
        let bounds = stream.allocate(measured.len() * each)?;
        for (index, bounds) in measured.iter().zip((bounds.address()..).step_by(each)) {
            let bytes = self.column(*index)?.layout.stored().bytes() as u32;
            let is_signed = u32::from(ranges[*index].is_some_and(|all| all.least < 0));
            let (values, valid) = (self.values(stream, *index)?, self.validity(stream, *index)?);
            // SAFETY: the column has so many rows, and there are bounds for each block.
            unsafe {
                stream.launch(
                    &kernel,
                    blocks,
                    &[&values, &valid, &rows, &bytes, &is_signed, &bounds],
                )?
            };
        }
        let bounds = stream.download::<[i128; 2]>(&bounds, 0, measured.len() * blocks)?;
        for (index, bounds) in measured.iter().zip(bounds.chunks(blocks)) {
            let bounds = bounds
                .iter()
                .map(|[least, greatest]| Range::new(*least, *greatest));
            let range = bounds
                .reduce(Range::union)
                .filter(|range| range.least <= range.greatest);
            ranges[*index] = range.or(Some(Range::new(0, 0)));
        }
        Ok(ranges)
    }
}

impl Dictionary {
    /// The code of each of the first `rows` views of `texts`.
    ///
    /// # Safety
    /// The text of those views, and that of the dictionary, must be readable on `stream`.
    pub unsafe fn codes_of(&self, stream: &Stream, texts: &Buffer, rows: usize) -> Result<Buffer> {
        assert!(rows * Kind::Text.bytes() <= texts.len());
        let (bytes, kernel) = (
            Kind::unsigned(self.codes().bits()).bytes(),
            kernel(stream, c"find_codes")?,
        );
        let (codes, texts, views) = (
            stream.allocate(rows * bytes)?,
            texts.read_on(stream)?,
            self.views.read_on(stream)?,
        );
        // SAFETY: there is a code for each view, and the caller vouches for the text.
        unsafe {
            stream.launch(
                &kernel,
                kernel.blocks_for(rows, 1),
                &[
                    &texts,
                    &rows,
                    &views,
                    &self.len,
                    &codes.address(),
                    &(bytes as u32),
                ],
            )?;
        }
        Ok(codes)
    }
}
