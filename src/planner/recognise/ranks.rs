//! Recognises a top-k of each group: `row_number()` or `rank()` under a filter that bounds it.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, Column, Literal, lit};
use datafusion::physical_expr::{PhysicalSortExpr, split_conjunction};
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::windows::BoundedWindowAggExec;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties, PlanProperties};

use super::Found;
use super::fuse::{below_exchange, without_arranging, without_sorts};
use crate::codegen::{Expr, PerGroup, RankingSpec, WindowFunction};
use crate::operators::TopK;
use crate::pipeline::Plan;
use crate::plan::Scope;
use crate::planner::needs::whole_properties;

/// What a filter does to the window below it.
#[derive(Clone, Copy)]
pub(super) struct RankBound {
    /// It passes no row of a greater rank.
    pub k: usize,
    /// Whether it passes all other rows.
    pub is_all: bool,
}

pub(super) fn is_window(node: &Plan) -> bool {
    node.is::<BoundedWindowAggExec>()
}

pub(super) fn bound_by(node: &Plan) -> Option<RankBound> {
    let filter = node.downcast_ref::<FilterExec>()?;
    let terms = split_conjunction(filter.predicate());
    let bounds = terms.iter().copied().filter_map(bound);
    let bounds = bounds.filter(|(column, ..)| window_of(filter.input(), *column).is_some());
    let (_, k, is_exact) = bounds.min_by_key(|(_, k, _)| *k)?;
    Some(RankBound {
        k,
        is_all: is_exact && terms.len() == 1 && filter.fetch().is_none(),
    })
}

/// If `term` passes no row whose rank is above some k: the rank's column, k, and whether it passes
/// all other rows.
fn bound(term: &Expr) -> Option<(usize, usize, bool)> {
    let term = term.downcast_ref::<BinaryExpr>()?;
    let (column, operator, limit) = match term.left().is::<Literal>() {
        true => (term.right(), term.op().swap()?, term.left()),
        false => (term.left(), *term.op(), term.right()),
    };
    let limit = Some(limit.downcast_ref::<Literal>()?.value())
        .filter(|limit| limit.data_type().is_integer())?;
    let ScalarValue::UInt64(Some(limit)) = limit.cast_to(&DataType::UInt64).ok()? else {
        return None;
    };
    let (column, limit) = (
        column.downcast_ref::<Column>()?.index(),
        usize::try_from(limit).ok()?,
    );
    match operator {
        Operator::LtEq => Some((column, limit, true)),
        Operator::Lt => Some((column, limit.saturating_sub(1), true)),
        Operator::Eq => Some((column, limit, limit <= 1)),
        _ => None,
    }
}

/// The window node whose only function gives `column` of `plan`.
fn window_of(mut plan: &Plan, mut column: usize) -> Option<&Plan> {
    loop {
        if let Some(projection) = plan.downcast_ref::<ProjectionExec>() {
            column = projection
                .expr()
                .get(column)?
                .expr
                .downcast_ref::<Column>()?
                .index();
            plan = projection.input();
        } else if let Some(window) = plan.downcast_ref::<BoundedWindowAggExec>() {
            return (window.window_expr().len() == 1
                && column == window.input().schema().fields().len())
            .then_some(plan);
        } else {
            plan = below_exchange(plan)?;
        }
    }
}

fn ranking(window: &BoundedWindowAggExec, k: usize) -> Option<RankingSpec> {
    let call = &window.window_expr()[0];
    let keeps_ties = match WindowFunction::of(call.as_ref()).ok()? {
        WindowFunction::Rank => true,
        WindowFunction::RowNumber => false,
        _ => return None,
    };
    // Any order of the groups is right, and the one that stock DataFusion has needs no restoring.
    let stock_order = window
        .input()
        .output_ordering()
        .map_or(&[][..], |order| order.as_ref());
    let groups = call.partition_by().iter().map(|key| {
        let ordered = stock_order
            .iter()
            .find(|other| *other.expr == **key)
            .cloned();
        ordered.unwrap_or_else(|| PhysicalSortExpr::new_default(Arc::clone(key)))
    });
    let order: Vec<_> = groups.chain(call.order_by().iter().cloned()).collect();
    let window = Some(PerGroup {
        group_keys: call.partition_by().len(),
        keeps_ties,
    });
    (!order.is_empty()).then_some(RankingSpec { order, k, window })
}

pub(super) fn top_k_per_group(node: &Plan, k: usize, may_mix: bool) -> Result<Option<Found>> {
    let window = node.downcast_ref::<BoundedWindowAggExec>();
    let Some((window, ranking)) = window.and_then(|window| Some((window, ranking(window, k)?)))
    else {
        return Ok(None);
    };
    let (schema, last) = (node.schema(), window.input().schema().fields().len());
    let rank: Expr = Arc::new(Column::new(schema.field(last).name(), last));
    let mut by_rank = ranking.order[..window.window_expr()[0].partition_by().len()].to_vec();
    by_rank.push(PhysicalSortExpr::new_default(Arc::clone(&rank)).nulls_last());
    let within_k = Arc::new(BinaryExpr::new(rank, Operator::LtEq, lit(k as u64)));
    let mut found = Found {
        properties: whole_properties(node, &[&ranking.order, &by_rank]),
        operator: Arc::new(TopK {
            ranking,
            schema,
            filter: None,
        }),
        node: Arc::clone(node),
        stock: Arc::new(FilterExec::try_new(within_k, Arc::clone(node))?),
        inputs: vec![Arc::clone(without_arranging(window.input()))],
        scope: Scope::Whole,
        is_sorted: false,
        stops_early: None,
    };
    if !may_mix {
        let properties = PlanProperties::clone(&found.properties);
        let partitioning = node.output_partitioning().clone();
        found.properties = Arc::new(properties.with_partitioning(partitioning));
        found.inputs[0] = Arc::clone(without_sorts(window.input()));
        found.scope = Scope::Partition;
    }
    Ok(Some(found))
}
