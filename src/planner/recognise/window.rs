//! Recognises windows, with the sorts and exchanges below them.

use std::sync::Arc;

use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_expr::expressions::Literal;
use datafusion::physical_expr::window::WindowExpr;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};

use super::fuse::without_arranging;
use super::{Found, Recogniser};
use crate::codegen::{SortSpec, WindowFunction, WindowSpec};
use crate::operators::Window;
use crate::pipeline::Plan;
use crate::plan::Scope;
use crate::planner::needs::whole_properties;

/// Appends those of `keys` that can tell more rows apart, and gives the new length.
fn extend(
    order: &mut Vec<PhysicalSortExpr>,
    keys: impl IntoIterator<Item = PhysicalSortExpr>,
) -> usize {
    for key in keys {
        if !key.expr.is::<Literal>() && !order.iter().any(|other| *other.expr == *key.expr) {
            order.push(key);
        }
    }
    order.len()
}

/// The order that `call` needs. Any order of the partitions is right, and the `stock` one needs no restoring.
fn sort_for(call: &dyn WindowExpr, stock: &[PhysicalSortExpr]) -> SortSpec {
    let (mut order, keys) = (Vec::new(), call.partition_by());
    extend(
        &mut order,
        stock
            .iter()
            .filter(|key| keys.iter().any(|own| **own == *key.expr))
            .cloned(),
    );
    SortSpec {
        partition_keys: extend(
            &mut order,
            keys.iter().cloned().map(PhysicalSortExpr::new_default),
        ),
        peer_keys: extend(&mut order, call.order_by().iter().cloned()),
        order,
    }
}

impl Recogniser {
    /// A filter above passes no row whose rank is over `bound`.
    pub(super) fn window(self, node: &Plan, bound: Option<usize>) -> Option<Found> {
        let bounded = node.downcast_ref().map(BoundedWindowAggExec::window_expr);
        let calls = bounded.or(node.downcast_ref().map(WindowAggExec::window_expr))?;
        let sorted = node.children()[0];
        let (input, stock_order) = (without_arranging(sorted), sorted.output_ordering());
        let stock_order = stock_order.map_or(&[][..], |order| order.as_ref());
        let mut sort = sort_for(&**calls.first()?, stock_order);
        let is_alike = |call: &Arc<dyn WindowExpr>| {
            let own = sort_for(&**call, stock_order);
            (own.partition_keys, &own.order) == (sort.partition_keys, &sort.order)
        };
        let obstacle = (!calls.iter().all(is_alike)).then_some("its functions have different keys");

        // One stock sort may serve the nodes above too, and then it decides the ties.
        let replaces_sort = !Arc::ptr_eq(input, sorted) && stock_order.starts_with(&sort.order);
        let keys = sort.order.clone();
        let mut orders = vec![&keys[..]];
        if replaces_sort && node.output_ordering().is_some() {
            sort.order = stock_order.to_vec();
            orders = node
                .equivalence_properties()
                .oeq_class()
                .iter()
                .map(|order| &order[..])
                .collect();
        }
        let is_rank = |function| {
            matches!(
                function,
                WindowFunction::RowNumber | WindowFunction::Rank | WindowFunction::DenseRank
            )
        };
        Some(Found {
            properties: whole_properties(node, &orders),
            operator: Arc::new(Window {
                greatest_rank: bound.filter(|_| WindowFunction::of(&*calls[0]).is_ok_and(is_rank)),
                spec: WindowSpec {
                    sort,
                    calls: calls.to_vec(),
                    repeatable_sums: self.repeatable_sums,
                },
                input_schema: input.schema(),
                obstacle,
            }),
            node: Arc::clone(node),
            stock: Arc::clone(node),
            inputs: vec![Arc::clone(input)],
            scope: Scope::Whole,
            is_sorted: false,
            stops_early: None,
        })
    }
}
