//! The `CUDA_EMULATOR_*` environment variables, read once.

use std::env;
use std::ffi::{CStr, c_char, c_int};
use std::path::PathBuf;
use std::sync::LazyLock;

use parking_lot::Mutex;

use crate::status::fatal;

pub struct Settings {
    pub seed: u64,
    pub memory: usize,
    pub capability: (i32, i32),
    pub devices: usize,
    pub timeout_seconds: u64,
    pub sources: Option<PathBuf>,
}

pub static SETTINGS: LazyLock<Settings> = LazyLock::new(|| {
    // A bad value is named at the start, like those of the others.
    LazyLock::force(&FAILURES);
    Settings {
        seed: read("SEED", number).unwrap_or(0),
        memory: read("MEMORY", number).unwrap_or(4 << 30),
        capability: read("CAPABILITY", capability).unwrap_or((7, 5)),
        devices: read("DEVICES", number).unwrap_or(1),
        timeout_seconds: read("TIMEOUT", number).unwrap_or(60),
        sources: read("SOURCES", |text| Some(text.into())),
    }
});

static FAILURES: LazyLock<Mutex<Failures>> =
    LazyLock::new(|| Mutex::new(read("FAIL", Failures::parse).unwrap_or_default()));

#[derive(Default)]
struct Failures {
    /// A kind of call, its number, and its status if that is not the usual one.
    wanted: Vec<(Call, u64, Option<c_int>)>,
    calls: [u64; Call::Trap as usize + 1],
    injected: c_int,
}

impl Failures {
    fn parse(text: &str) -> Option<Self> {
        Some(Self {
            wanted: text
                .split_terminator(',')
                .map(failure)
                .collect::<Option<_>>()?,
            ..Self::default()
        })
    }
}

/// Replaces `CUDA_EMULATOR_FAIL` with `calls`, and counts from 1 again. Gives the number of calls
/// that were made to fail before.
///
/// # Safety
/// `calls` must be a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cudaEmulatorFail(calls: *const c_char) -> c_int {
    // SAFETY: the caller vouches for it.
    let calls = unsafe { CStr::from_ptr(calls) }.to_string_lossy();
    let failures =
        Failures::parse(&calls).unwrap_or_else(|| fatal(format_args!("{calls:?} cannot fail")));
    std::mem::replace(&mut *FAILURES.lock(), failures).injected
}

/// A kind of call that can be made to fail.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    Alloc,
    HostAlloc,
    Copy,
    Compile,
    Context,
    Launch,
    /// A launch that is accepted, and then loses the context.
    Trap,
}

impl Call {
    /// Counts one such call, and says whether it is to fail.
    pub fn fails(self) -> bool {
        self.failure().is_some()
    }

    /// The same, with the status that was asked for, if any.
    pub fn failure(self) -> Option<Option<c_int>> {
        let failures = &mut *FAILURES.lock();
        failures.calls[self as usize] += 1;
        let count = failures.calls[self as usize];
        let mut wanted = failures.wanted.iter();
        let status = wanted
            .find(|wanted| (wanted.0, wanted.1) == (self, count))?
            .2;
        failures.injected += 1;
        crate::status::say(format_args!("injected failure of {self:?} {count}"));
        Some(status)
    }
}

fn read<T>(name: &str, parse: impl Fn(&str) -> Option<T>) -> Option<T> {
    let name = format!("CUDA_EMULATOR_{name}");
    let text = env::var(&name).ok().filter(|text| !text.is_empty())?;
    parse(&text).or_else(|| {
        fatal(format_args!(
            "{name} cannot be {text:?}: see crates/emulator/src/lib.rs"
        ))
    })
}

fn number<T: std::str::FromStr>(text: &str) -> Option<T> {
    text.parse().ok()
}

fn capability(text: &str) -> Option<(i32, i32)> {
    let (major, minor) = text.split_once('.')?;
    number(major).zip(number(minor))
}

fn failure(text: &str) -> Option<(Call, u64, Option<c_int>)> {
    let (text, status) = match text.split_once('=') {
        Some((text, status)) => (text, Some(number(status)?)),
        None => (text, None),
    };
    let (kind, count) = text.split_once(':')?;
    let call = match kind {
        "alloc" => Call::Alloc,
        "hostalloc" => Call::HostAlloc,
        "copy" => Call::Copy,
        "compile" => Call::Compile,
        "context" => Call::Context,
        "launch" => Call::Launch,
        "trap" => Call::Trap,
        _ => return None,
    };
    Some((call, number(count).filter(|&count| count > 0)?, status))
}
