use std::marker::PhantomData;

use bytemuck::Pod;

use super::rows::Rows;
use crate::device::{Buffer, Result, Stream};

/// A type that kernels can hold.
///
/// # Safety
/// The C++ type `NAME` must be trivially copyable, and have this type's size and layout.
pub unsafe trait Element: Pod {
    /// The type's name in CUDA C++. The integers and floats have their Rust names there.
    const NAME: &'static str;
    /// CUDA C++ that defines the type, if it is not an integer or a float.
    const DEFINITION: &'static str = "";
}

macro_rules! elements {
    ($($name:ident)*) => {$(
        // SAFETY: `kernels/common/common.cuh` gives the name to the same type.
        unsafe impl Element for $name {
            const NAME: &'static str = stringify!($name);
        }
    )*};
}

elements!(i8 i16 i32 i64 u8 u16 u32 u64 f32 f64);

/// An array in device memory.
#[derive(Debug)]
pub struct DeviceVec<T> {
    pub(super) buffer: Buffer,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Element> DeviceVec<T> {
    /// Queues a copy of `values` to the device.
    pub fn from_slice(stream: &Stream, values: &[T]) -> Result<Self> {
        Ok(Self::from_buffer(stream.upload(values)?, values.len()))
    }

    /// Copies the array to the host, after the work that writes it.
    pub fn to_vec(&self, stream: &Stream) -> Result<Vec<T>> {
        stream.download(&self.buffer, 0, self.len)
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The first `len` elements of `buffer`.
    pub(super) fn from_buffer(buffer: Buffer, len: usize) -> Self {
        assert!(len * size_of::<T>() <= buffer.len());
        Self {
            buffer,
            len,
            element: PhantomData,
        }
    }

    /// The array as input for `ArrayRows`, on `stream`.
    pub(super) fn rows(&self, stream: &Stream) -> Result<Rows> {
        // SAFETY: `ArrayRows` is one address, and callers hold the array while they queue work.
        Ok(unsafe { Rows::new(vec![self.buffer.read_on(stream)?], self.len) })
    }
}
