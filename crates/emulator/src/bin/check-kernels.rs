//! Compiles the programs that the emulator recorded with the real NVRTC, which needs no GPU.
//!
//! The emulator's compiler accepts code that NVRTC does not, and never sees inline PTX.

// The product's own binding, with the modules that it draws on.
#[expect(dead_code, reason = "the product uses the rest")]
#[path = "../../../../src/device/nvrtc.rs"]
mod nvrtc;

mod error {
    pub enum Error {
        Compile(String),
    }

    pub type Result<T> = std::result::Result<T, Error>;
}

mod headers {
    pub type Header = (&'static str, &'static str);
}

use std::collections::HashSet;
use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{env, fs, io, thread};

use headers::Header;
use libloading::Library;
use nvrtc::Nvrtc;

const USAGE: &str = "usage: check-kernels NVRTC_LIBRARY SOURCES_FOLDER [SAMPLE_SIZE]";
/// The oldest that is supported, and one that takes the guarded paths.
const ARCHITECTURES: [&str; 2] = ["sm_75", "sm_90"];
const ARCHITECTURE_OPTION: &str = "--gpu-architecture=";

struct Program {
    folder: PathBuf,
    source: String,
    options: Vec<String>,
    headers: Vec<Header>,
}

impl Program {
    fn read(folder: PathBuf) -> io::Result<Self> {
        let mut headers: Vec<Header> = Vec::new();
        for path in list(&folder)? {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            if name != "program.cu" && name != "options" {
                headers.push((name.into_owned().leak(), fs::read_to_string(&path)?.leak()));
            }
        }
        let options = fs::read_to_string(folder.join("options"))?;
        let options = options
            .lines()
            .filter(|line| !line.starts_with(ARCHITECTURE_OPTION));
        Ok(Self {
            source: fs::read_to_string(folder.join("program.cu"))?,
            options: options.map(String::from).collect(),
            headers,
            folder,
        })
    }

    fn compiles(&self, nvrtc: &Nvrtc, architecture: &str) -> bool {
        let mut options = self.options.clone();
        options.push(format!("{ARCHITECTURE_OPTION}{architecture}"));
        let outcome = nvrtc.cubin(&self.source, &self.headers, &options, &|| false);
        if let Err(error::Error::Compile(log)) = &outcome {
            eprintln!("{} fails for {architecture}: {log}", self.folder.display());
        }
        outcome.is_ok()
    }
}

/// The entries of `folder` in order, without the hidden drafts that a killed test may leave.
fn list(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if !entry.file_name().to_string_lossy().starts_with('.') {
            paths.push(entry.path());
        }
    }
    paths.sort();
    Ok(paths)
}

/// A program for each set of headers, and then others up to `size`. Folders are named by hash, so
/// the first ones are a fair sample.
fn sample(programs: &[Program], size: usize) -> Vec<&Program> {
    let mut seen = HashSet::new();
    let (mut chosen, others): (Vec<_>, Vec<_>) = programs
        .iter()
        .partition(|program| seen.insert(&program.headers));
    chosen.extend(others.into_iter().take(size.saturating_sub(chosen.len())));
    chosen
}

fn check() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let (library, folder, size) = match &arguments[..] {
        [library, folder] => (library, folder, usize::MAX),
        [library, folder, size] => (library, folder, size.parse().map_err(|_| USAGE)?),
        _ => return Err(USAGE.into()),
    };
    // SAFETY: the caller names NVRTC, whose initialisers are sound and whose functions have these
    // types.
    let nvrtc = unsafe { Library::new(library).and_then(|found| Nvrtc::new(found, Vec::new())) }
        .map_err(|error| format!("{library} did not load as NVRTC: {error:?}"))?;
    let programs: Vec<Program> = list(Path::new(folder))
        .and_then(|folders| folders.into_iter().map(Program::read).collect())
        .map_err(|error| format!("the programs in {folder} cannot be read: {error}"))?;
    if programs.is_empty() {
        return Err(format!("{folder} holds no programs").into());
    }

    let chosen = sample(&programs, size);
    let (next, failures) = (AtomicUsize::new(0), AtomicUsize::new(0));
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while let Some(program) = chosen.get(next.fetch_add(1, Relaxed)) {
                    if !ARCHITECTURES
                        .iter()
                        .all(|name| program.compiles(&nvrtc, name))
                    {
                        failures.fetch_add(1, Relaxed);
                    }
                }
            });
        }
    });
    let ((major, minor), tried) = (nvrtc.version, chosen.len());
    match failures.into_inner() {
        0 => println!(
            "NVRTC {major}.{minor} compiled {tried} programs, of {} recorded, for {}.",
            programs.len(),
            ARCHITECTURES.join(" and ")
        ),
        failed => Err(format!(
            "NVRTC {major}.{minor} refused {failed} of {tried} programs"
        ))?,
    }
    Ok(())
}

fn main() -> ExitCode {
    match check() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}
