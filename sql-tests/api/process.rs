//! The plugin in its process: the driver's library, and exit.

use std::ffi::c_int;
use std::io::Write;
use std::time::{Duration, Instant};
use std::{env, fs};

use super::child::run_child;
use super::{SMALL, SMALL_SUMS, SUMS};
use crate::harness::machine::{CACHE_VARIABLE, cache_entries, cache_with_fixed_set};
use crate::harness::{Result, Session, ensure_says, trials};

trials![
    a_toolkits_stub_does_not_hide_the_driver,
    exit_handlers_run_during_a_compile,
    a_short_process_leaves_the_fixed_set_on_disk,
];

/// The cache also has entries that are not kernels.
const LEAST_KERNEL_BYTES: u64 = 1000;
/// The milliseconds that a child lives after a compile has begun.
const LIFE_VARIABLE: &str = "SQL_TESTS_LIFE";

async fn a_toolkits_stub_does_not_hide_the_driver() -> Result {
    // Any library stands in for the stub: one of this process that is not the driver.
    let folder = tempfile::tempdir()?;
    let maps = fs::read_to_string("/proc/self/maps")?;
    let stub = maps
        .split_whitespace()
        .find(|word| word.contains("/libm.so"))
        .ok_or("no libm")?;
    std::os::unix::fs::symlink(stub, folder.path().join("libcuda.so"))?;
    let others = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let path = env::join_paths(
        [folder.path().into()]
            .into_iter()
            .chain(env::split_paths(&others)),
    )?;
    let (lines, log) = run_child(&["probe"], &[("LD_LIBRARY_PATH", &path)])?;
    assert_eq!(log, "");
    ensure_says(&lines[2], &SMALL_SUMS)
}

async fn exit_handlers_run_during_a_compile() -> Result {
    let cache = cache_with_fixed_set()?;
    let (lines, _) = run_child(&["exit"], &[(CACHE_VARIABLE, cache.path().as_os_str())])?;
    assert_eq!(lines, ["a kernel is compiling", "the handler ran"]);
    Ok(())
}

async fn a_short_process_leaves_the_fixed_set_on_disk() -> Result {
    let (cache, started) = (cache_with_fixed_set()?, tempfile::tempdir()?);
    let variables = [(CACHE_VARIABLE, cache.path().as_os_str())];
    // The cache may also have the sets of other versions, but a start marks its own as used.
    let since = started.path().metadata()?.modified()?;
    run_child(&["probe"], &variables)?;
    let mut kernels = Vec::new();
    for entry in cache_entries(cache.path(), true)? {
        let metadata = entry.metadata()?;
        if metadata.modified()? > since && metadata.len() > LEAST_KERNEL_BYTES {
            kernels.push((metadata.len(), entry));
        }
    }
    let (_, lacking) = kernels.into_iter().min().ok_or("no kernel was used")?;
    fs::remove_file(&lacking)?;
    // A process that ends before it has looked at the disk does not know what is lacking, so each lives a little longer.
    for milliseconds in [20, 40, 80, 160, 320, 640, 1280, 2560].map(|time| time.to_string()) {
        let variables = [variables[0], (LIFE_VARIABLE, milliseconds.as_ref())];
        let (lines, _) = run_child(&["exit"], &variables)?;
        assert_eq!(lines, ["a kernel is compiling", "the handler ran"]);
        let has_child = || cache.path().join("lock").exists();
        let start = Instant::now();
        while start.elapsed().as_secs() < if has_child() { 60 } else { 1 } {
            if lacking.exists() {
                return Ok(());
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }
    Err("no process left the kernel on disk".into())
}

pub fn is_compiling() -> Result<bool> {
    let is_compiler = |thread: fs::DirEntry| {
        fs::read(thread.path().join("comm")).is_ok_and(|name| name.starts_with(b"cuda-compiler"))
    };
    Ok(fs::read_dir("/proc/self/task")?.flatten().any(is_compiler))
}

/// Returns while a kernel compiles, in a process that has an exit handler of its own.
pub async fn exit_during_a_compile() -> Result {
    unsafe extern "C" {
        safe fn atexit(handler: extern "C" fn()) -> c_int;
    }
    extern "C" fn handler() {
        let _ = writeln!(std::io::stdout(), "the handler ran");
    }
    atexit(handler);
    let session = Session::with(&[SMALL]).await?;
    session.set("cuda.back_end", "compiled")?;
    tokio::spawn(async move { session.run(SUMS).await.map(drop) });
    while !is_compiling()? {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    let life = env::var(LIFE_VARIABLE).map_or(Ok(20), |life| life.parse())?;
    tokio::time::sleep(Duration::from_millis(life)).await;
    println!("a kernel is compiling");
    Ok(())
}
