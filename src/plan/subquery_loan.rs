//! Lends one run of a kept plan the places of its scalar subqueries' values, which the plan's expressions read.

use std::fmt;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::physical_planning_context::ScalarSubqueryResults;
use datafusion::physical_plan::scalar_subquery::ScalarSubqueryExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::StreamExt;
use tokio::sync::OwnedMutexGuard;

use crate::codegen::Expr;
use crate::pipeline::Plan;

/// Passes on the rows of a `ScalarSubqueryExec`. The loan lasts as long as the node or one of its streams.
#[derive(Debug)]
pub(super) struct SubqueryLoanExec {
    input: Plan,
    loan: Arc<Loan>,
}

#[derive(Debug)]
struct Loan {
    values: ScalarSubqueryResults,
    _turn: Arc<OwnedMutexGuard<()>>,
}

impl Drop for Loan {
    /// A kept plan holds no result.
    fn drop(&mut self) {
        self.values.clear();
    }
}

impl SubqueryLoanExec {
    /// `input`, with such a node above it if it needs one.
    pub fn above(input: Plan, turn: &Arc<OwnedMutexGuard<()>>) -> Plan {
        let Some(subqueries) = input.downcast_ref::<ScalarSubqueryExec>() else {
            return input;
        };
        let loan = Arc::new(Loan {
            values: subqueries.results().clone(),
            _turn: Arc::clone(turn),
        });
        Arc::new(Self { input, loan })
    }
}

impl DisplayAs for SubqueryLoanExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        super::write_parts(self.name(), &[], format, f)
    }
}

impl ExecutionPlan for SubqueryLoanExec {
    fn name(&self) -> &str {
        "SubqueryLoanExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.input]
    }

    fn maintains_input_order(&self) -> Vec<bool> {
        vec![true]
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
            loan: Arc::clone(&self.loan),
        }))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let (rows, loan) = (
            self.input.execute(partition, context)?,
            Arc::clone(&self.loan),
        );
        let rows = rows.inspect(move |_| {
            let _held = &loan;
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), rows)))
    }
}
