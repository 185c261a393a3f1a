//! `LIKE` and `ILIKE`.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;

use super::text::{Place, has_parts};
use super::{literal_of, lower, plain, refuse};
use crate::codegen::builder::Builder;
use crate::codegen::value::Value;
use crate::codegen::{Expr, Lowered};
use crate::ir::call;

/// Each `%` of a pattern with at most this many gets a search of its own, a word at a time.
const MOST_SEARCHES: usize = 4;

pub(super) fn like(
    builder: &mut Builder,
    text: &Value,
    pattern: &Expr,
    any_case: bool,
) -> Lowered<Value> {
    if !plain(&text.data_type).is_string() {
        return refuse(format!("LIKE on {}", text.data_type));
    }
    let literal = literal_of(pattern).and_then(|literal| literal.try_as_str().flatten());
    if any_case && !literal.is_some_and(str::is_ascii) {
        return refuse("ILIKE with a pattern that is not an ASCII literal");
    }
    if let Some(parts) = literal.filter(|_| !any_case).and_then(plain_parts) {
        let mut values = Vec::new();
        for (place, part) in parts {
            values.push((place, builder.literal(&ScalarValue::from(part))?));
        }
        return has_parts(text, &values);
    }
    let pattern = lower(builder, pattern)?;
    if !plain(&pattern.data_type).is_string() {
        return refuse(format!("LIKE patterns of type {}", pattern.data_type));
    }
    let matches = match any_case {
        true => call!(LikeInAnyCase, text, &pattern),
        false => call!(Like, text, &pattern),
    };
    Value::of(&DataType::Boolean, matches, [text, &pattern])
}

/// The text around the `%` signs of a pattern that has a few of them, and nothing else special.
fn plain_parts(pattern: &str) -> Option<Vec<(Place, &str)>> {
    let last = pattern.matches('%').count();
    if pattern.contains(['_', '\\']) || !(1..=MOST_SEARCHES).contains(&last) {
        return None;
    }
    let parts = pattern.split('%').enumerate().map(|(i, part)| match i {
        0 => (Place::Start, part),
        _ if i == last => (Place::End, part),
        _ => (Place::Anywhere, part),
    });
    Some(parts.filter(|part| !part.1.is_empty()).collect())
}
