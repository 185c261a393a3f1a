//! Stand-ins for the CUDA driver and NVRTC that run kernels on the CPU. `docs/testing.md` says how
//! to use them.
//!
//! | Step | Modules |
//! |---|---|
//! | The C functions that a program calls | `driver`, `nvrtc` |
//! | CUDA C++ becomes a shared object | `translate`, `compiler`, `footprint`, `image`, and `prelude/*.h` |
//! | Work waits on a stream until it is needed | `card`, `stream`, `memory` |
//! | A kernel runs, with a fiber for each thread | `module`, `launch`, `block`, `warp`, `instance` |
//! | A kernel that hangs or crashes is named | `watchdog` |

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
