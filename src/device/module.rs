//! Compiled programs, and their launches.

use std::collections::HashMap;
use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytemuck::Pod;
use parking_lot::Mutex;

use super::activity::Counter;
use super::context::Device;
use super::driver::{self, Handle, call, sys};
use super::error::{Result, check};
use super::stream::Stream;

/// The dynamic shared memory that a kernel has without asking.
const DEFAULT_SHARED_BYTES: usize = 48 << 10;

/// A loaded program.
pub(crate) struct Module {
    device: Device,
    raw: Handle<sys::CUmod_st>,
    /// For each name and shape of block.
    kernels: Mutex<HashMap<(&'static CStr, Block), Function>>,
}

/// A function, and its resident blocks.
type Function = (Handle<sys::CUfunc_st>, usize);

/// An entry point of a [`Module`], with the shape of its blocks.
#[derive(Clone)]
pub(crate) struct Kernel {
    module: Arc<Module>,
    raw: Handle<sys::CUfunc_st>,
    block: Block,
    resident_blocks: usize,
}

/// The threads and dynamic shared memory of one block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Block {
    pub threads: usize,
    pub shared_bytes: usize,
}

impl Block {
    pub const fn of(threads: usize) -> Self {
        Self {
            threads,
            shared_bytes: 0,
        }
    }
}

/// A value that a kernel takes.
pub(crate) trait Parameter {
    fn pointer(&self) -> *const c_void;
}

impl<T: Pod> Parameter for T {
    fn pointer(&self) -> *const c_void {
        ptr::from_ref(self).cast()
    }
}

/// A kernel argument that is a struct of 64-bit words.
#[derive(Clone, Debug, Default)]
pub(crate) struct Words(pub Vec<u64>);

impl Parameter for Words {
    fn pointer(&self) -> *const c_void {
        self.0.as_ptr().cast()
    }
}

impl Module {
    /// `cubin` must be the compiler's output, or a copy that passed its checksum.
    pub(super) fn load(device: Device, cubin: &[u8]) -> Result<Self> {
        let _current = device.bind()?;
        let mut raw = Handle::default();
        // SAFETY: the image is whole, and the call writes one handle.
        let status = unsafe { call!(cuModuleLoadData(&mut raw.0, cubin.as_ptr().cast())) };
        check(status, "load a kernel")?;
        Ok(Self {
            device,
            raw,
            kernels: Mutex::default(),
        })
    }

    /// Puts the code of all its kernels on the card, which the driver otherwise does at their first use.
    pub(super) fn load_kernels(&self) -> Result<()> {
        let _current = self.device.bind()?;
        check(driver::load_functions(self.raw), "load a kernel")
    }

    /// The `extern "C"` kernel called `name`, to be launched in blocks of the given shape.
    pub fn kernel(self: &Arc<Self>, name: &'static CStr, block: Block) -> Result<Kernel> {
        let mut kernels = self.kernels.lock();
        let (raw, resident_blocks) = match kernels.get(&(name, block)) {
            Some(found) => *found,
            None => {
                let shapes = kernels.keys().filter(|other| other.0 == name);
                let allowed = shapes.fold(0, |most, other| most.max(other.1.shared_bytes));
                let found = self.find(name, block, allowed)?;
                *kernels.entry((name, block)).or_insert(found)
            }
        };
        Ok(Kernel {
            module: Arc::clone(self),
            raw,
            block,
            resident_blocks,
        })
    }

    /// A function that has been `allowed` so much shared memory so far, and its resident blocks.
    fn find(&self, name: &CStr, block: Block, allowed: usize) -> Result<Function> {
        let _current = self.device.bind()?;
        let (mut raw, mut resident) = (Handle::default(), 0);
        // SAFETY: the module is loaded, and each call writes only the value passed to it.
        unsafe {
            check(
                call!(cuModuleGetFunction(&mut raw.0, self.raw.0, name.as_ptr())),
                "find a kernel",
            )?;
            // Static shared memory counts towards the default too, so ask well before reaching it.
            if block.shared_bytes > allowed.max(DEFAULT_SHARED_BYTES / 4) {
                let status = call!(cuFuncSetAttribute(
                    raw.0,
                    sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                    block.shared_bytes as i32,
                ));
                check(status, "give a kernel its shared memory")?;
            }
            let status = call!(cuOccupancyMaxActiveBlocksPerMultiprocessor(
                &mut resident,
                raw.0,
                block.threads as i32,
                block.shared_bytes,
            ));
            check(status, "size a launch")?;
        }
        Ok((
            raw,
            resident.max(1) as usize * self.device.multiprocessors(),
        ))
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        let unload = |_current| {
            // SAFETY: no kernel of the module is held, and no stream may still be running one.
            let status = unsafe { call!(cuModuleUnload(self.raw.0)) };
            check(status, "unload a kernel")
        };
        if let Err(error) = self.device.bind().and_then(unload) {
            log::debug!("{error}");
        }
    }
}

impl Kernel {
    /// How many blocks the whole device runs at once.
    pub fn resident_blocks(&self) -> usize {
        self.resident_blocks
    }

    /// The blocks for a strided loop over `items`, of which a thread takes `per_thread` at a time.
    pub fn blocks_for(&self, items: usize, per_thread: usize) -> usize {
        items
            .div_ceil(self.block.threads * per_thread)
            .clamp(1, self.resident_blocks)
    }
}

impl Stream {
    /// Queues `blocks` blocks of `kernel`.
    ///
    /// # Safety
    /// `arguments` must match the kernel's parameters in number and size. Each address in them
    /// must have been given out for this stream, by a buffer that holds all the kernel touches.
    pub(crate) unsafe fn launch(
        &self,
        kernel: &Kernel,
        blocks: usize,
        arguments: &[&dyn Parameter],
    ) -> Result<()> {
        if blocks == 0 {
            return Ok(());
        }
        let pointers = Vec::from_iter(arguments.iter().map(|value| value.pointer()));

        self.note(Counter::KernelLaunches);
        self.device().0.launches.fetch_add(1, Ordering::Relaxed);
        self.timed(Counter::KernelTime, |stream| {
            // SAFETY: the caller vouches for the arguments, which the driver copies at once.
            let status = unsafe {
                call!(cuLaunchKernel(
                    kernel.raw.0,
                    u32::try_from(blocks).unwrap_or(u32::MAX),
                    1,
                    1,
                    kernel.block.threads as u32,
                    1,
                    1,
                    kernel.block.shared_bytes as u32,
                    stream,
                    pointers.as_ptr().cast_mut().cast(),
                    ptr::null_mut(),
                ))
            };
            self.queue().hold(&kernel.module);
            check(status, "launch a kernel")
        })
    }
}
