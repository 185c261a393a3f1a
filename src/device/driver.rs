//! The driver's functions, found when the program runs.
//!
//! These are not cudarc's: its features choose one CUDA version and one way of linking for a whole
//! program, and so would clash with a program that uses it too.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::LazyLock;

use libloading::Library;

use super::error::Status;

/// A context, pool, stream, event, module or function.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(transparent)]
pub(super) struct Handle(usize);

pub(super) const MULTIPROCESSOR_COUNT: c_int = 16;
pub(super) const CAPABILITY_MAJOR: c_int = 75;
pub(super) const CAPABILITY_MINOR: c_int = 76;
pub(super) const MOST_SHARED_MEMORY: c_int = 97;
pub(super) const HAS_MEMORY_POOLS: c_int = 115;
pub(super) const POOL_RELEASE_THRESHOLD: c_int = 4;
pub(super) const POOL_RESERVED_BYTES: c_int = 5;
pub(super) const FUNCTION_SHARED_MEMORY: c_int = 8;
pub(super) const STREAM_NON_BLOCKING: c_uint = 1;
pub(super) const EVENT_WITHOUT_TIMING: c_uint = 2;

/// `CUmemPoolProps`.
#[repr(C)]
pub(super) struct PoolProperties {
    allocation_type: c_int,
    handle_types: c_int,
    location_type: c_int,
    card: c_int,
    reserved: [u64; 9],
}

impl PoolProperties {
    /// For plain memory on `card`.
    pub fn on(card: c_int) -> Self {
        Self {
            allocation_type: 1,
            handle_types: 0,
            location_type: 1,
            card,
            reserved: [0; 9],
        }
    }
}

static LIBRARY: LazyLock<Option<Library>> = LazyLock::new(|| {
    // SAFETY: the driver's initialisers are sound to run.
    let open = |name| unsafe { Library::new(name) }.ok();
    open("libcuda.so").or_else(|| open("libcuda.so.1"))
});

pub(super) fn is_installed() -> bool {
    LIBRARY.is_some()
}

/// Each function is safe on the terms of NVIDIA's documentation.
macro_rules! functions {
    ($($name:ident($($parameter:ident: $type:ty),*);)*) => {$(
        #[allow(non_snake_case, clippy::too_many_arguments)]
        pub(super) unsafe fn $name($($parameter: $type),*) -> Status {
            type Function = unsafe extern "C" fn($($type),*) -> Status;
            static FUNCTION: LazyLock<Option<Function>> = LazyLock::new(|| {
                // SAFETY: this is the function's documented type, and the library stays loaded.
                unsafe { LIBRARY.as_ref()?.get(stringify!($name)).ok().map(|found| *found) }
            });
            // SAFETY: the caller vouches for the arguments.
            FUNCTION.map_or(Status::NOT_FOUND, |function| unsafe { function($($parameter),*) })
        }
    )*};
}

functions! {
    cuInit(flags: c_uint);
    cuDriverGetVersion(version: &mut c_int);
    cuGetErrorName(status: Status, name: &mut *const c_char);
    cuDeviceGetCount(count: &mut c_int);
    cuDeviceGet(card: &mut c_int, ordinal: c_int);
    cuDeviceGetName(name: *mut c_char, bytes: c_int, card: c_int);
    cuDeviceGetAttribute(value: &mut c_int, attribute: c_int, card: c_int);
    cuDeviceTotalMem_v2(bytes: &mut usize, card: c_int);
    cuDevicePrimaryCtxRetain(context: &mut Handle, card: c_int);
    cuCtxGetCurrent(context: &mut Handle);
    cuCtxSetCurrent(context: Handle);

    cuMemGetInfo_v2(free: &mut usize, total: &mut usize);
    cuMemPoolCreate(pool: &mut Handle, properties: &PoolProperties);
    cuMemPoolGetAttribute(pool: Handle, attribute: c_int, value: &mut u64);
    cuMemPoolSetAttribute(pool: Handle, attribute: c_int, value: &u64);
    cuMemPoolTrimTo(pool: Handle, bytes: usize);
    cuMemAllocFromPoolAsync(address: &mut u64, bytes: usize, pool: Handle, stream: Handle);
    cuMemFreeAsync(address: u64, stream: Handle);
    cuMemHostAlloc(memory: &mut *mut u8, bytes: usize, flags: c_uint);
    cuMemsetD8Async(to: u64, value: u8, bytes: usize, stream: Handle);
    cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: Handle);
    cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, bytes: usize, stream: Handle);
    cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, bytes: usize, stream: Handle);

    cuStreamCreate(stream: &mut Handle, flags: c_uint);
    cuStreamSynchronize(stream: Handle);
    cuStreamWaitEvent(stream: Handle, event: Handle, flags: c_uint);
    cuEventCreate(event: &mut Handle, flags: c_uint);
    cuEventRecord(event: Handle, stream: Handle);
    cuEventQuery(event: Handle);
    cuEventSynchronize(event: Handle);
    cuEventElapsedTime(milliseconds: &mut f32, start: Handle, end: Handle);

    cuModuleLoadData(module: &mut Handle, image: *const u8);
    cuModuleUnload(module: Handle);
    cuModuleGetFunction(function: &mut Handle, module: Handle, name: *const c_char);
    cuFuncSetAttribute(function: Handle, attribute: c_int, value: c_int);
    cuOccupancyMaxActiveBlocksPerMultiprocessor(
        blocks: &mut c_int, function: Handle, threads: c_int, shared_bytes: usize
    );
    cuLaunchKernel(
        function: Handle, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
        block_x: c_uint, block_y: c_uint, block_z: c_uint, shared_bytes: c_uint,
        stream: Handle, arguments: *const *const c_void, extra: *const c_void
    );
}
