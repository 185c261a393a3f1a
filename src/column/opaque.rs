//! Values of a type that the device does not know, such as lists. It carries them as bytes, in Arrow's row format.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, BinaryViewArray, LargeBinaryArray};
use datafusion::arrow::compute::{cast, concat};
use datafusion::arrow::datatypes::DataType;
use datafusion::arrow::row::{RowConverter, SortField};
use datafusion::common::Result;

use crate::chunks::in_chunks;

/// One thread decodes about so many bytes at a time.
const CHUNK_BYTES: usize = 1 << 20;

fn converter(data_type: &DataType) -> Result<RowConverter> {
    Ok(RowConverter::new(vec![SortField::new(data_type.clone())])?)
}

/// The bytes of each of `values`, the nulls too.
pub(crate) fn to_opaque(values: &ArrayRef) -> Result<ArrayRef> {
    let rows = converter(values.data_type())?.convert_columns(std::slice::from_ref(values))?;
    Ok(Arc::new(LargeBinaryArray::from_iter_values(rows.iter())))
}

pub(super) fn from_opaque(bytes: &BinaryViewArray, data_type: &DataType) -> Result<ArrayRef> {
    let converter = converter(data_type)?;
    let parser = converter.parser();
    let chunks = bytes.total_buffer_bytes_used() / CHUNK_BYTES + 1;
    let size = bytes.len().div_ceil(chunks).max(1);
    let parts = in_chunks(bytes.len().div_ceil(size).max(1), |chunk| {
        let rows = chunk * size..bytes.len().min((chunk + 1) * size);
        let rows = rows.map(|row| parser.parse(bytes.value(row)));
        Ok(converter.convert_rows(rows)?.remove(0))
    })?;
    let values = concat(&Vec::from_iter(parts.iter().map(AsRef::as_ref)))?;
    // The row format has no dictionaries.
    Ok(cast(&values, data_type)?)
}
