//! The rows at the bottom of a chain of nodes that hand over on the device.

use datafusion::physical_plan::joins::NestedLoopJoinExec;

use super::cost::{InputCost, Machine};
use super::recognise::Tree;
use crate::plan::CudaScanExec;

/// What a side of a nested loop is taken for, if its size is not known.
const UNKNOWN_SIDE_ROWS: usize = 100;

/// So many rows are never a small input.
const LARGE_ROWS: usize = 1 << 20;
/// Work of fewer seconds on the CPU is over before the device's fixed costs are paid.
const SMALL_SECONDS: f64 = 5e-3;

#[derive(Clone, Default)]
pub(super) struct Origin {
    pub cost: InputCost,
    /// The tables whose pins are among them.
    pub pins: Vec<String>,
    /// Whether a scan is among them that has yet to cross the link.
    pub has_uncached_scan: bool,
    /// An estimate of those that stock nodes give.
    pub host_rows: usize,
    /// The name of a stock node that gives more, of which there is no estimate.
    pub unknown_rows: Option<String>,
}

impl Origin {
    /// That of the candidate of `tree`. A candidate below it counts as on the device if it `is_placed`.
    pub fn of(tree: &Tree, machine: Machine, is_placed: fn(&Tree) -> bool) -> Self {
        let mut origin = Self::default();
        origin.add(tree, machine, is_placed);
        origin
    }

    #[recursive::recursive]
    fn add(&mut self, tree: &Tree, machine: Machine, is_placed: fn(&Tree) -> bool) {
        let mut sizes = Vec::new();
        for (feed, source) in tree.feeds() {
            let takes = tree
                .candidate
                .as_ref()
                .is_some_and(|candidate| candidate.can_take_on_device(feed));
            let cost = if let Some(scan) = source
                .stock
                .downcast_ref::<CudaScanExec>()
                .filter(|_| takes)
            {
                self.pins.push(scan.table.clone());
                machine.pinned(scan.rows(), &source.stock.schema())
            } else if let Some(offer) = source.offer() {
                self.has_uncached_scan |= !offer.scan.is_cached();
                machine.scan(offer)
            } else if takes && is_placed(source) {
                self.add(source, machine, is_placed);
                self.cost.is_reduced = true;
                continue;
            } else {
                // A filter's share is a guess. If it is far smaller, the device adds little to the scan's own time.
                let rows = source.below_steps().rows();
                self.host_rows = self.host_rows.saturating_add(rows.unwrap_or(0));
                if rows.is_none() {
                    self.unknown_rows = Some(source.below_steps().stock.name().into());
                }
                machine.on_host(rows.unwrap_or(0), &feed.plan.schema())
            };
            sizes.push(if cost.rows == 0 {
                UNKNOWN_SIDE_ROWS
            } else {
                cost.rows
            });
            self.cost = self.cost.plus(cost);
        }
        let node = tree
            .candidate
            .as_ref()
            .map(|candidate| &candidate.found.node);
        if let (Some(node), [left, right]) = (node, &sizes[..])
            && node.is::<NestedLoopJoinExec>()
        {
            self.cost = self.cost.plus(machine.pairs(*left, *right));
        }
    }

    /// Whether work on it that takes so many seconds `on_cpu` is too little for the device.
    pub fn is_small(&self, on_cpu: f64) -> bool {
        self.unknown_rows.is_none() && self.cost.rows < LARGE_ROWS && on_cpu < SMALL_SECONDS
    }
}
