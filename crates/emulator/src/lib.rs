//! Stand-ins for the CUDA driver and NVRTC that run kernels on the CPU. `scripts/emulated` puts them first on the
//! loader's path.
//!
//! The card is named `emulated GPU`, and has 3 multiprocessors and 64 KiB of shared memory a block. g++ compiles
//! the kernels, with the headers in `prelude/` supplying CUDA's intrinsics. Each thread is a fiber. Up to 6 blocks
//! are in flight; they start in index order, and a seeded schedule interleaves their warps and lanes.
//!
//! # What it catches
//!
//! | Mistake | What happens |
//! |---|---|
//! | A missing event or wait | A wrong answer, every time: stream work runs only when something waits for it, and memory is freed as early as its stream allows. |
//! | A missing barrier, or a race between claiming and publishing | A wrong answer, on some seeds: lanes run out of order, and threads are preempted at atomics and fences. |
//! | Reading new, freed or unwritten shared memory, or a lane outside a shuffle's mask | Every byte is `0xa5`. |
//! | Writing just outside a buffer that is not rounded up for reuse, or past dynamic shared memory | Abort, when the buffer is freed or the block ends. |
//! | Using freed memory, unless the next morsel has it | A copy aborts. A kernel's write aborts later, if the buffer is at most 16 MiB. |
//! | Threads waiting at different barriers, or a lane missing from its own mask | Abort, naming the kernel and block. |
//! | An endless wait, a bad address, a misaligned atomic or `__ldg` | Abort, naming the kernel. |
//! | A block over 1,024 threads or its `__launch_bounds__`, too much static and dynamic shared memory, over 4 KiB of arguments | The launch or the compile fails. |
//! | A copy outside its allocation, no bound context, the default stream | The call fails, and the reason goes to standard error. |
//! | `__trap()` | The context is lost: every later call fails. |
//!
//! # Settings
//!
//! | `CUDA_EMULATOR_…` | Default | Meaning |
//! |---|---|---|
//! | `SEED` | 0 | Seeds the schedule. A run on one host thread repeats exactly. |
//! | `MEMORY` | 4 GiB | Each card's memory, in bytes. |
//! | `CAPABILITY` | `7.5` | The compute capability reported. Kernels always see `__CUDA_ARCH__` 750. |
//! | `DEVICES` | 1 | The number of cards, which may be 0. |
//! | `FAIL` | | Calls to fail, such as `alloc:3,copy:1`, counted from 1 in each process. The kinds are `alloc`, `hostalloc`, `copy`, `compile`, `context`, `launch`, and `trap`, a launch that loses the context. `context:1=46` names the status too. The library's `cudaEmulatorFail` sets it again at run time. |
//! | `SOURCES` | | A folder that receives each program loaded, with its headers and options, even if it came from the kernel cache. |
//! | `TIMEOUT` | 60 | The seconds that a kernel may run without any thread finishing. |
//! | `PREBUILT` | | Another checkout's `target/emulator`, used as it is, with no build. |
//!
//! Compiled kernels are cached in `target/emulator/kernels` unless `DATAFUSION_CUDA_CACHE` is set. A cached kernel
//! is not compiled, so give `FAIL=compile:N` an empty cache folder.
//!
//! # Writing kernels for it
//!
//! - Guard inline PTX with `#ifdef __CUDACC_RTC__`, and give it a plain twin.
//! - Call `__nanosleep` in every loop that waits. It lets other threads run.
//! - Declare kernels `extern "C" __global__`, outside any namespace. Headers and macros may hold them.
//! - Use no `__device__` variables: each block would get a poisoned copy of its own.
//! - Casts and division are the host's. An out-of-range cast from float to integer does not saturate
//!   (`__double2ll_rz` and its kin do), and an integer division by zero aborts.
//! - Add a missing intrinsic to `prelude/`, and a missing driver call to `src/driver.rs`.

mod block;
mod card;
mod compiler;
mod driver;
mod footprint;
mod image;
mod instance;
mod launch;
mod memory;
mod module;
mod nvrtc;
mod settings;
mod status;
mod stream;
mod translate;
mod warp;
mod watchdog;

#[cfg(test)]
mod tests;
