//! Tells whether a table still holds what was pinned, for the providers that can show it.

use std::sync::{Arc, Weak};

use datafusion::arrow::array::{Array, RecordBatch};
use datafusion::catalog::{MemTable, Session, TableProvider};
use datafusion::common::Result;
use datafusion::datasource::listing::ListingTable;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfig};
use datafusion::datasource::source::DataSourceExec;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::object_store::{ObjectMeta, ObjectStoreExt};
use datafusion::physical_plan::displayable;
use futures::{StreamExt, TryStreamExt, stream};

use super::map_partitions;
use crate::pipeline::Plan;

#[derive(Debug, PartialEq)]
pub(crate) enum Version {
    Memory(Arc<[Partition]>),
    /// The files, and the options by which they are read.
    Files(Vec<File>, String),
    /// The text of a provider's scan, and what its leaves read.
    Scan(String, Vec<Self>),
    /// Only a write through the session is noticed.
    Unchecked,
    /// Not even a `DROP TABLE` is noticed, so it is never current.
    Unknown,
}

/// DataFusion reads a file's present bytes under a listing that may be old, so both count.
#[derive(Debug, PartialEq)]
pub(crate) struct File {
    listed: ObjectMeta,
    present: ObjectMeta,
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
    /// The version of `provider`, which `is_lasting` if the catalog gives the same one each time.
    pub async fn of(
        session: &dyn Session,
        provider: &Arc<dyn TableProvider>,
        is_lasting: bool,
    ) -> Result<Self> {
        if let Some(table) = provider.downcast_ref::<ListingTable>() {
            let listing = table.list_files_for_scan(session, &[], None).await?;
            let Some(store) = table.table_paths().first().map(|path| path.object_store()) else {
                return Ok(Self::Files(Vec::new(), String::new()));
            };
            let options = (!is_lasting).then(|| format!("{:?}", table.options()));
            let files = files(session, &store, &listing.file_groups).await?;
            return Ok(Self::Files(files, options.unwrap_or_default()));
        }
        if let Some(table) = provider.downcast_ref::<MemTable>() {
            let mut partitions = Vec::new();
            for partition in &table.batches {
                partitions.push(Partition::of(&partition.read().await));
            }
            return Ok(Self::Memory(partitions.into()));
        }
        match is_lasting {
            true => Ok(Self::Unchecked),
            false => Self::of_scan(session, provider.scan(session, None, &[], None).await?).await,
        }
    }

    async fn of_scan(session: &dyn Session, scan: Plan) -> Result<Self> {
        let (mut unvisited, mut leaves) = (vec![&scan], Vec::new());
        while let Some(node) = unvisited.pop() {
            if !node.children().is_empty() {
                unvisited.extend(node.children());
                continue;
            }
            let Some(source) = node.downcast_ref().map(DataSourceExec::data_source) else {
                return Ok(Self::Unknown);
            };
            leaves.push(
                if let Some(memory) = source.downcast_ref::<MemorySourceConfig>() {
                    Self::Memory(
                        memory
                            .partitions()
                            .iter()
                            .map(|batches| Partition::of(batches))
                            .collect(),
                    )
                } else if let Some(config) = source.downcast_ref::<FileScanConfig>() {
                    let files =
                        files(session, &config.object_store_url, &config.file_groups).await?;
                    Self::Files(files, String::new())
                } else {
                    return Ok(Self::Unknown);
                },
            );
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
            (Self::Memory(pinned), Some(table)) => holds_just(table, pinned).await,
            _ => Self::of(session, provider, is_lasting)
                .await
                .is_ok_and(|now| now == *self),
        }
    }
}

async fn files(
    session: &dyn Session,
    store: &ObjectStoreUrl,
    groups: &[FileGroup],
) -> Result<Vec<File>> {
    let store = &session.runtime_env().object_store(store)?;
    let listed = groups.iter().flat_map(FileGroup::iter);
    let mut listed = Vec::from_iter(listed.map(|file| file.object_meta.clone()));
    listed.sort_by(|a, b| a.location.cmp(&b.location));
    let look = |listed: ObjectMeta| async move {
        let present = store.head(&listed.location).await?;
        Ok(File { listed, present })
    };
    let at_once = session.config_options().execution.meta_fetch_concurrency;
    stream::iter(listed)
        .map(look)
        .buffered(at_once.get())
        .try_collect()
        .await
}
