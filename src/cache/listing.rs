//! What `cuda_cache()` shows.

use std::collections::BTreeMap;

use super::columns::{Cache, STATE};
use super::tier::{Held, Tier};
use super::{Owner, Segments};

/// What the cache holds of one column of one file, or of one table in memory.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CachedColumn {
    /// The file's URL, or `"memory"`.
    pub source: String,
    /// The column's name.
    pub column: String,
    /// The rows that are held.
    pub rows: usize,
    /// The memory that they take. Files that were read together share it by their rows.
    pub bytes: usize,
    /// Where they lie: `"device"` or `"host"`. The same rows can be in both.
    pub tier: &'static str,
}

impl Cache {
    /// What the cache holds of all that the session has read, by tier, source and column.
    pub fn list(&self) -> Vec<CachedColumn> {
        let mut state = STATE.lock();
        state.sweep();
        [
            self.list_of(&state.on_device, "device"),
            self.list_of(&state.on_host, "host"),
        ]
        .concat()
    }

    fn list_of<T: Held>(&self, all: &Tier<T>, tier: &'static str) -> Vec<CachedColumn> {
        let mut sizes = BTreeMap::<_, (usize, f64)>::new();
        for (index, entry) in all
            .entries
            .iter()
            .enumerate()
            .filter(|(_, entry)| entry.device == self.account().device)
        {
            let Some(read) = entry.read_by(&self.account().session) else {
                continue;
            };
            let Segments { rows, owners, .. } = &entry.segments;
            let (all, mut end) = (rows.iter().sum(), 0);
            let mut was_read = |rows: usize| {
                end += rows;
                read.contains(&(0, all)) || read.contains(&(end - rows, end))
            };
            let row_bytes = entry.bytes as f64 / all as f64;
            for (rows, owner) in rows
                .iter()
                .zip(owners)
                .filter(|(rows, owner)| was_read(**rows) && owner.is_alive())
            {
                let key = match owner {
                    Owner::File(file) => (file.url.as_str(), &entry.name, 0),
                    Owner::Array(_) => ("memory", &entry.name, index),
                };
                let size = sizes.entry(key).or_default();
                *size = (size.0 + rows, size.1 + *rows as f64 * row_bytes);
            }
        }
        let columns = sizes
            .into_iter()
            .map(|((source, column, _), (rows, bytes))| CachedColumn {
                source: source.to_owned(),
                column: column.clone(),
                rows,
                bytes: bytes.round() as usize,
                tier,
            });
        columns.collect()
    }
}
