//! Guards the Arrow C streams that a DataFrame exports. Their readers are out of Python's reach, yet
//! they must end when it exits, and fail in a forked child.

use std::ffi::CStr;
use std::process;
use std::sync::{Arc, Weak};

use datafusion::arrow::array::{RecordBatch, RecordBatchIterator, RecordBatchReader};
use datafusion::arrow::error::ArrowError;
use datafusion::arrow::ffi_stream::{ArrowArrayStreamReader, FFI_ArrowArrayStream};
use parking_lot::Mutex;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

const CAPSULE_NAME: &CStr = c"arrow_array_stream";

type Reader = Mutex<Option<ArrowArrayStreamReader>>;

static OPEN: Mutex<Vec<Weak<Reader>>> = Mutex::new(Vec::new());

struct Guarded {
    reader: Arc<Reader>,
    process: u32,
    forked_message: String,
}

impl Iterator for Guarded {
    type Item = Result<RecordBatch, ArrowError>;

    fn next(&mut self) -> Option<Self::Item> {
        let failure = |cause: &str| Some(Err(ArrowError::CDataInterface(cause.into())));
        if process::id() != self.process {
            return failure(&self.forked_message);
        }
        match &mut *self.reader.lock() {
            Some(reader) => reader.next(),
            None => failure("the query was stopped, as Python is exiting"),
        }
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        // The query is the parent's to end.
        if process::id() != self.process {
            std::mem::forget(Arc::clone(&self.reader));
        }
    }
}

/// Takes the stream out of `capsule`, and gives it back guarded.
#[pyfunction]
pub fn guard_stream<'py>(
    capsule: &Bound<'py, PyCapsule>,
    forked_message: String,
) -> PyResult<Bound<'py, PyCapsule>> {
    let stream = capsule.pointer_checked(Some(CAPSULE_NAME))?;
    // SAFETY: a capsule of that name holds an `ArrowArrayStream`, which its consumer may move out.
    let reader = unsafe { ArrowArrayStreamReader::from_raw(stream.cast().as_ptr()) };
    let reader = reader.map_err(|error| PyRuntimeError::new_err(error.to_string()))?;
    let (schema, reader) = (reader.schema(), Arc::new(Mutex::new(Some(reader))));
    let mut open = OPEN.lock();
    open.retain(|reader| reader.strong_count() > 0);
    open.push(Arc::downgrade(&reader));
    drop(open);
    let batches = Guarded {
        reader,
        process: process::id(),
        forked_message,
    };
    let stream = FFI_ArrowArrayStream::new(Box::new(RecordBatchIterator::new(batches, schema)));
    PyCapsule::new_with_value(capsule.py(), stream, CAPSULE_NAME)
}

/// Stops the query of each stream that no other thread is reading.
#[pyfunction]
pub fn close_streams() {
    let open = std::mem::take(&mut *OPEN.lock());
    for reader in open.iter().filter_map(Weak::upgrade) {
        if let Some(mut reader) = reader.try_lock() {
            *reader = None;
        }
    }
}
