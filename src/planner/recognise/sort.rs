//! Recognises full sorts with their merge, and limits.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::limit::{GlobalLimitExec, LocalLimitExec};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;

use super::fuse::below_steps;
use super::top_k::{Merged, merged_sort};
use super::{Found, Recogniser};
use crate::operators::{Limit, Sort};
use crate::pipeline::Plan;
use crate::plan::{Scope, chain, with_bottom};
use crate::planner::Extent;
use crate::planner::needs::whole_properties;
use crate::planner::streaming::streams;

impl Recogniser {
    /// It keeps that of its own sorts. Rows that come in order from elsewhere may be read in any.
    pub(super) fn device_keeps_order_of(self, plan: &Plan) -> bool {
        let source = below_steps(plan);
        (plan.output_ordering().is_none() && !self.may_be_in_order(plan))
            || source.is::<SortExec>()
            || source.is::<SortPreservingMergeExec>()
    }

    pub(super) fn sort(self, node: &Plan) -> Result<Option<Found>> {
        let merged = match node.downcast_ref() {
            _ if node.fetch().is_some() => None,
            Some(merge) => merged_sort(merge)?,
            None => node.downcast_ref::<SortExec>().map(|sort| Merged {
                node,
                sort: sort.clone(),
                stock: Arc::clone(node),
            }),
        };
        let merged = merged.filter(|Merged { node, stock, .. }| {
            // The merge of a stage's rows is in the next stage.
            (stock.output_partitioning().partition_count() == 1 || self.extent != Extent::Query)
                && !streams(node)
                && node.fetch().is_none()
        });
        Ok(merged.map(|Merged { node, sort, stock }| Found {
            operator: Arc::new(Sort {
                order: sort.expr().to_vec(),
                spares_few_rows: self.is_auto,
            }),
            properties: whole_properties(&stock, &[sort.expr()]),
            node: Arc::clone(node),
            stock,
            inputs: vec![Arc::clone(sort.input())],
            scope: Scope::Whole,
            is_sorted: false,
            stops_early: None,
        }))
    }

    /// A limit, with those that DataFusion has pushed below it.
    pub(super) fn limit(self, node: &Plan) -> Option<Found> {
        let gathers = |node: &Plan| node.is::<CoalescePartitionsExec>();
        let limit = Limit {
            skip: match node.downcast_ref::<GlobalLimitExec>() {
                Some(limit) => limit.skip(),
                None => node.fetch().filter(|_| gathers(node)).and(Some(0))?,
            },
            fetch: node.fetch(),
        };
        let needed = limit
            .fetch
            .map_or(usize::MAX, |fetch| fetch.saturating_add(limit.skip));
        let mut input = node.children()[0];
        while (gathers(input) || input.is::<LocalLimitExec>())
            && input.fetch().is_none_or(|own| own >= needed)
        {
            input = input.children()[0];
        }
        if !self.device_keeps_order_of(input) {
            return None;
        }
        let limited = chain(input).find(|node| !node.is::<ProjectionExec>());
        let input = match limited.filter(|node| node.fetch() >= Some(needed)) {
            Some(filter) if filter.is::<FilterExec>() => {
                with_bottom(input, filter, filter.with_fetch(None)?).ok()?
            }
            Some(limit) if limit.is::<LocalLimitExec>() => {
                with_bottom(input, limit, Arc::clone(limit.children()[0])).ok()?
            }
            _ => Arc::clone(input),
        };
        Some(Found {
            operator: Arc::new(limit),
            properties: whole_properties(
                node,
                &Vec::from_iter(node.output_ordering().map(|order| &order[..])),
            ),
            node: Arc::clone(node),
            stock: Arc::clone(node),
            inputs: vec![input],
            scope: Scope::Whole,
            is_sorted: false,
            stops_early: Some("its input is not all on the device, so the CPU stops early"),
        })
    }
}
