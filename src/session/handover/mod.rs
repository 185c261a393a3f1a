//! Tables that pass between queries and other libraries without leaving the GPU.

mod arrow;
mod from_device;
mod table;
mod to_device;

pub use self::arrow::ArrowDeviceArray;
pub(super) use self::from_device::from_device;
pub use self::table::{DeviceArray, DeviceTable};
pub(super) use self::to_device::to_device;
