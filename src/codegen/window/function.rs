//! The window functions, which are known by their type and never by name.

use std::fmt::Debug;
use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::functions_window as stock;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_expr::expressions::Literal;
use datafusion::physical_expr::window::{
    PlainAggregateWindowExpr, SlidingAggregateWindowExpr, StandardWindowExpr,
    StandardWindowFunctionExpr, WindowExpr,
};
use datafusion::physical_plan::windows::WindowUDFExpr;

use crate::codegen::{Expr, Lowered, refuse};

#[derive(Clone, Debug)]
pub(crate) enum WindowFunction {
    RowNumber,
    Rank,
    DenseRank,
    PercentRank,
    CumeDist,
    Ntile(u64),
    /// The value so many rows later, or a default.
    Shift(Fetched, i64, ScalarValue),
    /// The value at a place in the frame, from 1, or from its end if that is negative.
    Nth(Fetched, i64),
    Aggregate(Box<AggregateFunctionExpr>),
}

/// A value that a function takes from another row.
#[derive(Clone, Debug)]
pub(crate) struct Fetched {
    pub value: Expr,
    /// Whether the rows on which it is null do not count.
    pub skips_nulls: bool,
}

/// No partition has so many rows.
pub(super) const FAR: i64 = 1 << 40;

/// Whether the last fields of `value` are as `shown`. DataFusion has no getters for them.
fn ends_with(value: &impl Debug, shown: &str) -> bool {
    format!("{value:?}").ends_with(shown)
}

impl WindowFunction {
    pub fn of(call: &dyn WindowExpr) -> Lowered<Self> {
        // Stock DataFusion refuses here what it would fail on.
        call.create_window_fn()?;
        let call = call.as_any();
        let aggregate = if let Some(call) = call.downcast_ref::<PlainAggregateWindowExpr>() {
            ends_with(call, "filter: None }").then(|| call.get_aggregate_expr())
        } else if let Some(call) = call.downcast_ref::<SlidingAggregateWindowExpr>() {
            ends_with(call, "filter: None }").then(|| call.get_aggregate_expr())
        } else {
            let function = call
                .downcast_ref()
                .map(StandardWindowExpr::get_standard_func_expr);
            let function = function.and_then(|function| function.as_any().downcast_ref());
            return function.map_or_else(|| refuse("this kind of window function"), Self::of_udf);
        };
        aggregate.map_or_else(
            || refuse("FILTER in a window"),
            |call| Ok(Self::Aggregate(Box::new(call.clone()))),
        )
    }

    fn of_udf(call: &WindowUDFExpr) -> Lowered<Self> {
        let mut flags = [[false, false], [false, true], [true, false], [true, true]].into_iter();
        let flags = flags
            .find(|[a, b]| ends_with(call, &format!("is_reversed: {a}, ignore_nulls: {b} }}")));
        let (Some([is_reversed, skips_nulls]), function) = (flags, call.fun()) else {
            return refuse("this form of window function");
        };
        // Making the evaluator has checked that these are literals of the right types.
        let literal = |index: usize| call.args().get(index)?.downcast_ref().map(Literal::value);
        let number = |index| {
            let number = literal(index)?.cast_to(&DataType::Decimal128(38, 0)).ok();
            let Some(ScalarValue::Decimal128(number, ..)) = number else {
                return Some(0);
            };
            Some(number.unwrap_or(0).clamp((-FAR).into(), FAR.into()) as i64)
        };
        let value = call.expressions().into_iter().next();
        let value = value.map(|value| Fetched { value, skips_nulls });
        let sign = if is_reversed { -1 } else { 1 };
        let is = |other: fn() -> Arc<_>| *function == other();
        let shift = |value: Fetched, rows: i64| {
            // On a null, stock's two evaluators differ.
            if skips_nulls && rows == 0 {
                return refuse("IGNORE NULLS with an offset of 0");
            }
            let data_type = call.field()?.data_type().clone();
            let default = literal(2).filter(|default| !default.data_type().is_null());
            let default = default.map_or_else(
                || ScalarValue::try_from(&data_type),
                |default| default.cast_to(&data_type),
            );
            Ok(Self::Shift(value, sign * rows, default?))
        };
        match value {
            _ if is(stock::row_number::row_number_udwf) => Ok(Self::RowNumber),
            _ if is(stock::rank::rank_udwf) => Ok(Self::Rank),
            _ if is(stock::rank::dense_rank_udwf) => Ok(Self::DenseRank),
            _ if is(stock::rank::percent_rank_udwf) => Ok(Self::PercentRank),
            _ if is(stock::cume_dist::cume_dist_udwf) => Ok(Self::CumeDist),
            _ if is(stock::ntile::ntile_udwf) => {
                Ok(Self::Ntile(number(0).unwrap_or(1).max(1) as u64))
            }
            Some(value) if is(stock::nth_value::first_value_udwf) => Ok(Self::Nth(value, 1)),
            Some(value) if is(stock::nth_value::last_value_udwf) => Ok(Self::Nth(value, -1)),
            Some(value) if is(stock::nth_value::nth_value_udwf) => {
                Ok(Self::Nth(value, sign * number(1).unwrap_or(0)))
            }
            Some(value) if is(stock::lead_lag::lead_udwf) => shift(value, number(1).unwrap_or(1)),
            Some(value) if is(stock::lead_lag::lag_udwf) => shift(value, -number(1).unwrap_or(1)),
            _ => refuse(format!("the window function {}", function.name())),
        }
    }

    pub(super) fn fetched(&self) -> Option<&Fetched> {
        match self {
            Self::Shift(value, ..) | Self::Nth(value, _) => Some(value),
            _ => None,
        }
    }

    pub(super) fn has_frame(&self) -> bool {
        matches!(self, Self::Nth(..) | Self::Aggregate(_))
    }
}
