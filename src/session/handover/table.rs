//! A query's result on the GPU.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use datafusion::common::{Result, plan_err};

use crate::column::{Exported, Tensor};
use crate::device::{Device, Pinned};

/// A query's result in the memory of the GPU. It is a copy, which no query reads, and all work on it has ended.
#[derive(Clone, Debug)]
pub struct DeviceTable {
    pub(super) columns: Vec<DeviceArray>,
    pub(super) rows: usize,
    pub(super) ordinal: usize,
}

/// One of its columns. Its memory counts against `cuda.memory_limit` until the last clone is dropped, which waits for
/// all the work that is queued on the card.
#[derive(Clone)]
pub struct DeviceArray(pub(super) Arc<Held>);

pub(super) struct Held {
    pub field: FieldRef,
    pub rows: usize,
    pub column: Exported,
    pub device: Device,
    pub ordinal: usize,
    pub _share: Pinned,
}

impl Drop for Held {
    fn drop(&mut self) {
        // Other libraries let go of a tensor while their kernels still use it.
        _ = self.device.synchronize();
    }
}

impl DeviceTable {
    /// Text is `Utf8` or `Binary`, a dictionary has become its values, and lists have a fixed size.
    pub fn schema(&self) -> SchemaRef {
        let fields = self
            .columns
            .iter()
            .map(|column| Arc::clone(&column.0.field));
        Arc::new(Schema::new(Vec::from_iter(fields)))
    }

    /// The number of its rows.
    pub fn num_rows(&self) -> usize {
        self.rows
    }

    /// The column of that `name`.
    pub fn column(&self, name: &str) -> Result<DeviceArray> {
        Ok(self.columns[self.schema().index_of(name)?].clone())
    }
}

impl DeviceArray {
    /// Its name and its type.
    pub fn field(&self) -> &Field {
        &self.0.field
    }

    /// It as a vector, or if it is of lists, as a matrix. That lives as long as this does, and may be written to.
    pub fn tensor(&self) -> Result<Tensor> {
        let Held {
            field,
            rows,
            column,
            ordinal,
            ..
        } = &*self.0;
        let (data_type, shape, strides) = match field.data_type() {
            DataType::FixedSizeList(element, size) => (
                element.data_type(),
                vec![*rows, *size as usize],
                vec![*size as isize, 1],
            ),
            flat => (flat, vec![*rows], vec![1]),
        };
        let name = field.name();
        if !(data_type.is_integer() || data_type.is_floating() || *data_type == DataType::Boolean) {
            return plan_err!(
                "the column {name:?} has the type {data_type}, and a tensor has only integers, floats or Booleans. Cast it"
            );
        } else if column.nulls > 0 {
            return plan_err!(
                "the column {name:?} has {} nulls, and a tensor has none. Use coalesce, or a filter",
                column.nulls
            );
        }
        Ok(Tensor {
            address: column
                .flags
                .as_ref()
                .unwrap_or(&column.buffers[0])
                .address(),
            device: *ordinal,
            data_type: data_type.clone(),
            shape,
            strides,
        })
    }
}

impl fmt::Debug for DeviceArray {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}: {} rows of {}",
            self.0.field.name(),
            self.0.rows,
            self.0.field.data_type()
        )
    }
}
