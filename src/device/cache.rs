//! The disk cache of compiled kernels. It is disposable: whatever goes wrong costs a compile.
//!
//! An entry is named by the hash of all that went into it, and holds the SHA-256 of its contents, then those. Its
//! time of modification is that of its last use.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{LazyLock, OnceLock};
use std::time::SystemTime;

use sha2::{Digest, Sha256};

use crate::settings::bytes_of;

const CHECKSUM_BYTES: usize = 32;
const LIMIT_VARIABLE: &str = "DATAFUSION_CUDA_KERNELS_LIMIT";
const DEFAULT_LIMIT: u64 = 512 << 20;
/// Enough for the fixed sets of several versions and cards.
const FIXED_LIMIT: u64 = 128 << 20;
/// The folder is listed again once one part in so many of the limit has been written.
const TRIM_SHARE: u64 = 16;

/// An entry is pushed out only by others of its kind.
#[derive(Clone, Copy)]
pub(super) enum Kind {
    Generated,
    /// What the card's start reads.
    Fixed,
}

impl Kind {
    fn suffix(self) -> &'static str {
        match self {
            Self::Generated => "",
            Self::Fixed => ".fixed",
        }
    }
}

pub(super) struct Cache {
    pub folder: PathBuf,
    /// For generated kernels.
    limit: u64,
    /// The bytes that may be written before the folder is listed.
    allowance: AtomicU64,
}

pub(super) fn get() -> Option<&'static Cache> {
    static CACHE: LazyLock<Option<Cache>> =
        LazyLock::new(|| open().inspect_err(|cause| log::warn!("{cause}")).ok());
    CACHE.as_ref()
}

static SHIPPED: OnceLock<Cache> = OnceLock::new();

/// Names a folder of kernels that came with the program, as `compile_kernels` has filled
/// it. Call it once, before the first query. They serve the cards and the versions of NVRTC that they were compiled for.
pub fn add_kernels(folder: impl Into<PathBuf>) {
    SHIPPED.get_or_init(|| Cache::in_folder(folder.into(), 0));
}

/// The entry of the fixed set with this `name`, from the program's own folder or from the cache.
pub(super) fn read_fixed(name: &str) -> Option<Vec<u8>> {
    let mut caches = SHIPPED.get().into_iter().chain(get());
    caches.find_map(|cache| cache.read(name, Kind::Fixed))
}

pub(super) fn name_of(hash: Sha256) -> String {
    let hash = hash.finalize();
    hash.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn open() -> Result<Cache, String> {
    let folder = std::env::var_os("DATAFUSION_CUDA_CACHE")
        .map(PathBuf::from)
        .or_else(|| Some(dirs::cache_dir()?.join("datafusion-cuda")))
        .ok_or("kernels are not cached: there is no home folder")?;
    prepare(&folder).map_err(|error| not_cached(&folder, error))?;
    let limit = std::env::var(LIMIT_VARIABLE).ok().and_then(|size| {
        let bytes = bytes_of(&size);
        if bytes.is_none() {
            log::warn!("{LIMIT_VARIABLE} is a size such as 512M, and not {size:?}");
        }
        bytes
    });
    Ok(Cache::in_folder(
        folder,
        limit.map_or(DEFAULT_LIMIT, |bytes| bytes as u64),
    ))
}

/// The cache's folder, or why new kernels cannot be kept there.
pub(super) fn writable_folder() -> Result<PathBuf, String> {
    let folder = open()?.folder;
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

impl Cache {
    pub fn in_folder(folder: PathBuf, limit: u64) -> Self {
        Self {
            // The program may change its directory.
            folder: std::path::absolute(&folder).unwrap_or(folder),
            limit,
            allowance: 0.into(),
        }
    }

    fn path(&self, name: &str, kind: Kind) -> PathBuf {
        self.folder.join(format!("{name}{}", kind.suffix()))
    }

    pub fn read(&self, name: &str, kind: Kind) -> Option<Vec<u8>> {
        let path = self.path(name, kind);
        let entry = fs::read(&path).ok()?;
        let (checksum, contents) = entry.split_at_checked(CHECKSUM_BYTES)?;
        // The folder may be one that can only be read.
        let _ = File::open(path).and_then(|file| file.set_modified(SystemTime::now()));
        (Sha256::digest(contents)[..] == *checksum).then(|| contents.to_vec())
    }

    pub fn write(&self, name: &str, kind: Kind, contents: &[u8]) {
        let bytes = contents.len() as u64;
        let spend = |left: u64| left.checked_sub(bytes);
        if self
            .allowance
            .fetch_update(Relaxed, Relaxed, spend)
            .is_err()
        {
            let allowance = self.limit / TRIM_SHARE;
            self.allowance.store(allowance, Relaxed);
            let most = (self.limit - allowance).saturating_sub(bytes);
            self.trim(Kind::Generated, most);
            self.trim(Kind::Fixed, FIXED_LIMIT);
        }
        // `check_setup` reports a folder that cannot be written.
        let _ = self.store(name, kind, contents);
    }

    /// The same, with no limit.
    pub fn store(&self, name: &str, kind: Kind, contents: &[u8]) -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
        file.write_all(&Sha256::digest(contents))?;
        file.write_all(contents)?;
        file.as_file().set_modified(SystemTime::now())?;
        file.persist(self.path(name, kind))?;
        Ok(())
    }

    /// Makes an entry one of the fixed set, and says whether there is one.
    pub fn promote(&self, name: &str) -> bool {
        let fixed = self.path(name, Kind::Fixed);
        fs::rename(self.path(name, Kind::Generated), &fixed).is_ok() || fixed.exists()
    }

    /// Deletes the entries of `kind` that have been unused longest, until the rest take at most `bytes`.
    fn trim(&self, kind: Kind, bytes: u64) {
        let is_hash =
            |name: &str| name.len() == 64 && name.bytes().all(|it| it.is_ascii_hexdigit());
        let files = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let mut entries = Vec::from_iter(files.filter_map(|file| {
            let name = file.file_name().into_string().ok()?;
            name.strip_suffix(kind.suffix()).filter(|it| is_hash(it))?;
            let metadata = file.metadata().ok()?;
            Some((metadata.modified().ok()?, metadata.len(), file.path()))
        }));
        entries.sort_unstable();
        let mut total = 0;
        for (_, length, path) in entries.into_iter().rev() {
            total += length;
            if total > bytes {
                // Another process may be first.
                let _ = fs::remove_file(path);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    fn cache_in(folder: &Path, limit: u64) -> Cache {
        Cache::in_folder(folder.into(), limit)
    }

    #[test]
    fn a_sound_entry_is_read_and_a_damaged_one_is_not() {
        let folder = tempfile::tempdir().unwrap();
        let cache = cache_in(folder.path(), DEFAULT_LIMIT);
        cache.write("k", Kind::Generated, b"first");
        assert_eq!(cache.read("k", Kind::Generated).unwrap(), b"first");
        let entry = fs::read(folder.path().join("k")).unwrap();
        for length in [0, 10, entry.len() - 1] {
            fs::write(folder.path().join("k"), &entry[..length]).unwrap();
            assert_eq!(cache.read("k", Kind::Generated), None);
        }
    }

    #[test]
    fn a_missing_folder_holds_nothing() {
        let gone = tempfile::tempdir().unwrap().path().to_owned();
        let cache = cache_in(&gone, DEFAULT_LIMIT);
        cache.write("k", Kind::Generated, &[7]);
        assert_eq!(cache.read("k", Kind::Generated), None);
    }

    #[test]
    fn the_least_recently_used_go_and_the_fixed_set_and_other_files_stay() {
        let folder = tempfile::tempdir().unwrap();
        let cache = cache_in(folder.path(), 10_000);
        let name = |number: usize| format!("{number:064}");
        fs::write(folder.path().join("notes"), [0; 20_000]).unwrap();
        cache.write(&name(0), Kind::Generated, &[0; 1000]);
        assert!(cache.promote(&name(0)));
        for number in 1..40 {
            cache.write(&name(number), Kind::Generated, &[0; 1000]);
            assert!(cache.read(&name(1), Kind::Generated).is_some());
        }
        let kept = (0..40).filter(|number| cache.path(&name(*number), Kind::Generated).exists());
        assert_eq!(Vec::from_iter(kept), [1, 32, 33, 34, 35, 36, 37, 38, 39]);
        assert!(cache.read(&name(0), Kind::Fixed).is_some());
        assert!(folder.path().join("notes").exists());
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
