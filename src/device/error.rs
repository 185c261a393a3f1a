use std::sync::OnceLock;

use cudarc::driver::sys::CUresult;

/// Why work on the device could not be done.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no usable GPU. The text names what is missing, and the fix.
    #[error("no usable GPU: {0}")]
    Unavailable(String),
    /// An allocation was refused, by `cuda.memory_limit` or by the card.
    #[error("out of GPU memory: {0}")]
    OutOfMemory(String),
    /// NVRTC refused a kernel. The text is its log.
    #[error("a CUDA kernel did not compile: {0}")]
    Compile(String),
    /// A call into the driver failed.
    #[error("the CUDA driver could not {0}")]
    Driver(String),
    /// A primitive was given arguments that it cannot take.
    #[error("{0}")]
    InvalidInput(String),
}

pub(crate) type Result<T> = std::result::Result<T, Error>;

static LOST: OnceLock<CUresult> = OnceLock::new();

/// Why no GPU can be used any more, if one has had a fault that only a new process recovers from.
pub(crate) fn lost() -> Option<Error> {
    let status = LOST.get()?;
    Some(Error::Unavailable(format!(
        "its context was lost ({status:?}). Restart the program to use it again"
    )))
}

/// Turns a driver status into an error that says what was being done.
pub(super) fn check(status: CUresult, action: &str) -> Result<()> {
    match status {
        CUresult::CUDA_SUCCESS => Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
            Err(Error::OutOfMemory(format!("the driver could not {action}")))
        }
        CUresult::CUDA_ERROR_ASSERT
        | CUresult::CUDA_ERROR_CONTEXT_IS_DESTROYED
        | CUresult::CUDA_ERROR_ECC_UNCORRECTABLE
        | CUresult::CUDA_ERROR_HARDWARE_STACK_ERROR
        | CUresult::CUDA_ERROR_ILLEGAL_ADDRESS
        | CUresult::CUDA_ERROR_ILLEGAL_INSTRUCTION
        | CUresult::CUDA_ERROR_INVALID_ADDRESS_SPACE
        | CUresult::CUDA_ERROR_INVALID_PC
        | CUresult::CUDA_ERROR_LAUNCH_FAILED
        | CUresult::CUDA_ERROR_LAUNCH_TIMEOUT
        | CUresult::CUDA_ERROR_MISALIGNED_ADDRESS
        | CUresult::CUDA_ERROR_NVLINK_UNCORRECTABLE
        | CUresult::CUDA_ERROR_CONTAINED
        | CUresult::CUDA_ERROR_EXTERNAL_DEVICE => {
            if LOST.set(status).is_ok() {
                log::warn!(
                    "the GPU's context was lost ({status:?}): pins are dropped, and queries run on the CPU"
                );
            }
            Err(Error::Driver(format!(
                "{action}, as its context was lost ({status:?})"
            )))
        }
        other => Err(Error::Driver(format!("{action} ({other:?})"))),
    }
}
