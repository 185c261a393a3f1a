//! Compiled programs, and their launches.

use std::collections::HashMap;
use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use bytemuck::Pod;
use cudarc::driver::sys;
use parking_lot::Mutex;

use super::activity::Counter;
use super::cache;
use super::context::{Device, Handle};
use super::error::{Result, check};
use super::stream::Stream;

/// The dynamic shared memory that a kernel has without asking.
const DEFAULT_SHARED_BYTES: usize = 48 << 10;

/// The programs, by source.
#[derive(Default)]
pub(super) struct Modules(Mutex<HashMap<String, Arc<Slot>>>);

/// Each program has a lock of its own, so they compile in parallel, and each once.
#[derive(Default)]
struct Slot {
    compiling: Mutex<()>,
    module: OnceLock<&'static Module>,
}

impl Modules {
    fn slot(&self, source: &str) -> Arc<Slot> {
        let mut slots = self.0.lock();
        match slots.get(source) {
            Some(slot) => Arc::clone(slot),
            None => Arc::clone(slots.entry(source.to_owned()).or_default()),
        }
    }
}

/// A loaded program. Unloading would wait for the whole device, so it stays loaded.
pub(crate) struct Module {
    device: Device,
    raw: Handle<sys::CUmod_st>,
    kernels: Mutex<HashMap<(&'static CStr, usize, usize), Kernel>>,
}

/// An entry point of a [`Module`], with the shape of its blocks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kernel {
    raw: usize,
    block: Block,
    resident_blocks: usize,
}

/// The threads and dynamic shared memory of one block.
#[derive(Clone, Copy, Debug)]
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
pub(crate) trait Argument {
    fn pointer(&self) -> *const c_void;
}

impl<T: Pod> Argument for T {
    fn pointer(&self) -> *const c_void {
        ptr::from_ref(self).cast()
    }
}

/// A kernel argument that is a struct of 64-bit words.
#[derive(Clone, Debug, Default)]
pub(crate) struct Words(pub Vec<u64>);

impl Argument for Words {
    fn pointer(&self) -> *const c_void {
        self.0.as_ptr().cast()
    }
}

impl Module {
    /// The `extern "C"` kernel called `name`, to be launched in blocks of the given shape.
    pub fn kernel(&self, name: &'static CStr, block: Block) -> Result<Kernel> {
        let mut kernels = self.kernels.lock();
        let key = (name, block.threads, block.shared_bytes);
        if let Some(kernel) = kernels.get(&key) {
            return Ok(*kernel);
        }
        self.device.bind()?;
        let shapes = kernels.keys().filter(|other| other.0 == name);
        let allowed = shapes.fold(0, |most, other| most.max(other.2));
        let (mut raw, mut resident) = (ptr::null_mut(), 0);
        // SAFETY: the module stays loaded, and each call writes only the value passed to it.
        unsafe {
            check(
                sys::cuModuleGetFunction(&mut raw, self.raw.0, name.as_ptr()),
                "find a kernel",
            )?;
            // Static shared memory counts towards the default too, so ask well before reaching it.
            if block.shared_bytes > allowed.max(DEFAULT_SHARED_BYTES / 4) {
                let limit =
                    sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                let status = sys::cuFuncSetAttribute(raw, limit, block.shared_bytes as i32);
                check(status, "give a kernel its shared memory")?;
            }
            let status = sys::cuOccupancyMaxActiveBlocksPerMultiprocessor(
                &mut resident,
                raw,
                block.threads as i32,
                block.shared_bytes,
            );
            check(status, "size a launch")?;
        }
        let kernel = Kernel {
            raw: raw as usize,
            block,
            resident_blocks: resident.max(1) as usize * self.device.multiprocessors(),
        };
        kernels.insert(key, kernel);
        Ok(kernel)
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

impl Device {
    pub(crate) fn is_loaded(&self, source: &str) -> bool {
        self.0.modules.slot(source).module.get().is_some()
    }

    /// Compiles and loads `source` ahead of its use, unless another thread is at it. A failure
    /// shows when the program is used.
    pub(crate) fn preload(&self, source: &str) {
        let slot = self.0.modules.slot(source);
        if let Some(_compiling) = slot.compiling.try_lock()
            && let Err(error) = self.load(&slot, source)
        {
            log::debug!("{error}");
        }
    }

    /// The caller holds the slot's lock.
    fn load(&self, slot: &Slot, source: &str) -> Result<&'static Module> {
        if let Some(module) = slot.module.get() {
            return Ok(module);
        }
        let cubin = cache::cubin(self.0.nvrtc, self.capability(), source)?;
        self.bind()?;
        let mut raw = ptr::null_mut();
        // SAFETY: the image is the compiler's output, or a copy that passed its checksum.
        let status = unsafe { sys::cuModuleLoadData(&mut raw, cubin.as_ptr().cast()) };
        check(status, "load a kernel")?;
        Ok(slot.module.get_or_init(|| {
            Box::leak(Box::new(Module {
                device: *self,
                raw: Handle(raw),
                kernels: Mutex::default(),
            }))
        }))
    }
}

impl Stream {
    /// Compiles and loads `source`, or finds it done. It may include the files of `kernels/`.
    pub(crate) fn module(&self, source: &str) -> Result<&'static Module> {
        let slot = self.device().0.modules.slot(source);
        if let Some(module) = slot.module.get() {
            return Ok(module);
        }
        let start = Instant::now();
        let _compiling = slot.compiling.lock();
        let module = self.device().load(&slot, source);
        self.add(Counter::CompileTime, start.elapsed().as_nanos() as u64);
        module
    }

    /// Queues `blocks` blocks of `kernel`.
    ///
    /// # Safety
    /// `arguments` must match the kernel's parameters in number and size. Each address in them
    /// must have been given out for this stream, by a buffer that holds all the kernel touches.
    pub(crate) unsafe fn launch(
        &self,
        kernel: Kernel,
        blocks: usize,
        arguments: &[&dyn Argument],
    ) -> Result<()> {
        if blocks == 0 {
            return Ok(());
        }
        let mut pointers: Vec<_> = arguments
            .iter()
            .map(|value| value.pointer().cast_mut())
            .collect();
        self.note(Counter::KernelLaunches);
        self.timed(Counter::KernelTime, |stream| {
            // SAFETY: the caller vouches for the arguments, which the driver copies at once.
            let status = unsafe {
                sys::cuLaunchKernel(
                    kernel.raw as sys::CUfunction,
                    u32::try_from(blocks).unwrap_or(u32::MAX),
                    1,
                    1,
                    kernel.block.threads as u32,
                    1,
                    1,
                    kernel.block.shared_bytes as u32,
                    stream,
                    pointers.as_mut_ptr(),
                    ptr::null_mut(),
                )
            };
            check(status, "launch a kernel")
        })
    }
}
