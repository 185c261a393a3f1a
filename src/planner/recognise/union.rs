//! Recognises `UNION ALL`.

use std::sync::Arc;

use datafusion::physical_plan::union::{InterleaveExec, UnionExec};

use super::Found;
use crate::operators::Union;
use crate::pipeline::Plan;
use crate::plan::Scope;
use crate::planner::needs::whole_properties;

pub(in crate::planner) fn is_union(node: &Plan) -> bool {
    node.is::<UnionExec>() || node.is::<InterleaveExec>()
}

pub(super) fn union(node: &Plan) -> Found {
    Found {
        operator: Arc::new(Union {
            schema: node.schema(),
        }),
        node: Arc::clone(node),
        stock: Arc::clone(node),
        inputs: node.children().into_iter().cloned().collect(),
        scope: Scope::Whole,
        properties: whole_properties(node, &[]),
        is_sorted: false,
        stops_early: None,
    }
}
