//! Stores rows in another encoding. No kernel depends on a column's type.

use std::ffi::CStr;
use std::ops;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::{DeviceColumn, Dictionary, Encoding, Kind, Layout, Range};
use crate::device::{Block, Buffer, Error, Kernel, Result, Stream};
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
    bytes: u32,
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
    /// Appends the tiles that store it in `layout`, from row `first` on.
    fn cut(
        &self,
        stream: &Stream,
        layout: &Layout,
        first: usize,
        tiles: &mut Vec<Tile>,
    ) -> Result<()> {
        let Self {
            column,
            rows,
            codes,
        } = self;
        let (mut bytes, new_bytes) = (column.layout.stored().bytes(), layout.stored().bytes());
        let mut values = column.values.read_on(stream)? + (rows.start * bytes) as u64;
        let valid = column
            .validity
            .as_ref()
            .map(|valid| valid.read_on(stream))
            .transpose()?;
        let codes = codes.map(|(codes, first)| {
            Ok::<_, Error>(codes.read_on(stream)? + (first * new_bytes) as u64)
        });
        let table = match (&column.layout.encoding, codes.transpose()?) {
            (Encoding::Dictionary(_), Some(codes)) => codes,
            (Encoding::Dictionary(old), None) if layout.encoding == Encoding::Plain => {
                old.views.read_on(stream)?
            }
            (_, codes) => {
                (values, bytes) = codes.map_or((values, bytes), |codes| (codes, new_bytes));
                0
            }
        };
        let offset = bytemuck::cast(least(&column.layout).wrapping_sub(least(layout)));
        tiles.extend((0..rows.len()).step_by(BLOCK_ROWS).map(|row| Tile {
            values: values + (row * bytes) as u64,
            valid: valid.map_or(0, |valid| valid + (rows.start + row) as u64),
            table,
            offset,
            first: (first + row) as u64,
            rows: BLOCK_ROWS.min(rows.len() - row) as u32,
            bytes: bytes as u32,
        }));
        Ok(())
    }
}

impl DeviceColumn {
    /// One column of all the `stretches`, in the encoding of `layout`. It is nullable only if one of them has nulls.
    ///
    /// # Safety
    /// The stretches must lie in their columns and codes, and the encoding must hold all their values.
    pub unsafe fn recode(
        stream: &Stream,
        layout: &Layout,
        stretches: &[Stretch],
    ) -> Result<Arc<Self>> {
        let nullable = stretches
            .iter()
            .any(|stretch| stretch.column.validity.is_some());
        let (mut rows, mut tiles) = (0, Vec::new());
        for stretch in stretches {
            stretch.cut(stream, layout, rows, &mut tiles)?;
            rows += stretch.rows.len();
        }
        let all = Self::allocate(
            stream,
            &Layout {
                nullable,
                ..layout.clone()
            },
            rows,
        )?;
        // The tiles of one stretch follow from its first.
        let tiles_on_device = (stretches.len() > 1)
            .then(|| stream.upload(&tiles))
            .transpose()?;
        let [table, valid] = [&tiles_on_device, &all.validity]
            .map(|buffer| buffer.as_ref().map_or(0, Buffer::address));
        let first = tiles.first().copied().unwrap_or_else(Tile::zeroed);
        let bytes = layout.stored().bytes() as u32;
        // SAFETY: the caller vouches for the sources, and the new column has a row for each of theirs.
        unsafe {
            stream.launch(
                &kernel(stream, c"recode")?,
                tiles.len(),
                &[&table, &first, &rows, &all.values.address(), &valid, &bytes],
            )?;
        }
        Ok(Arc::new(all))
    }

    /// The least and the greatest integer in the first `rows` of each plain column, if it has any. It waits for them.
    pub fn ranges(stream: &Stream, columns: &[&Self], rows: usize) -> Result<Vec<Option<Range>>> {
        let kernel = kernel(stream, c"measure")?;
        let blocks = kernel.blocks_for(rows, MEASURED_ROWS);
        let each = blocks * size_of::<[i128; 2]>();
        let bounds = stream.allocate(columns.len() * each)?;
        for (column, bounds) in columns.iter().zip((bounds.address()..).step_by(each)) {
            let (kind, all) = (column.layout.kind, column.layout.kind.range());
            assert!(
                all.is_some()
                    && column.layout.encoding == Encoding::Plain
                    && rows * kind.bytes() <= column.values.len()
            );
            let valid = column
                .validity
                .as_ref()
                .map_or(Ok(0), |valid| valid.read_on(stream))?;
            let (values, is_signed) = (
                column.values.read_on(stream)?,
                all.is_some_and(|all| all.least < 0),
            );
            // SAFETY: the column has so many rows, and there are bounds for each block.
            unsafe {
                stream.launch(
                    &kernel,
                    blocks,
                    &[
                        &values,
                        &valid,
                        &rows,
                        &(kind.bytes() as u32),
                        &u32::from(is_signed),
                        &bounds,
                    ],
                )?
            };
        }
        let bounds = stream.download::<[i128; 2]>(&bounds, 0, columns.len() * blocks)?;
        let ranges = bounds.chunks(blocks).map(|bounds| {
            let range = bounds
                .iter()
                .map(|[least, greatest]| Range::new(*least, *greatest))
                .reduce(Range::union);
            range.filter(|range| range.least <= range.greatest)
        });
        Ok(ranges.collect())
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
