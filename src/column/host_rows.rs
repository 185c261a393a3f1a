//! Rows that have left the device, packed to the bit. They hold no device address, so any of them can go back.

use std::fs::File;
use std::io::Write;
use std::ops;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use datafusion::common::{Result, resources_err};

use super::bits::{Field, packed_bytes};
use super::recode::Source;
use super::text::{Strings, Views, views_of_ends};
use super::{DeviceBatch, DeviceColumn, Kind, Layout, Range, StoredColumn};
use crate::copies::{PIECE_BYTES, append};
use crate::device::{self, Buffer, GRAIN, Pages, Stream, Uploader};

/// Less is staged, as a copy of its own would take longer.
const LEAST_DIRECT_BYTES: usize = 64 << 10;
const OFFSET_BITS: u32 = 32;

#[derive(Debug)]
pub(crate) struct HostRows {
    pub rows: usize,
    pub bytes: usize,
    columns: Vec<Arrays>,
    place: Place,
}

#[derive(Debug)]
enum Place {
    Pageable(Vec<u8>),
    Locked(Arc<Pages>),
    /// From that offset on.
    File(Arc<File>, u64),
}

/// One column. The values of plain text are Arrow's offsets, into the bytes from `heap` on.
#[derive(Debug)]
struct Arrays {
    values: Array,
    validity: Option<Array>,
    heap: Option<usize>,
}

/// Distances from `least`, of so many `bits`, from the byte `start` on.
#[derive(Clone, Copy, Debug)]
struct Array {
    start: usize,
    bits: u32,
    least: i128,
}

/// Some rows of one [`HostRows`], or some of its bytes.
type HostSlice<'a> = (&'a HostRows, ops::Range<usize>);

impl Array {
    /// The whole vectors that hold these `rows`, and the bit at which they start there.
    fn cover(self, rows: &ops::Range<usize>) -> (ops::Range<usize>, u64) {
        let bit = rows.start * self.bits as usize;
        let first = bit / 8 / GRAIN * GRAIN;
        (
            self.start + first..self.start + packed_bytes(rows.end, self.bits),
            (bit - 8 * first) as u64,
        )
    }
}

/// The pieces of device memory that make up one [`HostRows`].
#[derive(Default)]
struct Pieces<'a> {
    all: Vec<(Piece<'a>, ops::Range<usize>, usize)>,
    bytes: usize,
}

enum Piece<'a> {
    New(Buffer),
    Old(&'a Buffer),
}

impl Piece<'_> {
    fn buffer(&self) -> &Buffer {
        match self {
            Self::New(buffer) => buffer,
            Self::Old(buffer) => buffer,
        }
    }
}

impl<'a> Pieces<'a> {
    /// Adds these `bytes` of `piece`, and says where they will start.
    fn add(&mut self, piece: Piece<'a>, bytes: ops::Range<usize>) -> usize {
        let start = self.bytes;
        self.bytes += bytes.len().next_multiple_of(GRAIN);
        self.all.push((piece, bytes, start));
        start
    }

    fn add_new(&mut self, buffer: Buffer, bytes: usize) -> usize {
        self.add(Piece::New(buffer), 0..bytes)
    }

    /// Adds the `rows` of an array with so many `bits`. They are packed if they lie in a narrower `range`.
    fn add_array(
        &mut self,
        stream: &Stream,
        (values, bits): (&'a Buffer, u32),
        rows: &ops::Range<usize>,
        range: Option<Range>,
    ) -> Result<Array> {
        let range = range.filter(|range| range.bits() <= 64 && range.bits() < bits);
        let Some(range) = range else {
            let [first, end] = [rows.start, rows.end].map(|row| row * bits as usize);
            assert!(first.is_multiple_of(8));
            let start = self.add(Piece::Old(values), first / 8..end.div_ceil(8));
            return Ok(Array {
                start,
                bits,
                least: 0,
            });
        };
        let packed =
            Field::of(stream, values, bits, rows.start)?.packed(stream, rows.len(), range)?;
        let (bits, least) = (range.bits().max(1), range.least);
        let start = self.add_new(packed, packed_bytes(rows.len(), bits));
        Ok(Array { start, bits, least })
    }

    /// Appends them to `target`.
    fn download(&self, stream: &Stream, target: &mut Vec<u8>) -> device::Result<()> {
        if self.bytes > PIECE_BYTES {
            // The cores that copy serve all streams, so they must not wait for this one's kernels.
            stream.synchronize()?;
        }
        let sizes = self.all.iter().map(|it| it.1.len().next_multiple_of(GRAIN));
        append(target, sizes, |piece, target| {
            let (mut ranges, mut places) = (Vec::new(), Vec::new());
            for (index, part) in &piece.parts {
                let (source, bytes, place) = &self.all[*index];
                let [first, end] = [part.start, part.end].map(|at| bytes.end.min(bytes.start + at));
                ranges.push((source.buffer(), first..end));
                places.push(place + part.start - piece.place.start);
            }
            stream.download_all(&ranges, |index, bytes| {
                target[places[index]..][..bytes.len()].copy_from_slice(bytes);
                places[index] += bytes.len();
            })
        })
    }
}

impl HostRows {
    /// A copy of all the columns of `batch`, as they are encoded. It is page-locked if it `is_lasting`, and the host allows.
    pub fn download(stream: &Stream, batch: &DeviceBatch, is_lasting: bool) -> Result<Self> {
        batch.read_heaps_on(stream)?;
        let (mut pieces, mut columns) = (Pieces::default(), Vec::new());
        for (index, range) in batch.ranges(stream)?.into_iter().enumerate() {
            let (column, rows) = (batch.column(index)?, &batch.range);
            let (values, heap) = if column.layout.stored() == Kind::Text {
                let first = (batch.values(stream, index)?, 2);
                // SAFETY: the views and their heaps were given out for this stream, and are borrowed.
                let views = unsafe { Views::measure(stream, first, rows.len(), Strings::All)? };
                if views.heap_bytes > i32::MAX as usize {
                    return resources_err!("a column has over 2 GiB of text");
                }
                let [offsets, heap] = views.flatten()?;
                let offsets = Array {
                    start: pieces.add_new(offsets, size_of::<u32>() * (rows.len() + 1)),
                    bits: OFFSET_BITS,
                    least: 0,
                };
                (offsets, Some(pieces.add_new(heap, views.heap_bytes)))
            } else {
                let values = (&column.values, column.layout.bits());
                (pieces.add_array(stream, values, rows, range)?, None)
            };
            let validity = column.validity.as_ref().map(|valid| {
                let valid = (valid, column.layout.validity_bits());
                pieces.add_array(stream, valid, rows, Kind::Bool.range())
            });
            columns.push(Arrays {
                values,
                validity: validity.transpose()?,
                heap,
            });
        }
        let place = if is_lasting && pieces.bytes >= LEAST_DIRECT_BYTES {
            let pages = Pages::new(pieces.bytes, |bytes| pieces.download(stream, bytes))?;
            match pages.lock(stream.device()) {
                true => Place::Locked(Arc::new(pages)),
                false => Place::Pageable(pages.to_vec()),
            }
        } else {
            let mut bytes = Vec::with_capacity(pieces.bytes);
            pieces.download(stream, &mut bytes)?;
            Place::Pageable(bytes)
        };
        Ok(Self {
            rows: batch.rows(),
            bytes: pieces.bytes,
            columns,
            place,
        })
    }

    /// Moves them to the end of `file`, which has `offset` bytes and which `writer` appends to.
    pub fn move_to(
        &mut self,
        writer: &mut impl Write,
        file: &Arc<File>,
        offset: u64,
    ) -> std::io::Result<()> {
        if let Place::Pageable(bytes) = &self.place {
            writer.write_all(bytes)?;
            self.place = Place::File(Arc::clone(file), offset);
        }
        Ok(())
    }

    fn read(&self, start: usize, target: &mut [u8]) -> std::io::Result<()> {
        let all = match &self.place {
            Place::Pageable(all) => &all[..],
            Place::Locked(all) => &all[..],
            Place::File(file, offset) => return file.read_exact_at(target, offset + start as u64),
        };
        target.copy_from_slice(&all[start..][..target.len()]);
        Ok(())
    }

    /// A new buffer with these bytes of each of the `sources`, end to end.
    fn send(stream: &Stream, sources: &[HostSlice]) -> Result<Buffer> {
        fn direct<'a>((all, bytes): &HostSlice<'a>) -> Option<&'a Arc<Pages>> {
            match &all.place {
                Place::Locked(pages) if bytes.len() >= LEAST_DIRECT_BYTES => Some(pages),
                _ => None,
            }
        }
        let mut uploader = Uploader::new(stream, sources.iter().map(|it| it.1.len()).sum())?;
        for run in sources.chunk_by(|a, b| direct(a).or(direct(b)).is_none()) {
            match direct(&run[0]) {
                Some(pages) => uploader.write_locked(pages, run[0].1.clone())?,
                None => uploader.write_all(run.iter().map(|it| it.1.len()), |at, first, to| {
                    Result::<_>::Ok(run[at].0.read(run[at].1.start + first, to)?)
                })?,
            }
        }
        Ok(uploader.finish()?)
    }

    /// The bytes of the text of these `rows` in the column at `index`, counted from its heap's start.
    fn text(&self, index: usize, rows: &ops::Range<usize>) -> Result<ops::Range<usize>> {
        let offset = |row: usize| -> Result<usize> {
            let mut bytes = [0; size_of::<u32>()];
            self.read(
                self.columns[index].values.start + bytes.len() * row,
                &mut bytes,
            )?;
            Ok(u32::from_le_bytes(bytes) as usize)
        };
        Ok(offset(rows.start)?..offset(rows.end)?)
    }

    /// The bytes of these `rows` that their layouts do not show: those of their plain text.
    pub fn text_bytes(&self, rows: &ops::Range<usize>) -> Result<usize> {
        let texts = (0..self.columns.len()).filter(|index| self.columns[*index].heap.is_some());
        texts.map(|index| Ok(self.text(index, rows)?.len())).sum()
    }

    /// These `rows` of its only column, which was downloaded in the packed `layout`. They must start at a whole vector.
    pub(super) fn upload_packed(
        &self,
        stream: &Stream,
        layout: Layout,
        rows: &ops::Range<usize>,
    ) -> Result<DeviceColumn> {
        let upload = |array: Array| -> Result<Buffer> {
            let (bytes, bit) = array.cover(rows);
            assert!(bit == 0 && array.least == 0);
            Self::send(stream, &[(self, bytes)])
        };
        Ok(DeviceColumn {
            values: upload(self.columns[0].values)?,
            validity: self.columns[0].validity.map(upload).transpose()?,
            layout,
        })
    }

    /// All the `slices`, which were downloaded from columns that are encoded as `layouts`. The text of dictionaries
    /// is not among the result's heaps.
    pub fn upload(
        stream: &Stream,
        layouts: &[Layout],
        slices: &[HostSlice],
    ) -> Result<DeviceBatch> {
        let slices = Vec::from_iter(slices.iter().filter(|slice| !slice.1.is_empty()).cloned());
        let column =
            |(index, layout)| Self::upload_column(stream, (index, layout), &slices).map(Some);
        let columns = layouts.iter().enumerate().map(column);
        let rows = slices.iter().map(|slice| slice.1.len()).sum();
        Ok(DeviceBatch::of_columns(
            columns.collect::<Result<Vec<_>>>()?,
            rows,
        ))
    }

    fn upload_column(
        stream: &Stream,
        (index, layout): (usize, &Layout),
        slices: &[HostSlice],
    ) -> Result<StoredColumn> {
        let is_text = layout.stored() == Kind::Text;
        // A text goes by its end.
        let arrays = |(all, rows): &HostSlice| {
            let (
                Arrays {
                    values, validity, ..
                },
                skipped,
            ) = (&all.columns[index], usize::from(is_text));
            let values = (*values, rows.start + skipped..rows.end + skipped);
            [Some(values), validity.map(|valid| (valid, rows.clone()))]
        };
        let covers = slices.iter().flat_map(|slice| {
            let arrays = arrays(slice).into_iter().flatten();
            arrays.map(|(array, rows)| (slice.0, array.cover(&rows).0))
        });
        let packed = Self::send(stream, &Vec::from_iter(covers))?;
        let (mut sources, mut texts, mut text_bytes) = (Vec::new(), Vec::new(), 0);
        let mut address = packed.address();
        for slice @ (all, rows) in slices {
            let mut next = |(array, rows): (Array, ops::Range<usize>)| {
                let (bytes, bit) = array.cover(&rows);
                let first = 8 * address + bit;
                address += bytes.len() as u64;
                Field {
                    first,
                    bits: array.bits,
                }
            };
            let ([values, valid], own) = (arrays(slice), &all.columns[index]);
            let mut offset = own.values.least;
            if let Some(heap) = own.heap {
                let text = all.text(index, rows)?;
                offset = text_bytes as i128 - text.start as i128;
                text_bytes += text.len();
                texts.push((*all, heap + text.start..heap + text.end));
            }
            sources.push(Source {
                values: values.map(&mut next).expect("a column has values"),
                valid: valid.map(next),
                table: 0,
                offset,
                rows: rows.len(),
            });
        }
        // SAFETY: the sources lie in what was just uploaded, and were packed from this encoding.
        let unpack =
            |layout| unsafe { DeviceColumn::of_sources(stream, layout, &sources, is_text) };
        if !is_text {
            return Ok(StoredColumn {
                column: Arc::new(unpack(layout)?),
                heaps: Vec::new(),
            });
        }
        let ends = unpack(&Layout::of(&layout.data_type, Kind::U64, false))?;
        let (heap, rows) = (
            Self::send(stream, &texts)?,
            sources.iter().map(|source| source.rows).sum(),
        );
        let column = DeviceColumn {
            // SAFETY: each row has an end in the heap.
            values: unsafe { views_of_ends(stream, (ends.values.address(), 0), &heap, rows)? },
            layout: Layout {
                nullable: ends.validity.is_some(),
                ..layout.clone()
            },
            validity: ends.validity,
        };
        Ok(StoredColumn {
            column: Arc::new(column),
            heaps: vec![Arc::new(heap)],
        })
    }
}
