//! Declares an order that the nodes above may rely on without saying so.
//!
//! A provider that delegates to a query has its plan optimized again, which removes any sort that no node requires.

use std::fmt;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{LexOrdering, OrderingRequirements};
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};

use super::write_parts;
use crate::codegen::Expr;
use crate::pipeline::{Plan, list};

/// Passes the rows of its input on.
#[derive(Debug)]
pub(crate) struct RequireOrderExec {
    pub input: Plan,
    /// With none, it only keeps the rule that moves sorts from passing anything down to its input.
    pub order: Option<LexOrdering>,
}

impl DisplayAs for RequireOrderExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        write_parts(
            self.name(),
            &[("expr", list(self.order.iter().flatten()))],
            format,
            f,
        )
    }
}

impl ExecutionPlan for RequireOrderExec {
    fn name(&self) -> &str {
        "RequireOrderExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.input]
    }

    fn required_input_ordering(&self) -> Vec<Option<OrderingRequirements>> {
        vec![self.order.clone().map(Into::into)]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Expr) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Plan>) -> Result<Plan> {
        Ok(Arc::new(Self {
            input: children.swap_remove(0),
            order: self.order.clone(),
        }))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        self.input.execute(partition, context)
    }
}
