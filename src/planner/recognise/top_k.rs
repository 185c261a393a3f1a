//! Recognises sorts with a limit, and the merges above them.

use std::any::Any;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};

use super::fuse::fuse;
use super::{Found, Recogniser};
use crate::codegen::RankingSpec;
use crate::operators::TopK;
use crate::pipeline::Plan;
use crate::plan::{CudaScanExec, Scope, with_bottom};
use crate::planner::Extent;
use crate::planner::needs::whole_properties;

/// The first `k` rows in the order of `sort`, which is `node`, from all its partitions.
fn first_rows(node: &Plan, sort: &SortExec, k: usize, stock: Plan) -> Result<Found> {
    let (order, input) = (sort.expr().to_vec(), sort.input());
    let equivalences = input.equivalence_properties();
    let (prefix, _) = equivalences.extract_common_sort_prefix(sort.expr().clone())?;
    let has_sorted_prefix = prefix
        .iter()
        .any(|key| equivalences.is_expr_constant(&key.expr).is_none());
    let filter = sort.dynamic_expressions_produced().pop();
    let filter = filter.and_then(|filter| (filter as Arc<dyn Any + Send + Sync>).downcast().ok());
    Ok(Found {
        properties: whole_properties(&stock, &[&order]),
        operator: Arc::new(TopK {
            ranking: RankingSpec {
                order,
                k,
                window: None,
            },
            schema: node.schema(),
            filter,
        }),
        node: Arc::clone(node),
        stock,
        inputs: vec![Arc::clone(input)],
        scope: Scope::Whole,
        is_sorted: false,
        stops_early: has_sorted_prefix
            .then_some("its input is sorted by its first key, so the CPU stops early"),
    })
}

impl Recogniser {
    pub(super) fn top_k(self, node: &Plan, may_mix: bool) -> Result<Option<Found>> {
        if let Some(merge) = node.downcast_ref::<SortPreservingMergeExec>() {
            return merged_top_k(merge);
        }
        let sort = node.downcast_ref::<SortExec>();
        let Some((sort, k)) = sort.and_then(|sort| Some((sort, sort.fetch()?))) else {
            return Ok(None);
        };
        let mut found = first_rows(node, sort, k, Arc::clone(node))?;
        // Rows on the device are in no partition yet, so the best of all may go to the first.
        let may_be_on_device = || {
            let source = fuse(sort.input(), Scope::Whole, false).source;
            source.is::<CudaScanExec>() || source.is::<AggregateExec>()
        };
        // The merge of a stage's rows is in the next stage.
        let is_whole = may_mix && (self.extent != Extent::Query || may_be_on_device());
        if node.output_partitioning().partition_count() != 1 && !is_whole {
            (found.scope, found.properties) = (Scope::Partition, Arc::clone(node.properties()));
        }
        Ok(Some(found))
    }
}

/// A sort and its merge.
pub(super) struct Merged<'a> {
    pub node: &'a Plan,
    /// That sort, by all the keys of the merge.
    pub sort: SortExec,
    /// A merge right above it.
    pub stock: Plan,
}

/// The sort below `merge`, if only projections lie between, and a merge below those would give the same order.
pub(super) fn merged_sort(merge: &SortPreservingMergeExec) -> Result<Option<Merged<'_>>> {
    let mut node = merge.input();
    while let Some(projection) = node.downcast_ref::<ProjectionExec>() {
        node = projection.input();
    }
    let Some(sort) = node.downcast_ref::<SortExec>() else {
        return Ok(None);
    };
    let merged = |sort: SortExec, sorted: Plan| {
        let stock = SortPreservingMergeExec::new(sort.expr().clone(), sorted);
        let stock = Arc::new(stock.with_fetch(merge.fetch()));
        Merged { node, sort, stock }
    };
    let found = merged(sort.clone(), Arc::clone(node));
    // The merge may order by what is constant in each partition, and so not among the sort's keys.
    let projected = with_bottom(merge.input(), node, Arc::clone(&found.stock))?;
    if projected
        .equivalence_properties()
        .ordering_satisfy(merge.expr().clone())?
    {
        return Ok(Some(found));
    }
    Ok(Arc::ptr_eq(node, merge.input()).then(|| {
        let whole = SortExec::new(merge.expr().clone(), Arc::clone(sort.input()));
        let whole = whole
            .with_preserve_partitioning(sort.preserve_partitioning())
            .with_fetch(sort.fetch());
        merged(whole.clone(), Arc::new(whole))
    }))
}

fn merged_top_k(merge: &SortPreservingMergeExec) -> Result<Option<Found>> {
    let Some(k) = merge.fetch() else {
        return Ok(None);
    };
    let found = merged_sort(merge)?.filter(|found| found.node.fetch() >= Some(k));
    let found = found.map(|Merged { node, sort, stock }| first_rows(node, &sort, k, stock));
    found.transpose()
}
