use std::ffi::c_int;
use std::fmt;
use std::sync::OnceLock;

use super::driver;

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

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// What a call into the driver came to.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Status(pub c_int);

impl Status {
    pub const SUCCESS: Self = Self(0);
    const OUT_OF_MEMORY: Self = Self(2);
    const BUSY: Self = Self(46);
    pub const NO_DEVICE: Self = Self(100);
    pub const NOT_FOUND: Self = Self(500);
    pub const NOT_READY: Self = Self(600);

    /// Whether only a new process recovers: after a fault in a kernel (700 to 719), in the card's
    /// memory or links (214, 220, 226, 911), or once MPS has ended this client (810).
    fn loses_context(self) -> bool {
        matches!(
            self.0,
            214 | 220 | 226 | 700 | 702 | 709 | 710 | 714..=719 | 810 | 911
        )
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match driver::name_of(*self) {
            Some(name) => f.write_str(&name),
            None => write!(f, "error {}", self.0),
        }
    }
}

static LOST: OnceLock<Status> = OnceLock::new();

/// Why no GPU can be used any more, if one has had a fault that only a new process recovers from.
pub(crate) fn lost() -> Option<Error> {
    let status = LOST.get()?;
    Some(Error::Unavailable(format!(
        "its context was lost ({status}). Restart the program to use it again"
    )))
}

/// Turns a driver status into an error that says what was being done.
pub(super) fn check(status: Status, action: &str) -> Result<()> {
    match status {
        Status::SUCCESS => Ok(()),
        Status::OUT_OF_MEMORY => Err(Error::OutOfMemory(format!("the driver could not {action}"))),
        Status::BUSY => Err(Error::Driver(format!(
            "{action}, as another process has the card to itself ({status}). End that one, which nvidia-smi lists, or choose another card with cuda.device"
        ))),
        _ if status.loses_context() => {
            if LOST.set(status).is_ok() {
                log::warn!(
                    "the GPU's context was lost ({status}): pins are dropped, and queries run on the CPU"
                );
            }
            Err(Error::Driver(format!(
                "{action}, as its context was lost ({status})"
            )))
        }
        _ => Err(Error::Driver(format!("{action} ({status})"))),
    }
}
