//! Turns plain columns back into Arrow arrays.

use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayData, ArrayRef, BinaryViewArray, BooleanArray, RecordBatch, RecordBatchOptions,
    make_array, new_null_array,
};
use datafusion::arrow::buffer::{BooleanBuffer, Buffer, MutableBuffer, NullBuffer, ScalarBuffer};
use datafusion::arrow::compute::{CastOptions, cast_with_options};
use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::{Result, internal_err};

use super::batch::DeviceBatch;
use super::layout::Kind;
use super::opaque::from_opaque;
use super::text::{Strings, Views, heap_bytes};
use crate::device::{self, Stream};

/// The most text that an Arrow array with 32-bit offsets holds, with room for the inline strings.
const MAX_HEAP_BYTES: usize = 1 << 30;
/// From so many rows on, the device turns views into offsets, which costs a wait.
const FLAT_FROM_ROWS: usize = 1 << 14;

/// The rows of `batch`, whose columns are plain, in batches of at most `batch_rows` rows.
pub(crate) fn download(
    stream: &Stream,
    batch: &DeviceBatch,
    schema: &SchemaRef,
    batch_rows: usize,
) -> Result<Vec<RecordBatch>> {
    let rows = batch.rows();
    if rows == 0 {
        return Ok(Vec::new());
    }
    // A dictionary's keys must number the rows of a batch.
    let key_limits = schema
        .fields()
        .iter()
        .filter_map(|field| match field.data_type() {
            DataType::Dictionary(keys, _) => Some(Kind::of(keys)?.range()?.greatest as usize),
            _ => None,
        });
    let batch_rows = key_limits.fold(batch_rows, usize::min).max(1);
    let mut columns = Vec::new();
    for (field, column) in schema.fields().iter().zip(fetch(stream, batch, schema)?) {
        let Some(arrays) = column.into_arrays(field.data_type(), batch_rows)? else {
            let half =
                |first, rows| download(stream, &batch.slice(first, rows), schema, batch_rows);
            return Ok([half(0, rows / 2)?, half(rows / 2, rows)?].concat());
        };
        columns.push(arrays);
    }
    let batches = parts(rows, batch_rows)
        .enumerate()
        .map(|(part, (_, rows))| {
            let arrays = columns.iter().zip(schema.fields());
            let arrays =
                arrays.map(|(arrays, field)| convert(Arc::clone(&arrays[part]), field.data_type()));
            let options = RecordBatchOptions::new().with_row_count(Some(rows));
            Ok(RecordBatch::try_new_with_options(
                Arc::clone(schema),
                arrays.collect::<Result<_>>()?,
                &options,
            )?)
        });
    batches.collect()
}

/// The first row of each batch, and its number of rows.
fn parts(rows: usize, batch_rows: usize) -> impl Iterator<Item = (usize, usize)> {
    let firsts = (0..rows).step_by(batch_rows);
    firsts.map(move |first| (first, batch_rows.min(rows - first)))
}

/// A column on the host, as the device stores it. If it `is_flat`, its values are offsets into `text`.
struct Fetched<'a> {
    stream: &'a Stream,
    batch: &'a DeviceBatch,
    index: usize,
    is_flat: bool,
    values: MutableBuffer,
    validity: MutableBuffer,
    text: MutableBuffer,
}

/// # Safety
/// The column at `index` must be text.
unsafe fn measure<'a>(
    stream: &'a Stream,
    batch: &'a DeviceBatch,
    index: usize,
    strings: Strings,
) -> device::Result<Views<'a>> {
    batch.read_heaps_on(stream)?;
    // SAFETY: the column and the batch's heaps were given out for this stream.
    unsafe {
        Views::measure(
            stream,
            (batch.values(stream, index)?, 2),
            batch.rows(),
            strings,
        )
    }
}

/// The offsets of a column and its bytes, and how many those are, if the device should lay them out and has the room.
fn flatten(
    stream: &Stream,
    batch: &DeviceBatch,
    index: usize,
    data_type: &DataType,
) -> Result<Option<([device::Buffer; 2], usize)>> {
    if !matches!(data_type, DataType::Utf8 | DataType::Binary)
        || batch.column(index)?.layout.stored() != Kind::Text
        || batch.rows() < FLAT_FROM_ROWS
    {
        return Ok(None);
    }
    // SAFETY: the column is text.
    let flat = unsafe { measure(stream, batch, index, Strings::All) }.and_then(|views| {
        let fits = views.heap_bytes <= MAX_HEAP_BYTES;
        fits.then(|| Ok((views.flatten()?, views.heap_bytes)))
            .transpose()
    });
    match flat {
        Err(device::Error::OutOfMemory(_)) => Ok(None),
        flat => Ok(flat?),
    }
}

/// Copies all the columns at once, so that a small result costs one wait.
fn fetch<'a>(
    stream: &'a Stream,
    batch: &'a DeviceBatch,
    schema: &SchemaRef,
) -> Result<Vec<Fetched<'a>>> {
    let fields = schema.fields().iter().enumerate();
    let flats = fields.map(|(index, field)| flatten(stream, batch, index, field.data_type()));
    let flats = flats.collect::<Result<Vec<_>>>()?;
    let (mut fetched, mut ranges, rows) = (Vec::new(), Vec::new(), &batch.range);
    for (index, flat) in flats.iter().enumerate() {
        let column = batch.column(index)?;
        let (bytes, nothing) = (column.layout.kind.bytes(), (&column.values, 0..0));
        let validity = match &column.validity {
            Some(validity) => (validity, rows.clone()),
            None => nothing.clone(),
        };
        let (values, text) = match flat {
            Some(([offsets, text], bytes)) => ((offsets, 0..offsets.len()), (text, 0..*bytes)),
            None => (
                (&column.values, rows.start * bytes..rows.end * bytes),
                nothing,
            ),
        };
        fetched.push(Fetched {
            stream,
            batch,
            index,
            is_flat: flat.is_some(),
            values: MutableBuffer::with_capacity(values.1.len()),
            validity: MutableBuffer::with_capacity(validity.1.len()),
            text: MutableBuffer::with_capacity(text.1.len()),
        });
        ranges.extend([values, validity, text]);
    }
    stream.download_all(&ranges, |range, bytes| {
        let Fetched {
            values,
            validity,
            text,
            ..
        } = &mut fetched[range / 3];
        [values, validity, text][range % 3].extend_from_slice(bytes);
    })?;
    Ok(fetched)
}

fn bits(bytes: &[u8]) -> BooleanBuffer {
    BooleanBuffer::collect_bool(bytes.len(), |row| bytes[row] != 0)
}

impl Fetched<'_> {
    /// An array that [`convert`] takes for each batch, unless the text is too much for one heap.
    fn into_arrays(self, data_type: &DataType, batch_rows: usize) -> Result<Option<Vec<ArrayRef>>> {
        let rows = self.batch.rows();
        let nulls = || {
            self.validity
                .contains(&0)
                .then(|| bits(&self.validity).into())
        };
        let array: ArrayRef = match (data_type, self.batch.column(self.index)?.layout.kind) {
            (DataType::Dictionary(_, values), _) => return self.into_arrays(values, batch_rows),
            (DataType::Null, _) => new_null_array(data_type, rows),
            (_, Kind::Bool) => Arc::new(BooleanArray::new(bits(&self.values), nulls())),
            (_, Kind::Text) if self.is_flat => {
                let data = ArrayData::builder(data_type.clone())
                    .len(rows)
                    .nulls(nulls())
                    .buffers(vec![self.values.into(), self.text.into()]);
                // SAFETY: the offsets ascend from 0 to the end of the bytes, and a string on the
                // device is an uploaded one, or whole characters of one.
                make_array(unsafe { data.build_unchecked() })
            }
            (_, Kind::Text) => {
                let nulls = nulls();
                return self.into_text(nulls, batch_rows);
            }
            _ => {
                let data = ArrayData::builder(data_type.clone())
                    .len(rows)
                    .nulls(nulls());
                make_array(data.add_buffer(self.values.into()).build()?)
            }
        };
        let slices = parts(rows, batch_rows).map(|(first, rows)| array.slice(first, rows));
        Ok(Some(slices.collect()))
    }

    /// Each array has only its own part of the heap. Arrow's IPC writes all of a view array's buffers, so a shuffle or
    /// a spill would else repeat the heap with every batch.
    fn into_text(
        mut self,
        nulls: Option<NullBuffer>,
        batch_rows: usize,
    ) -> Result<Option<Vec<ArrayRef>>> {
        let views = self.values.typed_data_mut::<u128>();
        let bytes: usize = views.iter().copied().map(heap_bytes).sum();
        if bytes > 0 && self.batch.heaps.is_empty() {
            return internal_err!("text on the device has lost its heap");
        }
        if bytes > MAX_HEAP_BYTES && views.len() > 1 {
            return Ok(None);
        }
        let mut heap = Buffer::default();
        if bytes > 0 {
            // SAFETY: the column is text.
            let measured = unsafe { measure(self.stream, self.batch, self.index, Strings::Long)? };
            let copy = measured.copy_to_heap(false)?;
            heap = Buffer::from_vec(self.stream.download::<u8>(&copy, 0, bytes)?);
        }
        let heaps = Vec::from_iter(views.chunks_mut(batch_rows).map(|views| {
            let mut offset = 0;
            for view in views.iter_mut().filter(|view| heap_bytes(**view) > 0) {
                *view = u128::from(*view as u64) | (offset as u128) << 96;
                offset += heap_bytes(*view);
            }
            let own = (offset > 0).then(|| heap.slice_with_length(0, offset));
            heap.advance(offset);
            Vec::from_iter(own)
        }));
        let views = ScalarBuffer::<u128>::from(self.values);
        let arrays = parts(views.len(), batch_rows)
            .zip(heaps)
            .map(|((first, rows), heap)| {
                let nulls = nulls.as_ref().map(|nulls| nulls.slice(first, rows));
                // SAFETY: a device's view is Arrow's but for the address, which is now the string's offset
                // in the one buffer of its batch.
                let array = unsafe {
                    BinaryViewArray::new_unchecked(views.slice(first, rows), heap, nulls)
                };
                Arc::new(array) as ArrayRef
            });
        Ok(Some(arrays.collect()))
    }
}

/// Gives a downloaded array the way in which `data_type` stores its values.
fn convert(array: ArrayRef, data_type: &DataType) -> Result<ArrayRef> {
    use DataType::*;
    let cast = |array: &dyn Array, to: &DataType| {
        Ok(cast_with_options(
            array,
            to,
            &CastOptions {
                safe: false,
                ..CastOptions::default()
            },
        )?)
    };
    let views = array.as_any().downcast_ref::<BinaryViewArray>();
    match (data_type, views) {
        (Dictionary(keys, values), _) => {
            let values = convert(array, values)?;
            let rows = datafusion::arrow::array::UInt64Array::from_iter_values_with_nulls(
                0..values.len() as u64,
                values.nulls().cloned(),
            );
            let data = cast(&rows, keys)?
                .into_data()
                .into_builder()
                .data_type(data_type.clone());
            Ok(make_array(data.add_child_data(values.into_data()).build()?))
        }
        (Utf8View | Utf8 | LargeUtf8, Some(views)) => {
            // SAFETY: a string on the device is an uploaded one, or whole characters of one.
            cast(
                &unsafe { views.clone().to_string_view_unchecked() },
                data_type,
            )
        }
        (_, Some(views)) if data_type.is_nested() => from_opaque(views, data_type),
        (FixedSizeBinary(_), _) => cast(&cast(&array, &Binary)?, data_type),
        (Binary | LargeBinary, _) => cast(&array, data_type),
        _ => Ok(array),
    }
}
