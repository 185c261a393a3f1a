//! Gathers the arrays of many batches into one plain column each.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayData, ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::buffer::{BooleanBuffer, NullBuffer};
use datafusion::arrow::compute::take;
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::{Result, exec_datafusion_err};

use super::batch::{DeviceBatch, DeviceColumn};
use super::layout::{Kind, Layout};
use super::nested::{self, encode};
use super::pack::Packer;
use super::upload_text::upload_text;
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
        ..DeviceBatch::default()
    };
    for &index in columns {
        let field = schema.field(index);
        let layout = Layout::plain(field)
            .ok_or_else(|| mismatch(field, "a type that the device does not hold"))?;
        let arrays = batches
            .iter()
            .map(|batch| match batch.columns().get(index) {
                Some(array)
                    if field.data_type().is_nested()
                        && array.data_type().equals_datatype(field.data_type()) =>
                {
                    encode(array)
                }
                Some(array)
                    if Kind::of(array.data_type()) == Some(layout.kind)
                        && !field.data_type().is_nested()
                        && !array.data_type().is_nested() =>
                {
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
                let mut packer = Packer::new(stream, rows, arrays.len(), kind.bytes())?;
                for array in &arrays {
                    packer.write(value_bytes(&array.to_data(), kind))?;
                }
                packer.finish()?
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
        nested if nested.is_nested() => nested::encoded_bytes(array),
        _ => 0,
    };
    text + rows * Kind::of(array.data_type()).map_or(0, Kind::bytes)
}

fn mismatch(field: &Field, what: &str) -> datafusion::common::DataFusionError {
    exec_datafusion_err!(
        "column {:?} of type {} holds {what}",
        field.name(),
        field.data_type()
    )
}

pub(super) fn without_dictionary(array: &ArrayRef) -> Result<ArrayRef> {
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
