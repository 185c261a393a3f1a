//! Recognises the top of a query whose rows are to stay on the device.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::projection::ProjectionExec;

use super::{Found, Recogniser, filter};
use crate::codegen::Expr;
use crate::pipeline::Plan;
use crate::planner::needs::whole_properties;

/// `plan`, below a projection that changes nothing, and whose place an operator can take.
pub(in crate::planner) fn with_top_step(plan: Plan) -> Result<Plan> {
    let schema = plan.schema();
    let columns = schema.fields().iter().enumerate().map(|(index, field)| {
        (
            Arc::new(Column::new(field.name(), index)) as Expr,
            field.name().clone(),
        )
    });
    Ok(Arc::new(ProjectionExec::try_new(columns, plan)?))
}

impl Recogniser {
    /// The operator that runs the steps from `top` down, unless that might lose an order.
    pub(super) fn kept(self, top: &Plan) -> Option<Found> {
        let order = top.output_ordering().filter(|_| self.may_be_sorted);
        (!self.may_be_sorted || self.device_keeps_order_of(top)).then(|| Found {
            properties: whole_properties(top, &Vec::from_iter(order.map(|order| &order[..]))),
            ..filter::steps(top)
        })
    }
}
