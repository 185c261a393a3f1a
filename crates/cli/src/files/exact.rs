//! Parses the values of JSON as an inferred type, and fails where the type would change one.
//!
//! Arrow's reader cuts a fraction from an integer, and drops any value of a column of nulls. So such
//! a column is read as text, and parsed here.

use std::str::FromStr;
use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, ArrowPrimitiveType, AsArray, ListArray, PrimitiveArray, StringArray,
    StructArray, new_null_array,
};
use datafusion::arrow::datatypes::{
    DataType, Decimal128Type, DecimalType, Field, Float64Type, Int64Type,
};
use datafusion::common::{DataFusionError, Result, exec_datafusion_err};

use super::shape::BIG_INTEGER;

/// A float holds every integer of this many digits.
const FLOAT_DIGITS: usize = f64::DIGITS as usize;

pub const REMEDY: &str = "The table's schema was inferred from a sample. State the schema, or create the \
    table again with a larger 'format.schema_infer_max_rec' (schema_infer_max_records in Python)";

/// The error for a file that holds something which the inferred schema has no place for.
pub fn misfit(cause: impl std::fmt::Display) -> DataFusionError {
    exec_datafusion_err!("{cause}. {REMEDY}")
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
            parse_scalars(texts, target).map_err(|text| {
                misfit(format!(
                    "Column '{column}' has the value {text}, which {target} cannot hold"
                ))
            })
        }
    }
}

/// The values, or the first text that does not fit.
type Parsed<'a> = std::result::Result<ArrayRef, &'a str>;

fn parse_scalars<'a>(texts: &'a StringArray, target: &DataType) -> Parsed<'a> {
    match *target {
        DataType::Int64 => numbers::<Int64Type>(texts, target, integer),
        BIG_INTEGER => numbers::<Decimal128Type>(texts, target, big_integer),
        DataType::Float64 => numbers::<Float64Type>(texts, target, float),
        _ => match texts.iter().flatten().next() {
            Some(text) => Err(text),
            None => Ok(new_null_array(target, texts.len())),
        },
    }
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
