//! Gathers the arrays of many batches into one plain column each.

use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayData, ArrayRef, AsArray, BinaryViewArray, ByteView, RecordBatch,
};
use datafusion::arrow::buffer::{BooleanBuffer, NullBuffer};
use datafusion::arrow::compute::{cast, take};
use datafusion::arrow::datatypes::{ArrowNativeType, DataType, Field, Schema};
use datafusion::common::{Result, exec_datafusion_err, exec_err};

use super::batch::{DeviceBatch, DeviceColumn};
use super::layout::{Kind, Layout, Range};
use super::text::heap_bytes;
use crate::device::{Buffer, Stream, Uploader};

/// Queues the copy of some `columns` of `batches`, which have `schema`.
pub(crate) fn upload(
    stream: &Stream,
    schema: &Schema,
    batches: &[RecordBatch],
    columns: &[usize],
) -> Result<DeviceBatch> {
    let rows = batches.iter().map(RecordBatch::num_rows).sum();
    let mut uploaded = DeviceBatch {
        columns: vec![None; schema.fields().len()],
        range: 0..rows,
        heaps: Vec::new(),
    };
    for &index in columns {
        let field = schema.field(index);
        let layout = Layout::plain(field)
            .ok_or_else(|| mismatch(field, "a type that the device does not hold"))?;
        let arrays = batches
            .iter()
            .map(|batch| match batch.columns().get(index) {
                Some(array) if Kind::of(array.data_type()) == Some(layout.kind) => {
                    without_dictionary(array)
                }
                _ => Err(mismatch(field, "batches of another type")),
            });
        let arrays = arrays.collect::<Result<Vec<_>>>()?;
        let validity = upload_validity(stream, &arrays, rows)?;
        if validity.is_some() && !layout.nullable {
            return Err(mismatch(field, "nulls, though it is declared NOT NULL"));
        }
        let values = match layout.kind {
            Kind::Text => upload_text(stream, &arrays, rows, &mut uploaded.heaps)?,
            Kind::Bool => upload_bits(
                stream,
                rows,
                arrays.iter().map(|array| {
                    (
                        array.len(),
                        array.as_boolean_opt().map(|array| array.values().clone()),
                    )
                }),
            )?,
            kind => {
                let mut uploader = Uploader::new(stream, rows * kind.bytes())?;
                arrays
                    .iter()
                    .try_for_each(|array| uploader.write(value_bytes(&array.to_data(), kind)))?;
                uploader.finish()?
            }
        };
        uploaded.columns[index] = Some(Arc::new(DeviceColumn {
            layout,
            values,
            validity,
        }));
    }
    Ok(uploaded)
}

/// About how much device memory [`upload`] takes for one array.
pub(crate) fn upload_bytes(array: &ArrayRef) -> usize {
    let span = |offsets: &[i64; 2]| (offsets[1] - offsets[0]) as usize;
    let rows = array.len();
    let text = match array.data_type() {
        DataType::Utf8View if !array.as_string_view().data_buffers().is_empty() => {
            array.as_string_view().total_buffer_bytes_used()
        }
        DataType::BinaryView if !array.as_binary_view().data_buffers().is_empty() => {
            array.as_binary_view().total_buffer_bytes_used()
        }
        DataType::Utf8 | DataType::Binary => {
            span(&[0, rows].map(|row| array.to_data().buffer::<i32>(0)[row].into()))
        }
        DataType::LargeUtf8 | DataType::LargeBinary => {
            span(&[0, rows].map(|row| array.to_data().buffer::<i64>(0)[row]))
        }
        DataType::FixedSizeBinary(width) => rows * *width as usize,
        DataType::Dictionary(..) => {
            let values = array.as_any_dictionary().values();
            if values.is_empty() {
                0
            } else {
                upload_bytes(values) / values.len() * rows
            }
        }
        _ => 0,
    };
    text + rows * Kind::of(array.data_type()).map_or(0, Kind::bytes)
}

/// The least and greatest of an array's integers, if it holds any.
pub(crate) fn range_of(array: &ArrayRef) -> Result<Option<Range>> {
    fn range<T: ArrowNativeType + Ord + Into<i128>>(data: &ArrayData) -> Option<Range> {
        let values = &data.buffer::<T>(0)[..data.len()];
        let widen = |(least, greatest): (T, T), value: T| (least.min(value), greatest.max(value));
        let (least, greatest) = match data.nulls() {
            Some(nulls) => {
                let first = values[nulls.valid_indices().next()?];
                nulls
                    .valid_indices()
                    .map(|row| values[row])
                    .fold((first, first), widen)
            }
            None => values
                .iter()
                .copied()
                .fold((*values.first()?, values[0]), widen),
        };
        Some(Range::new(least.into(), greatest.into()))
    }
    let of_kind = match Kind::of(array.data_type()) {
        Some(Kind::I8) => range::<i8>,
        Some(Kind::I16) => range::<i16>,
        Some(Kind::I32) => range::<i32>,
        Some(Kind::I64) => range::<i64>,
        Some(Kind::I128) => range::<i128>,
        Some(Kind::U8) => range::<u8>,
        Some(Kind::U16) => range::<u16>,
        Some(Kind::U32) => range::<u32>,
        Some(Kind::U64) => range::<u64>,
        _ => return Ok(None),
    };
    Ok(of_kind(&without_dictionary(array)?.to_data()))
}

fn mismatch(field: &Field, what: &str) -> datafusion::common::DataFusionError {
    exec_datafusion_err!(
        "column {:?} of type {} holds {what}",
        field.name(),
        field.data_type()
    )
}

fn without_dictionary(array: &ArrayRef) -> Result<ArrayRef> {
    Ok(match array.as_any_dictionary_opt() {
        Some(dictionary) => take(dictionary.values(), dictionary.keys(), None)?,
        None => Arc::clone(array),
    })
}

fn value_bytes(data: &ArrayData, kind: Kind) -> &[u8] {
    &data.buffers()[0][data.offset() * kind.bytes()..][..data.len() * kind.bytes()]
}

fn upload_validity(stream: &Stream, arrays: &[ArrayRef], rows: usize) -> Result<Option<Buffer>> {
    if arrays.iter().all(|array| array.logical_null_count() == 0) {
        return Ok(None);
    }
    let bits = arrays.iter().map(|array| {
        (
            array.len(),
            array.logical_nulls().map(NullBuffer::into_inner),
        )
    });
    upload_bits(stream, rows, bits).map(Some)
}

/// Writes a byte for each bit of runs of the given lengths. A run without bits is all ones.
fn upload_bits(
    stream: &Stream,
    rows: usize,
    runs: impl Iterator<Item = (usize, Option<BooleanBuffer>)>,
) -> Result<Buffer> {
    let mut uploader = Uploader::new(stream, rows)?;
    for (length, bits) in runs {
        uploader.write_with(length, |first, out: &mut [u8]| {
            let Some(bits) = &bits else {
                return out.fill(1);
            };
            let piece = bits.slice(first, out.len());
            for (bytes, word) in out.chunks_mut(64).zip(piece.bit_chunks().iter_padded()) {
                bytes
                    .iter_mut()
                    .enumerate()
                    .for_each(|(bit, byte)| *byte = (word >> bit & 1) as u8);
            }
        })?;
    }
    Ok(uploader.finish()?)
}

fn as_views(array: &ArrayRef) -> Result<BinaryViewArray> {
    Ok(match array.data_type() {
        DataType::BinaryView => array.as_binary_view().clone(),
        DataType::Utf8View => array.as_string_view().clone().to_binary_view(),
        DataType::LargeUtf8 | DataType::LargeBinary
            if array.to_data().buffer::<i64>(0)[..=array.len()]
                .windows(2)
                .any(|ends| ends[1] - ends[0] > i32::MAX.into()) =>
        {
            return exec_err!(
                "a string is longer than the 2 GiB that the GPU holds. Run `SET cuda.mode = 'off'`"
            );
        }
        DataType::Utf8 | DataType::LargeUtf8 => as_views(&cast(array, &DataType::Utf8View)?)?,
        DataType::FixedSizeBinary(_) => as_views(&cast(array, &DataType::LargeBinary)?)?,
        _ => as_views(&cast(array, &DataType::BinaryView)?)?,
    })
}

fn upload_text(
    stream: &Stream,
    arrays: &[ArrayRef],
    rows: usize,
    heaps: &mut Vec<Arc<Buffer>>,
) -> Result<Buffer> {
    let arrays = arrays.iter().map(as_views).collect::<Result<Vec<_>>>()?;
    let with_heaps = || {
        arrays
            .iter()
            .filter(|array| !array.data_buffers().is_empty())
    };
    let bytes: usize = with_heaps()
        .map(BinaryViewArray::total_buffer_bytes_used)
        .sum();
    let mut address = 0;
    if bytes > 0 {
        let mut heap = Uploader::new(stream, bytes)?;
        address = heap.next_address();
        for array in with_heaps() {
            for view in array.views().iter().filter(|view| heap_bytes(**view) > 0) {
                let ByteView {
                    length,
                    buffer_index,
                    offset,
                    ..
                } = ByteView::from(*view);
                heap.write(
                    &array.data_buffers()[buffer_index as usize][offset as usize..]
                        [..length as usize],
                )?;
            }
        }
        heaps.push(Arc::new(heap.finish()?));
    }
    let mut views = Uploader::new(stream, rows * Kind::Text.bytes())?;
    for array in &arrays {
        if bytes == 0 {
            views.write(array.views().inner())?;
            continue;
        }
        views.write_with(array.len(), |first, out: &mut [[u64; 2]]| {
            for (out, &view) in out.iter_mut().zip(&array.views()[first..]) {
                let length = heap_bytes(view) as u64;
                *out = [
                    view as u64,
                    if length > 0 {
                        address
                    } else {
                        (view >> 64) as u64
                    },
                ];
                address += length;
            }
        })?;
    }
    Ok(views.finish()?)
}
