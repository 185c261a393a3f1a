//! What planning tells `cuda_explain`: the placements, and which pins the query reads.

use std::collections::{BTreeMap, BTreeSet};

use parking_lot::Mutex;

use super::Placement;

#[derive(Debug, Default)]
pub(crate) struct Report {
    pub(super) placements: Mutex<Vec<Placement>>,
    /// Why the operator above each numbered scan of a pin did not take it, in the last trial.
    refusals: Mutex<BTreeMap<usize, String>>,
    /// The tables whose pins some scan does not read, and the first cause for each.
    unread: Mutex<BTreeMap<String, String>>,
}

impl Report {
    pub fn take_placements(&self) -> Vec<Placement> {
        std::mem::take(&mut self.placements.lock())
    }
    pub(super) fn has_unread_pins(&self) -> bool {
        !self.unread.lock().is_empty()
    }

    pub(super) fn note_unread(&self, table: &str, cause: String) {
        self.unread.lock().entry(table.to_owned()).or_insert(cause);
    }

    /// Why an operator did not take the pin's scan with the number `scan`, if one was above it.
    pub(super) fn refusal(&self, scan: usize) -> Option<String> {
        self.refusals.lock().remove(&scan)
    }

    /// Has `placement` say which pins are read. `read` are the tables whose pins reach it, and `scans` the numbers
    /// of the pins' scans that were offered to it.
    pub(super) fn note_pins(
        &self,
        placement: &mut Placement,
        scans: impl Iterator<Item = usize>,
        read: &[String],
    ) {
        for scan in scans {
            let cause = match &placement.cpu_expressions[..] {
                [] => format!(
                    "the {} stays on the CPU, as {}",
                    placement.operator, placement.reason
                ),
                expressions => format!("the CPU computes {}", expressions.join(", ")),
            };
            self.refusals.lock().insert(scan, cause);
        }
        let read = BTreeSet::from_iter(read);
        if !read.is_empty() {
            let tables = Vec::from_iter(read.iter().map(|table| format!("{table:?}")));
            placement.reason += &format!(", and it reads the pin of {}", tables.join(", "));
        }
        let unread = self.unread.lock();
        for (table, cause) in unread
            .iter()
            .rev()
            .filter(|(table, _)| !read.contains(table))
        {
            if cause.ends_with(&placement.reason) {
                placement.reason += &format!(". So the pin of {table:?} is not read");
            } else {
                placement.reason = format!(
                    "the pin of {table:?} is not read: {cause}. Otherwise, {}",
                    placement.reason
                );
            }
        }
    }
}
