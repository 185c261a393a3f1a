//! `abs`, `round`, `trunc`, `floor` and `ceil`.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::Operator;

use super::arithmetic::Decimal;
use super::exact::{Exact, OnError, Op, between, constant, number, range_of};
use super::function::Arguments;
use super::{float, literal_of};
use crate::codegen::Lowered;
use crate::codegen::value::Value;
use crate::column::Kind;
use crate::ir::{self, call};

pub(super) fn abs(arguments: &mut Arguments) -> Lowered<Value> {
    let [value] = arguments.values()?;
    let data_type = &value.data_type;
    if data_type.is_floating() {
        return Value::of(data_type, call!(Absolute, &value), [&value]);
    }
    if !data_type.is_numeric() {
        return arguments.refuse(&value);
    }
    let all = range_of(data_type)?;
    let mut exact = Exact::new(arguments.builder);
    let mut a = exact.operand(&value)?;
    // The least integer fails, and the least decimal wraps.
    if data_type.is_signed_integer() {
        a = exact.within(&a, between(-all.greatest, all.greatest));
    }
    if a.range.least < 0 {
        let negated = exact.wrapping(Op::Subtract, &constant(0), &a, value.kind);
        let range = match a.range.least > all.least {
            true => between(0, a.range.greatest.max(-a.range.least)),
            false => all,
        };
        a = number(a.is_below(0).choose(&negated, &a), range);
    }
    exact.finish(&a, data_type, OnError::Fail)
}

pub(super) fn floor_or_ceil(arguments: &mut Arguments, is_ceil: bool) -> Lowered<Value> {
    let [value] = arguments.values()?;
    if value.kind.is_float() {
        return float::whole(if is_ceil { ir::Op::Ceil } else { ir::Op::Floor }, &value);
    }
    let Some(decimal) = Decimal::of(&value.data_type) else {
        return arguments.refuse(&value);
    };
    if decimal.scale == 0 {
        return Ok(value);
    }
    let mut exact = Exact::new(arguments.builder);
    let mut a = exact.operand(&value)?;
    if is_ceil {
        a = exact.add(&a, &constant(decimal.one() - 1));
    }
    let whole = exact.floor_over(&a, decimal.one());
    let result = exact.times_within(&whole, decimal.one(), decimal.limit());
    exact.finish(&result, &value.data_type, OnError::Fail)
}

pub(super) fn round(arguments: &mut Arguments, to: &DataType) -> Lowered<Value> {
    let places = match arguments.exprs.get(1).map(literal_of) {
        None => 0,
        Some(Some(ScalarValue::Int32(Some(places)))) => *places,
        Some(_) => return arguments.refuse_form("places that are not a literal"),
    };
    let value = arguments.value(0)?;
    if value.kind.is_float() {
        let factor = match (value.kind, 10f64.powi(places)) {
            (Kind::F32, factor) => ScalarValue::from(factor as f32),
            (_, factor) => ScalarValue::from(factor),
        };
        let builder = &mut *arguments.builder;
        let factor = builder.literal(&factor)?;
        let scaled = float::arithmetic(&value, Operator::Multiply, &factor)?;
        let whole = float::whole(ir::Op::Round, &scaled)?;
        return float::arithmetic(&whole, Operator::Divide, &factor);
    }
    let all = range_of(to)?;
    // The digits that are rounded off, the most that there are, and the result's limit.
    let (dropped, most, limit) = match (Decimal::of(&value.data_type), Decimal::of(to)) {
        (Some(from), Some(result)) if result.scale == from.scale.min(places.max(0) as u32) => {
            let is_checked =
                places < 0 && from.scale == 0 && result.precision == all.greatest.ilog10();
            let limit = if is_checked { result.limit() } else { all };
            (
                i64::from(from.scale) - i64::from(places),
                from.precision,
                limit,
            )
        }
        _ if to.is_integer() && value.data_type == *to => {
            (-i64::from(places), all.greatest.ilog10(), all)
        }
        _ => return arguments.refuse(&value),
    };
    let mut exact = Exact::new(arguments.builder);
    let a = exact.operand(&value)?;
    let result = if dropped > most.into() {
        constant(0)
    } else {
        let rounded = exact.rounded_over(&a, 10i128.pow(dropped.max(0) as u32));
        exact.times_within(&rounded, 10i128.pow(places.min(0).unsigned_abs()), limit)
    };
    exact.finish(&result, to, OnError::Fail)
}

pub(super) fn trunc(arguments: &mut Arguments) -> Lowered<Value> {
    let places = match arguments.exprs.get(1).map(literal_of) {
        None => None,
        Some(Some(ScalarValue::Int64(Some(places @ -999..=999)))) => Some(*places as i32),
        Some(_) => return arguments.refuse_form("places that are not a small literal"),
    };
    let (value, builder) = (arguments.value(0)?, &mut *arguments.builder);
    if let Some(decimal) = Decimal::of(&value.data_type) {
        let dropped = (decimal.scale.cast_signed() - places.unwrap_or(0)).max(0) as u32;
        let mut exact = Exact::new(builder);
        let mut a = exact.operand(&value)?;
        if dropped < range_of(&value.data_type)?.greatest.ilog10() {
            a = exact.over(&a, 10i128.pow(dropped));
            a = exact.times(&a, 10i128.pow(dropped));
        } else {
            a = constant(0);
        }
        return exact.finish(&a, &value.data_type, OnError::Fail);
    }
    let factor = match (value.kind, places) {
        (Kind::F32 | Kind::F64, None) => {
            let whole = float::whole(ir::Op::Trunc, &value)?.term;
            return Value::new(
                &value.data_type,
                value.term.is_not(0).or_zero(&whole),
                value.valid,
            );
        }
        (Kind::F32, Some(places)) => ScalarValue::from(10f32.powi(places)),
        (Kind::F64, Some(places)) => ScalarValue::from(10f64.powi(places)),
        _ => return arguments.refuse(&value),
    };
    let factor = builder.literal(&factor)?;
    let scaled = float::arithmetic(&value, Operator::Multiply, &factor)?;
    let whole = float::whole(ir::Op::Trunc, &scaled)?;
    float::arithmetic(&whole, Operator::Divide, &factor)
}
