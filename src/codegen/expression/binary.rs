//! Chains of binary operators, and three-valued logic.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{BinaryExpr, Literal, NoOp};

use super::time::{Interval, interval_in_order, is_interval};
use super::{arithmetic, compare, like, literal_of, lower, new_text, refuse, regex, tuple};
use crate::codegen::builder::Builder;
use crate::codegen::program::integer_of;
use crate::codegen::value::Value;
use crate::codegen::{Expr, Lowered};
use crate::column::{Kind, Range};
use crate::ir::Term;

/// Whether it is `||`, or a match of a regular expression.
pub(super) fn is_of_text(link: &BinaryExpr) -> bool {
    use Operator::*;
    matches!(
        link.op(),
        StringConcat | RegexMatch | RegexIMatch | RegexNotMatch | RegexNotIMatch
    )
}

/// Whether it compares two values that are not themselves operators' results.
fn is_comparison(link: &BinaryExpr) -> bool {
    use Operator::*;
    matches!(link.op(), Eq | NotEq | Lt | LtEq | Gt | GtEq) && !link.left().is::<BinaryExpr>()
}

/// `link`, which `expr` is.
pub(super) fn binary(builder: &mut Builder, expr: &Expr, link: &BinaryExpr) -> Lowered<Value> {
    use Operator::*;
    let (left, op, right) = (link.left(), *link.op(), link.right());
    if op == StringConcat {
        return new_text::concatenation(builder, expr);
    } else if is_of_text(link) {
        let text = lower(builder, left)?;
        let flags = matches!(op, RegexIMatch | RegexNotIMatch).then_some("i");
        let matches = regex::is_match(builder, &text, right, flags)?;
        return not_if(matches, matches!(op, RegexNotMatch | RegexNotIMatch));
    } else if is_comparison(link)
        && is_interval(left)
        && is_interval(right)
        && !(left.is::<Literal>() && right.is::<Literal>())
    {
        let [left, right] = [left, right].map(|side| interval_in_order(builder, side));
        return compare::compare(&left?, op, &right?);
    } else if matches!(op, Eq | NotEq)
        && let Some(is_equal) = tuple::is_among(builder, left, std::slice::from_ref(right))?
    {
        return not_if(is_equal, op == NotEq);
    }
    chain(builder, link)
}

/// Compiles `last` and the operators down its left side, without recursion on that side.
fn chain(builder: &mut Builder, last: &BinaryExpr) -> Lowered<Value> {
    let (mut first, mut later) = (last, Vec::new());
    // A comparison ends the chain, as it may be of what the device holds in no single value.
    let is_link = |link: &&BinaryExpr| !is_of_text(link) && !is_comparison(link);
    while let Some(left) = first.left().downcast_ref().filter(is_link) {
        later.push(first);
        first = left;
    }
    let (left, right) = match first.op() {
        Operator::Plus if Interval::of(first.left()).is_some() => (first.right(), first.left()),
        _ => (first.left(), first.right()),
    };
    let mut value = operand(builder, left)?;
    value = apply(builder, value, first, right)?;
    for link in later.into_iter().rev() {
        value = apply(builder, value, link, link.right())?;
    }
    Ok(value)
}

/// Gives a small decimal literal a tighter range than the builder's, which keeps a product such as
/// `price * (1 - discount) * (1 + tax)` in 64 bits.
fn operand(builder: &mut Builder, expr: &Expr) -> Lowered<Value> {
    let mut value = lower(builder, expr)?;
    let is_small = |number| i8::try_from(number).is_ok();
    if value.kind == Kind::I128 && literal_of(expr).and_then(integer_of).is_some_and(is_small) {
        value.range = Kind::I8.range();
    }
    Ok(value)
}

fn apply(builder: &mut Builder, left: Value, link: &BinaryExpr, right: &Expr) -> Lowered<Value> {
    use Operator::*;
    let op = *link.op();
    match op {
        And | Or => logic(builder, &left, op, |builder| lower(builder, right)),
        Eq | NotEq | Lt | LtEq | Gt | GtEq | IsDistinctFrom | IsNotDistinctFrom => {
            let right = lower(builder, right)?;
            compare::compare(&left, op, &right)
        }
        LikeMatch | NotLikeMatch | ILikeMatch | NotILikeMatch => {
            let any_case = matches!(op, ILikeMatch | NotILikeMatch);
            let matches = like::like(builder, &left, right, any_case)?;
            not_if(matches, matches!(op, NotLikeMatch | NotILikeMatch))
        }
        Plus | Minus | Multiply => {
            if let Some(interval) = Interval::of(right).filter(|_| op != Multiply) {
                return interval.add_to(builder, &left, op == Minus);
            }
            if fails_on_overflow(link)? {
                return refuse("arithmetic that fails on overflow");
            }
            let right = operand(builder, right)?;
            arithmetic::arithmetic(builder, &left, op, &right)
        }
        Divide | Modulo | BitwiseAnd | BitwiseOr | BitwiseXor | BitwiseShiftLeft
        | BitwiseShiftRight => {
            // The result's range, and a faster division, need the literal itself.
            let known = literal_of(right).and_then(integer_of);
            let mut right = lower(builder, right)?;
            if let (Some(number), Some(_)) = (known, right.kind.range()) {
                right.range = Some(Range::new(number, number));
            }
            match op {
                Divide | Modulo => arithmetic::arithmetic(builder, &left, op, &right),
                _ => arithmetic::bitwise(&left, op, &right),
            }
        }
        _ => refuse(format!("the operator {op}")),
    }
}

/// The flag has no getter, so this compares copies that have no operands to compare.
fn fails_on_overflow(link: &BinaryExpr) -> Lowered<bool> {
    let nothing = || Arc::new(NoOp::new()) as Expr;
    let bare = Arc::new(link.clone()).with_new_children(vec![nothing(), nothing()])?;
    let wrapping = BinaryExpr::new(nothing(), *link.op(), nothing());
    Ok(bare.downcast_ref::<BinaryExpr>() != Some(&wrapping))
}

pub(super) fn expect_boolean(value: &Value) -> Lowered<()> {
    match &value.data_type {
        DataType::Boolean => Ok(()),
        other => refuse(format!("conditions of type {other}")),
    }
}

/// `AND` or `OR`. The right side fails only on the rows that the left does not decide.
pub(super) fn logic(
    builder: &mut Builder,
    left: &Value,
    op: Operator,
    right: impl FnOnce(&mut Builder) -> Lowered<Value>,
) -> Lowered<Value> {
    // One false side decides an AND, and one true side an OR.
    let signed = |term: &Term| {
        if op == Operator::And {
            !term
        } else {
            term.clone()
        }
    };
    let decides = |side: &Value| side.is_valid() & signed(&side.term);
    expect_boolean(left)?;
    let right = builder.guarded(&!decides(left), right)?;
    expect_boolean(&right)?;
    let valid = Value::all_valid([left, &right]).map(|both| both | decides(left) | decides(&right));
    let term = match (&valid, op) {
        (None, Operator::And) => &left.term & &right,
        _ => signed(&(decides(left) | decides(&right))),
    };
    Value::new(&DataType::Boolean, term, valid)
}

/// `NOT value` if `negated`, and else `value`.
pub(super) fn not_if(value: Value, negated: bool) -> Lowered<Value> {
    expect_boolean(&value)?;
    if !negated {
        return Ok(value);
    }
    Value::new(&DataType::Boolean, !value.term, value.valid)
}
