//! Tensors in DLPack's capsules.

use std::ffi::{CStr, c_void};

use datafusion::arrow::datatypes::DataType;
use datafusion_cuda::{DeviceArray, Tensor};
use pyo3::exceptions::PyValueError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

/// A consumer renames the capsule when it takes the tensor.
const NAME: &CStr = c"dltensor";
const CUDA: i32 = 2;

/// Each with its code and its bits.
const TYPES: [(DataType, [u8; 2]); 11] = [
    (DataType::Int8, [0, 8]),
    (DataType::Int16, [0, 16]),
    (DataType::Int32, [0, 32]),
    (DataType::Int64, [0, 64]),
    (DataType::UInt8, [1, 8]),
    (DataType::UInt16, [1, 16]),
    (DataType::UInt32, [1, 32]),
    (DataType::UInt64, [1, 64]),
    (DataType::Float32, [2, 32]),
    (DataType::Float64, [2, 64]),
    (DataType::Boolean, [6, 8]),
];

/// `DLManagedTensor`.
#[repr(C)]
struct Managed {
    data: u64,
    device_type: i32,
    device_id: i32,
    dimensions: i32,
    data_type: [u8; 2],
    lanes: u16,
    shape: *const usize,
    strides: *const isize,
    byte_offset: u64,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Managed)>,
}

type Owner = (Tensor, DeviceArray);

unsafe extern "C" fn delete(managed: *mut Managed) {
    // SAFETY: `capsule_of` made both boxes, and the protocol has this called once.
    drop(unsafe { Box::from_raw(Box::from_raw(managed).context.cast::<Owner>()) });
}

unsafe extern "C" fn delete_unless_taken(capsule: *mut ffi::PyObject) {
    // SAFETY: Python passes the capsule, which owns its tensor while it has that name.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, NAME.as_ptr()) == 1 {
            delete(ffi::PyCapsule_GetPointer(capsule, NAME.as_ptr()).cast());
        }
    }
}

pub fn code_of(tensor: &Tensor) -> [u8; 2] {
    let known = TYPES.iter().find(|known| known.0 == tensor.data_type);
    known.expect("a tensor has numbers or Booleans").1
}

/// The capsule of the `tensor` of `array`.
pub fn capsule_of(
    py: Python<'_>,
    tensor: Tensor,
    array: DeviceArray,
) -> PyResult<Bound<'_, PyAny>> {
    let managed = Box::into_raw(Box::new(Managed {
        data: tensor.address,
        device_type: CUDA,
        device_id: tensor.device as i32,
        dimensions: tensor.shape.len() as i32,
        data_type: code_of(&tensor),
        lanes: 1,
        shape: tensor.shape.as_ptr(),
        strides: tensor.strides.as_ptr(),
        byte_offset: 0,
        context: Box::into_raw(Box::<Owner>::new((tensor, array))).cast(),
        deleter: Some(delete),
    }));
    // SAFETY: the name lives for ever, and the call gives a new reference or an error.
    unsafe {
        let capsule = ffi::PyCapsule_New(managed.cast(), NAME.as_ptr(), Some(delete_unless_taken));
        Bound::from_owned_ptr_or_err(py, capsule)
    }
}

/// The tensor in `capsule`, which lives as long as that.
pub fn tensor_in(capsule: &Bound<PyCapsule>, name: &str) -> PyResult<Tensor> {
    // SAFETY: a capsule of that name holds such a tensor.
    let managed = unsafe {
        capsule
            .pointer_checked(Some(NAME))?
            .cast::<Managed>()
            .as_ref()
    };
    let known = TYPES
        .into_iter()
        .find(|known| known.1 == managed.data_type && managed.lanes == 1);
    let Some((data_type, _)) = known else {
        return Err(PyValueError::new_err(format!(
            "the tensor {name:?} must have integers, Booleans, or floats of 32 or 64 bits"
        )));
    };
    let dimensions = 0..managed.dimensions.max(0) as usize;
    // SAFETY: it has a size for each dimension.
    let shape = Vec::from_iter(
        dimensions
            .clone()
            .map(|at| unsafe { *managed.shape.add(at) }),
    );
    let stride = |at: usize| match managed.strides.is_null() {
        true => shape[at + 1..].iter().product::<usize>() as isize,
        // SAFETY: and a stride, if it has any.
        false => unsafe { *managed.strides.add(at) },
    };
    Ok(Tensor {
        address: managed.data + managed.byte_offset,
        device: managed.device_id as usize,
        data_type,
        strides: dimensions.map(stride).collect(),
        shape,
    })
}
