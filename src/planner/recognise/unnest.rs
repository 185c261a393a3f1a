//! Recognises `unnest`.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::physical_plan::unnest::UnnestExec;

use super::Found;
use crate::codegen::UnnestSpec;
use crate::operators::Unnest;
use crate::pipeline::Plan;

/// That of `node`, if it takes each of its columns apart only once.
pub(super) fn unnest(node: &Plan) -> Option<Found> {
    let stock = node.downcast_ref::<UnnestExec>()?;
    let all = stock.list_column_indices();
    let lists = all
        .iter()
        .filter(|list| list.depth == 1)
        .map(|list| list.index_in_input_schema);
    let spec = UnnestSpec {
        lists: BTreeSet::from_iter(lists).into_iter().collect(),
        structs: stock.struct_column_indices().to_vec(),
        nulls: stock.options().null_handling,
        schema: node.schema(),
    };
    let (is_plain, stock) = (spec.lists.len() == all.len(), Arc::clone(node));
    let inputs = vec![Arc::clone(node.children()[0])];
    is_plain.then(|| Found::streaming(Arc::new(Unnest { spec, stock }), node, inputs))
}
