//! The emulator, through its C functions.
//!
//! Every `unsafe` block here is a call whose pointers lead to live values of the right type, or
//! which the emulator must refuse before it follows them.

mod faults;
mod kernels;
mod streams;

use std::ffi::{CStr, CString, c_int};
use std::mem::MaybeUninit;
use std::ptr;

use crate::card::Card;
use crate::driver::*;
use crate::module::Function;
use crate::nvrtc::*;
use crate::stream::Stream;

const POISON: u64 = u64::from_ne_bytes([crate::memory::POISON; 8]);

#[track_caller]
fn ok(status: c_int) {
    assert_eq!(status, 0);
}

/// What a call that must succeed writes to its first argument.
#[track_caller]
fn output<T>(call: impl FnOnce(*mut T) -> c_int) -> T {
    let mut value = MaybeUninit::uninit();
    ok(call(value.as_mut_ptr()));
    unsafe { value.assume_init() }
}

/// The image of `source`, or the compiler's log.
fn compile(source: &str) -> Result<Vec<u8>, String> {
    let source = CString::new(format!("typedef unsigned long long u64;\n{source}")).unwrap();
    let options = [c"--std=c++17".as_ptr(), c"-default-device".as_ptr()];
    let (mut program, none, mut size) = (ptr::null_mut(), ptr::null(), 0);
    unsafe {
        ok(nvrtcCreateProgram(
            &mut program,
            source.as_ptr(),
            ptr::null(),
            0,
            none,
            none,
        ));
        let status = nvrtcCompileProgram(&mut *program, 2, options.as_ptr());
        ok(nvrtcGetProgramLogSize(&*program, &mut size));
        let mut log = vec![0; size];
        ok(nvrtcGetProgramLog(&*program, log.as_mut_ptr()));
        ok(nvrtcGetCUBINSize(&*program, &mut size));
        let mut image = vec![0; size];
        ok(nvrtcGetCUBIN(&*program, image.as_mut_ptr()));
        ok(nvrtcDestroyProgram(&mut program));
        (status == 0)
            .then_some(image)
            .ok_or(String::from_utf8(log).unwrap())
    }
}

/// A stream of card 0, which is bound to the thread that made it.
struct Gpu {
    card: &'static Card,
    stream: &'static Stream,
}

impl Gpu {
    fn new() -> Self {
        ok(unsafe { cuInit(0) });
        let card = output(|card| unsafe { cuDevicePrimaryCtxRetain(card, 0) });
        ok(unsafe { cuCtxSetCurrent(Some(card)) });
        let stream = output(|stream| unsafe { cuStreamCreate(stream, 1) });
        Self { card, stream }
    }

    fn load(&self, source: &str, name: &CStr) -> &'static Function {
        let image = compile(source).unwrap_or_else(|log| panic!("{log}"));
        let module = output(|module| unsafe { cuModuleLoadData(module, image.as_ptr()) });
        output(|function| unsafe { cuModuleGetFunction(function, module, name.as_ptr()) })
    }

    /// The kernel `k(u64* out)` with the given body, in which `t` is the thread's index.
    fn kernel(&self, body: &str) -> &'static Function {
        let head = r#"extern "C" __global__ void k(u64* out) { unsigned t = threadIdx.x;"#;
        self.load(&format!("{head}\n{body}\n}}"), c"k")
    }

    fn try_allocate(&self, words: usize, address: *mut usize) -> c_int {
        unsafe { cuMemAllocFromPoolAsync(address, 8 * words, self.card, self.stream) }
    }

    fn allocate(&self, words: usize) -> usize {
        output(|address| self.try_allocate(words, address))
    }

    fn fill(&self, address: usize, byte: u8, words: usize) -> c_int {
        unsafe { cuMemsetD8Async(address, byte, 8 * words, self.stream) }
    }

    fn free(&self, address: usize) -> c_int {
        unsafe { cuMemFreeAsync(address, self.stream) }
    }

    fn synchronize(&self) -> c_int {
        unsafe { cuStreamSynchronize(self.stream) }
    }

    fn read(&self, address: usize, words: usize) -> Vec<u64> {
        let mut values = vec![0; words];
        let target = values.as_mut_ptr().cast();
        ok(unsafe { cuMemcpyDtoHAsync_v2(target, address, 8 * words, self.stream) });
        values
    }

    /// `shape` holds the blocks, their threads and their dynamic shared bytes.
    fn launch(&self, kernel: &'static Function, shape: [u32; 3], arguments: &[&[usize]]) -> c_int {
        let [blocks, threads, shared] = shape;
        let pointers: Vec<*const u8> = arguments
            .iter()
            .map(|words| words.as_ptr().cast())
            .collect();
        let (list, none) = (pointers.as_ptr(), ptr::null_mut());
        unsafe {
            cuLaunchKernel(
                kernel,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                shared,
                self.stream,
                list,
                none,
            )
        }
    }

    /// Runs a [`Self::kernel`] on `words` zeroed words, and gives them back.
    fn run(&self, kernel: &'static Function, shape: [u32; 3], words: usize) -> Vec<u64> {
        let address = self.allocate(words);
        ok(self.fill(address, 0, words));
        ok(self.launch(kernel, shape, &[&[address]]));
        let values = self.read(address, words);
        ok(self.free(address));
        values
    }
}

fn run(body: &str, shape: [u32; 3], words: usize) -> Vec<u64> {
    let gpu = Gpu::new();
    gpu.run(gpu.kernel(body), shape, words)
}
