//! One loaded copy of a program. Its static variables are the shared memory of one block.
//!
//! The `repr(C)` structs are those of `prelude/runtime.h`.

use std::collections::VecDeque;
use std::error::Error;
use std::ffi::{c_char, c_void};
use std::io::Write;
use std::sync::Arc;

use libloading::Library;
use parking_lot::Mutex;

use crate::card::MOST_SHARED_BYTES;
use crate::memory::{POISON, is_poison};
use crate::status::fatal;
use crate::warp::{Fiber, Operation};

const SHARED_GUARD_BYTES: usize = 4096;
pub const DYNAMIC_SHARED_SPACE: usize = MOST_SHARED_BYTES + SHARED_GUARD_BYTES;

/// Thousands of programs, each loaded several times, would use up the process's memory mappings.
const MOST_IDLE: usize = 256;
static IDLE: Mutex<VecDeque<Instance>> = Mutex::new(VecDeque::new());

pub type Dimensions = [u32; 3];

#[repr(C)]
pub struct State {
    pub thread: Dimensions,
    pub block: Dimensions,
    pub block_size: Dimensions,
    pub grid_size: Dimensions,
    pub lane: u32,
    pub until_preemption: u32,
    pub fiber: *const Fiber,
    pub suspend: unsafe extern "C" fn(*mut *const Fiber, Operation, u32, u64, u32) -> u64,
}

pub type Run = unsafe extern "C" fn(*const *const c_void);

#[repr(C)]
pub struct Kernel {
    pub name: *const c_char,
    pub run: Run,
    pub argument_sizes: *const u32,
    pub argument_count: u32,
    pub most_threads: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Exports {
    kernels: *const Kernel,
    kernel_count: usize,
    static_shared_bytes: *const usize,
    state: *mut State,
    shared_start: *mut u8,
    shared_end: *mut u8,
    dynamic_shared: *mut u8,
}

pub struct Instance {
    object: Arc<[u8]>,
    exports: Exports,
    _library: Library,
}

// SAFETY: the pointers lead into the instance's own library, which no one else uses.
unsafe impl Send for Instance {}

impl Instance {
    /// An idle copy of the shared object, or else a new one.
    pub fn of(object: &Arc<[u8]>) -> Self {
        let mut idle = IDLE.lock();
        let found = idle
            .iter()
            .rposition(|other| Arc::ptr_eq(&other.object, object));
        let found = found.and_then(|at| idle.remove(at));
        drop(idle);
        found
            .map_or_else(|| Self::load(object), Ok)
            .unwrap_or_else(|error| fatal(format_args!("a program did not load: {error:?}")))
    }

    pub fn release(self) {
        let mut idle = IDLE.lock();
        idle.push_back(self);
        if idle.len() > MOST_IDLE {
            idle.pop_front();
        }
    }

    fn load(object: &Arc<[u8]>) -> Result<Self, Box<dyn Error>> {
        // The loader would give back the same copy for the same file.
        let mut file = tempfile::Builder::new().rand_bytes(12).tempfile()?;
        file.write_all(object)?;
        // SAFETY: `compiler` built the object, so it has no initialisers and has this symbol.
        unsafe {
            let library = Library::new(file.path())?;
            Ok(Self {
                object: Arc::clone(object),
                exports: **library.get::<*const Exports>("emulator_exports")?,
                _library: library,
            })
        }
    }

    pub fn state(&self) -> *mut State {
        self.exports.state
    }

    pub fn kernels(&self) -> &[Kernel] {
        // SAFETY: the table is a constant of the library.
        unsafe { std::slice::from_raw_parts(self.exports.kernels, self.exports.kernel_count) }
    }

    /// The static shared memory of each of the kernels.
    pub fn static_shared_bytes(&self) -> &[usize] {
        // SAFETY: this table is as long as the other.
        unsafe {
            std::slice::from_raw_parts(self.exports.static_shared_bytes, self.exports.kernel_count)
        }
    }

    /// Poisons the static shared memory, and `dynamic_bytes` of the dynamic with a guard after it.
    pub fn poison_shared(&self, dynamic_bytes: usize) {
        let exports = &self.exports;
        let dynamic = |offset| exports.dynamic_shared.wrapping_add(offset);
        for (start, end) in [
            (
                exports.shared_start,
                dynamic(dynamic_bytes + SHARED_GUARD_BYTES),
            ),
            (dynamic(DYNAMIC_SHARED_SPACE), exports.shared_end),
        ] {
            // SAFETY: the dynamic array lies in the library's `.bss`, and so do both ranges.
            unsafe { start.write_bytes(POISON, end as usize - start as usize) };
        }
    }

    pub fn stayed_within_shared(&self, dynamic_bytes: usize) -> bool {
        // SAFETY: the array has room for the guard after the most that a launch may ask for.
        unsafe {
            is_poison(
                self.exports.dynamic_shared as usize + dynamic_bytes,
                SHARED_GUARD_BYTES,
            )
        }
    }
}
