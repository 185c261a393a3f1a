//! What stock's plan may rely on in a node without the device being able to give it, and the check of each replacement.
//!
//! A recogniser takes a node only if it honours all that the node's fields ask for:
//!
//! | Field | How it is honoured |
//! |---|---|
//! | `fetch` of a sort, a merge or a limit | It is the operator's own |
//! | `fetch` of a join | A stock limit follows the device node, unless the rows' order could decide which are kept |
//! | `fetch` of a filter or an exchange | The node is not fused |
//! | A projection in a join, a filter or a scan | It is fused, unless it may hide a sort key: see [`may_hold_order`] |
//! | A partitioning | An exchange restores it, unless a scan declared it: see [`can_restore_partitioning`] |
//! | `limit_options` of an aggregate, a dynamic filter, a batch size | They only save work, as a stock node above has the last word |
//! | A window's `state_observer` | The window stays on the CPU |

use datafusion::common::{Result, internal_err};
use datafusion::datasource::physical_plan::FileScanConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::physical_plan::ExecutionPlanProperties;

use super::needs::Needs;
use crate::pipeline::Plan;
use crate::plan::{CudaExec, CudaScanExec, chain, is_by_exchange, is_by_keys, is_in_order, serves};
use crate::source::MemorySource;

/// Whether the rows of `node` may be in an order that stood in for a sort. It need not declare that order: once the
/// sort is gone, DataFusion pushes the projection that drops its keys as far down as a scan.
#[recursive::recursive]
pub(super) fn may_hold_order(node: &Plan, is_stage: bool) -> bool {
    if node.output_ordering().is_some() {
        return true;
    }
    if let Some(source) = node.downcast_ref().map(DataSourceExec::data_source) {
        let files = source.downcast_ref::<FileScanConfig>();
        let is_sorted = |files: &FileScanConfig| !files.output_ordering.is_empty();
        return !source.is::<MemorySource>() && files.is_none_or(is_sorted);
    }
    match node.children() {
        // The other leaves of a stage read a shuffle, and take no projection.
        children if children.is_empty() => !is_stage && !node.is::<CudaScanExec>(),
        children => {
            let mut children = children.into_iter().zip(node.maintains_input_order());
            children.any(|(child, keeps_order)| keeps_order && may_hold_order(child, is_stage))
        }
    }
}

/// Whether an exchange would put each row of `node` in the partition that it has. A scan of folders calls its
/// partitioning a hash, though no hash made it.
pub(super) fn can_restore_partitioning(node: &Plan) -> bool {
    !is_by_keys(node.output_partitioning()) || is_by_exchange(node)
}

/// Holds a `replacement` against the `stock` node whose place it takes, and of which the nodes above have these `needs`.
pub(super) fn check(replacement: &Plan, stock: &Plan, needs: Needs) -> Result<()> {
    let (given, wanted) = (
        replacement.output_partitioning(),
        stock.output_partitioning(),
    );
    let mut fetch = None;
    for node in chain(replacement) {
        let own = node.downcast_ref::<CudaExec>();
        fetch = fetch.or(own.map_or_else(|| node.fetch(), CudaExec::own_fetch));
        if own.is_some() {
            break;
        }
    }
    let promises = [
        ("schema", replacement.schema() == stock.schema()),
        ("fetch", stock.fetch().is_none() || fetch == stock.fetch()),
        (
            "order",
            !needs.order || is_in_order(replacement, stock.properties())?,
        ),
        (
            "partitioning",
            given.partition_count() == wanted.partition_count()
                && (!needs.partitioning || serves(given, wanted)),
        ),
    ];
    match promises.into_iter().find(|(_, is_kept)| !is_kept) {
        Some((promise, _)) => {
            internal_err!("the device cannot give the {promise} of a {}", stock.name())
        }
        None => Ok(()),
    }
}
