//! Arrow's C device data interface. `arrow-rs` exports only buffers that the host can read.

use std::ffi::c_void;
use std::ptr;

use datafusion::arrow::datatypes::DataType;

use super::{DeviceArray, DeviceTable};

const CUDA: i32 = 2;

#[derive(Debug)]
#[repr(C)]
struct ArrowArray {
    length: i64,
    null_count: i64,
    offset: i64,
    n_buffers: i64,
    n_children: i64,
    buffers: *const u64,
    children: *const *mut ArrowArray,
    dictionary: *mut ArrowArray,
    release: Option<unsafe extern "C" fn(*mut ArrowArray)>,
    private_data: *mut Owned,
}

/// The struct of that name in Arrow's C device data interface. It is released when it is dropped, unless it was moved out.
#[derive(Debug)]
#[repr(C)]
pub struct ArrowDeviceArray {
    array: ArrowArray,
    device_id: i64,
    device_type: i32,
    sync_event: *mut c_void,
    reserved: [i64; 3],
}

// SAFETY: all that it points to is its own, and any thread may release it.
unsafe impl Send for ArrowDeviceArray {}

/// What an array points to. A consumer may move a child out, so each holds its own column.
struct Owned {
    buffers: Vec<u64>,
    children: Vec<*mut ArrowArray>,
    _column: Option<DeviceArray>,
}

unsafe extern "C" fn release(array: *mut ArrowArray) {
    // SAFETY: the interface has this called once, for an array that `new` made of boxes.
    unsafe {
        (*array).release = None;
        for child in &Box::from_raw((*array).private_data).children {
            drop(Box::from_raw(*child));
        }
    }
}

impl Drop for ArrowArray {
    fn drop(&mut self) {
        if let Some(release) = self.release {
            // SAFETY: it has not been released.
            unsafe { release(self) }
        }
    }
}

impl ArrowArray {
    fn new(
        [length, nulls]: [usize; 2],
        buffers: Vec<u64>,
        children: Vec<Self>,
        column: Option<&DeviceArray>,
    ) -> Self {
        let children = children
            .into_iter()
            .map(|child| Box::into_raw(Box::new(child)));
        let owned = Box::new(Owned {
            buffers,
            children: children.collect(),
            _column: column.cloned(),
        });
        Self {
            length: length as i64,
            null_count: nulls as i64,
            offset: 0,
            n_buffers: owned.buffers.len() as i64,
            n_children: owned.children.len() as i64,
            buffers: owned.buffers.as_ptr(),
            children: owned.children.as_ptr(),
            dictionary: ptr::null_mut(),
            release: Some(release),
            private_data: Box::into_raw(owned),
        }
    }

    fn of(array: &DeviceArray) -> Self {
        let (rows, column) = (array.0.rows, &array.0.column);
        let validity = column.validity.as_ref().map_or(0, |bits| bits.address());
        let buffers = |validity| {
            [validity]
                .into_iter()
                .chain(column.buffers.iter().map(|it| it.address()))
                .collect()
        };
        let (buffers, children) = match column.data_type {
            DataType::FixedSizeList(_, size) => {
                let elements = Self::new(
                    [rows * size as usize, 0],
                    buffers(0),
                    Vec::new(),
                    Some(array),
                );
                (vec![validity], vec![elements])
            }
            _ => (buffers(validity), Vec::new()),
        };
        Self::new([rows, column.nulls], buffers, children, Some(array))
    }
}

impl DeviceTable {
    /// It as a struct array with its [schema](Self::schema), which keeps its memory alive. It needs no event.
    pub fn to_arrow_device_array(&self) -> ArrowDeviceArray {
        let columns = self.columns.iter().map(ArrowArray::of).collect();
        ArrowDeviceArray {
            array: ArrowArray::new([self.rows, 0], vec![0], columns, None),
            device_id: self.ordinal as i64,
            device_type: CUDA,
            sync_event: ptr::null_mut(),
            reserved: [0; 3],
        }
    }
}
