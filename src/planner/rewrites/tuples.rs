//! Makes an aggregate group by the fields of a struct that is written out, as in `count(DISTINCT (a, b))`.
//! The device does not compare structs, and stock DataFusion's groups are the same either way.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::Transformed;
use datafusion::common::{Column, Result};
use datafusion::functions::core::named_struct::NamedStructFunc;
use datafusion::functions::core::r#struct::StructFunc;
use datafusion::functions_aggregate::count::count_udaf;
use datafusion::logical_expr::expr::ScalarFunction;
use datafusion::logical_expr::{Aggregate, Expr, ExprSchemable, LogicalPlan, Projection, lit};

use crate::column::Kind;

/// The call that makes the struct `key` of `aggregate`, if it is one whose fields can be keys.
fn tuple<'a>(aggregate: &Aggregate, key: &'a Expr) -> Option<&'a ScalarFunction> {
    let call = match key {
        Expr::Alias(alias) => return tuple(aggregate, &alias.expr),
        Expr::ScalarFunction(call) => call,
        _ => return None,
    };
    let is_flat = |field: &Expr| {
        let data_type = field
            .get_type(aggregate.input.schema())
            .unwrap_or(DataType::Null);
        Kind::of(&data_type)
            .is_some_and(|kind| !kind.is_float() && !data_type.is_null() && !data_type.is_nested())
    };
    let function = call.func.inner();
    let has_column = call
        .args
        .iter()
        .any(|field| !matches!(field, Expr::Literal(..)));
    ((function.is::<StructFunc>() || function.is::<NamedStructFunc>())
        && has_column
        && call.args.iter().all(is_flat))
    .then_some(call)
}

fn with_tuples(plan: &LogicalPlan) -> Option<&Aggregate> {
    let LogicalPlan::Aggregate(aggregate) = plan else {
        return None;
    };
    let keys = &aggregate.group_expr;
    let has_sets = keys.iter().any(|key| matches!(key, Expr::GroupingSet(_)));
    (!has_sets && keys.iter().any(|key| tuple(aggregate, key).is_some())).then_some(aggregate)
}

/// The rows of `aggregate`, from one that groups by the fields. A struct that is `only_counted` is not put together.
fn flattened(aggregate: &Aggregate, only_counted: impl Fn(&Column) -> bool) -> Result<LogicalPlan> {
    let (mut keys, mut columns) = (
        Vec::new(),
        aggregate
            .schema
            .columns()
            .into_iter()
            .map(Expr::Column)
            .collect::<Vec<_>>(),
    );
    for ((key, output), column) in aggregate
        .group_expr
        .iter()
        .zip(&mut columns)
        .zip(aggregate.schema.columns())
    {
        let Some(mut call) = tuple(aggregate, key).cloned() else {
            keys.push(key.clone());
            continue;
        };
        for field in call
            .args
            .iter_mut()
            .filter(|field| !matches!(field, Expr::Literal(..)))
        {
            let name = format!("__cuda_field_{}", keys.len());
            keys.push(std::mem::replace(field, Expr::Column(Column::from_name(&name))).alias(name));
        }
        let value = if only_counted(&column) {
            lit(true)
        } else {
            Expr::ScalarFunction(call)
        };
        *output = value.alias_qualified(column.relation, column.name);
    }
    let flat = Aggregate::try_new(
        Arc::clone(&aggregate.input),
        keys,
        aggregate.aggr_expr.clone(),
    )?;
    Projection::try_new(columns, Arc::new(LogicalPlan::Aggregate(flat)))
        .map(LogicalPlan::Projection)
}

/// Whether `outer` has no use for `column` but to count its rows.
fn only_counts(outer: &Aggregate, column: &Column) -> bool {
    let counts = |expr: &Expr| {
        let Expr::AggregateFunction(call) = expr.clone().unalias() else {
            return false;
        };
        let params = &call.params;
        call.func == count_udaf()
            && !params.distinct
            && params.filter.is_none()
            && matches!(params.args[..], [Expr::Column(_)])
    };
    let mut all = outer.group_expr.iter().chain(&outer.aggr_expr);
    all.all(|expr| counts(expr) || !expr.column_refs().contains(column))
}

pub(super) fn has_tuples(node: &LogicalPlan) -> bool {
    with_tuples(node).is_some()
}

pub(super) fn with_flat_keys(node: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    if let Some(aggregate) = with_tuples(&node) {
        return flattened(aggregate, |_| false).map(Transformed::yes);
    }
    let LogicalPlan::Aggregate(mut outer) = node else {
        return Ok(Transformed::no(node));
    };
    if let Some(inner) = with_tuples(&outer.input) {
        outer.input = Arc::new(flattened(inner, |column| only_counts(&outer, column))?);
    }
    Ok(Transformed::yes(LogicalPlan::Aggregate(outer)))
}
