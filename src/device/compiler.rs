//! Turns a source into machine code, by way of the kernel cache.

use std::sync::Once;

use sha2::{Digest, Sha256};

use super::cache::{self, Kind};
use super::error::{Error, Result};
use super::exit;
use super::headers::{self, Header};
use super::nvrtc::Nvrtc;

/// A line that a source may have anywhere: see `BULKY` in `kernels/common/common.cuh`.
pub(crate) const LONG_PROGRAM: &str = "#define LONG_PROGRAM\n";

/// The compiler that suits a card, and the architecture to ask it for, such as 90 for `sm_90`.
#[derive(Clone, Copy)]
pub(super) struct Target {
    pub nvrtc: &'static Nvrtc,
    pub architecture: i32,
}

/// All that goes into one compile, and its hash.
pub(super) struct Unit {
    nvrtc: &'static Nvrtc,
    source: String,
    headers: Vec<Header>,
    options: Vec<String>,
    name: String,
}

impl Unit {
    pub fn new(target: Target, source: &str) -> Self {
        let nvrtc = target.nvrtc;
        let mut options = vec![
            format!("--gpu-architecture=sm_{}", target.architecture),
            "--std=c++17".into(),
            "--device-int128".into(),
            "-default-device".into(),
            // A fused multiply-add would round differently from the CPU.
            "--fmad=false".into(),
            // Unused variables, of which generated code has many, would bury an error in the log.
            "--diag-suppress=177".into(),
        ];
        // It leaves out built-in declarations, which are a third of a small kernel's time.
        options.extend((nvrtc.version >= (12, 4)).then(|| "--minimal".into()));
        // The interpreter's switch is otherwise a tree of comparisons.
        options.extend((nvrtc.version >= (12, 4)).then(|| "--jump-table-density=1".into()));
        // NVRTC's own cache would repeat ours, and goes through the driver, which a background compile must leave alone.
        options.extend((nvrtc.version >= (12, 9)).then(|| "--no-cache".into()));
        // It must come before the first include.
        let source = match source.contains(LONG_PROGRAM) {
            true => format!("{LONG_PROGRAM}{source}"),
            false => source.to_owned(),
        };
        let headers = headers::included_by(&source);
        let hash = headers
            .iter()
            .fold(Sha256::new(), |hash, (_, text)| hash.chain_update(text))
            .chain_update(format!("{:?}{options:?}{source}", nvrtc.version));
        Self {
            nvrtc,
            source,
            headers,
            options,
            name: cache::name_of(hash),
        }
    }

    /// Its machine code, if that is on disk.
    pub fn stored(&self) -> Option<Vec<u8>> {
        let generated = cache::get().and_then(|cache| cache.read(&self.name, Kind::Generated));
        generated.or_else(|| cache::read_fixed(&self.name))
    }

    /// Keeps the code that is on disk from being pushed out by that of generated kernels. It says whether there is any.
    pub fn keep_as_fixed(&self) -> bool {
        cache::get().is_some_and(|cache| cache.promote(&self.name))
    }

    /// Compiles it, and stores the result. It may fail early once it `is_unwanted`, or the program is exiting.
    pub fn compile(&self, kind: Kind, is_unwanted: &dyn Fn() -> bool) -> Result<Vec<u8>> {
        // NVRTC adds exit handlers during its first compile, and ours must be newer. So the first is a short one.
        static FIRST: Once = Once::new();
        FIRST.call_once(|| {
            let source = "extern \"C\" __global__ void first(int* out) { *out /= 3; }";
            let first = || self.nvrtc.cubin(source, &[], &self.options, &|| false);
            // What is wrong shows in the next one.
            let _ = exit::delaying(first);
        });
        exit::delaying(|| self.compile_until(kind, &|| is_unwanted() || exit::is_exiting()))
    }

    /// Compiles it into a `folder` of fixed kernels.
    pub fn compile_into(&self, folder: &cache::Cache) -> Result<()> {
        let cubin = (self.nvrtc).cubin(&self.source, &self.headers, &self.options, &|| false)?;
        let stored = folder.store(&self.name, Kind::Fixed, &cubin);
        stored.map_err(|error| Error::Unavailable(format!("{}: {error}", folder.folder.display())))
    }

    /// As [`Self::compile`], with no regard for the program's exit.
    pub fn compile_until(&self, kind: Kind, is_cancelled: &dyn Fn() -> bool) -> Result<Vec<u8>> {
        let cubin = (self.nvrtc).cubin(&self.source, &self.headers, &self.options, is_cancelled)?;
        if let Some(cache) = cache::get() {
            cache.write(&self.name, kind, &cubin);
        }
        Ok(cubin)
    }
}
