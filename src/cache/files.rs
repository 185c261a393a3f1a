//! Names the contents of files, so that the cache and pins never take one for another.
//!
//! Each query reads the end of each file through its own store, which shows that it may read the file. The answer names
//! the version. Nothing rests on what the store says of itself, as it may be any wrapper of any other.

use std::any::Any;
use std::collections::HashMap;
use std::fs::Metadata;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, OnceLock, Weak};
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{DataFusionError, Result, ScalarValue};
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::object_store::local::LocalFileSystem;
use datafusion::object_store::{GetOptions, GetResult, GetResultPayload, ObjectMeta, ObjectStore};
use parking_lot::Mutex;

use super::local::read_ranges;
use crate::pipeline::blocking;

/// A file that is written twice within one tick of its clock keeps its time, so a younger one is not cached. A time in
/// whole seconds shows a coarse clock.
const TICK: Duration = Duration::from_millis(20);
const COARSE_TICK: Duration = Duration::from_secs(2);
/// So many of a file's last bytes are part of its version. In Parquet they hold statistics and sizes.
const END_BYTES: u64 = 1024;

/// The latest version of each file that is in use or cached, by each spelling of its URL.
static VERSIONS: LazyLock<Mutex<HashMap<String, Weak<FileVersion>>>> =
    LazyLock::new(Mutex::default);

/// All that settles the values of a table's column, given the file.
#[derive(Debug, PartialEq)]
pub(crate) struct Variant {
    pub name: String,
    /// Those that pick it from the structs and maps of that column.
    pub keys: Vec<ScalarValue>,
    pub data_type: DataType,
    pub is_nullable: bool,
    pub constant: Option<ScalarValue>,
    /// The options by which INT96 is read.
    pub int96: [Option<String>; 2],
}

/// A range of a text file's bytes, as one dialect reads it.
#[derive(Debug)]
struct Stretch {
    bytes: (u64, u64),
    dialect: Arc<str>,
    rows: Arc<OnceLock<usize>>,
}

/// What any read of a file says of its version.
#[derive(Debug)]
struct Stamp {
    meta: ObjectMeta,
    /// The device and the number of a local file's inode, and its time of change, which no program can set back.
    inode: Option<(u64, u64, SystemTime)>,
    /// Whether the store gave an open file, and not a stream of bytes.
    is_open: bool,
}

impl Stamp {
    /// It blocks. The inode is that of the file that was opened, wherever a link points by now.
    fn of(store_url: &ObjectStoreUrl, read: &GetResult) -> Self {
        let inode = match &read.payload {
            GetResultPayload::File(file, _) => file.metadata().ok(),
            GetResultPayload::Stream(_) => {
                local_path(store_url, read).and_then(|path| path.metadata().ok())
            }
        };
        let identity = |inode: Metadata| {
            let changed = Duration::new(inode.ctime().max(0) as u64, inode.ctime_nsec() as u32);
            (inode.dev(), inode.ino(), SystemTime::UNIX_EPOCH + changed)
        };
        Self {
            meta: read.meta.clone(),
            inode: inode.map(identity),
            is_open: matches!(read.payload, GetResultPayload::File(..)),
        }
    }

    fn is_same(&self, other: &Self) -> bool {
        let (a, b) = (&self.meta, &other.meta);
        (self.inode, self.is_open) == (other.inode, other.is_open)
            && (a.size, a.last_modified, &a.e_tag, &a.version)
                == (b.size, b.last_modified, &b.e_tag, &b.version)
    }
}

fn local_path(store_url: &ObjectStoreUrl, read: &GetResult) -> Option<PathBuf> {
    match &read.payload {
        GetResultPayload::File(_, path) => Some(path.clone()),
        _ if *store_url != ObjectStoreUrl::local_filesystem() => None,
        GetResultPayload::Stream(_) => LocalFileSystem::new()
            .path_to_filesystem(&read.meta.location)
            .ok(),
    }
}

/// One content of one file.
#[derive(Debug)]
pub(crate) struct FileVersion {
    pub url: String,
    pub(super) serial: u64,
    stamp: Stamp,
    /// The bytes of [`Self::end_of`].
    pub end: Bytes,
    first_seen: Instant,
    is_stale: AtomicBool,
    variants: Mutex<Vec<Variant>>,
    stretches: Mutex<Vec<Stretch>>,
    /// What its reader keeps of it.
    pub footer: OnceLock<Arc<dyn Any + Send + Sync>>,
}

fn url_of(store_url: &ObjectStoreUrl, meta: &ObjectMeta) -> String {
    format!("{store_url}{}", meta.location)
}

impl FileVersion {
    /// Whether two descriptions are of the same bytes.
    pub fn agree(a: &ObjectMeta, b: &ObjectMeta) -> bool {
        let times = [a, b].map(|meta| meta.last_modified);
        // A listing of S3 has milliseconds, and a `head` has not.
        let have_one_time = match times.iter().any(|time| time.timestamp_subsec_nanos() == 0) {
            // A provider that lists its files from a log of its own gives no time.
            _ if times.contains(&Default::default()) => true,
            true => times[0].timestamp() == times[1].timestamp(),
            false => times[0] == times[1],
        };
        // A plan loses its tags on the way to an executor.
        let tags = a.e_tag.as_ref().zip(b.e_tag.as_ref());
        a.size == b.size && tags.is_none_or(|(a, b)| a == b) && have_one_time
    }

    /// The last bytes of a file that was so `listed`.
    pub fn end_of(listed: &ObjectMeta) -> Range<u64> {
        listed.size.saturating_sub(END_BYTES)..listed.size
    }

    /// The version that `store` gives now of a file that it has `listed`.
    pub async fn present(
        store_url: &ObjectStoreUrl,
        store: &dyn ObjectStore,
        listed: &ObjectMeta,
    ) -> Result<Arc<Self>> {
        let range = Some(Self::end_of(listed)).filter(|range| !range.is_empty());
        let read = store
            .get_opts(&listed.location, GetOptions::new().with_range(range))
            .await?;
        let (store_url, spelt) = (store_url.clone(), url_of(store_url, listed));
        let describe = move |read: &GetResult| {
            let path = local_path(&store_url, read).and_then(|path| path.canonicalize().ok());
            let url = path.map_or_else(
                || spelt.clone(),
                |path| format!("file://{}", path.display()),
            );
            ([url, spelt], Stamp::of(&store_url, read))
        };
        let ((urls, stamp), end) = match read.payload {
            GetResultPayload::Stream(_) => (describe(&read), read.bytes().await?),
            GetResultPayload::File(..) => {
                let end = |read: &GetResult| read_ranges(read, std::slice::from_ref(&read.range));
                blocking(move || Ok((describe(&read), end(&read)?.remove(0)))).await?
            }
        };
        Ok(Self::named(urls, stamp, end))
    }

    /// The same, if its columns can be cached. Only a refusal is an error.
    pub async fn cacheable(
        store_url: &ObjectStoreUrl,
        store: &dyn ObjectStore,
        listed: &ObjectMeta,
    ) -> Result<Option<Arc<Self>>> {
        use datafusion::object_store::Error::{PermissionDenied, Unauthenticated};
        match Self::present(store_url, store, listed).await {
            Err(DataFusionError::ObjectStore(error))
                if matches!(*error, PermissionDenied { .. } | Unauthenticated { .. }) =>
            {
                Err(DataFusionError::ObjectStore(error))
            }
            version => Ok(version.ok().filter(|version| version.can_be_cached(listed))),
        }
    }

    fn named(urls: [String; 2], stamp: Stamp, end: Bytes) -> Arc<Self> {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let mut versions = VERSIONS.lock();
        let known = versions
            .get(&urls[0])
            .and_then(Weak::upgrade)
            .filter(|known| {
                let has_changed = !known.stamp.is_same(&stamp) || known.end != end;
                known.is_stale.fetch_or(has_changed, Ordering::Relaxed);
                !known.is_stale()
            });
        let version = known.unwrap_or_else(|| {
            Arc::new(Self {
                url: urls[0].clone(),
                serial: SERIAL.fetch_add(1, Ordering::Relaxed),
                stamp,
                // The store's bytes may be part of a much larger buffer.
                end: Bytes::copy_from_slice(&end),
                first_seen: Instant::now(),
                is_stale: false.into(),
                variants: Mutex::default(),
                stretches: Mutex::default(),
                footer: OnceLock::new(),
            })
        });
        if versions.len() + 2 > versions.capacity() {
            versions.retain(|_, version| version.strong_count() > 0);
            let kept = versions.len();
            versions.reserve(kept);
        }
        versions.extend(urls.map(|url| (url, Arc::downgrade(&version))));
        version
    }

    /// The version that a listing seems to describe. It serves estimates, and nothing is read by it.
    pub fn listed(store_url: &ObjectStoreUrl, meta: &ObjectMeta) -> Option<Arc<Self>> {
        let known = VERSIONS.lock().get(&url_of(store_url, meta))?.upgrade();
        known.filter(|known| !known.is_stale() && Self::agree(&known.stamp.meta, meta))
    }

    /// How long from now another write might not show. Bytes that are read before then are not surely this version's.
    pub fn youth(&self) -> Duration {
        let written = self
            .stamp
            .inode
            .map_or(self.stamp.meta.last_modified.into(), |inode| inode.2);
        let is_coarse = written
            .duration_since(SystemTime::UNIX_EPOCH)
            .is_ok_and(|time| time.subsec_nanos() == 0);
        // The store's clock may be ahead of ours.
        let age = written
            .elapsed()
            .unwrap_or_default()
            .max(self.first_seen.elapsed());
        (if is_coarse { COARSE_TICK } else { TICK }).saturating_sub(age)
    }

    /// Whether columns of a file that was so `listed` may be cached as this version's.
    fn can_be_cached(&self, listed: &ObjectMeta) -> bool {
        let Stamp { meta, inode, .. } = &self.stamp;
        (meta.e_tag.is_some() || inode.is_some())
            && Self::agree(listed, meta)
            && self.youth().is_zero()
    }

    /// Takes note of a `read` of the file. If that found another version, this one is of no more use.
    pub(super) fn check(&self, store_url: &ObjectStoreUrl, read: &GetResult) {
        let has_changed = !self.stamp.is_same(&Stamp::of(store_url, read));
        self.is_stale.fetch_or(has_changed, Ordering::Relaxed);
    }

    pub(super) fn is_opened_locally(&self) -> bool {
        self.stamp.is_open
    }

    pub fn is_stale(&self) -> bool {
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

    /// A number that stands for these `bytes` of the file in `dialect`, and their rows, once they have been counted.
    pub fn stretch(&self, dialect: &Arc<str>, bytes: (u64, u64)) -> (u32, Arc<OnceLock<usize>>) {
        let mut all = self.stretches.lock();
        let is_same = |known: &Stretch| known.bytes == bytes && known.dialect == *dialect;
        let number = all.iter().position(is_same).unwrap_or_else(|| {
            all.push(Stretch {
                bytes,
                dialect: Arc::clone(dialect),
                rows: Arc::default(),
            });
            all.len() - 1
        });
        (number as u32, Arc::clone(&all[number].rows))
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
