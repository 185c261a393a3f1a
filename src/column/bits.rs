//! Packs integers to the bit.

use std::sync::Arc;

use super::gather::launch;
use super::recode::RECODE;
use super::{DeviceColumn, Encoding, Kind, Layout, Range, StoredColumn};
use crate::device::{Buffer, GRAIN, Result, Stream};

/// Every so many rows, a packed array starts a whole vector.
pub(crate) const ALIGNED_ROWS: usize = 8 * GRAIN;

/// The whole vectors that so many `rows` of so many `bits` take.
pub(super) fn packed_bytes(rows: usize, bits: u32) -> usize {
    (rows * bits as usize).div_ceil(8).next_multiple_of(GRAIN)
}

/// An array on the device whose values have so many `bits`. The address of the `first` is in bits.
#[derive(Clone, Copy, Default)]
pub(super) struct Field {
    pub first: u64,
    pub bits: u32,
}

impl Field {
    /// The values of `buffer` from `row` on, for `stream`.
    pub fn of(stream: &Stream, buffer: &Buffer, bits: u32, row: usize) -> Result<Self> {
        let first = 8 * buffer.read_on(stream)?;
        Ok(Self { first, bits }.from(row))
    }

    pub fn from(self, row: usize) -> Self {
        Self {
            first: self.first + row as u64 * u64::from(self.bits),
            ..self
        }
    }

    /// Its first `rows` values, as their distances from the least of `range`. One outside it becomes any of them.
    pub fn packed(self, stream: &Stream, rows: usize, range: Range) -> Result<Buffer> {
        let (bits, least) = (range.bits().max(1), range.least as u64);
        let packed = stream.allocate(packed_bytes(rows, bits))?;
        let words = packed.len() / size_of::<u64>();
        // SAFETY: the maker of the field vouches for its rows, and the kernel writes so many words.
        unsafe {
            launch(
                stream,
                (RECODE, c"pack_bits"),
                words,
                &[
                    &self.first,
                    &self.bits,
                    &rows,
                    &least,
                    &bits,
                    &packed.address(),
                    &words,
                ],
            )?;
        }
        Ok(packed)
    }
}

impl StoredColumn {
    /// Its first `rows`, packed if they are narrow or codes.
    pub fn packed(self, stream: &Stream, rows: usize) -> Result<Self> {
        let DeviceColumn {
            layout,
            values,
            validity,
        } = &*self.column;
        if layout.is_packed || layout.encoding == Encoding::Plain {
            return Ok(self);
        }
        assert!(rows * layout.stored().bytes() <= values.len());
        let packed = Layout {
            is_packed: true,
            nullable: validity.is_some(),
            ..layout.clone()
        };
        let pack = |buffer, bits, new_bits: u32| {
            Field::of(stream, buffer, bits, 0)?.packed(
                stream,
                rows,
                Range::new(0, (1 << new_bits) - 1),
            )
        };
        let validity = validity
            .as_ref()
            .map(|valid| pack(valid, 8 * Kind::Bool.bytes() as u32, 1));
        let column = Arc::new(DeviceColumn {
            values: pack(values, layout.bits(), packed.bits())?,
            validity: validity.transpose()?,
            layout: packed,
        });
        Ok(Self { column, ..self })
    }
}

impl DeviceColumn {
    /// Whether it has no memory to spare beyond so many `rows`.
    pub fn ends_at(&self, rows: usize) -> bool {
        self.values.len() <= packed_bytes(rows, self.layout.bits())
    }
}
