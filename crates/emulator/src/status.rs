//! How a call or a kernel fails.

use std::fmt::Display;
use std::io::{Write, stderr};

/// The driver's error codes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Error {
    InvalidValue = 1,
    OutOfMemory = 2,
    NotInitialized = 3,
    Unavailable = 46,
    NoDevice = 100,
    InvalidDevice = 101,
    InvalidImage = 200,
    InvalidContext = 201,
    InvalidHandle = 400,
    NotFound = 500,
    NotReady = 600,
    LaunchOutOfResources = 701,
    LaunchFailed = 719,
    MpsServerNotReady = 807,
    MpsClientTerminated = 810,
}

impl Error {
    /// Those that a test can ask for by number.
    pub fn numbered(status: i32) -> Self {
        let known = [
            Self::Unavailable,
            Self::MpsServerNotReady,
            Self::MpsClientTerminated,
        ];
        let found = known.into_iter().find(|error| *error as i32 == status);
        found.unwrap_or_else(|| fatal(format_args!("status {status} is not emulated")))
    }
}

pub type Result<T = ()> = std::result::Result<T, Error>;

/// Refuses a call that breaks one of the driver's rules, and says which, as a code cannot.
pub fn refuse<T>(error: Error, why: impl Display) -> Result<T> {
    say(why);
    Err(error)
}

/// Ends the process, for a fault that a card would turn into a hang or a wrong answer.
pub fn fatal(why: impl Display) -> ! {
    say(why);
    std::process::abort()
}

/// Writes past the test harness's capture, whose contents an abort would lose.
pub fn say(what: impl Display) {
    let _ = stderr().write_all(format!("CUDA emulator: {what}\n").as_bytes());
}
