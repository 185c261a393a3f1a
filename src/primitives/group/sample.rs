//! The keys of a stretch of an input's rows, by which a strategy is chosen.

use std::collections::BTreeSet;

use super::code::GroupCode;
use crate::device::{Result, Stream};
use crate::primitives::scan::interpret::write_entries;
use crate::primitives::{RowCode, Rows};

const ROWS: usize = 4096;
/// Fewer runs may ascend by chance, or be so long that a shared table does as well.
const LEAST_RUNS: usize = 32;
/// Runs of so many rows are worth folding even if a table must merge them.
const LONG_RUN_ROWS: usize = 4;

/// The first word of each key, and a hash of its others.
pub(super) struct KeySample(Vec<(u64, u64)>);

impl KeySample {
    /// That of the rows in the middle of an input whose `code` can be interpreted.
    pub fn of(stream: &Stream, group: &GroupCode, (code, rows): (&RowCode, &Rows)) -> Result<Self> {
        let first = rows.count().saturating_sub(ROWS) / 2;
        let (range, entries) = (
            first..rows.count().min(first + ROWS),
            stream.zeroed(ROWS * group.entry_bytes())?,
        );
        // SAFETY: each word has room for all the rows.
        let count =
            unsafe { write_entries(stream, code, rows, range, entries.address(), [1, ROWS])? };
        let words = stream.download::<u64>(&entries, 0, group.key_words * ROWS)?;
        let key = |row: usize| {
            let others = words[row..].iter().step_by(ROWS).skip(1);
            (
                words[row],
                others.fold(0, |hash: u64, word| {
                    hash.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ word
                }),
            )
        };
        Ok(Self((0..count).map(key).collect()))
    }

    /// The distinct keys of one word, if there are some, and at most so many.
    pub fn few(&self, most: usize) -> Option<BTreeSet<u64>> {
        let mut keys = BTreeSet::new();
        let are_few = self.0.iter().all(|key| {
            keys.insert(key.0);
            keys.len() <= most
        });
        (are_few && !keys.is_empty()).then_some(keys)
    }

    /// Whether the rows of each key seem to lie together.
    pub fn is_clustered(&self) -> bool {
        let runs = Vec::from_iter(self.0.chunk_by(PartialEq::eq).map(|run| run[0]));
        let are_distinct = || BTreeSet::from_iter(&runs).len() == runs.len();
        runs.len() >= LEAST_RUNS
            && (runs.is_sorted_by(|a, b| a.0 < b.0)
                || (runs.len() * LONG_RUN_ROWS <= self.0.len() && are_distinct()))
    }
}
