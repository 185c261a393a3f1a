//! Copies the rows that come from Python.
//!
//! pyarrow and Polars wrap a NumPy array's memory, which its owner may write later. The card's cache
//! takes Arrow arrays to be immutable, and would then answer from the old values.

use std::num::NonZero;
use std::sync::Arc;
use std::thread::available_parallelism;

use datafusion::arrow::array::{ArrayRef, AsArray, RecordBatch, RecordBatchOptions, make_array};
use datafusion::arrow::pyarrow::PyArrowType;
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::scalar::copy_array_data;
use datafusion::common::{DataFusionError, Result};
use futures::{StreamExt, TryStreamExt, stream};
use pyo3::prelude::*;

use crate::context::wait;

type Batches = PyArrowType<Vec<RecordBatch>>;

#[pyfunction]
pub fn snapshot(py: Python, batches: Batches) -> PyResult<Batches> {
    wait(py, copy_batches(&batches.0)).map(PyArrowType)
}

async fn copy_batches(batches: &[RecordBatch]) -> Result<Vec<RecordBatch>> {
    let columns = Vec::from_iter(batches.iter().flat_map(RecordBatch::columns));
    let start = |index: usize| {
        let column = Arc::clone(columns[index]);
        SpawnedTask::spawn_blocking(move || copy(&column))
    };
    let copies = stream::iter(0..columns.len())
        .map(start)
        .buffered(available_parallelism().map_or(1, NonZero::get))
        .map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)));
    let mut copies = copies.try_collect::<Vec<_>>().await?.into_iter();
    let rebuild = |batch: &RecordBatch| {
        let columns = copies.by_ref().take(batch.num_columns()).collect();
        let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
        Ok(RecordBatch::try_new_with_options(
            batch.schema(),
            columns,
            &options,
        )?)
    };
    batches.iter().map(rebuild).collect()
}

/// The text of views and of dictionaries stays shared: it is never NumPy's, and many batches may have one heap.
fn copy(column: &ArrayRef) -> ArrayRef {
    let column = make_array(copy_array_data(&column.to_data()));
    match column.as_any_dictionary_opt() {
        Some(codes) if codes.values().data_type().is_primitive() => {
            codes.with_values(copy(codes.values()))
        }
        _ => column,
    }
}
