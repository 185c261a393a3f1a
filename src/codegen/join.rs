//! The program that reads one input of a join.
//!
//! It runs the input's steps, and writes the columns that the join needs in their narrowest form,
//! then a word. That is the row's key if the input builds, and what the table has for the key if it
//! probes. Which it does is an argument, so the sides can swap without a compile.

use datafusion::arrow::datatypes::DataType;

use super::builder::Builder;
use super::materialize::narrowest;
use super::program::Binding;
use super::value::Value;
use super::{Input, Lowered, Materialize};
use crate::column::Kind;
use crate::primitives::JoinIndex;

/// Which rows the program keeps.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Keep {
    #[default]
    All,
    WithKey,
    Matched,
    Unmatched,
}

/// The keys of a join, as columns of what an input's steps give.
pub(crate) struct JoinKeys<'a> {
    pub columns: &'a [usize],
    pub nulls_are_equal: bool,
}

/// Whether keys of these kinds fit in one word. Others are hashed, and their matches then compared in full.
pub(crate) fn fit_in_a_word(kinds: &[Kind], nulls_are_equal: bool) -> bool {
    let bytes = if kinds.len() > 1 { 4 } else { 8 };
    !nulls_are_equal && kinds.len() <= 2 && kinds.iter().all(|kind| kind.bytes() <= bytes)
}

/// C++ for the words that tell `value` from others of its kind.
fn words_of(value: &Value) -> Vec<String> {
    let code = &value.code;
    match value.kind {
        Kind::Text => vec![format!("sql::hash({code})")],
        // -0.0 matches 0.0.
        Kind::F32 | Kind::F64 => vec![format!("({code} == 0 ? 0 : join_word({code}))")],
        kind => (0..kind.bytes().div_ceil(8))
            .map(|index| format!("sql::word_of({code}, {index})"))
            .collect(),
    }
}

fn key_word(builder: &mut Builder, keys: &[Value], nulls_are_equal: bool) -> String {
    let kinds = Vec::from_iter(keys.iter().map(|key| key.kind));
    let is_exact = fit_in_a_word(&kinds, nulls_are_equal);
    let mut key = "0ull".to_owned();
    for (index, value) in keys.iter().enumerate() {
        for word in words_of(value) {
            let code = match is_exact {
                true if index == 0 => word,
                true => format!("{key} << 32 | (u32){word}"),
                false => format!("mix({key}) + ({} ? {word} : 1)", value.is_valid()),
            };
            key = builder.variable(Kind::U64, code);
        }
    }
    key
}

/// A row that the table drops raises no error in the steps, as stock's dynamic filter may prune it.
pub(crate) fn join_input(input: &Input, keys: &JoinKeys) -> Lowered<Materialize> {
    let (mut builder, fails) = Builder::before_failing(input)?;
    builder.include("join_table.cuh");
    let (values, key_fails) = builder.deferring_faults(|builder| {
        keys.columns
            .iter()
            .map(|index| builder.column(*index))
            .collect::<Lowered<Vec<_>>>()
    });
    let values = values?;
    let key = key_word(&mut builder, &values, keys.nulls_are_equal);
    let has_key = builder.all(
        values
            .iter()
            .filter(|_| !keys.nulls_are_equal)
            .map(|key| &key.valid),
    );
    let valid = has_key.as_deref().unwrap_or("true");

    let view = Vec::from_iter(
        (0..JoinIndex::VIEW_WORDS).map(|word| builder.binding(Binding::JoinView(word))),
    );
    let table = builder.variable_of("JoinView", format!("{{{}}}", view.join(", ")));
    let word = builder.variable(
        Kind::U64,
        format!("!{valid} ? 0 : {table}.slots ? {table}.find({key}) : {key}"),
    );
    let keep = builder.binding(Binding::Keep);
    let tests = [
        (Keep::All, "true"),
        (Keep::WithKey, valid),
        (Keep::Matched, &format!("{word} != 0")),
        (Keep::Unmatched, &format!("{word} == 0")),
    ];
    let tests = tests.map(|(rule, test)| format!("({keep} == {} && {test})", rule as u8));
    builder.keep_if(&Vec::from_iter(tests.into_iter().chain(key_fails)).join(" | "));
    if let Some(fails) = fails {
        builder.fail_if(&fails);
    }

    let mut columns = Vec::new();
    for index in 0..input.output_schema().fields().len() {
        let value = builder.column(index)?;
        columns.push(narrowest(&mut builder, value, input.supply.is_resident));
    }
    columns.push(narrowest(
        &mut builder,
        Value::new(&DataType::UInt64, word, has_key)?,
        false,
    ));
    Materialize::new(builder, columns)
}
