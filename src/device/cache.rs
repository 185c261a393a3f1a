//! The disk cache of compiled kernels. It is disposable: whatever goes wrong costs a compile.
//!
//! An entry is named by the hash of all that went into it, and holds the SHA-256 of its machine
//! code, then that code.

use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use sha2::{Digest, Sha256};

use super::error::Result;
use super::headers;
use super::nvrtc::Nvrtc;

/// A line that a source may have anywhere: see `BULKY` in `kernels/common/common.cuh`.
pub(crate) const LONG_PROGRAM: &str = "#define LONG_PROGRAM\n";
const CHECKSUM_BYTES: usize = 32;

/// The machine code of `source` for `architecture`, from the cache if it is there.
pub(super) fn cubin(nvrtc: &Nvrtc, architecture: i32, source: &str) -> Result<Vec<u8>> {
    static FOLDER: LazyLock<Option<PathBuf>> =
        LazyLock::new(|| folder().inspect_err(|cause| log::warn!("{cause}")).ok());

    let mut options = vec![
        format!("--gpu-architecture=sm_{architecture}"),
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
    // It must come before the first include.
    let first_line = if source.contains(LONG_PROGRAM) {
        LONG_PROGRAM
    } else {
        ""
    };
    let source = &format!("{first_line}{source}");
    let headers = headers::included_by(source);
    let compile = || nvrtc.cubin(source, &headers, &options);
    let Some(folder) = &*FOLDER else {
        return compile();
    };
    let key = headers
        .iter()
        .fold(Sha256::new(), |hash, (_, text)| hash.chain_update(text))
        .chain_update(format!("{:?}{options:?}{source}", nvrtc.version))
        .finalize();
    let name: String = key.iter().map(|byte| format!("{byte:02x}")).collect();
    load_or_store(folder, &name, compile)
}

fn folder() -> std::result::Result<PathBuf, String> {
    let folder = std::env::var_os("DATAFUSION_CUDA_CACHE")
        .map(PathBuf::from)
        .or_else(|| Some(dirs::cache_dir()?.join("datafusion-cuda")))
        .ok_or("kernels are not cached: there is no home folder")?;
    prepare(&folder).map_err(|error| not_cached(&folder, error))?;
    Ok(folder)
}

/// The cache's folder, or why new kernels cannot be kept there.
pub(super) fn writable_folder() -> std::result::Result<PathBuf, String> {
    let folder = folder()?;
    tempfile::tempfile_in(&folder).map_err(|error| not_cached(&folder, error))?;
    Ok(folder)
}

fn not_cached(folder: &Path, error: io::Error) -> String {
    format!("kernels are not cached in {folder:?}: {error}")
}

/// Makes the folder, and refuses one in which another user could plant code.
fn prepare(folder: &Path) -> io::Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(folder)?;
    let metadata = fs::metadata(folder)?;
    let this_user = fs::metadata("/proc/self")?.uid();
    if metadata.mode() & 0o022 != 0 || ![0, this_user].contains(&metadata.uid()) {
        return Err(io::Error::other("other users can write there"));
    }
    Ok(())
}

fn load_or_store(
    folder: &Path,
    name: &str,
    compile: impl FnOnce() -> Result<Vec<u8>>,
) -> Result<Vec<u8>> {
    let path = folder.join(name);
    if let Ok(entry) = fs::read(&path)
        && let Some((checksum, code)) = entry.split_at_checked(CHECKSUM_BYTES)
        && Sha256::digest(code)[..] == *checksum
    {
        return Ok(code.to_vec());
    }
    let code = compile()?;
    let store = || -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(&Sha256::digest(&code))?;
        file.write_all(&code)?;
        file.persist(&path)?;
        Ok(())
    };
    if let Err(error) = store() {
        log::debug!("a kernel was not cached in {folder:?}: {error}");
    }
    Ok(code)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_sound_entry_is_reused_and_a_damaged_one_rebuilt() {
        let folder = tempfile::tempdir().unwrap();
        let get = |code: &[u8]| load_or_store(folder.path(), "k", || Ok(code.to_vec())).unwrap();
        assert_eq!(get(b"first"), b"first");
        assert_eq!(get(b"second"), b"first");
        let entry = fs::read(folder.path().join("k")).unwrap();
        for length in [0, 10, entry.len() - 1] {
            fs::write(folder.path().join("k"), &entry[..length]).unwrap();
            assert_eq!(get(b"rebuilt"), b"rebuilt");
            assert_eq!(get(b"again"), b"rebuilt");
        }
    }

    #[test]
    fn a_missing_folder_costs_only_a_compile() {
        let gone = tempfile::tempdir().unwrap().path().to_owned();
        assert_eq!(load_or_store(&gone, "k", || Ok(vec![7])).unwrap(), [7]);
    }

    #[test]
    fn a_folder_that_others_can_write_is_refused() {
        let parent = tempfile::tempdir().unwrap();
        let folder = parent.path().join("cache");
        prepare(&folder).unwrap();
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o777)).unwrap();
        assert!(prepare(&folder).is_err());
    }
}
