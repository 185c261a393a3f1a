//! Names the contents of files, so that the cache never takes one for another.

use std::any::Any;
use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, OnceLock, Weak};
use std::time::{Duration, SystemTime};

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::object_store::local::LocalFileSystem;
use datafusion::object_store::{ObjectMeta, ObjectStore};
use parking_lot::Mutex;

/// A file that is written twice within one tick of the file system's clock keeps its time, so a
/// younger one is not cached. A time in whole seconds shows a coarse clock.
const TICK: Duration = Duration::from_millis(20);
const COARSE_TICK: Duration = Duration::from_secs(2);

/// The latest version of each file that is in use or cached, by its store and by each spelling of its path.
static VERSIONS: LazyLock<Mutex<HashMap<Name, Weak<FileVersion>>>> = LazyLock::new(Mutex::default);

/// A store, and a URL in it.
type Name = (String, String);

/// All that settles the values of a table's column, given the file.
#[derive(Debug, PartialEq)]
pub(crate) struct Variant {
    pub name: String,
    pub data_type: DataType,
    pub is_nullable: bool,
    pub constant: Option<ScalarValue>,
    /// The options by which INT96 is read.
    pub int96: [Option<String>; 2],
}

/// One content of one file.
#[derive(Debug)]
pub(crate) struct FileVersion {
    pub url: String,
    pub(super) serial: u64,
    meta: ObjectMeta,
    /// When a local file's inode last changed, which no program can set back.
    changed: Option<(i64, i64)>,
    is_stale: AtomicBool,
    variants: Mutex<Vec<Variant>>,
    /// What its reader keeps of it.
    pub footer: OnceLock<Arc<dyn Any + Send + Sync>>,
}

fn key(store_url: &ObjectStoreUrl, store: &dyn ObjectStore, meta: &ObjectMeta) -> Name {
    let store_url = store_url.as_str().trim_end_matches('/');
    let store_url = if store_url == "file:" {
        "file://"
    } else {
        store_url
    };
    (store.to_string(), format!("{store_url}/{}", meta.location))
}

impl FileVersion {
    /// Whether two descriptions are of the same bytes.
    pub fn agree(a: &ObjectMeta, b: &ObjectMeta) -> bool {
        let times = [a, b].map(|meta| meta.last_modified);
        // A listing of S3 has milliseconds, and a `head` has not.
        let have_one_time = match times.iter().any(|time| time.timestamp_subsec_nanos() == 0) {
            true => times[0].timestamp() == times[1].timestamp(),
            false => times[0] == times[1],
        };
        // A plan loses its tags on the way to an executor.
        let tags = a.e_tag.as_ref().zip(b.e_tag.as_ref());
        a.size == b.size && tags.is_none_or(|(a, b)| a == b) && have_one_time
    }

    /// The version that a `head` through `store` has just described, unless a change might not show. It blocks.
    pub fn present(
        store_url: &ObjectStoreUrl,
        store: &dyn ObjectStore,
        meta: ObjectMeta,
    ) -> Option<Arc<Self>> {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        meta.e_tag.as_ref()?;
        let spelt = key(store_url, store, &meta);
        let (mut name, mut changed, local) = (spelt.clone(), None, LocalFileSystem::new());
        if name.0 == local.to_string() {
            let path = local
                .path_to_filesystem(&meta.location)
                .ok()?
                .canonicalize()
                .ok()?;
            let inode = path.metadata().ok()?;
            let time = SystemTime::UNIX_EPOCH
                + Duration::new(inode.ctime().try_into().ok()?, inode.ctime_nsec() as u32);
            let tick = if inode.ctime_nsec() == 0 {
                COARSE_TICK
            } else {
                TICK
            };
            time.elapsed().ok().filter(|age| *age > tick)?;
            (name.1, changed) = (
                format!("file://{}", path.display()),
                Some((inode.ctime(), inode.ctime_nsec())),
            );
        }
        let mut versions = VERSIONS.lock();
        let known = versions.get(&name).and_then(Weak::upgrade).filter(|known| {
            let is_same = Self::agree(&known.meta, &meta)
                && (known.meta.last_modified, &known.meta.version, known.changed)
                    == (meta.last_modified, &meta.version, changed);
            known.is_stale.store(!is_same, Ordering::Relaxed);
            is_same
        });
        let version = known.unwrap_or_else(|| {
            Arc::new(Self {
                url: name.1.clone(),
                serial: SERIAL.fetch_add(1, Ordering::Relaxed),
                meta,
                changed,
                is_stale: false.into(),
                variants: Mutex::default(),
                footer: OnceLock::new(),
            })
        });
        if versions.len() + 2 > versions.capacity() {
            versions.retain(|_, version| version.strong_count() > 0);
            let kept = versions.len();
            versions.reserve(kept);
        }
        versions.extend([name, spelt].map(|name| (name, Arc::downgrade(&version))));
        Some(version)
    }

    /// The version that a listing seems to describe. It serves estimates, and nothing is read by it.
    pub fn listed(
        store_url: &ObjectStoreUrl,
        store: &dyn ObjectStore,
        meta: &ObjectMeta,
    ) -> Option<Arc<Self>> {
        let known = VERSIONS.lock().get(&key(store_url, store, meta))?.upgrade();
        known.filter(|known| Self::agree(&known.meta, meta))
    }

    pub(super) fn is_stale(&self) -> bool {
        self.is_stale.load(Ordering::Relaxed)
    }

    /// A number that stands for `variant` in this file.
    pub fn number(&self, variant: Variant) -> u32 {
        let mut variants = self.variants.lock();
        let known = variants.iter().position(|known| *known == variant);
        known.unwrap_or_else(|| {
            variants.push(variant);
            variants.len() - 1
        }) as u32
    }
}

#[cfg(test)]
mod tests {
    use chrono::DateTime;

    use super::*;

    #[test]
    fn with_no_tag_a_change_within_a_second_shows_in_the_time() {
        let meta = |milliseconds, tag: Option<&str>| ObjectMeta {
            location: "a.parquet".into(),
            last_modified: DateTime::from_timestamp_millis(milliseconds).unwrap(),
            size: 100,
            e_tag: tag.map(Into::into),
            version: None,
        };
        let agree = |listed, present| FileVersion::agree(&listed, &present);
        assert!(agree(meta(7100, None), meta(7100, Some("a"))));
        assert!(!agree(meta(7100, None), meta(7200, Some("a"))));
        assert!(agree(meta(7100, Some("a")), meta(7000, Some("a"))));
        assert!(!agree(meta(7100, Some("a")), meta(7000, Some("b"))));
    }
}
