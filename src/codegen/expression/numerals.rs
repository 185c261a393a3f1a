//! Casts between text and numbers or dates. The device has the common forms, and stock DataFusion the others.

use datafusion::arrow::datatypes::DataType;

use super::arithmetic::Decimal;
use super::exact::{between, constant, range_of};
use super::fallback::with_rare_cases;
use crate::codegen::builder::Builder;
use crate::codegen::derived::built_text;
use crate::codegen::value::{Value, kind_of, plain};
use crate::codegen::{Expr, Lowered};
use crate::column::{Kind, Range};

/// The days of the years 0 to 9999.
const FOUR_DIGIT_YEARS: Range = between(-719_528, 2_932_896);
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

fn is_in(code: &str, range: Range) -> String {
    format!(
        "((i128){code} >= {}) & ((i128){code} <= {})",
        constant(range.least),
        constant(range.greatest)
    )
}

fn read(builder: &mut Builder, expr: &Expr, text: &Value, to: &DataType) -> Lowered<Option<Value>> {
    let decimal = Decimal::of(to).filter(|decimal| decimal.scale <= GREATEST_SCALE);
    if !(to.is_integer() || to.is_floating() || decimal.is_some() || *to == DataType::Date32) {
        return Ok(None);
    }
    builder.include("numerals.cuh");
    let (code, is_common) = if *to == DataType::Date32 {
        let date = builder.variable_of("sql::Day", format!("sql::read_date({})", text.code));
        (format!("{date}.day"), format!("{date}.exists"))
    } else {
        let n = builder.variable_of("sql::Numeral", format!("sql::read_numeral({})", text.code));
        let (code, fits) = if to.is_floating() {
            // Both operands are exact, so the quotient is rounded once.
            let kind = kind_of(to)?;
            let (name, (bits, scale)) = (
                kind.name(),
                if kind == Kind::F32 {
                    (24, 10)
                } else {
                    (53, 22)
                },
            );
            let one = format!("({n}.is_negative ? -1 : 1) * sql::power_of_ten<{name}>({n}.scale)");
            (
                format!("({name}){n}.digits / ({one})"),
                format!("!({n}.digits >> {bits}) & ({n}.scale <= {scale})"),
            )
        } else {
            let scale = decimal.map_or(0, |decimal| decimal.scale);
            let limit = decimal.map_or_else(|| range_of(to), |decimal| Ok(decimal.limit()))?;
            let factor = format!("sql::power_of_ten<u64>({scale} - lesser({n}.scale, {scale}u))");
            let number = builder.variable(Kind::I128, format!("(i128){n}.value() * {factor}"));
            let fits = format!("({n}.scale <= {scale}) & {}", is_in(&number, limit));
            (number, fits)
        };
        (code, format!("{n}.is_plain & {fits}"))
    };
    let is_common = builder.variable(Kind::Bool, is_common);
    let common = builder.value(to, code, text.valid.clone())?;
    with_rare_cases(builder, expr, (common, &is_common)).map(Some)
}

fn write(
    builder: &mut Builder,
    expr: &Expr,
    value: &Value,
    to: &DataType,
) -> Lowered<Option<Value>> {
    let (from, code) = (&value.data_type, &value.code);
    let word = between(-i128::from(u64::MAX), u64::MAX.into());
    let (write, common) = match Decimal::of(from) {
        _ if *from == DataType::Date32 => {
            (format!("sql::write_date(text, {code})"), FOUR_DIGIT_YEARS)
        }
        _ if from.is_integer() => (format!("sql::write_number(text, {code}, 0)"), word),
        Some(decimal) if decimal.scale <= GREATEST_SCALE => {
            let most = decimal.limit().greatest.min(word.greatest);
            (
                format!("sql::write_number(text, {code}, {})", decimal.scale),
                between(-most, most),
            )
        }
        _ => return Ok(None),
    };
    builder.include("numerals.cuh");
    let text = built_text(builder, to, value.valid.clone(), &[write])?;
    if value.bounds().is_some_and(|range| range.is_within(common)) {
        return Ok(Some(text));
    }
    let is_common = builder.variable(Kind::Bool, is_in(code, common));
    with_rare_cases(builder, expr, (text, &is_common)).map(Some)
}
