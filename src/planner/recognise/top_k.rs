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
    pub(super) fn top_k(self, node: &Plan) -> Result<Option<Found>> {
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
            let source = fuse(sort.input(), Scope::Whole).source;
            source.is::<CudaScanExec>() || source.is::<AggregateExec>()
        };
        if node.output_partitioning().partition_count() > 1
            && !(self.may_mix_partitions(node) && may_be_on_device())
        {
            (found.scope, found.properties) = (Scope::Partition, Arc::clone(node.properties()));
        }
        Ok(Some(found))
    }
}

fn merged_top_k(merge: &SortPreservingMergeExec) -> Result<Option<Found>> {
    let mut node = merge.input();
    while let Some(projection) = node.downcast_ref::<ProjectionExec>() {
        node = projection.input();
    }
    let (Some(sort), Some(k)) = (node.downcast_ref::<SortExec>(), merge.fetch()) else {
        return Ok(None);
    };
    if sort.fetch().is_none_or(|each| each < k) {
        return Ok(None);
    }
    let stock = SortPreservingMergeExec::new(sort.expr().clone(), Arc::clone(node));
    let stock: Plan = Arc::new(stock.with_fetch(Some(k)));
    // The merge may order by what is constant in each partition, and so not among the sort's keys.
    let projected = with_bottom(merge.input(), node, Arc::clone(&stock))?;
    let is_alike = projected
        .equivalence_properties()
        .ordering_satisfy(merge.expr().clone())?;
    is_alike
        .then(|| first_rows(node, sort, k, stock))
        .transpose()
}
