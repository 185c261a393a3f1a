//! What the tests take from their environment: the emulator, the back end and the kernel cache.

use std::env;
use std::ffi::{c_char, c_int};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use tempfile::TempDir;

use super::Result;

pub const BACK_END_VARIABLE: &str = "SQL_TESTS_BACK_END";
pub const CACHE_VARIABLE: &str = "DATAFUSION_CUDA_CACHE";

/// The `cuda.back_end` of each session. On the emulator, g++ would run in the background under `auto`.
pub static BACK_END: LazyLock<String> = LazyLock::new(|| {
    let default = |_| emulator().map_or("auto", |_| "interpreted").into();
    env::var(BACK_END_VARIABLE).unwrap_or_else(default)
});

type Fail = unsafe extern "C" fn(*const c_char) -> c_int;

/// The emulator's `cudaEmulatorFail`.
pub fn emulator() -> Option<Fail> {
    // SAFETY: the driver's library may be loaded twice, it is never unloaded, and only the emulator
    // has this function, with this type.
    unsafe {
        let library = Box::leak(Box::new(libloading::Library::new("libcuda.so").ok()?));
        library.get("cudaEmulatorFail").ok().map(|fail| *fail)
    }
}

/// The entries of a kernel cache that are of the fixed set, or the others.
pub fn cache_entries(folder: &Path, are_fixed: bool) -> Result<Vec<PathBuf>> {
    let name = "[0-9a-f]".repeat(64) + if are_fixed { ".fixed" } else { "" };
    let folder = glob::Pattern::escape(&folder.to_string_lossy());
    Ok(glob::glob(&format!("{folder}/{name}"))?.flatten().collect())
}

/// A kernel cache as it is after `--doctor` on a new machine.
pub fn cache_with_fixed_set() -> Result<TempDir> {
    let mut checks = datafusion_cuda::check_setup().into_iter();
    let own = checks.find(|check| check.subject == "Kernel cache");
    let (own, copy) = (own.ok_or("no cache")?.outcome?, tempfile::tempdir()?);
    for entry in cache_entries(own.as_ref(), true)? {
        let name = entry.file_name().ok_or("no name")?;
        fs::copy(&entry, copy.path().join(name))?;
    }
    Ok(copy)
}
