//! Finds the driver and NVRTC at run time.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use libloading::Library;
use parking_lot::Mutex;

use super::driver::{self, call};
use super::error::{Error, Result, check};
use super::nvrtc::Nvrtc;

/// The variable that names one NVRTC library to use.
const NVRTC_VARIABLE: &str = "DATAFUSION_CUDA_NVRTC";
const OLDEST_CUDA: i32 = 12;
const NEWEST_CUDA: i32 = 13;

static LOADED: OnceLock<Result<Nvrtc>> = OnceLock::new();
static ADDED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Names a copy of NVRTC that came with the program, such as `.../libnvrtc.so.12`. Call it before
/// the first query.
///
/// It is used if it suits the driver and the card, and neither `DATAFUSION_CUDA_NVRTC` nor the
/// loader's path has one.
pub fn add_nvrtc(library: impl Into<PathBuf>) {
    ADDED.lock().push(library.into());
}

/// Loads the driver and the first NVRTC that it can use, once for the process, and touches no card.
pub(super) fn load() -> Result<&'static Nvrtc> {
    let first = || {
        let driver = driver_version()? / 1000;
        compilers(driver)?.next().ok_or_else(|| {
            Error::Unavailable(format!(
                "NVRTC ({}) was not found. Run `pip install nvidia-cuda-nvrtc-cu12`, install the \
                 CUDA toolkit, or set {NVRTC_VARIABLE} to the library's path",
                names(driver).join(" or ")
            ))
        })
    };
    LOADED.get_or_init(first).as_ref().map_err(Clone::clone)
}

/// The NVRTC that the newest driver would use.
pub(super) fn without_driver() -> Result<&'static Nvrtc> {
    let missing = || {
        Error::Unavailable(format!(
            "NVRTC was not found. Set {NVRTC_VARIABLE} to the library's path"
        ))
    };
    Ok(Box::leak(Box::new(
        compilers(NEWEST_CUDA)?.next().ok_or_else(missing)?,
    )))
}

/// Fails if there is no driver, or if NVRTC has failed to load. Loading it takes as long as a short query.
pub(super) fn check_cheaply() -> Result<()> {
    match LOADED.get() {
        Some(_) => load().map(drop),
        None => driver_version().map(drop),
    }
}

/// The first NVRTC that compiles for the card called `name`, and the architecture to ask it for.
pub(super) fn compiler_for(
    name: &str,
    (major, minor): (i32, i32),
) -> Result<(&'static Nvrtc, i32)> {
    // A card also runs the code of earlier cards with its major version.
    let architecture = |nvrtc: &Nvrtc| {
        let fits = |architecture: &i32| (10 * major..=10 * major + minor).contains(architecture);
        nvrtc.architectures.iter().copied().filter(fits).max()
    };
    let first = load()?;
    let others = compilers(driver_version()? / 1000)?.map(|nvrtc| &*Box::leak(Box::new(nvrtc)));
    let mut all = std::iter::once(first).chain(others);
    all.find_map(|nvrtc| Some((nvrtc, architecture(nvrtc)?))).ok_or_else(|| {
Error::Unavailable(format!(
"{name} has compute capability {major}.{minor}, which NVRTC {}.{} cannot compile for. \
             Run `pip install --upgrade nvidia-cuda-nvrtc-cu12`, or set {NVRTC_VARIABLE} to a newer NVRTC",
first.version.0, first.version.1
))
})
}

/// The newest version of CUDA that the driver runs, as 1000 × major + 10 × minor.
pub(super) fn driver_version() -> Result<i32> {
    if !driver::is_installed() {
        return Err(Error::Unavailable(
            "the NVIDIA driver (libcuda.so.1) was not found. Install it, or start the container \
             with `--gpus all`"
                .into(),
        ));
    }
    let mut version = 0;
    // SAFETY: the call writes one integer, and is allowed before `cuInit`.
    let status = unsafe { call!(cuDriverGetVersion(&mut version)) };
    check(status, "report its version")
        .map_err(|error| Error::Unavailable(format!("{error}. Reinstall the NVIDIA driver")))?;
    if version / 1000 < OLDEST_CUDA {
        return Err(Error::Unavailable(format!(
            "the NVIDIA driver supports CUDA {}.{} only. Install driver 525 or newer",
            version / 1000,
            version % 1000 / 10
        )));
    }
    Ok(version)
}

/// A driver loads only kernels from a compiler of its own major version, or an older one.
fn names(driver: i32) -> Vec<String> {
    let majors = (OLDEST_CUDA..=driver.min(NEWEST_CUDA)).rev();
    majors.map(|major| format!("libnvrtc.so.{major}")).collect()
}

/// The copies of NVRTC that suit the driver, each loaded only when its turn comes.
fn compilers(driver: i32) -> Result<Box<dyn Iterator<Item = Nvrtc>>> {
    if let Some(path) = env::var_os(NVRTC_VARIABLE) {
        let refuse = |why: String| {
            Error::Unavailable(format!(
                "{NVRTC_VARIABLE} names {path:?}, {why}. Point it at an NVRTC library, or unset it"
            ))
        };
        let nvrtc = open(Path::new(&path))
            .map_err(|error| refuse(format!("which did not load as NVRTC ({error})")))?;
        if !(OLDEST_CUDA..=driver).contains(&nvrtc.version.0) {
            return Err(refuse(format!(
                "which is NVRTC {}, and the driver runs CUDA {OLDEST_CUDA} to {driver}",
                nvrtc.version.0
            )));
        }
        return Ok(Box::new(std::iter::once(nvrtc)));
    }
    let on_loader_path = names(driver).into_iter().map(PathBuf::from);
    let added = names(driver).into_iter().flat_map(|name| {
        let added = ADDED.lock().clone();
        added.into_iter().filter(move |path| path.ends_with(&name))
    });
    let installed = names(driver).into_iter().flat_map(|name| installed(&name));
    Ok(Box::new(
        on_loader_path
            .chain(added)
            .chain(installed)
            .filter_map(|path| open(&path).ok()),
    ))
}

/// The copies of the library `name` in CUDA toolkits and in NVIDIA's pip packages.
fn installed(name: &str) -> Vec<PathBuf> {
    let escaped = |path: PathBuf| glob::Pattern::escape(&path.to_string_lossy());
    let variable = |name: &str| env::var_os(name).map(PathBuf::from);

    let toolkits = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"]
        .into_iter()
        .filter_map(variable)
        .map(escaped)
        .chain(["/usr/local/cuda*".into(), "/opt/cuda".into()])
        .map(|root| format!("{root}/lib*/{name}"));

    // The parent of each folder on `PATH` covers the system's Python and active environments.
    let search_path = env::var_os("PATH").unwrap_or_default();
    let home = dirs::home_dir();
    let pythons = variable("VIRTUAL_ENV")
        .into_iter()
        .chain(env::split_paths(&search_path).filter_map(|bin| Some(bin.parent()?.to_owned())))
        .chain(home.iter().map(|home| home.join(".local")))
        .filter(|prefix| prefix.is_absolute())
        .map(escaped)
        .chain(
            home.iter()
                .map(|home| escaped(home.clone()) + "/.pyenv/versions/*"),
        )
        .map(|prefix| format!("{prefix}/lib*/python3*/*-packages/nvidia/*/lib/{name}"));

    toolkits
        .chain(pythons)
        .flat_map(|pattern| matches(&pattern))
        .collect()
}

fn matches(pattern: &str) -> impl Iterator<Item = PathBuf> + use<> {
    glob::glob(pattern).into_iter().flatten().flatten()
}

fn open(path: &Path) -> std::result::Result<Nvrtc, libloading::Error> {
    // NVRTC loads its builtins by name, so a copy off the loader's path needs them loaded first.
    let builtins = path
        .parent()
        .filter(|folder| !folder.as_os_str().is_empty())
        .map(|folder| glob::Pattern::escape(&folder.to_string_lossy()))
        .into_iter()
        .flat_map(|folder| matches(&format!("{folder}/libnvrtc-builtins.so.*")))
        // SAFETY: NVIDIA's libraries have initialisers that are sound to run.
        .filter_map(|path| unsafe { Library::new(path) }.ok())
        .collect();
    // SAFETY: as above, and the library has NVRTC's name, so its functions have NVRTC's types.
    unsafe { Nvrtc::new(Library::new(path)?, builtins) }
}
