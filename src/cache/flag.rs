//! The flag that keeps a column in the cache for as long as some pin has it.

use std::sync::{Arc, LazyLock};

use super::Segments;
use super::columns::{Cache, STATE};
use super::tier::{Entry, Held};
use crate::column::StoredColumn;
use crate::device::{Budget, Pinned};

/// Pinned columns count against this and the card. A session counts its own pins, as several can share a column.
static PAYER: LazyLock<Arc<Budget>> = LazyLock::new(Arc::default);

#[derive(Debug)]
pub(crate) struct PinnedColumn {
    pub stored: StoredColumn,
    _share: Pinned,
}

impl Cache {
    /// Pins `stored`, whose turn has ended. If the cache knows its `segments`, any scan of them finds it.
    pub fn pin(
        &self,
        name: &str,
        stored: StoredColumn,
        segments: Option<Segments>,
    ) -> Arc<PinnedColumn> {
        let tier = &mut STATE.lock().on_device;
        let is_same =
            |entry: &Entry<StoredColumn>| Arc::ptr_eq(&entry.stored.column, &stored.column);
        let flags = tier.entries.iter().filter(|entry| is_same(entry));
        if let Some(pinned) = flags
            .filter_map(|entry| entry.pin.as_ref()?.upgrade())
            .next()
        {
            return pinned;
        }
        tier.entries.retain(|entry| !is_same(entry));
        stored.charge_to(&PAYER);
        let pinned = Arc::new(PinnedColumn {
            _share: self.account().device.pin(stored.bytes()),
            stored: stored.clone(),
        });
        if let Some(mut entry) =
            segments.and_then(|all| Entry::new(self.account(), name, stored, all))
        {
            entry.pin = Some(Arc::downgrade(&pinned));
            tier.admit(entry, &[]);
        }
        pinned
    }
}

impl Drop for PinnedColumn {
    fn drop(&mut self) {
        STATE.lock().on_device.sweep();
    }
}
