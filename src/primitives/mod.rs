//! The GPU algorithms under the SQL operators, usable on their own.
//!
//! Each call takes a [`Stream`], queues its work there, and waits only where it returns something
//! to the host. From asynchronous code, call them on a blocking thread.

mod group;
mod operator;
mod order;
mod rows;
mod scan;
mod tuning;
mod vec;

pub use crate::device::{Counter, Device, Error, Stream};
pub use group::*;
pub use operator::*;
pub use order::*;
pub(crate) use scan::*;
pub use vec::{DeviceVec, Element};

pub(crate) use rows::{RowCode, Rows};
