//! Tells whether a table still holds what was pinned, for the providers that can show it.

use std::sync::{Arc, Weak};
use std::time::SystemTime;

use datafusion::arrow::array::{Array, RecordBatch};
use datafusion::catalog::{MemTable, Session, TableProvider};
use datafusion::common::Result;
use datafusion::datasource::listing::ListingTable;

use crate::exec::map_partitions;

#[derive(Debug)]
pub(super) enum Version {
    Memory(Arc<[Partition]>),
    Files(Vec<File>),
    /// Only a write through the session is noticed.
    Unknown,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct File {
    path: String,
    bytes: u64,
    modified: SystemTime,
    tag: Option<String>,
}

#[derive(Debug)]
pub(super) struct Partition {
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
    pub async fn of(session: &dyn Session, provider: &Arc<dyn TableProvider>) -> Result<Self> {
        if let Some(table) = provider.downcast_ref::<ListingTable>() {
            return Ok(Self::Files(files(session, table).await?));
        }
        let Some(table) = provider.downcast_ref::<MemTable>() else {
            return Ok(Self::Unknown);
        };
        let mut partitions = Vec::new();
        for partition in &table.batches {
            partitions.push(Partition::of(&partition.read().await));
        }
        Ok(Self::Memory(partitions.into()))
    }

    pub async fn is_current(
        &self,
        session: &dyn Session,
        provider: &Arc<dyn TableProvider>,
    ) -> bool {
        match (
            self,
            provider.downcast_ref::<ListingTable>(),
            provider.downcast_ref::<MemTable>(),
        ) {
            (Self::Files(pinned), Some(table), _) => {
                files(session, table).await.is_ok_and(|now| now == *pinned)
            }
            (Self::Memory(pinned), _, Some(table)) => holds_just(table, pinned).await,
            (version, ..) => matches!(version, Self::Unknown),
        }
    }
}

async fn files(session: &dyn Session, table: &ListingTable) -> Result<Vec<File>> {
    let groups = table
        .list_files_for_scan(session, &[], None)
        .await?
        .file_groups;
    let files = groups.iter().flat_map(|group| group.iter()).map(|file| {
        let object = &file.object_meta;
        File {
            path: object.location.to_string(),
            bytes: object.size,
            modified: object.last_modified.into(),
            tag: object.e_tag.clone(),
        }
    });
    let mut files: Vec<File> = files.collect();
    files.sort();
    Ok(files)
}
