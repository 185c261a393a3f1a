//! Functions of strings.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;

use super::exact::{OnError, between, on_failure};
use super::function::Arguments;
use super::{literal_of, regex};
use crate::codegen::Lowered;
use crate::codegen::builder::Builder;
use crate::codegen::value::Value;
use crate::column::Kind;

/// Where in a string a part must be.
#[derive(Clone, Copy)]
pub(super) enum Place {
    Start,
    End,
    Anywhere,
}

/// Whether `text` has all of `parts`, each after the one before.
pub(super) fn has_parts(
    builder: &mut Builder,
    text: &Value,
    parts: &[(Place, Value)],
) -> Lowered<Value> {
    builder.include("strings.cuh");
    let mut from = "0".to_owned();
    for (place, part) in parts {
        let function = match place {
            Place::Start => "match_start",
            Place::End => "match_end",
            Place::Anywhere => "match_anywhere",
        };
        let code = format!("sql::{function}({}, {from}, {})", text.code, part.code);
        from = builder.variable(Kind::I64, code);
    }
    let valid = builder.all(parts.iter().map(|part| &part.1.valid).chain([&text.valid]));
    builder.value(&DataType::Boolean, format!("{from} >= 0"), valid)
}

/// `starts_with`, `ends_with` or `contains`.
pub(super) fn has(arguments: &mut Arguments, place: Place) -> Lowered<Value> {
    let [text, part] = arguments.values()?;
    check(arguments, &text, &[])?;
    check(arguments, &part, &[])?;
    has_parts(arguments.builder, &text, &[(place, part)])
}

pub(super) fn length(
    arguments: &mut Arguments,
    in_characters: bool,
    to: &DataType,
) -> Lowered<Value> {
    let [text] = arguments.values()?;
    check(arguments, &text, &[])?;
    let code = if in_characters {
        arguments.builder.include("strings.cuh");
        format!("sql::character_count({})", text.code)
    } else {
        format!("{}.length()", text.code)
    };
    let length = arguments.builder.value(to, code, text.valid)?;
    let most = length.bounds().map(|all| all.greatest.min(u32::MAX.into()));
    Ok(Value {
        range: most.map(|most| between(0, most)),
        ..length
    })
}

pub(super) fn substr(arguments: &mut Arguments, to: &DataType) -> Lowered<Value> {
    let (text, first) = (arguments.value(0)?, arguments.value(1)?);
    let mut failed = format!("({} == (i64)(1ull << 63))", first.code);
    let mut numbers = vec![first];
    if arguments.exprs.len() > 2 {
        let count = arguments.value(2)?;
        failed = format!("{failed} | ({} < 0)", count.code);
        numbers.push(count);
    }
    let result = slice(arguments, "substring", &text, &numbers, to)?;
    let failed = arguments.builder.variable(Kind::Bool, failed);
    on_failure(
        arguments.builder,
        result.valid.clone(),
        &failed,
        OnError::Fail,
    );
    Ok(result)
}

/// `left` or `right`.
pub(super) fn end(arguments: &mut Arguments, is_right: bool, to: &DataType) -> Lowered<Value> {
    let [text, count] = arguments.values()?;
    let function = if is_right { "rightmost" } else { "leftmost" };
    slice(arguments, function, &text, &[count], to)
}

/// `ltrim`, `rtrim` or `btrim`.
pub(super) fn trim(
    arguments: &mut Arguments,
    [left, right]: [bool; 2],
    to: &DataType,
) -> Lowered<Value> {
    let mut operands = arguments.strings()?;
    if operands.len() == 1 {
        operands.push(arguments.builder.literal(&ScalarValue::from(" "))?);
    }
    apply(
        arguments.builder,
        &format!("trimmed<{left}, {right}>"),
        &operands,
        to,
    )
}

pub(super) fn strpos(arguments: &mut Arguments, to: &DataType) -> Lowered<Value> {
    let operands = arguments.strings()?;
    apply(arguments.builder, "position", &operands, to)
}

pub(super) fn split_part(arguments: &mut Arguments, to: &DataType) -> Lowered<Value> {
    let operands = [
        arguments.string(0)?,
        arguments.string(1)?,
        arguments.value(2)?,
    ];
    check(arguments, &operands[0], &operands[2..])?;
    let field = apply(arguments.builder, "field", &operands, to)?;
    arguments.builder.fail_if(&format!(
        "{} & ({} == 0)",
        field.is_valid(),
        operands[2].code
    ));
    Ok(field)
}

pub(super) fn regexp_like(arguments: &mut Arguments, _: &DataType) -> Lowered<Value> {
    let flags = arguments
        .exprs
        .get(2)
        .map(|flags| literal_of(flags)?.try_as_str()?);
    if flags.is_some_and(|flags| flags.is_none_or(|flags| flags.contains('g'))) {
        return arguments.refuse_form("these flags");
    }
    let text = arguments.string(0)?;
    regex::is_match(
        arguments.builder,
        &text,
        &arguments.exprs[1],
        flags.flatten(),
    )
}

/// `operands` as a call's arguments, and the condition that none is null.
pub(super) fn listed<'a>(
    builder: &mut Builder,
    operands: impl IntoIterator<Item = &'a Value>,
) -> (String, Option<String>) {
    let (codes, valid): (Vec<_>, Vec<_>) = operands
        .into_iter()
        .map(|operand| (operand.code.as_str(), &operand.valid))
        .unzip();
    (codes.join(", "), builder.all(valid))
}

/// Applies a function of `kernels/sql/text_functions.cuh`.
fn apply(
    builder: &mut Builder,
    function: &str,
    operands: &[Value],
    to: &DataType,
) -> Lowered<Value> {
    builder.include("text_functions.cuh");
    let (operands, valid) = listed(builder, operands);
    builder.value(to, format!("sql::{function}({operands})"), valid)
}

fn slice(
    arguments: &mut Arguments,
    function: &str,
    text: &Value,
    numbers: &[Value],
    to: &DataType,
) -> Lowered<Value> {
    check(arguments, text, numbers)?;
    let builder = &mut *arguments.builder;
    builder.include("strings.cuh");
    let (operands, valid) = listed(builder, std::iter::once(text).chain(numbers));
    builder.value(to, format!("sql::{function}({operands})"), valid)
}

fn check(arguments: &Arguments, text: &Value, numbers: &[Value]) -> Lowered<()> {
    if !text.data_type.is_string() {
        return arguments.refuse(text);
    }
    let other = numbers.iter().find(|n| n.data_type != DataType::Int64);
    other.map_or(Ok(()), |other| arguments.refuse(other))
}
