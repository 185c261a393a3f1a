//! The GPU runtime: contexts, streams, memory and compiled kernels. Nothing else calls the driver.
//!
//! Every call here may block on the device or on the compiler, so asynchronous code makes them
//! from blocking threads.

mod activity;
mod budget;
mod cache;
mod compiler;
mod context;
mod current;
mod driver;
mod error;
mod event;
mod exit;
mod headers;
mod libraries;
mod memory;
mod module;
mod nvrtc;
mod pool;
mod setup;
mod spares;
mod staging;
mod stream;

pub use activity::Counter;
pub use context::Device;
pub use error::Error;
pub use libraries::add_nvrtc;
pub use setup::{SetupCheck, check_setup, find_gpu};
pub use stream::Stream;

pub(crate) use budget::{Account, Budget, LEAST_ROOM, Pinned};
pub(crate) use cache::LONG_PROGRAM;
pub(crate) use compiler::{StandingIn, Urgency};
pub(crate) use error::{Result, lost};
pub(crate) use memory::Buffer;
pub(crate) use module::{Block, Kernel, Module, Parameter, Words};
pub(crate) use pool::EVICTOR;
pub(crate) use staging::{Staging, Uploader};
