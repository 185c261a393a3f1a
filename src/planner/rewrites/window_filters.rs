//! Moves a window's `FILTER` into its argument, as a physical plan does not show it.
//! The functions skip nulls, so stock DataFusion's answers are the same either way.

use datafusion::common::Result;
use datafusion::common::tree_node::Transformed;
use datafusion::functions_aggregate as stock;
use datafusion::logical_expr::expr::WindowFunctionDefinition;
use datafusion::logical_expr::{Expr, LogicalPlan, when};

fn is_filtered(call: &Expr) -> bool {
    let call = match call {
        Expr::Alias(alias) => return is_filtered(&alias.expr),
        Expr::WindowFunction(call)
            if call.params.filter.is_some() && call.params.args.len() == 1 =>
        {
            call
        }
        _ => return false,
    };
    let skip_nulls = [
        stock::count::count_udaf,
        stock::sum::sum_udaf,
        stock::average::avg_udaf,
        stock::min_max::min_udaf,
        stock::min_max::max_udaf,
        stock::bool_and_or::bool_and_udaf,
        stock::bool_and_or::bool_or_udaf,
        stock::variance::var_samp_udaf,
        stock::variance::var_pop_udaf,
        stock::stddev::stddev_udaf,
        stock::stddev::stddev_pop_udaf,
    ];
    matches!(&call.fun, WindowFunctionDefinition::AggregateUDF(function) if skip_nulls.iter().any(|known| known() == *function))
}

pub(super) fn has_filter(node: &LogicalPlan) -> bool {
    matches!(node, LogicalPlan::Window(window) if window.window_expr.iter().any(is_filtered))
}

pub(super) fn without_filter(mut node: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let LogicalPlan::Window(window) = &mut node else {
        return Ok(Transformed::no(node));
    };
    for call in window
        .window_expr
        .iter_mut()
        .filter(|call| is_filtered(call))
    {
        let (name, mut plain) = (
            call.schema_name().to_string(),
            call.clone().unalias_nested().data,
        );
        if let Expr::WindowFunction(plain) = &mut plain
            && let Some(filter) = plain.params.filter.take()
        {
            plain.params.args = vec![when(*filter, plain.params.args.remove(0)).end()?];
        }
        *call = plain.alias(name);
    }
    Ok(Transformed::yes(node))
}
