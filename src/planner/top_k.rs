//! Recognises sorts with a limit, and the merges above them.

use std::any::Any;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};

use super::restore::whole_properties;
use super::rewrite::{Candidate, Rewriter};
use crate::codegen::RankingSpec;
use crate::exec::{Plan, Scope, TopK, TopKSpec};

/// The first `k` rows in the order of `sort`, which is `node`, from all its partitions.
fn candidate<'a>(
    node: &'a Plan,
    sort: &'a SortExec,
    k: usize,
    stock: Plan,
) -> Result<Candidate<'a, TopK>> {
    let (order, input) = (sort.expr().to_vec(), sort.input());
    let equivalences = input.equivalence_properties();
    let (prefix, _) = equivalences.extract_common_sort_prefix(sort.expr().clone())?;
    let has_sorted_prefix = prefix
        .iter()
        .any(|key| equivalences.is_expr_constant(&key.expr).is_none());
    let filter = sort.dynamic_expressions_produced().pop();
    let filter = filter.and_then(|filter| (filter as Arc<dyn Any + Send + Sync>).downcast().ok());
    Ok(Candidate {
        properties: whole_properties(&stock, &[&order]),
        spec: TopKSpec {
            ranking: RankingSpec {
                order,
                k,
                window: None,
            },
            schema: node.schema(),
            filter,
        },
        nodes: vec![node],
        stock,
        input,
        scope: Scope::Whole,
        is_sorted: false,
        stops_early: has_sorted_prefix
            .then_some("its input is sorted by its first key, so the CPU stops early"),
    })
}

impl Rewriter {
    pub(super) fn top_k(&mut self, node: &Plan) -> Result<Option<Plan>> {
        if let Some(merge) = node.downcast_ref::<SortPreservingMergeExec>() {
            return self.merged_top_k(merge);
        }
        let Some((sort, k)) = node
            .downcast_ref::<SortExec>()
            .and_then(|sort| Some((sort, sort.fetch()?)))
        else {
            return Ok(None);
        };
        let mut candidate = candidate(node, sort, k, Arc::clone(node))?;
        // Rows on the device are in no partition yet, so the best of all may go to the first.
        let is_whole = node.output_partitioning().partition_count() == 1
            || (self.may_mix_partitions(node) && self.is_on_device(sort.input())?);
        if !is_whole {
            candidate = Candidate {
                scope: Scope::Partition,
                properties: Arc::clone(node.properties()),
                ..candidate
            };
        }
        self.place("top-k", candidate)
    }

    fn merged_top_k(&mut self, merge: &SortPreservingMergeExec) -> Result<Option<Plan>> {
        let (mut projections, mut node) = (Vec::new(), merge.input());
        while let Some(projection) = node.downcast_ref::<ProjectionExec>() {
            projections.push(node);
            node = projection.input();
        }
        let (Some(sort), Some(k)) = (node.downcast_ref::<SortExec>(), merge.fetch()) else {
            return Ok(None);
        };
        if sort.fetch().is_none_or(|each| each < k) {
            return Ok(None);
        }
        let project = |plan: Plan| {
            projections.iter().rev().try_fold(plan, |plan, above| {
                replace_children_if_necessary(Arc::clone(above), vec![plan])
            })
        };
        let stock = Arc::new(
            SortPreservingMergeExec::new(sort.expr().clone(), Arc::clone(node)).with_fetch(Some(k)),
        );
        // The merge may order by what is constant in each partition, and so not among the sort's keys.
        if !project(Arc::clone(&stock) as Plan)?
            .equivalence_properties()
            .ordering_satisfy(merge.expr().clone())?
        {
            return Ok(None);
        }
        let mut candidate = candidate(node, sort, k, stock)?;
        candidate.nodes.push(node);
        self.place("top-k", candidate)?.map(project).transpose()
    }
}
