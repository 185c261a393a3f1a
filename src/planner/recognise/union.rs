//! Recognises `UNION ALL`.

use std::sync::Arc;

use datafusion::physical_plan::union::{InterleaveExec, UnionExec};

use super::Found;
use crate::operators::Union;
use crate::pipeline::Plan;

pub(in crate::planner) fn is_union(node: &Plan) -> bool {
    node.is::<UnionExec>() || node.is::<InterleaveExec>()
}

pub(super) fn union(node: &Plan) -> Found {
    let (schema, inputs) = (node.schema(), node.children().into_iter().cloned());
    Found::streaming(Arc::new(Union { schema }), node, inputs.collect())
}
