//! `CAST` and `TRY_CAST`.

use datafusion::arrow::array::new_empty_array;
use datafusion::arrow::compute;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::DataFusionError;

use super::arithmetic::Decimal;
use super::exact::{Exact, I64, Int, OnError, Op, between, constant, number, on_failure, range_of};
use super::{null, plain, refuse, retyped, time};
use crate::codegen::Lowered;
use crate::codegen::builder::Builder;
use crate::codegen::value::{Value, kind_of};
use crate::column::Kind;
use crate::ir::{Term, call};

pub(super) fn cast(
    builder: &mut Builder,
    value: Value,
    to: &DataType,
    on_error: OnError,
) -> Lowered<Value> {
    if value.data_type == *to {
        return Ok(value);
    }
    if value.data_type.is_null() {
        return null(to);
    }
    kind_of(to)?;
    // Arrow refuses here what it would refuse for any rows, such as an unknown time zone.
    compute::cast(&new_empty_array(&value.data_type), to).map_err(DataFusionError::from)?;
    if !dictionary_keeps_values(&value.data_type, to) {
        return lacking(&value.data_type, to);
    }
    let from = plain(&value.data_type).clone();
    let result = cast_plain(builder, retyped(value, &from), plain(to), on_error)?;
    Ok(retyped(result, to))
}

pub(super) fn lacking<T>(from: &DataType, to: &DataType) -> Lowered<T> {
    refuse(format!("casts from {from} to {to}"))
}

/// Whether a cast to `to`, if that is a dictionary, is just a cast to the type of its values. Short
/// keys can run out, and Arrow does not convert the units of times on their way in.
fn dictionary_keeps_values(from: &DataType, to: &DataType) -> bool {
    let DataType::Dictionary(keys, values) = to else {
        return true;
    };
    let has_room = keys.primitive_width() >= Some(4)
        || matches!(from, DataType::Dictionary(own, _) if own == keys);
    has_room && (plain(from) == &**values || !values.is_temporal())
}

fn cast_plain(
    builder: &mut Builder,
    value: Value,
    to: &DataType,
    on_error: OnError,
) -> Lowered<Value> {
    let from = &value.data_type.clone();
    let is_number =
        |of: &DataType| of.is_integer() || of.is_floating() || Decimal::of(of).is_some();
    let is_count = |of: &DataType| matches!(of, DataType::Timestamp(..) | DataType::Duration(_));
    if from == to {
        Ok(value)
    } else if value.kind == Kind::Text {
        cast_text(builder, value, to, on_error)
    } else if is_count(from) && is_number(to) {
        cast_plain(builder, retyped(value, &DataType::Int64), to, on_error)
    } else if is_number(from) && is_count(to) {
        let count = cast_plain(builder, value, &DataType::Int64, on_error)?;
        Ok(retyped(count, to))
    } else if from.is_temporal() || to.is_temporal() {
        time::cast(builder, &value, to, on_error)
    } else if !is_number(from) && *from != DataType::Boolean {
        lacking(from, to)
    } else if *to == DataType::Boolean {
        Value::new(to, value.term, value.valid)
    } else if to.is_floating() {
        to_float(builder, &value, to)
    } else if is_number(to) {
        let mut exact = Exact::new(builder);
        let result = match from.is_floating() {
            true => from_float(&mut exact, &value, to)?,
            false => rescale(&mut exact, &value, to)?,
        };
        exact.finish(&result, to, on_error)
    } else {
        lacking(from, to)
    }
}

fn cast_text(
    builder: &mut Builder,
    mut value: Value,
    to: &DataType,
    on_error: OnError,
) -> Lowered<Value> {
    use DataType::{Binary, BinaryView, LargeBinary};
    if !to.is_string() && !matches!(to, Binary | LargeBinary | BinaryView) {
        return lacking(&value.data_type, to);
    }
    if to.is_string() && !value.data_type.is_string() {
        let failed = !call!(IsUtf8, &value);
        value.valid = on_failure(builder, value.valid, &failed, on_error);
    }
    Ok(retyped(value, to))
}

fn to_float(builder: &mut Builder, value: &Value, to: &DataType) -> Lowered<Value> {
    let term = match (value.kind, Decimal::of(&value.data_type)) {
        (Kind::F32, _) => call!(Widened, value),
        (Kind::F64, _) => call!(Narrowed, value),
        (_, None) => value.term.clone(),
        (_, Some(decimal)) => {
            let whole = match value.bounds().is_some_and(|range| range.is_within(I64)) {
                true => value.term.to(Kind::I64).to(Kind::F64),
                false => call!(ToDouble, value),
            };
            whole / float_one(builder, decimal)
        }
    };
    Value::of(to, term, [value])
}

/// The double that Arrow takes for a decimal's 1, which is not always the nearest.
fn float_one(builder: &mut Builder, decimal: Decimal) -> Term {
    call!(
        F64OfBits,
        builder.word(10f64.powi(decimal.scale.cast_signed()).to_bits())
    )
}

/// A float is cut short to make an integer, and rounded to make a decimal.
fn from_float(exact: &mut Exact, value: &Value, to: &DataType) -> Lowered<Int> {
    let x = value.term.to(Kind::F64);
    let (whole, limit) = match Decimal::of(to) {
        Some(decimal) => (
            call!(Round, float_one(exact.builder, decimal) * x),
            decimal.limit(),
        ),
        None => (call!(Trunc, x), range_of(to)?),
    };
    // The bounds of a type are exact as doubles, which those of a precision are not.
    let (fits, result) = if limit.is_within(I64) {
        let fits = whole.is_at_least(i64::MIN as f64) & whole.is_below(-(i64::MIN as f64));
        (
            fits.clone(),
            number(fits.or_zero(&whole).to(Kind::I64), I64),
        )
    } else {
        let fits = call!(Absolute, &whole).is_below(-(i128::MIN as f64));
        (
            fits.clone(),
            number(
                call!(FromDouble, fits.or_zero(&whole)),
                between(i128::MIN, i128::MAX),
            ),
        )
    };
    exact.null_with(value);
    exact.fail_if(!fits);
    Ok(exact.within(&result, limit))
}

/// Casts among booleans, integers and decimals.
fn rescale(exact: &mut Exact, value: &Value, to: &DataType) -> Lowered<Int> {
    let (a, kind) = (exact.operand(value)?, kind_of(to)?);
    Ok(match (Decimal::of(&value.data_type), Decimal::of(to)) {
        (None, None) => a,
        (Some(from), None) => exact.over(&a, from.one()),
        (None, Some(to)) => {
            let a = exact.wrap(&a, kind);
            exact.times_within(&a, to.one(), to.limit())
        }
        (Some(from), Some(to)) => {
            // Arrow checks nothing where the precisions say that the result fits.
            let (digits, room) = (from.precision - from.scale, to.precision - to.scale);
            if from.scale > to.scale {
                let rounded = exact.rounded_over(&a, from.one() / to.one());
                match digits < room {
                    true => exact.wrap(&rounded, kind),
                    false => exact.within(&rounded, to.limit()),
                }
            } else if digits <= room {
                exact.wrapping(Op::Multiply, &a, &constant(to.one() / from.one()), kind)
            } else {
                exact.times_within(&a, to.one() / from.one(), to.limit())
            }
        }
    })
}
