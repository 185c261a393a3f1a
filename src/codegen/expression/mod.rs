//! DataFusion's physical expressions as terms, with the same values, types, nulls and errors.
//!
//! What cannot be matched exactly is [left to stock DataFusion](fallback), or else refused. Terms have no branches around subexpressions: they
//! are computed on null and excluded rows too, so they are harmless on any operands.

mod arithmetic;
mod binary;
mod captures;
mod case;
mod cast;
mod compare;
mod digest;
mod exact;
mod fallback;
mod filter;
mod float;
mod function;
mod in_list;
mod like;
mod math;
mod nested;
mod new_text;
mod numerals;
mod real;
mod regex;
#[cfg(test)]
mod tests;
mod text;
mod time;
mod tuple;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::physical_expr::ScalarFunctionExpr;
use datafusion::physical_expr::expressions::{
    BinaryExpr, CaseExpr, CastExpr, Column, InListExpr, IsNotNullExpr, IsNullExpr, LikeExpr,
    Literal, NegativeExpr, NotExpr, TryCastExpr,
};
use datafusion::physical_expr::scalar_subquery::ScalarSubqueryExpr;

pub(super) use self::case::choose;
use self::exact::OnError;
pub(super) use self::filter::verdict;
pub(super) use self::nested::{List, field};
pub(super) use self::time::Interval;
pub(super) use self::tuple::fields_of;
use super::builder::Builder;
use super::value::{Value, kind_of, plain};
use super::{Expr, Lowered, refuse};
use crate::ir::Term;
use crate::printed::type_name_of;

/// Bounds the stack that compiling takes. A chain such as `a OR b OR c` is one level.
const MAX_DEPTH: usize = 100;
/// Bounds the time that compiling takes. The literals of an `IN` list do not count.
const MAX_TERMS: usize = 4000;

/// The value of `expr`, or what the device lacks.
pub(super) fn compile(builder: &mut Builder, expr: &Expr) -> Lowered<Value> {
    check_size(expr)?;
    lower_any(builder, expr)
}

fn check_size(expr: &Expr) -> Lowered<()> {
    let mut unvisited = vec![(expr, 1)];
    for _ in 0..=MAX_TERMS {
        let Some((expr, depth)) = unvisited.pop() else {
            return Ok(());
        };
        if depth > MAX_DEPTH {
            return refuse(format!("expressions nested over {MAX_DEPTH} deep"));
        }
        let is_list = expr.is::<InListExpr>();
        for (index, child) in expr.children().into_iter().enumerate() {
            let is_chained = index == 0 && expr.is::<BinaryExpr>() && child.is::<BinaryExpr>();
            if !(is_list && child.is::<Literal>()) {
                unvisited.push((child, depth + usize::from(!is_chained)));
            }
        }
    }
    refuse(format!("expressions of over {MAX_TERMS} terms"))
}

/// The value of an operand. Only those that ask for one get a nested value, as the others would take it for text.
fn lower(builder: &mut Builder, expr: &Expr) -> Lowered<Value> {
    lower_any(builder, expr)?.flat()
}

fn lower_any(builder: &mut Builder, expr: &Expr) -> Lowered<Value> {
    if let Some(column) = expr.downcast_ref::<Column>() {
        return builder.column(column.index());
    } else if let Some(literal) = literal_of(expr) {
        return builder.literal(literal);
    }
    let looked_up = is_costly(builder, expr).then(|| fallback::from_dictionaries(builder, expr));
    if let Some(value) = looked_up.flatten() {
        return Ok(value);
    }
    let computed = builder.attempt(|builder| compute(builder, expr));
    computed.or_else(|reason| fallback::from_stock(builder, expr).ok_or(reason))
}

/// Whether `expr` works through text, so that a table of its results beats computing it for each row.
fn is_costly(builder: &Builder, expr: &Expr) -> bool {
    if let Some(call) = expr.downcast_ref::<ScalarFunctionExpr>() {
        return function::of_text(call).is_some();
    } else if let Some(link) = expr.downcast_ref::<BinaryExpr>() {
        return binary::is_of_text(link);
    }
    let is_text = |expr: &Expr| {
        expr.data_type(builder.schema())
            .is_ok_and(|of| plain(&of).is_string())
    };
    (expr.is::<CastExpr>() || expr.is::<TryCastExpr>())
        && !is_text(expr)
        && is_text(expr.children()[0])
}

/// The row program's own terms for `expr`.
fn compute(builder: &mut Builder, expr: &Expr) -> Lowered<Value> {
    let cast = |builder: &mut Builder, operand, to, on_error| {
        let value = lower_any(builder, operand)?;
        if value.data_type.is_nested() || DataType::is_nested(to) {
            return nested::cast(value, to);
        }
        let numeral = numerals::cast(builder, expr, &value, to)?;
        numeral.map_or_else(|| cast::cast(builder, value, to, on_error), Ok)
    };
    if let Some(link) = expr.downcast_ref::<BinaryExpr>() {
        binary::binary(builder, expr, link)
    } else if let Some(call) = expr.downcast_ref::<CastExpr>() {
        let on_error = match call.cast_options().safe {
            true => OnError::Null,
            false => OnError::Fail,
        };
        cast(builder, call.expr(), call.cast_type(), on_error)
    } else if let Some(call) = expr.downcast_ref::<TryCastExpr>() {
        cast(builder, call.expr(), call.cast_type(), OnError::Null)
    } else if let Some(case) = expr.downcast_ref::<CaseExpr>() {
        case::case(builder, case)
    } else if let Some(list) = expr.downcast_ref::<InListExpr>() {
        in_list::in_list(builder, list)
    } else if let Some(like) = expr.downcast_ref::<LikeExpr>() {
        let text = lower(builder, like.expr())?;
        let matches = like::like(builder, &text, like.pattern(), like.case_insensitive())?;
        binary::not_if(matches, like.negated())
    } else if let Some(call) = expr.downcast_ref::<ScalarFunctionExpr>() {
        function::call(builder, expr, call)
    } else if let Some(not) = expr.downcast_ref::<NotExpr>() {
        let value = lower(builder, not.arg())?;
        binary::not_if(value, true)
    } else if let Some(negative) = expr.downcast_ref::<NegativeExpr>() {
        let value = lower(builder, negative.arg())?;
        arithmetic::negate(builder, &value, reads_columns(negative.arg()))
    } else if let Some(test) = expr.downcast_ref::<IsNullExpr>() {
        let value = lower_any(builder, test.arg())?;
        Value::new(&DataType::Boolean, !value.is_valid(), None)
    } else if let Some(test) = expr.downcast_ref::<IsNotNullExpr>() {
        let value = lower_any(builder, test.arg())?;
        Value::new(&DataType::Boolean, value.is_valid(), None)
    } else if expr.is::<ScalarSubqueryExpr>() {
        builder.evaluated_on_host(expr, &expr.data_type(builder.schema())?)
    } else {
        refuse(format!("expressions of the kind {}", type_name_of(expr)))
    }
}

fn literal_of(expr: &Expr) -> Option<&ScalarValue> {
    expr.downcast_ref::<Literal>().map(Literal::value)
}

/// Whether stock evaluates `expr` to an array. It treats a few edge values differently in a scalar.
fn reads_columns(expr: &Expr) -> bool {
    let mut unvisited = vec![expr];
    while let Some(expr) = unvisited.pop() {
        if expr.is::<Column>() {
            return true;
        }
        unvisited.extend(expr.children());
    }
    false
}

/// The same value as one of another type of the same kind.
fn retyped(value: Value, data_type: &DataType) -> Value {
    Value {
        data_type: data_type.clone(),
        ..value
    }
}

fn null(data_type: &DataType) -> Lowered<Value> {
    Value::new(
        data_type,
        Term::zero(kind_of(data_type)?),
        Some(false.into()),
    )
}
