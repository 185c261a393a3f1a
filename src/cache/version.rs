//! Tells whether a table still holds what was pinned, for the providers that can show it.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Weak};

use datafusion::arrow::array::{Array, RecordBatch};
use datafusion::arrow::row::{RowConverter, SortField};
use datafusion::catalog::{MemTable, Session, TableProvider};
use datafusion::common::Result;
use datafusion::datasource::listing::ListingTable;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfig};
use datafusion::datasource::source::DataSourceExec;
use datafusion::execution::cache::cache_manager::{CacheManager, CacheManagerConfig};
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::object_store::ObjectMeta;
use datafusion::physical_plan::displayable;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::placeholder_row::PlaceholderRowExec;
use futures::{StreamExt, TryStreamExt, stream};

use super::watched::WatchedStores;
use super::{FileVersion, WatchedStore, map_partitions};
use crate::chunks::in_chunks;
use crate::column::Kind;
use crate::column::nested::encode;
use crate::pipeline::{Plan, blocking, pause};

#[derive(Debug, PartialEq)]
pub(crate) enum Version {
    Memory(Arc<[Partition]>),
    /// The files of one store, and the options by which they are read.
    Files(ObjectStoreUrl, Vec<File>, String),
    /// The text of a provider's scan, and what its leaves read.
    Scan(String, Vec<Self>),
    /// The batches of such a leaf, which the provider may make anew for each scan.
    Batches(Batches),
    /// Only a write through the session is noticed.
    Unchecked,
    /// Not even a `DROP TABLE` is noticed, so it is never current.
    Unknown,
}

/// DataFusion reads a file's present bytes under a listing that may be old, so both count.
#[derive(Debug)]
pub(crate) struct File {
    listed: ObjectMeta,
    present: Arc<FileVersion>,
}

impl PartialEq for File {
    fn eq(&self, other: &Self) -> bool {
        self.listed == other.listed && Arc::ptr_eq(&self.present, &other.present)
    }
}

#[derive(Debug)]
pub(crate) struct Batches {
    partitions: Vec<Partition>,
    /// Of each batch's rows.
    digests: Vec<u64>,
}

impl PartialEq for Batches {
    fn eq(&self, other: &Self) -> bool {
        self.digests == other.digests
    }
}

impl Batches {
    /// The rows are read only if the arrays are not those of an `earlier` version.
    async fn of(batches: &[Vec<RecordBatch>], earlier: Option<&Version>) -> Result<Self> {
        let partitions = Vec::from_iter(batches.iter().map(|batches| Partition::of(batches)));
        if let Some(Version::Batches(earlier)) = earlier
            && earlier.partitions == partitions
        {
            return Ok(Self {
                partitions,
                digests: earlier.digests.clone(),
            });
        }
        let batches = batches.concat();
        let digests = blocking(move || in_chunks(batches.len(), |index| digest(&batches[index])));
        Ok(Self {
            partitions,
            digests: digests.await?,
        })
    }
}

/// A hash of those columns of `batch` that a pin can hold.
fn digest(batch: &RecordBatch) -> Result<u64> {
    let mut hasher = DefaultHasher::new();
    for column in batch
        .columns()
        .iter()
        .filter(|column| Kind::of(column.data_type()).is_some())
    {
        let column = &match column.data_type().is_nested() {
            true => encode(column)?,
            false => Arc::clone(column),
        };
        let converter = RowConverter::new(vec![SortField::new(column.data_type().clone())])?;
        let rows = converter.convert_columns(std::slice::from_ref(column))?;
        rows.iter().for_each(|row| row.hash(&mut hasher));
    }
    Ok(hasher.finish())
}

#[derive(Debug)]
pub(crate) struct Partition {
    /// While they are held, no other array has their address.
    arrays: Vec<Weak<dyn Array>>,
    rows: usize,
}

impl Partition {
    fn of(batches: &[RecordBatch]) -> Self {
        let arrays = batches.iter().flat_map(RecordBatch::columns);
        Self {
            arrays: arrays.map(Arc::downgrade).collect(),
            rows: batches.iter().map(RecordBatch::num_rows).sum(),
        }
    }

    /// With no early way out, the cache misses of the batches overlap.
    fn is_just(&self, batches: &[RecordBatch]) -> bool {
        let (mut arrays, mut rows, mut is_same) = (&self.arrays[..], 0, true);
        for batch in batches {
            let Some(pinned) = arrays.split_off(..batch.num_columns()) else {
                return false;
            };
            for (array, pinned) in batch.columns().iter().zip(pinned) {
                is_same &= std::ptr::addr_eq(Arc::as_ptr(array), pinned.as_ptr());
            }
            rows += batch.num_rows();
        }
        is_same && arrays.is_empty() && rows == self.rows
    }
}

impl PartialEq for Partition {
    fn eq(&self, other: &Self) -> bool {
        let address = |array: &Weak<dyn Array>| array.as_ptr().addr();
        self.rows == other.rows
            && self
                .arrays
                .iter()
                .map(address)
                .eq(other.arrays.iter().map(address))
    }
}

async fn holds_just(table: &MemTable, pinned: &Arc<[Partition]>) -> bool {
    if table.batches.len() != pinned.len() {
        return false;
    }
    let arrays = pinned.iter().map(|partition| partition.arrays.len()).sum();
    let pinned = Arc::clone(pinned);
    let verdicts = map_partitions(table, arrays, move |index, now| pinned[index].is_just(now));
    verdicts.await.is_ok_and(|same| !same.contains(&false))
}

impl Version {
    /// The version of `provider`, which `is_lasting` if the catalog gives the same one each time. Rows that are read from
    /// now on are this version's, so it waits until a further write to its files would show.
    pub async fn settled(
        session: &dyn Session,
        provider: &Arc<dyn TableProvider>,
        is_lasting: bool,
    ) -> Result<Self> {
        let version = Self::of(session, provider, is_lasting, None).await?;
        let files = version.stores().into_iter().flat_map(|(_, files)| files);
        if let Some(youth) = files
            .map(|file| file.present.youth())
            .max()
            .filter(|youth| !youth.is_zero())
        {
            pause(youth).await?;
        }
        Ok(version)
    }

    fn stores(&self) -> Vec<(&ObjectStoreUrl, &[File])> {
        match self {
            Self::Files(url, files, _) => vec![(url, files)],
            Self::Scan(_, leaves) => leaves.iter().flat_map(Self::stores).collect(),
            _ => Vec::new(),
        }
    }

    /// `runtime`, in which a read of another version of one of its files makes this one stale.
    pub fn watching(&self, runtime: &RuntimeEnv) -> Result<RuntimeEnv> {
        let mut versions = HashMap::<_, HashMap<_, _>>::new();
        for (url, files) in self.stores() {
            let files = files
                .iter()
                .map(|file| (file.listed.location.clone(), Arc::clone(&file.present)));
            versions.entry(url.clone()).or_default().extend(files);
        }
        let watched = versions.into_iter().map(|(url, versions)| {
            let store = runtime.object_store(&url)?;
            Ok(Arc::new(WatchedStore {
                url,
                store,
                versions,
            }))
        });
        let stores = WatchedStores {
            all: Arc::clone(&runtime.object_store_registry),
            watched: watched.collect::<Result<_>>()?,
        };
        // DataFusion's cache of footers goes by size and time alone.
        let caches = CacheManagerConfig::default()
            .with_list_files_cache(runtime.cache_manager.get_list_files_cache())
            .with_list_files_cache_limit(runtime.cache_manager.get_list_files_cache_limit());
        let mut runtime = runtime.clone();
        (runtime.object_store_registry, runtime.cache_manager) =
            (Arc::new(stores), CacheManager::try_new(&caches)?);
        Ok(runtime)
    }

    async fn of(
        session: &dyn Session,
        provider: &Arc<dyn TableProvider>,
        is_lasting: bool,
        earlier: Option<&Self>,
    ) -> Result<Self> {
        if let Some(table) = provider.downcast_ref::<ListingTable>() {
            let listing = table.list_files_for_scan(session, &[], None).await?;
            let store = table
                .table_paths()
                .first()
                .map_or_else(ObjectStoreUrl::local_filesystem, |path| path.object_store());
            let options = (!is_lasting).then(|| format!("{:?}", table.options()));
            let files = files(session, &store, &listing.file_groups).await?;
            return Ok(Self::Files(store, files, options.unwrap_or_default()));
        }
        if let Some(table) = provider.downcast_ref::<MemTable>() {
            let mut partitions = Vec::new();
            for partition in &table.batches {
                partitions.push(Partition::of(&partition.read().await));
            }
            return Ok(Self::Memory(partitions.into()));
        }
        let scan = provider.scan(session, None, &[], None).await?;
        Ok(match Self::of_scan(session, scan, earlier).await? {
            Self::Unknown if is_lasting => Self::Unchecked,
            version => version,
        })
    }

    async fn of_scan(session: &dyn Session, scan: Plan, earlier: Option<&Self>) -> Result<Self> {
        let earlier = match earlier {
            Some(Self::Scan(_, leaves)) => &leaves[..],
            _ => &[],
        };
        let (mut unvisited, mut leaves) = (vec![&scan], Vec::new());
        while let Some(node) = unvisited.pop() {
            if !node.children().is_empty() {
                unvisited.extend(node.children());
                continue;
            }
            if node.is::<EmptyExec>() || node.is::<PlaceholderRowExec>() {
                continue;
            }
            let source = node.downcast_ref().map(DataSourceExec::data_source);
            let memory = source.and_then(|source| source.downcast_ref::<MemorySourceConfig>());
            let config = source.and_then(|source| source.downcast_ref::<FileScanConfig>());
            leaves.push(match (memory, config) {
                (Some(memory), _) => Self::Batches(
                    Batches::of(memory.partitions(), earlier.get(leaves.len())).await?,
                ),
                (_, Some(config)) => {
                    let url = &config.object_store_url;
                    Self::Files(
                        url.clone(),
                        files(session, url, &config.file_groups).await?,
                        String::new(),
                    )
                }
                _ => return Ok(Self::Unknown),
            });
        }
        let text = displayable(scan.as_ref()).indent(true).to_string();
        Ok(Self::Scan(text, leaves))
    }

    pub async fn is_current(
        &self,
        session: &dyn Session,
        provider: &Arc<dyn TableProvider>,
        is_lasting: bool,
    ) -> bool {
        match (self, provider.downcast_ref::<MemTable>()) {
            (Self::Unknown, _) => false,
            (Self::Unchecked, _) => true,
            (Self::Memory(pinned), Some(table)) => holds_just(table, pinned).await,
            _ => Self::of(session, provider, is_lasting, Some(self))
                .await
                .is_ok_and(|now| now == *self),
        }
    }
}

async fn files(
    session: &dyn Session,
    url: &ObjectStoreUrl,
    groups: &[FileGroup],
) -> Result<Vec<File>> {
    let store = &session.runtime_env().object_store(url)?;
    let listed = groups.iter().flat_map(FileGroup::iter);
    let mut listed = Vec::from_iter(listed.map(|file| file.object_meta.clone()));
    listed.sort_by(|a, b| a.location.cmp(&b.location));
    let look = |listed: ObjectMeta| async move {
        let present = FileVersion::present(url, store.as_ref(), &listed).await?;
        Ok(File { listed, present })
    };
    let at_once = session.config_options().execution.meta_fetch_concurrency;
    stream::iter(listed)
        .map(look)
        .buffered(at_once.get())
        .try_collect()
        .await
}
