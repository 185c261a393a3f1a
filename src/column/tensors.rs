//! Copies columns into Arrow's own layout on the device, and the tensors of other libraries into columns.

use std::ffi::CStr;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::common::{Result, exec_err, plan_err};

use super::nested::{Runs, WORD_BYTES};
use super::text::{Strings, Views};
use super::{DeviceBatch, DeviceColumn, Kind, Layout, RowNumbers, StoredColumn, launch};
use crate::device::{Buffer, Parameter, Stream, Words};

pub(super) const TENSORS: &str = "#include \"tensors.cuh\"\n";
const WORD: usize = size_of::<u64>();

/// An array of one or two dimensions in the memory of a GPU.
#[derive(Clone, Debug)]
pub struct Tensor {
    /// That of its first element.
    pub address: u64,
    /// The card, as `cuda.device` numbers them.
    pub device: usize,
    /// That of its elements. A Boolean takes a byte.
    pub data_type: DataType,
    /// The number of its rows, and of a matrix's columns.
    pub shape: Vec<usize>,
    /// How many elements apart those of each dimension lie.
    pub strides: Vec<isize>,
}

/// A column in memory that nothing else has.
pub(crate) struct Exported {
    /// Text is `Utf8` or `Binary`, and any list has a fixed size.
    pub data_type: DataType,
    pub nulls: usize,
    pub validity: Option<Buffer>,
    /// Arrow's other buffers, of its elements if it is of lists.
    pub buffers: Vec<Buffer>,
    /// A byte for each Boolean.
    pub flags: Option<Buffer>,
}

/// # Safety
/// As for [`Stream::launch`].
unsafe fn run(
    stream: &Stream,
    name: &'static CStr,
    threads: usize,
    arguments: &[&dyn Parameter],
) -> Result<()> {
    // SAFETY: the caller vouches for the arguments.
    Ok(unsafe { launch(stream, (TENSORS, name), threads, arguments) }?)
}

/// The bytes of each element of a matrix, if it can have the type.
fn element_bytes(data_type: &DataType) -> Option<usize> {
    let is_number = data_type.is_integer() || data_type.is_floating();
    let kind = Kind::of(data_type).filter(|_| is_number || *data_type == DataType::Boolean);
    kind.map(Kind::bytes)
}

pub(crate) fn check_exported(field: &Field) -> Result<()> {
    use DataType::*;
    let is_fit = match field.data_type() {
        List(element) | LargeList(element) | FixedSizeList(element, 1..) => {
            element_bytes(element.data_type()).is_some()
        }
        Null => false,
        other => !other.is_nested() && Kind::of(other).is_some(),
    };
    match is_fit {
        true => Ok(()),
        false => plan_err!(
            "the column {:?} cannot stay on the GPU, as its type is {}",
            field.name(),
            field.data_type()
        ),
    }
}

/// A bit for each of so many `flags`, which are new on the stream, and how many are not set.
fn bits(stream: &Stream, flags: &Buffer, count: usize) -> Result<(Buffer, usize)> {
    assert!(count <= flags.len());
    let (words, unset) = (count.div_ceil(64), stream.zeroed(WORD)?);
    let bits = stream.allocate(WORD * words)?;
    // SAFETY: each flag has a bit.
    unsafe {
        run(
            stream,
            c"to_bits",
            words,
            &[
                &flags.address(),
                &(count as u64),
                &bits.address(),
                &unset.address(),
            ],
        )?
    };
    Ok((bits, stream.read::<u64>(&unset)? as usize))
}

/// The elements of so many `rows` of `lists`, whose heaps can be read, and their type as a list of a fixed size.
fn matrix(
    stream: &Stream,
    field: &Field,
    lists: &DeviceColumn,
    rows: usize,
) -> Result<(Buffer, DataType)> {
    let (element, size) = match field.data_type() {
        DataType::FixedSizeList(element, size) => (element, Some(*size as usize)),
        DataType::List(element) | DataType::LargeList(element) => (element, None),
        other => return exec_err!("{other} is no list"),
    };
    let bytes = element_bytes(element.data_type()).unwrap_or(1);
    let first = stream.download::<u32>(&lists.values, 0, rows.min(1))?;
    let first = first
        .first()
        .map(|length| (*length as usize).saturating_sub(WORD_BYTES) / bytes);
    let columns = size.or(first).unwrap_or(0).max(1);
    let (values, is_ragged) = (
        stream.allocate(rows * columns * bytes)?,
        stream.zeroed(WORD)?,
    );
    let to = Words(vec![
        values.address(),
        rows as u64,
        columns as u64,
        bytes as u64,
        0,
        0,
    ]);
    let valid = lists.validity.as_ref().map_or(0, Buffer::address);
    // SAFETY: each element has a place, and the kernel checks each list's length.
    unsafe {
        run(
            stream,
            c"from_lists",
            rows * columns,
            &[&lists.values.address(), &valid, &to, &is_ragged.address()],
        )?
    };
    if stream.read::<u64>(&is_ragged)? != 0 {
        return exec_err!(
            "the column {:?} is no matrix: its lists are empty, differ in length or hold nulls",
            field.name()
        );
    }
    Ok((
        values,
        DataType::FixedSizeList(Arc::clone(element), columns as i32),
    ))
}

/// The column at `index` of all the `batches`, which are plain.
pub(crate) fn export(
    stream: &Stream,
    field: &Field,
    batches: &[DeviceBatch],
    index: usize,
) -> Result<Exported> {
    let rows = batches.iter().map(DeviceBatch::rows).sum();
    let pieces = batches.iter().map(|batch| {
        batch.read_heaps_on(stream)?;
        Ok((batch.column(index)?, batch.range.clone()))
    });
    let pieces = pieces.collect::<Result<Vec<_>>>()?;
    let all =
        Layout::plain(field).map(|layout| DeviceColumn::concatenate(stream, &layout, &pieces));
    let Some(mut all) = all.transpose()?.and_then(Arc::into_inner) else {
        return exec_err!("the column {:?} was not copied", field.name());
    };
    let validity = all
        .validity
        .as_ref()
        .map(|flags| bits(stream, flags, rows))
        .transpose()?;
    let (validity, nulls) = validity.filter(|bits| bits.1 > 0).unzip();
    let mut data_type = match field.data_type() {
        DataType::Dictionary(_, values) => DataType::clone(values),
        plain => plain.clone(),
    };
    let mut count = rows;
    let mut buffers = if data_type.is_nested() {
        (all.values, data_type) = matrix(stream, field, &all, rows)?;
        count = all.values.len();
        vec![all.values]
    } else if all.layout.kind == Kind::Text {
        data_type = if data_type.is_string() {
            DataType::Utf8
        } else {
            DataType::Binary
        };
        // SAFETY: each row has a view, whose heap can be read.
        let views =
            unsafe { Views::measure(stream, (all.values.address(), 2), rows, Strings::All)? };
        if views.heap_bytes > i32::MAX as usize {
            return exec_err!("the column {:?} has over 2 GiB of text", field.name());
        }
        views.flatten()?.into()
    } else {
        vec![all.values]
    };
    let element =
        super::nested::element_of(&data_type).map_or(&data_type, |element| element.data_type());
    let flags = match element {
        DataType::Boolean => {
            let (bits, _) = bits(stream, &buffers[0], count)?;
            Some(std::mem::replace(&mut buffers[0], bits))
        }
        _ => None,
    };
    Ok(Exported {
        data_type,
        nulls: nulls.unwrap_or(0),
        validity,
        buffers,
        flags,
    })
}

impl Tensor {
    /// The field of its column, whose rows are lists if it is a matrix.
    pub(crate) fn field(&self, name: &str) -> Result<Field> {
        let (element, shape) = (self.data_type.clone(), &self.shape[..]);
        let Some(bytes) = element_bytes(&element) else {
            return plan_err!(
                "the tensor {name:?} has the type {element}, which the GPU does not hold"
            );
        };
        let data_type = match shape {
            _ if shape.len() != self.strides.len()
                || !self.address.is_multiple_of(bytes as u64) =>
            {
                return plan_err!("the tensor {name:?} is not aligned, or lacks a stride");
            }
            [_] => element,
            [_, columns @ 1..0x1000_0000] => {
                DataType::new_fixed_size_list(element, *columns as i32, true)
            }
            _ => {
                return plan_err!(
                    "the tensor {name:?} has the shape {shape:?}, and is no vector or matrix"
                );
            }
        };
        Ok(Field::new(name, data_type, false))
    }

    /// About the device memory that its copy takes at most.
    pub(crate) fn copying_bytes(&self) -> usize {
        let bytes = self.shape.iter().fold(
            element_bytes(&self.data_type).unwrap_or(0),
            |bytes, count| bytes.saturating_mul(*count),
        );
        match self.shape[..] {
            [rows, _] => bytes
                .saturating_mul(2)
                .saturating_add(rows.saturating_mul(6 * WORD)),
            _ => bytes,
        }
    }

    /// Its copy as the column of its own `field`.
    ///
    /// # Safety
    /// Its elements must be readable on `stream`.
    pub(crate) unsafe fn copy(&self, stream: &Stream, field: &Field) -> Result<StoredColumn> {
        let (rows, columns) = (self.shape[0], self.shape.get(1).copied().unwrap_or(1));
        let layout = Layout::of(
            &self.data_type,
            Kind::of(&self.data_type).unwrap_or(Kind::U8),
            false,
        );
        let elements = Arc::new(DeviceColumn::allocate(stream, &layout, rows * columns)?);
        let strides =
            [0, 1].map(|index| self.strides.get(index).map_or(0, |stride| *stride as u64));
        let from = Words(vec![
            self.address,
            rows as u64,
            columns as u64,
            layout.kind.bytes() as u64,
            strides[0],
            strides[1],
        ]);
        let are_flags = u64::from(layout.kind == Kind::Bool);
        // SAFETY: the caller vouches for the elements, and each has a place.
        unsafe {
            run(
                stream,
                c"from_matrix",
                rows * columns,
                &[&from, &elements.values.address(), &are_flags],
            )?
        };
        if self.shape.len() == 1 {
            return Ok(StoredColumn {
                column: elements,
                heaps: Vec::new(),
            });
        }
        let starts = stream.allocate(WORD * rows)?;
        // SAFETY: each row has a start, which lies among the elements.
        let starts = unsafe {
            run(
                stream,
                c"multiples",
                rows,
                &[&starts.address(), &(rows as u64), &(columns as u64)],
            )?;
            RowNumbers::new(starts, rows)
        };
        let runs = Runs {
            elements: &DeviceBatch::of(&elements, rows * columns),
            starts: &starts,
            is_empty: None,
        };
        Ok(runs.lists(stream, field.data_type(), None)?)
    }
}
