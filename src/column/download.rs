//! Turns plain columns back into Arrow arrays.

use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayData, ArrayRef, BinaryViewArray, BooleanArray, MAX_INLINE_VIEW_LEN, RecordBatch,
    RecordBatchOptions, StringArray, make_array, new_null_array,
};
use datafusion::arrow::buffer::{BooleanBuffer, Buffer, MutableBuffer, NullBuffer, OffsetBuffer};
use datafusion::arrow::compute::{CastOptions, cast_with_options};
use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::{Result, internal_err};

use super::batch::DeviceBatch;
use super::layout::Kind;
use super::opaque::from_opaque;
use super::text::{Views, heap_bytes};
use crate::device::Stream;

/// The most text that an Arrow array with 32-bit offsets holds, with room for the inline strings.
const MAX_HEAP_BYTES: usize = 1 << 30;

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
    let mut columns = Vec::new();
    for (field, column) in schema.fields().iter().zip(fetch(stream, batch, schema)?) {
        let Some(column) = column.into_array(field.data_type())? else {
            let half =
                |first, rows| download(stream, &batch.slice(first, rows), schema, batch_rows);
            return Ok([half(0, rows / 2)?, half(rows / 2, rows)?].concat());
        };
        columns.push(column);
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
    let batches = (0..rows).step_by(batch_rows).map(|first| {
        let rows = batch_rows.min(rows - first);
        let slices = columns.iter().zip(schema.fields());
        let slices =
            slices.map(|(column, field)| convert(column.slice(first, rows), field.data_type()));
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        Ok(RecordBatch::try_new_with_options(
            Arc::clone(schema),
            slices.collect::<Result<_>>()?,
            &options,
        )?)
    });
    batches.collect()
}

/// A column's values and validity on the host, as the device stores them.
struct Fetched<'a> {
    stream: &'a Stream,
    batch: &'a DeviceBatch,
    index: usize,
    values: MutableBuffer,
    validity: MutableBuffer,
}

/// Copies all the columns at once, so that a small result costs one wait.
fn fetch<'a>(
    stream: &'a Stream,
    batch: &'a DeviceBatch,
    schema: &SchemaRef,
) -> Result<Vec<Fetched<'a>>> {
    let (mut fetched, mut ranges, rows) = (Vec::new(), Vec::new(), &batch.range);
    for index in 0..schema.fields().len() {
        let column = batch.column(index)?;
        let bytes = column.layout.kind.bytes();
        let values = (&column.values, rows.start * bytes..rows.end * bytes);
        let validity = match &column.validity {
            Some(validity) => (validity, rows.clone()),
            None => (&column.values, 0..0),
        };
        fetched.push(Fetched {
            stream,
            batch,
            index,
            values: MutableBuffer::with_capacity(values.1.len()),
            validity: MutableBuffer::with_capacity(validity.1.len()),
        });
        ranges.extend([values, validity]);
    }
    stream.download_all(&ranges, |range, bytes| match range % 2 {
        0 => fetched[range / 2].values.extend_from_slice(bytes),
        _ => fetched[range / 2].validity.extend_from_slice(bytes),
    })?;
    Ok(fetched)
}

fn bits(bytes: &[u8]) -> BooleanBuffer {
    BooleanBuffer::collect_bool(bytes.len(), |row| bytes[row] != 0)
}

impl Fetched<'_> {
    /// An array that [`convert`] takes, unless the text is too much for one.
    fn into_array(self, data_type: &DataType) -> Result<Option<ArrayRef>> {
        let rows = self.batch.rows();
        let nulls = || {
            self.validity
                .contains(&0)
                .then(|| bits(&self.validity).into())
        };
        Ok(Some(
            match (data_type, self.batch.column(self.index)?.layout.kind) {
                (DataType::Dictionary(_, values), _) => return self.into_array(values),
                (DataType::Null, _) => new_null_array(data_type, rows),
                (_, Kind::Bool) => Arc::new(BooleanArray::new(bits(&self.values), nulls())),
                (_, Kind::Text) => {
                    let nulls = nulls();
                    return self.into_text(nulls);
                }
                _ => {
                    let data = ArrayData::builder(data_type.clone())
                        .len(rows)
                        .nulls(nulls());
                    make_array(data.add_buffer(self.values.into()).build()?)
                }
            },
        ))
    }

    fn into_text(mut self, nulls: Option<NullBuffer>) -> Result<Option<ArrayRef>> {
        let (views, mut heaps) = (self.values.typed_data_mut::<u128>(), Vec::new());
        let bytes: usize = views.iter().copied().map(heap_bytes).sum();
        if bytes > 0 && self.batch.heaps.is_empty() {
            return internal_err!("text on the device has lost its heap");
        }
        if bytes > MAX_HEAP_BYTES && views.len() > 1 {
            return Ok(None);
        }
        if bytes > 0 {
            self.batch.read_heaps_on(self.stream)?;
            let address = self.batch.values(self.stream, self.index)?;
            // SAFETY: the column and the batch's heaps were given out for this stream.
            let measured = unsafe { Views::measure(self.stream, address, 2, views.len())? };
            let heap = self
                .stream
                .download::<u8>(&measured.copy_to_heap(false)?, 0, bytes)?;
            heaps.push(Buffer::from_vec(heap));
            let mut offset = 0;
            for view in views.iter_mut().filter(|view| heap_bytes(**view) > 0) {
                *view = u128::from(*view as u64) | offset << 96;
                offset += heap_bytes(*view) as u128;
            }
        }
        // SAFETY: a device's view is Arrow's but for the address, which is now the string's offset
        // in the one buffer.
        let array = unsafe { BinaryViewArray::new_unchecked(self.values.into(), heaps, nulls) };
        Ok(Some(Arc::new(array)))
    }
}

/// Arrow's cast to `Utf8` for views that are all inline, with copies of one fixed size.
fn short_strings(array: &BinaryViewArray) -> StringArray {
    const MOST: usize = MAX_INLINE_VIEW_LEN as usize;
    let total: usize = array.lengths().map(|length| length as usize).sum();
    let (mut bytes, mut end) = (vec![0; total + MOST], 0);
    let mut offsets = vec![0; array.len() + 1];
    for (offset, view) in offsets[1..].iter_mut().zip(array.views().iter()) {
        bytes[end..][..MOST].copy_from_slice(&view.to_le_bytes()[size_of::<u32>()..]);
        end += *view as u32 as usize;
        *offset = end as i32;
    }
    bytes.truncate(total);
    // SAFETY: the offsets ascend to the end of the bytes, and a string on the device is an uploaded
    // one, or whole characters of one.
    unsafe {
        let offsets = OffsetBuffer::new_unchecked(offsets.into());
        StringArray::new_unchecked(offsets, bytes.into(), array.nulls().cloned())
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
        (Utf8, Some(views)) if views.data_buffers().is_empty() => {
            Ok(Arc::new(short_strings(views)))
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
