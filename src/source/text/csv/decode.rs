//! Launches the kernels of `kernels/csv` on a piece of a file.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{DataType, FieldRef, Schema};
use datafusion::common::{Result, ScalarValue};

use super::CsvLayout;
use crate::column::{
    DeviceColumn, Kind, Layout, Range, StoredColumn, launch, lengths_before, relocate_text, upload,
};
use crate::device::{Buffer, Stream, Uploader, Words};

pub(crate) const FIELDS: &str = "#include \"fields.cuh\"\n";
/// One thread reads a row.
pub(super) const MOST_ROW_BYTES: usize = 1 << 20;
const SPAN: usize = 64;
const WORD: usize = size_of::<u64>();

const TEXT: u64 = 1;
const BOOLEAN: u64 = 2;
const EXACT: u64 = 3;
const FLOAT: u64 = 4;
const DATE: u64 = 5;
const TIMESTAMP: u64 = 6;
const ALWAYS_NULL: u64 = 7;

/// The `Field` of `fields.cuh`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct DeviceField {
    form: u64,
    values: u64,
    valid: u64,
    bytes: u64,
    scale: u64,
    bounds: [[u64; 2]; 2],
}

/// Where a column of the scan comes from.
pub(super) enum Origin {
    /// A place in each row.
    Field(usize),
    /// The name of a folder.
    Constant(ScalarValue),
}

/// What a scan wants of one file.
pub(super) struct Decoder {
    pub layout: CsvLayout,
    pub columns: Vec<(FieldRef, Origin)>,
}

pub(super) struct Decoded {
    pub rows: usize,
    pub columns: Vec<StoredColumn>,
    /// Where the last row that was read starts, and the last of all.
    pub last_read: usize,
    pub last_row: usize,
}

impl DeviceField {
    fn of(data_type: &DataType) -> Option<Self> {
        use DataType::*;
        let (kind, none) = (Kind::of(data_type)?, Range::new(0, 0));
        let (form, scale, range) = match data_type {
            Utf8 | Utf8View => (TEXT, 0, none),
            Boolean => (BOOLEAN, 0, none),
            Null => (ALWAYS_NULL, 0, none),
            Float32 | Float64 => (FLOAT, 0, none),
            Date32 => (DATE, 0, none),
            Timestamp(unit, zone) if matches!(zone.as_deref(), None | Some("UTC" | "+00:00")) => {
                (TIMESTAMP, 1000_u64.pow(3 - *unit as u32), none)
            }
            Decimal32(digits, scale @ 0..=18)
            | Decimal64(digits, scale @ 0..=18)
            | Decimal128(digits, scale @ 0..=18) => {
                let greatest = 10_i128.checked_pow((*digits).into())? - 1;
                (EXACT, *scale as u64, Range::new(-greatest, greatest))
            }
            _ if data_type.is_integer() => (EXACT, 0, kind.range()?),
            _ => return None,
        };
        Some(Self {
            form,
            bytes: kind.bytes() as u64,
            scale,
            bounds: bytemuck::cast([range.least, range.greatest]),
            ..Self::default()
        })
    }
}

pub(in crate::source::text) fn is_parsed(data_type: &DataType) -> bool {
    DeviceField::of(data_type).is_some()
}

/// The start of each row of `csv`, which has so many `bytes`, and their count.
///
/// # Safety
/// `csv` must be the kernels' `Csv`, on `stream`.
unsafe fn find_rows(stream: &Stream, csv: &Words, bytes: usize) -> Result<(Buffer, usize)> {
    let spans = bytes.div_ceil(SPAN);
    let counts = stream.allocate(WORD * spans)?;
    // SAFETY: the caller vouches for the text. Each span has a count, and each row that was counted has a start.
    unsafe {
        launch(
            stream,
            (FIELDS, c"count_quotes"),
            spans,
            &[csv, &counts.address()],
        )?;
        let (quotes, _) = lengths_before(stream, (counts.address(), 1), spans)?;
        let find = |rows: &Buffer, starts: u64| {
            launch(
                stream,
                (FIELDS, c"find_rows"),
                spans,
                &[csv, &quotes.address(), &rows.address(), &starts],
            )
        };
        find(&counts, 0)?;
        let (before, rows) = lengths_before(stream, (counts.address(), 1), spans)?;
        let starts = stream.allocate(size_of::<u32>() * rows.max(1))?;
        find(&before, starts.address())?;
        Ok((starts, rows))
    }
}

impl Decoder {
    /// The most device memory that decoding and storing take, for each byte of text.
    pub fn expansion(&self) -> usize {
        let kinds = self
            .columns
            .iter()
            .filter_map(|(field, _)| Kind::of(field.data_type()));
        let row_bytes = kinds.map(|kind| 2 * kind.bytes() + 2).sum::<usize>() + WORD;
        3 + row_bytes.div_ceil(self.layout.positions.len().max(2))
    }

    /// The rows of `text`, unless one is out of the ordinary. The first is not among them if it `has_header`, nor the
    /// last if that `is_cut`.
    pub fn decode(
        &self,
        stream: &Stream,
        text: &[u8],
        [has_header, is_cut]: [bool; 2],
    ) -> Result<Option<Decoded>> {
        let mut uploader = Uploader::new(stream, text.len() + 2 * WORD)?;
        uploader.write(text)?;
        uploader.write(&[0; 2 * WORD])?;
        let (bytes, layout) = (Arc::new(uploader.finish()?), &self.layout);
        let csv = Words(vec![
            bytes.address(),
            text.len() as u64,
            layout.delimiter.into(),
            layout.quote.into(),
        ]);
        // SAFETY: the text was just uploaded, with its zeros.
        let (starts, count) = unsafe { find_rows(stream, &csv, text.len())? };
        let (first, end) = (usize::from(has_header), count.saturating_sub(is_cut.into()));
        // More rows than that cannot have all their fields, and their columns might not fit.
        let width = layout.positions.len();
        if end == 0 || end > text.len() / width + 1 {
            return Ok(None);
        }
        let (rows, mut fields, mut parsed) =
            (end - first, vec![DeviceField::default(); width], Vec::new());
        for (field, origin) in &self.columns {
            if let (Origin::Field(position), Some(own), Some(layout)) = (
                origin,
                DeviceField::of(field.data_type()),
                Layout::plain(field),
            ) {
                let (values, valid) = (
                    stream.allocate(rows * layout.kind.bytes())?,
                    stream.allocate(rows)?,
                );
                fields[*position] = DeviceField {
                    values: values.address(),
                    valid: valid.address(),
                    ..own
                };
                parsed.push(DeviceColumn {
                    layout,
                    values,
                    validity: Some(valid),
                });
            }
        }
        let missing = layout.missing.iter().map(|word| {
            let bytes = word.bytes().rev();
            bytes.fold(0, |word, byte| {
                word << 8 | u64::from(byte.to_ascii_uppercase())
            })
        });
        let words = Vec::from_iter(bytemuck::cast_slice(&fields).iter().copied().chain(missing));
        let (words, status) = (
            stream.upload(&words)?,
            stream.zeroed(size_of::<u32>() * (3 + width))?,
        );
        let table = Words(vec![
            starts.address(),
            count as u64,
            first as u64,
            end as u64,
            words.address(),
            width as u64,
            MOST_ROW_BYTES as u64,
            words.address() + size_of_val(&fields[..]) as u64,
            layout.missing.len() as u64,
            status.address(),
        ]);
        // SAFETY: these are the fields of `Table`, and each column has a place for each row that is read.
        unsafe { launch(stream, (FIELDS, c"read_rows"), end, &[&csv, &table])? };
        let status = stream.download::<u32>(&status, 0, 3 + width)?;
        if status[0] != 0 {
            return Ok(None);
        }
        let (mut parsed, mut columns) = (parsed.into_iter(), Vec::new());
        for (field, origin) in &self.columns {
            let position = match origin {
                Origin::Field(position) => *position,
                Origin::Constant(value) => {
                    columns.push(constant(stream, field, value, rows)?);
                    continue;
                }
            };
            let has_nulls = status[3 + position] != 0;
            let Some(mut column) = parsed
                .next()
                .filter(|column| column.layout.nullable || !has_nulls)
            else {
                return Ok(None);
            };
            column.validity.take_if(|_| !has_nulls);
            let heaps = match column.layout.kind {
                Kind::Text => relocate_text(
                    stream,
                    (&mut column.values, rows),
                    (2, &[0]),
                    &[Arc::clone(&bytes)],
                )?,
                _ => Vec::new(),
            };
            columns.push(StoredColumn {
                column: Arc::new(column),
                heaps,
            });
        }
        Ok(Some(Decoded {
            rows,
            columns,
            last_read: status[1] as usize,
            last_row: status[2] as usize,
        }))
    }
}

fn constant(
    stream: &Stream,
    field: &FieldRef,
    value: &ScalarValue,
    rows: usize,
) -> Result<StoredColumn> {
    let schema = Arc::new(Schema::new([Arc::clone(field)]));
    let batch = RecordBatch::try_new(Arc::clone(&schema), vec![value.to_array_of_size(rows)?])?;
    Ok(upload(stream, &schema, &[batch], &[0])?.into_column()?)
}
