//! Keeps the partitions of a scan of sorted files in their order.
//!
//! DataFusion 55 clears the scan's `preserve_order` as it pushes a limit down, even the limit of a merge. A partition that
//! is done then takes another's file, and the merge gets rows out of order.

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::datasource::physical_plan::FileScanConfig;
use datafusion::datasource::source::DataSourceExec;

use crate::pipeline::Plan;

fn in_order(node: &Plan) -> Option<Plan> {
    let source = node.downcast_ref::<DataSourceExec>()?.data_source();
    let files = source.downcast_ref::<FileScanConfig>()?;
    let has_lost_order = !files.output_ordering.is_empty() && !files.preserve_order;
    has_lost_order.then(|| node.with_preserve_order(true))?
}

pub(super) fn with_files_in_order(plan: Plan) -> Result<Plan> {
    plan.transform_up(|node| Ok(in_order(&node).map_or(Transformed::no(node), Transformed::yes)))
        .data()
}
