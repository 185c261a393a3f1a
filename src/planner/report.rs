//! What planning tells `cuda_explain`: the placements, and which pins the query reads.

use std::collections::BTreeMap;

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

    /// Has `placement` say which pins are read. `read` is the table whose pin reaches it, and `scan` the number of
    /// the pin's scan that was offered to it.
    pub(super) fn note_pins(
        &self,
        placement: &mut Placement,
        scan: Option<usize>,
        read: Option<&str>,
    ) {
        if let Some(table) = read {
            placement.reason += &format!(", and it reads the pin of {table:?}");
            return;
        }
        if let Some(scan) = scan {
            let cause = match &placement.cpu_expressions[..] {
                [] => format!(
                    "the {} stays on the CPU, as {}",
                    placement.operator, placement.reason
                ),
                expressions => format!("the CPU computes {}", expressions.join(", ")),
            };
            self.refusals.lock().insert(scan, cause);
        }
        for (table, cause) in self.unread.lock().iter().rev() {
            if cause.ends_with(&placement.reason) {
                placement.reason += &format!(". So the pin of {table:?} is not read");
            } else {
                placement.reason = format!(
                    "the pin of {table:?} is not read: {cause}. Without it, {}",
                    placement.reason
                );
            }
        }
    }
}
