//! Turns plain columns back into Arrow arrays.
//!
//! Each batch has buffers of its own. Memory pools charge a slice as its whole buffer, and Arrow's IPC writes all of
//! a view array's buffers with every batch.

use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayData, ArrayRef, BinaryViewArray, BooleanArray, RecordBatch, RecordBatchOptions,
    make_array, new_null_array,
};
use datafusion::arrow::buffer::{BooleanBuffer, MutableBuffer, NullBuffer};
use datafusion::arrow::compute::{CastOptions, cast_with_options};
use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::Result;

use super::batch::DeviceBatch;
use super::dictionaries::Dictionaries;
use super::download_text::{Flat, with_text};
use super::layout::Kind;
use super::nested::decode;
use crate::device::Stream;

/// The rows of `batch`, whose columns are plain, in batches of at most `batch_rows` rows.
pub(crate) fn download(
    stream: &Stream,
    batch: &DeviceBatch,
    schema: &SchemaRef,
    batch_rows: usize,
) -> Result<Vec<RecordBatch>> {
    download_with(stream, batch, schema, batch_rows, &Dictionaries::default())
}

/// The same, for batches that share their `dictionaries` with those of other downloads.
pub(crate) fn download_with(
    stream: &Stream,
    batch: &DeviceBatch,
    schema: &SchemaRef,
    batch_rows: usize,
    dictionaries: &Dictionaries,
) -> Result<Vec<RecordBatch>> {
    let (rows, batch_rows) = (batch.rows(), batch_rows.max(1));
    if rows == 0 {
        return Ok(Vec::new());
    }
    let sizes = Vec::from_iter(
        (0..rows)
            .step_by(batch_rows)
            .map(|first| batch_rows.min(rows - first)),
    );
    let again = |batch: &DeviceBatch, batch_rows| {
        download_with(stream, batch, schema, batch_rows, dictionaries)
    };
    let mut columns = Vec::new();
    for (index, fetched) in fetch(stream, batch, schema, &sizes)?
        .into_iter()
        .enumerate()
    {
        let data_type = schema.field(index).data_type();
        let value_type = match data_type {
            DataType::Dictionary(_, values) => values,
            plain => plain,
        };
        let Some(mut arrays) = fetched.into_arrays(stream, (batch, index), value_type, &sizes)?
        else {
            let half = |first, rows| again(&batch.slice(first, rows), batch_rows);
            return Ok([half(0, rows / 2)?, half(rows / 2, rows)?].concat());
        };
        if let DataType::Dictionary(keys, _) = data_type {
            match dictionaries.encode(index, keys, &arrays)? {
                Some(encoded) => arrays = encoded,
                None => return again(batch, Dictionaries::most_values(keys)),
            }
        }
        columns.push(arrays.into_iter());
    }
    let batches = sizes.iter().map(|rows| {
        let arrays = columns.iter_mut().flat_map(Iterator::next).collect();
        let options = RecordBatchOptions::new().with_row_count(Some(*rows));
        Ok(RecordBatch::try_new_with_options(
            Arc::clone(schema),
            arrays,
            &options,
        )?)
    });
    batches.collect()
}

/// Bytes that arrive in order, and go to buffers of given sizes.
pub(super) struct Parts {
    pub buffers: Vec<MutableBuffer>,
    sizes: Vec<usize>,
    next: usize,
}

impl Parts {
    pub fn new(sizes: impl IntoIterator<Item = usize>) -> Self {
        let sizes = Vec::from_iter(sizes);
        Self {
            buffers: sizes
                .iter()
                .copied()
                .map(MutableBuffer::with_capacity)
                .collect(),
            sizes,
            next: 0,
        }
    }

    pub fn extend(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let buffer = &mut self.buffers[self.next];
            let (own, rest) = bytes.split_at(bytes.len().min(self.sizes[self.next] - buffer.len()));
            buffer.extend_from_slice(own);
            self.next += usize::from(!rest.is_empty());
            bytes = rest;
        }
    }
}

/// A column on the host, as the device stores it.
struct Fetched {
    /// If its text has been laid out flat, the values are missing.
    flat: Option<Flat>,
    values: Parts,
    validity: Parts,
}

/// Copies all the columns at once, so that a small result costs one wait. Its batches have these `sizes`.
fn fetch(
    stream: &Stream,
    batch: &DeviceBatch,
    schema: &SchemaRef,
    sizes: &[usize],
) -> Result<Vec<Fetched>> {
    let (mut fetched, mut ranges, rows) = (Vec::new(), Vec::new(), &batch.range);
    for (index, field) in schema.fields().iter().enumerate() {
        let (column, flat) = (
            batch.column(index)?,
            Flat::of(stream, batch, index, field.data_type())?,
        );
        let widths = [
            column.layout.kind.bytes() * usize::from(flat.is_none()),
            column.validity.is_some().into(),
        ];
        let buffers = [
            &column.values,
            column.validity.as_ref().unwrap_or(&column.values),
        ];
        ranges.extend(
            buffers
                .into_iter()
                .zip(widths)
                .map(|(buffer, bytes)| (buffer, rows.start * bytes..rows.end * bytes)),
        );
        let [values, validity] =
            widths.map(|bytes| Parts::new(sizes.iter().map(|rows| rows * bytes)));
        fetched.push(Fetched {
            flat,
            values,
            validity,
        });
    }
    stream.download_all(&ranges, |range, bytes| {
        let Fetched {
            values, validity, ..
        } = &mut fetched[range / 2];
        [values, validity][range % 2].extend(bytes);
    })?;
    Ok(fetched)
}

fn bits(bytes: &[u8]) -> BooleanBuffer {
    BooleanBuffer::collect_bool(bytes.len(), |row| bytes[row] != 0)
}

impl Fetched {
    /// An array of `data_type` for each batch, unless the text is too much for one download.
    fn into_arrays(
        self,
        stream: &Stream,
        (batch, index): (&DeviceBatch, usize),
        data_type: &DataType,
        sizes: &[usize],
    ) -> Result<Option<Vec<ArrayRef>>> {
        let nulls = self.validity.buffers.iter();
        let nulls = Vec::from_iter(
            nulls.map(|valid| valid.contains(&0).then(|| NullBuffer::from(bits(valid)))),
        );
        let kind = batch.column(index)?.layout.kind;
        if let Some(flat) = self.flat {
            return flat.download(stream, data_type, sizes, nulls).map(Some);
        } else if kind == Kind::Text {
            let arrays = with_text(stream, (batch, index), self.values.buffers, nulls)?;
            let converted = |arrays: Vec<_>| {
                arrays
                    .into_iter()
                    .map(|views| convert(views, data_type))
                    .collect()
            };
            return arrays.map(converted).transpose();
        }
        let parts = self.values.buffers.into_iter().zip(nulls).zip(sizes);
        let arrays = parts.map(|((values, nulls), rows)| {
            Ok(match (data_type, kind) {
                (DataType::Null, _) => new_null_array(data_type, *rows),
                (_, Kind::Bool) => Arc::new(BooleanArray::new(bits(&values), nulls)),
                _ => {
                    let data = ArrayData::builder(data_type.clone())
                        .len(*rows)
                        .nulls(nulls);
                    make_array(data.add_buffer(values.into()).build()?)
                }
            })
        });
        arrays.collect::<Result<_>>().map(Some)
    }
}

/// Gives downloaded text the way in which `data_type` stores its values.
pub(super) fn convert(views: BinaryViewArray, data_type: &DataType) -> Result<ArrayRef> {
    use DataType::*;
    let options = CastOptions {
        safe: false,
        ..CastOptions::default()
    };
    let cast = |array: &dyn Array, to: &DataType| Ok(cast_with_options(array, to, &options)?);
    match data_type {
        Utf8View | Utf8 | LargeUtf8 => {
            // SAFETY: a string on the device is an uploaded one, or whole characters of one.
            cast(&unsafe { views.to_string_view_unchecked() }, data_type)
        }
        _ if data_type.is_nested() => decode(&views, data_type),
        FixedSizeBinary(_) => cast(&cast(&views, &Binary)?, data_type),
        _ => cast(&views, data_type),
    }
}
