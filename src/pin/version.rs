//! Tells whether a table still holds what was pinned, for the providers that can show it.

use std::sync::{Arc, Weak};
use std::time::SystemTime;

use datafusion::arrow::array::{Array, RecordBatch};
use datafusion::catalog::{MemTable, Session, TableProvider};
use datafusion::common::Result;
use datafusion::datasource::listing::ListingTable;

#[derive(Debug)]
pub(super) enum Version {
    /// The arrays of each partition, and its rows. While they are held, no other has their address.
    Memory(Vec<(Vec<Weak<dyn Array>>, usize)>),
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

fn rows(batches: &[RecordBatch]) -> usize {
    batches.iter().map(RecordBatch::num_rows).sum()
}

/// Each query runs this over all batches. With no early way out, their cache misses overlap.
fn holds_just(batches: &[RecordBatch], mut arrays: &[Weak<dyn Array>]) -> bool {
    let mut is_same = true;
    for batch in batches {
        let Some(pinned) = arrays.split_off(..batch.num_columns()) else {
            return false;
        };
        for (array, pinned) in batch.columns().iter().zip(pinned) {
            is_same &= std::ptr::addr_eq(Arc::as_ptr(array), pinned.as_ptr());
        }
    }
    is_same && arrays.is_empty()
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
            let batches = partition.read().await;
            partitions.push((
                batches
                    .iter()
                    .flat_map(RecordBatch::columns)
                    .map(Arc::downgrade)
                    .collect(),
                rows(&batches),
            ));
        }
        Ok(Self::Memory(partitions))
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
            (Self::Memory(pinned), _, Some(table)) => {
                for (partition, (arrays, pinned_rows)) in table.batches.iter().zip(pinned) {
                    let batches = partition.read().await;
                    if rows(&batches) != *pinned_rows || !holds_just(&batches, arrays) {
                        return false;
                    }
                }
                table.batches.len() == pinned.len()
            }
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
