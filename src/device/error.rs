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

/// Turns a driver status into an error that says what was being done.
pub(super) fn check(status: CUresult, action: &str) -> Result<()> {
    match status {
        CUresult::CUDA_SUCCESS => Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
            Err(Error::OutOfMemory(format!("the driver could not {action}")))
        }
        other => Err(Error::Driver(format!("{action} ({other:?})"))),
    }
}
