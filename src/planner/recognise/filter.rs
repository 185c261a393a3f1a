//! Recognises the filter of a scan, which no operator above takes on.

use std::sync::Arc;

use datafusion::datasource::source::DataSourceExec;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::filter::FilterExec;

use super::Found;
use super::fuse::below_steps;
use crate::operators::Filter;
use crate::pipeline::Plan;
use crate::plan::Scope;
use crate::planner::needs::whole_properties;

pub(super) fn filter(node: &Plan) -> Option<Found> {
    let is_plain =
        node.is::<FilterExec>() && node.fetch().is_none() && node.output_ordering().is_none();
    (is_plain && below_steps(node).is::<DataSourceExec>()).then(|| Found {
        operator: Arc::new(Filter {
            schema: node.schema(),
        }),
        node: Arc::clone(node),
        stock: Arc::clone(node),
        inputs: vec![Arc::clone(node)],
        scope: Scope::Whole,
        properties: whole_properties(node, &[]),
        is_sorted: false,
        stops_early: None,
    })
}
