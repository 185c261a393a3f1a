//! The GPU runtime: contexts, streams, memory and compiled kernels. Nothing else calls the driver.
//!
//! Every call here may block on the device or on the compiler, so asynchronous code makes them
//! from blocking threads.

mod activity;
mod back_end;
mod backlog;
mod budget;
mod cache;
mod compiler;
mod context;
mod current;
mod driver;
mod error;
mod event;
mod exit;
mod fixed;
mod headers;
mod libraries;
mod locked;
mod memory;
mod module;
mod nvrtc;
mod pool;
mod programs;
mod rates;
mod setup;
mod spares;
mod staging;
mod start;
mod stream;

pub use activity::Counter;
pub use cache::add_kernels;
pub use context::Device;
pub use error::Error;
pub use exit::exit_at_once;
pub use libraries::add_nvrtc;
pub use setup::{SetupCheck, find_gpu};
pub use stream::Stream;

pub(crate) use budget::{Account, Budget, LEAST_ROOM, Pinned};
pub(crate) use compiler::LONG_PROGRAM;
pub(crate) use error::{Result, lost};
pub(crate) use fixed::compile_into;
pub(crate) use locked::Pages;
pub(crate) use memory::{Buffer, GRAIN};
pub(crate) use module::{Block, Kernel, Module, Parameter, Words};
pub(crate) use pool::EVICTOR;
pub(crate) use rates::Rates;
pub(crate) use setup::check_setup;
pub(crate) use staging::{Staging, Uploader};
