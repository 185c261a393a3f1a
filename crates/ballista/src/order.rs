//! Restores the order of rows that a shuffle loses and a plan relies on.
//!
//! Ballista's planners take the order of a stage's rows to hold in the stage that reads them, and leave out
//! the sorts that it would save. But a hashed shuffle's file holds a task's partitions one after another,
//! and the plain reader mixes its files. A window, a merge join or a limit then gives wrong rows.

use std::collections::HashMap;
use std::sync::Arc;

use ballista_core::execution_plans::{
    RangeShuffleReaderExec, ShuffleReaderExec, SortShuffleWriterExec,
};
use datafusion::common::Result;
use datafusion::physical_expr::{LexOrdering, PhysicalSortExpr};
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};
use datafusion::physical_plan::{ExecutionPlanProperties, replace_children_if_necessary};

use crate::engine::Plan;

/// The plans of a query's finished stages, by their numbers.
pub type Finished = HashMap<usize, Plan>;

/// `stage`, with a sort above each reader whose rows must have an order that its files do not give.
pub fn restore_order(stage: &Plan, finished: &Finished) -> Result<Plan> {
    // A later stage, or the client, may rely on the order of this one's rows.
    restore(stage, true, finished)
}

fn restore(node: &Plan, order_matters: bool, finished: &Finished) -> Result<Plan> {
    if let Some((reader, order)) = reader_out_of_order(node, finished)? {
        return Ok(match order_matters {
            true => Arc::new(sort(order, reader).with_fetch(node.fetch())),
            false => reader,
        });
    }
    let children = node.children().into_iter().enumerate();
    let children = children.map(|(index, child)| {
        let child = restore(child, relies_on_order(node, index, order_matters), finished)?;
        match node.is::<WindowAggExec>() || node.is::<BoundedWindowAggExec>() {
            true => in_order_for(node, child),
            false => Ok(child),
        }
    });
    replace_children_if_necessary(Arc::clone(node), children.collect::<Result<_>>()?)
}

/// `input`, sorted if it does not declare the order that `window` checks for.
///
/// A reader does not declare that a column is constant, or equal to another, and so needed no sort.
fn in_order_for(window: &Plan, input: Plan) -> Result<Plan> {
    let Some(required) = window.required_input_ordering().swap_remove(0) else {
        return Ok(input);
    };
    let required = required.into_single();
    let is_in_order = |plan: &Plan| {
        let declared = plan.equivalence_properties();
        declared.ordering_satisfy_requirement(required.clone())
    };
    if is_in_order(&input)? {
        return Ok(input);
    }
    // Later nodes rely on the order that the rows have, which constant keys in front of it do not change.
    let present = input.output_ordering().map_or(&[][..], |order| order);
    let sorted_by = |first: Vec<PhysicalSortExpr>| -> Plan {
        match LexOrdering::new(first.into_iter().chain(present.iter().cloned())) {
            Some(order) => Arc::new(sort(order, Arc::clone(&input))),
            None => Arc::clone(&input),
        }
    };
    let keys = Vec::from_iter(required.iter().cloned().map(PhysicalSortExpr::from));
    let is_new = |key: &&PhysicalSortExpr| present.iter().all(|old| !old.expr.eq(&key.expr));
    let sorted = sorted_by(keys.iter().filter(is_new).cloned().collect());
    Ok(match is_in_order(&sorted)? {
        true => sorted,
        false => sorted_by(keys),
    })
}

/// A sort of each partition of `input`.
pub fn sort(order: LexOrdering, input: Plan) -> SortExec {
    SortExec::new(order, input).with_preserve_partitioning(true)
}

/// Whether `node` relies on the order of its input `index`, if its own `order_matters` or not.
fn relies_on_order(node: &Plan, index: usize, order_matters: bool) -> bool {
    if node.is::<SortExec>() {
        return false;
    }
    // An aggregate was planned to keep its input's order, but says so only while that input declares one.
    let passes_order_on =
        node.maintains_input_order()[index] || node.is::<AggregateExec>() || is_writer(node);
    node.required_input_ordering()[index].is_some()
        || passes_order_on && (order_matters || node.fetch().is_some())
}

fn is_writer(node: &Plan) -> bool {
    node.name().ends_with("ShuffleWriterExec")
}

/// If `node` reads sorted rows and does not keep them so: a reader that claims no order, and the lost order.
fn reader_out_of_order(node: &Plan, finished: &Finished) -> Result<Option<(Plan, LexOrdering)>> {
    if let Some(merge) = node.downcast_ref::<RangeShuffleReaderExec>() {
        if let Some(writer) = finished.get(&merge.stage_id)
            && writes_in_order(writer, merge.merge_ordering())?
        {
            return Ok(None);
        }
        let (files, partitioning) = (merge.partition.clone(), node.output_partitioning().clone());
        let reader =
            ShuffleReaderExec::try_new(merge.stage_id, files, node.schema(), partitioning)?;
        return Ok(Some((Arc::new(reader), merge.merge_ordering().clone())));
    }
    let Some(reader) = node.downcast_ref::<ShuffleReaderExec>() else {
        return Ok(None);
    };
    let mixes_files = reader.partition.iter().any(|files| files.len() > 1);
    let writer = finished.get(&reader.stage_id);
    let order = writer
        .filter(|writer| mixes_files || !keeps_order_in_files(writer))
        .and_then(|writer| writer.children()[0].output_ordering());
    Ok(order.map(|order| (Arc::clone(node), order.clone())))
}

/// Whether each file of `writer` has `order`. The adaptive planner may move a sort into a stage that has already run.
fn writes_in_order(writer: &Plan, order: &LexOrdering) -> Result<bool> {
    let rows = writer.children()[0].equivalence_properties();
    Ok(keeps_order_in_files(writer) && rows.ordering_satisfy(order.clone())?)
}

fn keeps_order_in_files(writer: &Plan) -> bool {
    let partitions = writer.children()[0].output_partitioning().partition_count();
    partitions == 1 || !writer.is::<SortShuffleWriterExec>()
}
