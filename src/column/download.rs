//! Turns plain columns back into Arrow arrays.

use std::sync::Arc;

use bytemuck::Pod;
use datafusion::arrow::array::{
    Array, ArrayData, ArrayRef, BinaryViewArray, BooleanArray, RecordBatch, RecordBatchOptions,
    make_array, new_null_array,
};
use datafusion::arrow::buffer::{self, BooleanBuffer, NullBuffer};
use datafusion::arrow::compute::{CastOptions, cast_with_options};
use datafusion::arrow::datatypes::{ArrowNativeType, DataType, SchemaRef};
use datafusion::common::Result;

use super::batch::DeviceBatch;
use super::layout::Kind;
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
    for (index, field) in schema.fields().iter().enumerate() {
        let Some(column) = (Source {
            stream,
            batch,
            index,
        })
        .download(field.data_type())?
        else {
            let mut halves = download(stream, &batch.slice(0, rows / 2), schema, batch_rows)?;
            halves.extend(download(
                stream,
                &batch.slice(rows / 2, rows),
                schema,
                batch_rows,
            )?);
            return Ok(halves);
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

struct Source<'a> {
    stream: &'a Stream,
    batch: &'a DeviceBatch,
    index: usize,
}

impl Source<'_> {
    /// An array that [`convert`] takes, unless the text is too much for one.
    fn download(&self, data_type: &DataType) -> Result<Option<ArrayRef>> {
        let (column, rows) = (self.batch.column(self.index)?, self.batch.rows());
        let bits = |buffer| -> Result<BooleanBuffer> {
            let bytes = self
                .stream
                .download::<u8>(buffer, self.batch.range.start, rows)?;
            Ok(BooleanBuffer::collect_bool(rows, |row| bytes[row] != 0))
        };
        let nulls = column
            .validity
            .as_ref()
            .map(bits)
            .transpose()?
            .map(NullBuffer::new);
        let nulls = nulls.filter(|nulls| nulls.null_count() > 0);
        let values = match (data_type, column.layout.kind) {
            (DataType::Dictionary(_, values), _) => return self.download(values),
            (DataType::Null, _) => return Ok(Some(new_null_array(data_type, rows))),
            (_, Kind::Bool) => {
                return Ok(Some(Arc::new(BooleanArray::new(
                    bits(&column.values)?,
                    nulls,
                ))));
            }
            (_, Kind::Text) => return self.text(nulls),
            (_, kind) => match kind.bytes() {
                1 => buffer::Buffer::from_vec(self.values::<u8>()?),
                2 => buffer::Buffer::from_vec(self.values::<u16>()?),
                4 => buffer::Buffer::from_vec(self.values::<u32>()?),
                8 => buffer::Buffer::from_vec(self.values::<u64>()?),
                _ => buffer::Buffer::from_vec(self.values::<u128>()?),
            },
        };
        Ok(Some(make_array(
            ArrayData::builder(data_type.clone())
                .len(rows)
                .add_buffer(values)
                .nulls(nulls)
                .build()?,
        )))
    }

    fn values<T: Pod + ArrowNativeType>(&self) -> Result<Vec<T>> {
        let column = self.batch.column(self.index)?;
        let bytes = column.layout.kind.bytes();
        Ok(self.stream.download(
            &column.values,
            self.batch.range.start * bytes,
            self.batch.rows() * bytes / size_of::<T>(),
        )?)
    }

    fn text(&self, nulls: Option<NullBuffer>) -> Result<Option<ArrayRef>> {
        let (mut views, mut heaps) = (self.values::<u128>()?, Vec::new());
        let bytes: usize = if self.batch.heaps.is_empty() {
            0
        } else {
            views.iter().copied().map(heap_bytes).sum()
        };
        if bytes > MAX_HEAP_BYTES && views.len() > 1 {
            return Ok(None);
        }
        if bytes > 0 {
            self.batch.read_heaps_on(self.stream)?;
            let address = self.batch.values(self.stream, self.index)?;
            // SAFETY: the column and the batch's heaps were given out for this stream.
            let heap = unsafe { Views::measure(self.stream, address, 2, views.len())? }
                .copy_to_heap(false)?;
            heaps.push(buffer::Buffer::from_vec(
                self.stream.download::<u8>(&heap, 0, bytes)?,
            ));
            let mut offset = 0;
            for view in views.iter_mut().filter(|view| heap_bytes(**view) > 0) {
                *view = u128::from(*view as u64) | offset << 96;
                offset += heap_bytes(*view) as u128;
            }
        }
        // SAFETY: a device's view is Arrow's but for the address, which is now the string's offset
        // in the one buffer.
        Ok(Some(Arc::new(unsafe {
            BinaryViewArray::new_unchecked(views.into(), heaps, nulls)
        })))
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
        (FixedSizeBinary(_), _) => cast(&cast(&array, &Binary)?, data_type),
        (Binary | LargeBinary, _) => cast(&array, data_type),
        _ => Ok(array),
    }
}
