//! What an aggregate of resident rows gains from the joins below it: it makes their probes itself, and groups by
//! only those keys that no other determines.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::physical_expr::expressions::Column;

use super::{Aggregate, hashed};
use crate::codegen::{AggregationSpec, Input, Step};
use crate::pipeline::{Opened, Pipeline, Query, unless_failed};

/// Keys that take no more bytes than this cost less than the number of a row to read them from.
const FEW_KEY_BYTES: usize = 12;

/// For each key of `spec` that another determines, the column of `opened` that it is. There are none unless they are wide.
fn determined_keys(spec: &AggregationSpec, steps: &[Step], opened: &Opened) -> Vec<Option<usize>> {
    let keys = spec.group_by.expr().iter();
    let sources = Vec::from_iter(
        keys.map(|key| Step::source_of(steps, key.0.downcast_ref::<Column>()?.index())),
    );
    let bytes = |source: &Option<usize>| {
        let layout = source.and_then(|source| opened.layout.layouts[source].as_ref());
        layout.map_or(0, |layout| layout.stored().bytes())
    };
    let (dependencies, mut keys) = (
        opened.dependencies.of_copies(&sources),
        Vec::from_iter(0..sources.len()),
    );
    let mut determined = vec![None; sources.len()];
    keys.sort_by_key(|key| bytes(&sources[*key]));
    for &key in keys.iter().rev() {
        let determines = |other: &usize| {
            *other != key && determined[*other].is_none() && dependencies.determines(*other, key)
        };
        determined[key] = sources[key].filter(|_| keys.iter().any(determines));
    }
    let pays = spec.group_by.is_single()
        && !spec.reads_state
        && determined.iter().map(bytes).sum::<usize>() > FEW_KEY_BYTES;
    if pays { determined } else { Vec::new() }
}

pub(super) async fn aggregate(
    operator: Aggregate,
    pipeline: Pipeline,
    query: Query,
    input: Opened,
) -> Result<Opened> {
    let (spec, planned) = (&operator.aggregation, &pipeline.inputs[0]);
    // Each further pass over the rows would probe again.
    let input = match spec.group_by.is_single() && spec.can_stream(false) {
        true => input.written_if_sparse().await?,
        false => input.written().await?,
    };
    let determined = determined_keys(spec, &planned.steps, &input);
    let is_special = input.fusion.is_some() || !determined.is_empty();
    if is_special
        && !operator.is_sorted
        && let Some(all) = input.resident().map(|all| all.rows)
        && let Ok(bound) = operator.bound(
            &Input {
                layout: input.layout.clone(),
                ..planned.clone()
            },
            &determined,
        )
        && let bound = Arc::new(bound)
        && let Some(rows) =
            unless_failed(hashed::at_once(&bound, &query, all.clone()).await)?.flatten()
    {
        query.count("fused_probes", all.tables.len());
        query.count("determined_keys", determined.iter().flatten().count());
        let mut opened = Pipeline::opened(&*bound, &query, rows);
        // The next operator is bound to what planning knew of a join's rows.
        opened.layout.most_rows = None;
        return Ok(opened);
    }
    pipeline.run_written(query, vec![input]).await
}
