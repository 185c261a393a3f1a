//! Casts between text and numbers, dates or timestamps. The device has the common forms, and stock DataFusion the others.

use datafusion::arrow::datatypes::{DataType, TimeUnit};

use super::arithmetic::Decimal;
use super::exact::{between, constant, range_of};
use super::fallback::with_rare_cases;
use super::time::per_second;
use crate::codegen::builder::Builder;
use crate::codegen::derived::built_text;
use crate::codegen::value::{Value, kind_of, plain};
use crate::codegen::{Expr, Lowered};
use crate::column::{Kind, Range};
use crate::ir::{Op, Term, call};

/// The days of the years 0 to 9999.
const FOUR_DIGIT_YEARS: Range = between(-719_528, 2_932_896);
/// The seconds whose nanoseconds fit in a word.
const SECONDS_IN_NANOSECONDS: Range = between(-9_000_000_000, 9_000_000_000);
/// With so many more digits, a numeral still fits in 128 bits.
const GREATEST_SCALE: u32 = 19;

/// The value of `expr`, which casts `value`, if that is such a cast.
pub(super) fn cast(
    builder: &mut Builder,
    expr: &Expr,
    value: &Value,
    to: &DataType,
) -> Lowered<Option<Value>> {
    match (plain(&value.data_type).is_string(), to.is_string()) {
        (true, false) => read(builder, expr, value, to),
        (false, true) => write(builder, expr, value, to),
        _ => Ok(None),
    }
}

fn is_in(number: &Term, range: Range) -> Term {
    let number = number.to(Kind::I128);
    number.is_at_least(&constant(range.least)) & number.is_at_most(&constant(range.greatest))
}

fn power_of_ten(kind: Kind, exponent: Term) -> Term {
    Term::apply_for(Op::PowerOfTen, kind, vec![exponent])
}

/// The value of `expr`, which reads `text` as a timestamp with no zone.
pub(super) fn read_timestamp(
    builder: &mut Builder,
    expr: &Expr,
    text: &Value,
    unit: TimeUnit,
) -> Lowered<Value> {
    let (read, per_second) = (call!(ReadTimestamp, text), per_second(unit) as i64);
    let (seconds, nanoseconds) = (
        read.word(0).to(Kind::I64),
        read.word(1).to(Kind::U32).to(Kind::I64),
    );
    // Stock's casts and functions round an earlier fraction in different ways.
    let is_common = (read.word(1) >> 32).is_not(0)
        & is_in(&seconds, SECONDS_IN_NANOSECONDS)
        & (seconds.is_at_least(0) | nanoseconds.is(0));
    let time = seconds * per_second + nanoseconds / (1_000_000_000 / per_second);
    with_rare_cases(
        builder,
        expr,
        (
            Value::of(&DataType::Timestamp(unit, None), time, [text])?,
            is_common,
        ),
    )
}

fn read(builder: &mut Builder, expr: &Expr, text: &Value, to: &DataType) -> Lowered<Option<Value>> {
    if let DataType::Timestamp(unit, None) = to {
        return read_timestamp(builder, expr, text, *unit).map(Some);
    }
    let decimal = Decimal::of(to).filter(|decimal| decimal.scale <= GREATEST_SCALE);
    if !(to.is_integer() || to.is_floating() || decimal.is_some() || *to == DataType::Date32) {
        return Ok(None);
    }
    let (term, is_common) = if *to == DataType::Date32 {
        let date = call!(ReadDate, text);
        (date.to(Kind::I32), (date >> 32).is_not(0))
    } else {
        let numeral = call!(ReadNumeral, text);
        let (digits, own_scale) = (numeral.word(0), numeral.word(1).to(Kind::U32));
        let [is_negative, is_plain] =
            [32, 33].map(|bit| (numeral.word(1) & (1_u64 << bit)).is_not(0));
        let sign = is_negative.choose(-1, 1);
        let (term, fits) = if to.is_floating() {
            // Both operands are exact, so the quotient is rounded once.
            let kind = kind_of(to)?;
            let (bits, scale) = if kind == Kind::F32 {
                (24, 10)
            } else {
                (53, 22)
            };
            let fits = (&digits >> bits).is(0) & own_scale.is_at_most(scale);
            (
                digits.to(kind) / (sign * power_of_ten(kind, own_scale)),
                fits,
            )
        } else {
            let scale = decimal.map_or(0, |decimal| decimal.scale);
            let limit = decimal.map_or_else(|| range_of(to), |decimal| Ok(decimal.limit()))?;
            let factor = power_of_ten(Kind::U64, Term::from(scale) - own_scale.lesser(scale));
            let number = (digits.to(Kind::I64) * sign).to(Kind::I128) * factor;
            let fits = own_scale.is_at_most(scale) & is_in(&number, limit);
            (number, fits)
        };
        (term, is_plain & fits)
    };
    with_rare_cases(builder, expr, (Value::of(to, term, [text])?, is_common)).map(Some)
}

fn write(
    builder: &mut Builder,
    expr: &Expr,
    value: &Value,
    to: &DataType,
) -> Lowered<Option<Value>> {
    if value.kind.is_float() && value.data_type.is_floating() {
        let bits = if value.kind == Kind::F32 {
            f32::MANTISSA_DIGITS
        } else {
            f64::MANTISSA_DIGITS
        };
        let size = call!(Absolute, value).to(Kind::F64);
        let is_common = size.is(0)
            | (size.is_at_least(2_f64.powi(-13)) & size.is_below(2_f64.powi(bits as i32)));
        let write = |out| call!(WriteFloat, out, value, bits);
        let text = built_text(builder, to, value.valid.clone(), write)?;
        return with_rare_cases(builder, expr, (text, is_common)).map(Some);
    }
    let (from, word) = (
        &value.data_type,
        between(-i128::from(u64::MAX), u64::MAX.into()),
    );
    let (scale, common) = match Decimal::of(from) {
        _ if *from == DataType::Date32 => (None, FOUR_DIGIT_YEARS),
        _ if from.is_integer() => (Some(0), word),
        Some(decimal) if decimal.scale <= GREATEST_SCALE => {
            let most = decimal.limit().greatest.min(word.greatest);
            (Some(decimal.scale), between(-most, most))
        }
        _ => return Ok(None),
    };
    let text = built_text(builder, to, value.valid.clone(), |out| match scale {
        Some(scale) => call!(WriteNumber, out, value, scale),
        None => call!(WriteDate, out, value),
    })?;
    if value.bounds().is_some_and(|range| range.is_within(common)) {
        return Ok(Some(text));
    }
    with_rare_cases(builder, expr, (text, is_in(&value.term, common))).map(Some)
}
