//! Keeps DataFusion 55 from losing rows below an `OFFSET`.
//!
//! Where it finds that a sort above a limit is not needed, it gives the sort below the limit's `fetch`, and forgets the
//! rows that are skipped. Whether it does depends on the partitions and the declared order of a scan, which a pin does
//! not copy in full. So the rule that moves sorts sees each such limit behind a node that it knows nothing of.
//!
//! That rule also drops a sort whose keys are projected away below an `OFFSET` with no `LIMIT`. So it sees such projections
//! above the limit.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::limit::GlobalLimitExec;
use datafusion::physical_plan::projection::ProjectionExec;

use crate::pipeline::Plan;
use crate::plan::RequireOrderExec;

#[derive(Debug)]
pub(super) enum OffsetFences {
    Add,
    Remove,
}

impl PhysicalOptimizerRule for OffsetFences {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        let change = |node: Plan| {
            let skips = node
                .downcast_ref::<GlobalLimitExec>()
                .is_some_and(|limit| limit.skip() > 0);
            Ok(match (self, node.downcast_ref()) {
                (Self::Add, _) if skips => Transformed::yes(fenced(node)?),
                (Self::Remove, Some(RequireOrderExec { input, order: None })) => {
                    Transformed::yes(Arc::clone(input))
                }
                _ => Transformed::no(node),
            })
        };
        plan.transform_up(change).data()
    }

    fn name(&self) -> &str {
        "cuda_offsets"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

fn fenced(limit: Plan) -> Result<Plan> {
    let input = Arc::clone(limit.children()[0]);
    if limit.fetch().is_some() || !input.is::<ProjectionExec>() {
        return Ok(Arc::new(RequireOrderExec {
            input: limit,
            order: None,
        }));
    }
    let below = replace_children_if_necessary(limit, vec![Arc::clone(input.children()[0])])?;
    replace_children_if_necessary(input, vec![fenced(below)?])
}
