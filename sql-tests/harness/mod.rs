//! What the tests share: sessions, the comparison with stock DataFusion, and sqllogictest files.

pub mod cells;
pub mod compare;
pub mod files;
pub mod machine;
pub mod parquet;
pub mod script;
mod session;
pub mod store;

use std::sync::LazyLock;
use std::time::Duration;

use sqllogictest::harness::Trial;
use tokio::runtime::{Builder, Runtime};

pub use session::{Route, Run, Session};

pub type Error = Box<dyn std::error::Error + Send + Sync>;
pub type Result<T = ()> = std::result::Result<T, Error>;

/// Long enough for the emulator on a busy machine with an empty cache.
const TEST_TIMEOUT: Duration = Duration::from_secs(1200);

pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    static RUNTIME: LazyLock<Runtime> =
        LazyLock::new(|| Builder::new_multi_thread().enable_all().build().unwrap());
    RUNTIME.block_on(Box::pin(work))
}

pub fn trial(name: String, test: impl AsyncFnOnce() -> Result + Send + 'static) -> Trial {
    Trial::test(name, || {
        let outcome = block_on(async { tokio::time::timeout(TEST_TIMEOUT, test()).await });
        Ok(outcome.map_err(|_| "the test did not end")??)
    })
}

/// Defines `trials()`, which makes a test of each of these asynchronous functions.
macro_rules! trials {
    ($($test:ident),+ $(,)?) => {
        pub fn trials() -> Vec<sqllogictest::harness::Trial> {
            let module = module_path!().rsplit("::").next().unwrap();
            vec![$($crate::harness::trial(format!("{module}::{}", stringify!($test)), $test)),+]
        }
    };
}

/// Returns an error with a formatted message, unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err(format!($($message)+).into());
        }
    };
}

pub(crate) use {ensure, trials};

/// Checks that a message or a plan says each of `parts`.
pub fn ensure_says(text: &str, parts: &[&str]) -> Result {
    for part in parts {
        ensure!(text.contains(part), "expected {part:?} in:\n{text}");
    }
    Ok(())
}
