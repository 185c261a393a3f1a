//! Functions of strings.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;

use super::exact::between;
use super::function::Arguments;
use super::{literal_of, regex};
use crate::codegen::Lowered;
use crate::codegen::value::Value;
use crate::column::Kind;
use crate::ir::{Term, call};

/// Where in a string a part must be.
#[derive(Clone, Copy)]
pub(super) enum Place {
    Start,
    End,
    Anywhere,
}

/// Whether `text` has all of `parts`, each after the one before.
pub(super) fn has_parts(text: &Value, parts: &[(Place, Value)]) -> Lowered<Value> {
    let end = parts
        .iter()
        .fold(Term::from(0), |from, (place, part)| match place {
            Place::Start => call!(MatchStart, text, from, part),
            Place::End => call!(MatchEnd, text, from, part),
            Place::Anywhere => call!(MatchAnywhere, text, from, part),
        });
    Value::of(
        &DataType::Boolean,
        end.is_at_least(0),
        parts.iter().map(|part| &part.1).chain([text]),
    )
}

/// `starts_with`, `ends_with` or `contains`.
pub(super) fn has(arguments: &mut Arguments, place: Place) -> Lowered<Value> {
    let [text, part] = arguments.values()?;
    check(arguments, &text, &[])?;
    check(arguments, &part, &[])?;
    has_parts(&text, &[(place, part)])
}

pub(super) fn length(
    arguments: &mut Arguments,
    in_characters: bool,
    to: &DataType,
) -> Lowered<Value> {
    let [text] = arguments.values()?;
    check(arguments, &text, &[])?;
    let count = match in_characters {
        true => call!(CharacterCount, &text),
        false => text.term.word(0).to(Kind::U32),
    };
    let length = Value::new(to, count, text.valid)?;
    let most = length.bounds().map(|all| all.greatest.min(u32::MAX.into()));
    Ok(Value {
        range: most.map(|most| between(0, most)),
        ..length
    })
}

pub(super) fn substr(arguments: &mut Arguments, to: &DataType) -> Lowered<Value> {
    let operands = arguments.all()?;
    check(arguments, &operands[0], &operands[1..])?;
    let (term, failed) = match &operands[..] {
        [text, first] => (call!(Suffix, text, first), first.term.is(i64::MIN)),
        [text, first, count] => (
            call!(Substring, text, first, count),
            first.term.is(i64::MIN) | count.term.is_below(0),
        ),
        _ => return arguments.refuse_form("that number of arguments"),
    };
    let result = Value::of(to, term, &operands)?;
    arguments.builder.fail_if(&(result.is_valid() & failed));
    Ok(result)
}

/// `left` or `right`.
pub(super) fn end(arguments: &mut Arguments, is_right: bool, to: &DataType) -> Lowered<Value> {
    let operands @ [text, count] = &arguments.values()?;
    check(arguments, text, &operands[1..])?;
    let term = match is_right {
        true => call!(Rightmost, text, count),
        false => call!(Leftmost, text, count),
    };
    Value::of(to, term, operands)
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
    Value::of(
        to,
        call!(Trimmed, &operands[0], &operands[1], left, right),
        &operands,
    )
}

pub(super) fn strpos(arguments: &mut Arguments, to: &DataType) -> Lowered<Value> {
    let (text, part) = (&arguments.string(0)?, &arguments.string(1)?);
    Value::of(to, call!(Position, text, part), [text, part])
}

pub(super) fn split_part(arguments: &mut Arguments, to: &DataType) -> Lowered<Value> {
    let operands = [
        arguments.string(0)?,
        arguments.string(1)?,
        arguments.value(2)?,
    ];
    check(arguments, &operands[0], &operands[2..])?;
    let [text, delimiter, number] = &operands;
    let field = Value::of(to, call!(Field, text, delimiter, number), &operands)?;
    arguments
        .builder
        .fail_if(&(field.is_valid() & number.term.is(0)));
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

fn check(arguments: &Arguments, text: &Value, numbers: &[Value]) -> Lowered<()> {
    if !text.data_type.is_string() {
        return arguments.refuse(text);
    }
    let other = numbers.iter().find(|n| n.data_type != DataType::Int64);
    other.map_or(Ok(()), |other| arguments.refuse(other))
}
