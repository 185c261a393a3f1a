//! Keeps a limit over sorted files to the rows that come first.
//!
//! DataFusion 55 clears a scan's `preserve_order` as it pushes a limit down, even the limit of a merge. A partition that
//! is done then takes another's file, and the merge gets rows out of order.
//!
//! It also passes the order and the dynamic filters of the nodes above to a scan that has taken a limit, which then counts
//! other rows. So those rules see such a scan behind a fence, as in [`super::offsets`].

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::datasource::physical_plan::FileScanConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::physical_optimizer::PhysicalOptimizerRule;

use crate::pipeline::Plan;
use crate::plan::RequireOrderExec;

#[derive(Debug)]
pub(super) struct SortedFiles;

fn guarded(node: &Plan) -> Option<Plan> {
    let source = node.downcast_ref::<DataSourceExec>()?.data_source();
    let files = source.downcast_ref::<FileScanConfig>()?;
    if files.output_ordering.is_empty() || (files.preserve_order && files.limit.is_none()) {
        return None;
    }
    let input = node.with_preserve_order(true)?;
    Some(match files.limit {
        Some(_) => Arc::new(RequireOrderExec { input, order: None }),
        None => input,
    })
}

impl PhysicalOptimizerRule for SortedFiles {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        plan.transform_up(|node| Ok(guarded(&node).map_or(Transformed::no(node), Transformed::yes)))
            .data()
    }

    fn name(&self) -> &str {
        "cuda_sorted_files"
    }

    fn schema_check(&self) -> bool {
        true
    }
}
