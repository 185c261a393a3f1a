//! Parses text as an inferred type, and fails where the type would change a value.
//!
//! Arrow's readers cut a fraction from an integer and a time from a date, and drop any value of a
//! column of nulls. So such a column is read as text, and parsed here.

use std::str::FromStr;
use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, ArrowPrimitiveType, AsArray, ListArray, PrimitiveArray, StringArray,
    StructArray, new_null_array,
};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{
    DataType, Decimal128Type, DecimalType, Field, Float64Type, Int64Type, TimeUnit,
};
use datafusion::common::{DataFusionError, Result, exec_datafusion_err};

use super::shape::BIG_INTEGER;

/// A float holds every integer of this many digits.
const FLOAT_DIGITS: usize = f64::DIGITS as usize;

/// The error for a file that holds something which the inferred schema has no place for.
pub fn misfit(cause: impl std::fmt::Display) -> DataFusionError {
    exec_datafusion_err!(
        "{cause}. The table's schema was inferred from a sample. State the schema, or create the \
         table again with a larger 'format.schema_infer_max_rec' (schema_infer_max_records in Python)"
    )
}

/// `array` with the type of `field`, from which it differs at most by having text for scalars.
pub fn parse(array: &ArrayRef, field: &Field) -> Result<ArrayRef> {
    parse_nested(array, field.data_type(), field.name())
}

fn parse_nested(array: &ArrayRef, target: &DataType, column: &str) -> Result<ArrayRef> {
    match target {
        _ if array.data_type() == target => Ok(Arc::clone(array)),
        DataType::Struct(fields) => {
            let (_, children, nulls) = array.as_struct().clone().into_parts();
            let children = children.iter().zip(fields).map(|(child, field)| {
                let column = format!("{column}.{}", field.name());
                parse_nested(child, field.data_type(), &column)
            });
            let children = children.collect::<Result<_>>()?;
            Ok(Arc::new(StructArray::try_new(
                fields.clone(),
                children,
                nulls,
            )?))
        }
        DataType::List(item) => {
            let (_, offsets, items, nulls) = array.as_list().clone().into_parts();
            let items = parse_nested(&items, item.data_type(), &format!("{column}[]"))?;
            Ok(Arc::new(ListArray::try_new(
                Arc::clone(item),
                offsets,
                items,
                nulls,
            )?))
        }
        _ => {
            let texts = array.as_string();
            parse_scalars(texts, target)?.map_err(|text| {
                misfit(format!(
                    "Column '{column}' has the value {text}, which {target} cannot hold"
                ))
            })
        }
    }
}

/// The values, or the first text that does not fit.
type Parsed<'a> = std::result::Result<ArrayRef, &'a str>;

fn parse_scalars<'a>(texts: &'a StringArray, target: &DataType) -> Result<Parsed<'a>> {
    Ok(match *target {
        DataType::Int64 => numbers::<Int64Type>(texts, target, integer),
        BIG_INTEGER => numbers::<Decimal128Type>(texts, target, big_integer),
        DataType::Float64 => numbers::<Float64Type>(texts, target, float),
        DataType::Null => match texts.iter().flatten().next() {
            Some(text) => Err(text),
            None => Ok(new_null_array(target, texts.len())),
        },
        _ => {
            // This cast gives a null for text that it cannot parse.
            let times = cast(texts, target)?;
            let is_changed = |&row: &usize| {
                texts.is_valid(row) && (times.is_null(row) || is_cut(texts.value(row), target))
            };
            match (0..texts.len()).find(is_changed) {
                Some(row) => Err(texts.value(row)),
                None => Ok(times),
            }
        }
    })
}

fn numbers<'a, T: ArrowPrimitiveType>(
    texts: &'a StringArray,
    target: &DataType,
    parse: impl Fn(&str) -> Option<T::Native>,
) -> Parsed<'a> {
    let mut values = Vec::with_capacity(texts.len());
    for text in texts {
        values.push(match text {
            Some(text) => parse(text).ok_or(text)?,
            None => T::Native::default(),
        });
    }
    let values = PrimitiveArray::<T>::new(values.into(), texts.nulls().cloned());
    Ok(Arc::new(values.with_data_type(target.clone())))
}

/// It takes `2.0` and `1e3`, but not a code such as `"007"` or `"+44"`, whose first digit would be lost.
fn integer<T: FromStr + From<i64>>(text: &str) -> Option<T> {
    if let [b'0', b'0'..=b'9', ..] | [b'+', ..] = text.as_bytes() {
        return None;
    }
    text.parse().ok().or_else(|| {
        let value: f64 = text.parse().ok()?;
        let is_exact = value.fract() == 0.0 && value.abs() < 10f64.powi(FLOAT_DIGITS as i32);
        is_exact.then(|| T::from(value as i64))
    })
}

pub fn big_integer(text: &str) -> Option<i128> {
    let most_digits = Decimal128Type::MAX_PRECISION;
    integer(text).filter(|&value| Decimal128Type::is_valid_decimal_precision(value, most_digits))
}

pub fn is_integer(number: &str) -> bool {
    number
        .bytes()
        .all(|byte| matches!(byte, b'-' | b'0'..=b'9'))
}

/// A long integer fits if it is the float's exact value, or its shortest form, as JavaScript writes it.
fn float(text: &str) -> Option<f64> {
    let value: f64 = text.parse().ok()?;
    let may_be_rounded = text.len() > FLOAT_DIGITS && is_integer(text);
    (!may_be_rounded || text == format!("{value:.0}") || text == value.to_string()).then_some(value)
}

/// Whether `text` has a finer part than the date or timestamp type `target`.
fn is_cut(text: &str, target: &DataType) -> bool {
    let DataType::Timestamp(unit, _) = target else {
        let mut time = text.bytes().skip("2000-01-01".len());
        return time.any(|byte| matches!(byte, b'1'..=b'9'));
    };
    let kept_digits = match unit {
        TimeUnit::Second => 0,
        TimeUnit::Millisecond => 3,
        TimeUnit::Microsecond => 6,
        TimeUnit::Nanosecond => 9,
    };
    let (_, fraction) = text.split_once('.').unwrap_or_default();
    let digits = fraction.bytes().take_while(u8::is_ascii_digit);
    digits.skip(kept_digits).any(|digit| digit != b'0')
}
