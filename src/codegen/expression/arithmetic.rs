//! Arithmetic and bitwise operators. Integers wrap, while decimals and times fail on overflow.

use datafusion::arrow::array::new_empty_array;
use datafusion::arrow::compute::kernels::numeric;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::DataFusionError;
use datafusion::logical_expr::Operator;

use super::exact::{Exact, OnError, Op, between, constant, range_of};
use super::{float, refuse};
use crate::codegen::Lowered;
use crate::codegen::builder::Builder;
use crate::codegen::value::Value;
use crate::column::{Kind, Range};
use crate::ir::call;

/// A decimal type of up to 128 bits whose scale is not negative.
#[derive(Clone, Copy)]
pub(super) struct Decimal {
    pub precision: u32,
    pub scale: u32,
}

impl Decimal {
    pub fn of(data_type: &DataType) -> Option<Self> {
        let (precision, scale, most) = match *data_type {
            DataType::Decimal32(precision, scale) => (precision, scale, 9),
            DataType::Decimal64(precision, scale) => (precision, scale, 18),
            DataType::Decimal128(precision, scale) => (precision, scale, 38),
            _ => return None,
        };
        let (precision, scale) = (precision.into(), u32::try_from(scale).ok()?);
        (precision <= most && scale <= precision).then_some(Self { precision, scale })
    }

    /// The integer that stands for 1.
    pub fn one(self) -> i128 {
        10i128.pow(self.scale)
    }

    /// The integers that the precision allows. Nothing keeps a column's values inside it.
    pub fn limit(self) -> Range {
        let greatest = 10i128.pow(self.precision) - 1;
        between(-greatest, greatest)
    }
}

/// `+`, `-`, `*`, `/` or `%`.
pub(super) fn arithmetic(
    builder: &mut Builder,
    left: &Value,
    op: Operator,
    right: &Value,
) -> Lowered<Value> {
    use DataType::{Date32, Date64, Duration, Timestamp};
    let types = (&left.data_type, &right.data_type);
    if op == Operator::Minus && matches!(types, (Date32, Date32) | (Date64, Date64)) {
        return days_between(builder, left, right);
    }
    let data_type = result_type(left, op, right)?;
    if left.kind.is_float() {
        return float::arithmetic(left, op, right);
    }
    let factors = match (types, Decimal::of(types.0), Decimal::of(types.1)) {
        ((Timestamp(..) | Duration(_), Timestamp(..) | Duration(_)), ..) => Some((1, 1)),
        (_, Some(a), Some(b)) => Decimal::of(&data_type).and_then(|to| factors(a, op, b, to)),
        _ => data_type.is_integer().then_some((1, 1)),
    };
    let Some(factors) = factors else {
        return refuse(format!("{} {op} {}", types.0, types.1));
    };

    let (wraps, limit) = (data_type.is_integer(), range_of(&data_type)?);
    let mut exact = Exact::new(builder);
    let (a, b) = (exact.operand(left)?, exact.operand(right)?);
    let a = exact.times_within(&a, factors.0, limit);
    let b = exact.times_within(&b, factors.1, limit);
    if op == Operator::Divide || op == Operator::Modulo && !wraps {
        exact.check_quotient(&a, &b, limit);
    }
    let mut apply = |op| match wraps {
        true => exact.wrapping(op, &a, &b, left.kind),
        false => exact.apply(op, &a, &b),
    };
    let result = match op {
        Operator::Plus => apply(Op::Add),
        Operator::Minus => apply(Op::Subtract),
        Operator::Multiply => apply(Op::Multiply),
        Operator::Divide => exact.quotient(&a, &b, limit),
        _ => exact.remainder(&a, &b, limit),
    };
    exact.finish(&result, &data_type, OnError::Fail)
}

/// Asks Arrow's own kernel, which also refuses the types that it would fail on.
fn result_type(left: &Value, op: Operator, right: &Value) -> Lowered<DataType> {
    let kernel = match op {
        Operator::Plus => numeric::add_wrapping,
        Operator::Minus => numeric::sub_wrapping,
        Operator::Multiply => numeric::mul_wrapping,
        Operator::Divide => numeric::div,
        _ => numeric::rem,
    };
    let (a, b) = (&left.data_type, &right.data_type);
    let result = kernel(&new_empty_array(a), &new_empty_array(b));
    Ok(result.map_err(DataFusionError::from)?.data_type().clone())
}

/// What two decimals are multiplied by before `op`, so that its result has the right scale.
fn factors(a: Decimal, op: Operator, b: Decimal, result: Decimal) -> Option<(i128, i128)> {
    let raise = |from: u32, to: u32| 10i128.checked_pow(to.checked_sub(from)?);
    Some(match op {
        Operator::Multiply => (1, 1),
        Operator::Divide => (raise(a.scale, result.scale + b.scale)?, 1),
        _ => (raise(a.scale, result.scale)?, raise(b.scale, result.scale)?),
    })
}

fn days_between(builder: &mut Builder, left: &Value, right: &Value) -> Lowered<Value> {
    let mut exact = Exact::new(builder);
    let (a, b) = (exact.operand(left)?, exact.operand(right)?);
    let mut days = exact.wrapping(Op::Subtract, &a, &b, Kind::I64);
    if left.data_type == DataType::Date64 {
        days = exact.over(&days, 86_400_000);
    }
    exact.finish(&days, &DataType::Int64, OnError::Fail)
}

/// `-value`. Stock wraps an integer in an array, and fails on one in a scalar.
pub(super) fn negate(builder: &mut Builder, value: &Value, is_array: bool) -> Lowered<Value> {
    let data_type = &value.data_type;
    if data_type.is_floating() {
        return Value::of(data_type, call!(Negated, value), [value]);
    }
    let mut exact = Exact::new(builder);
    let a = exact.operand(value)?;
    let result = if is_array && data_type.is_integer() {
        exact.wrapping(Op::Subtract, &constant(0), &a, value.kind)
    } else if data_type.is_signed_integer()
        || data_type.is_decimal()
        || is_array && matches!(data_type, DataType::Duration(_))
    {
        exact.subtract(&constant(0), &a)
    } else {
        return refuse(format!("the negation of {data_type}"));
    };
    exact.finish(&result, data_type, OnError::Fail)
}

/// `&`, `|`, `^`, `<<` or `>>`. A shift counts modulo the width of its type.
pub(super) fn bitwise(a: &Value, op: Operator, b: &Value) -> Lowered<Value> {
    if !a.data_type.is_integer() || a.data_type != b.data_type {
        return refuse(format!("{} {op} {}", a.data_type, b.data_type));
    }
    let (x, y, mask) = (&a.term, &b.term, 8 * a.kind.bytes() as u32 - 1);
    let term = match op {
        Operator::BitwiseAnd => x & y,
        Operator::BitwiseOr => x | y,
        Operator::BitwiseXor => x ^ y,
        Operator::BitwiseShiftLeft => x << (y & mask),
        _ => x >> (y & mask),
    };
    let most = |value: &Value| Some(value.bounds().filter(|all| all.least >= 0)?.greatest);
    let greatest = match op {
        Operator::BitwiseAnd => most(a).into_iter().chain(most(b)).min(),
        Operator::BitwiseShiftRight => most(a),
        _ => None,
    };
    Ok(Value {
        range: greatest.map(|greatest| between(0, greatest)),
        ..Value::of(&a.data_type, term, [a, b])?
    })
}
