//! The program that reads one input of a join.
//!
//! It runs the input's steps, and writes the columns that the join needs in their narrowest form,
//! then a word. That is the row's key if the input builds, and what the table has for the key if it
//! probes. Which it does is an argument, so the sides can swap without a compile.

use datafusion::arrow::datatypes::DataType;

use super::builder::Builder;
use super::materialize::narrowest;
use super::program::Binding;
use super::value::{Value, or_true};
use super::{Input, Lowered, Materialize};
use crate::column::Kind;
use crate::ir::{Op, Term, call};

/// The first words of a table's view, which are all that a search needs.
const PROBED_VIEW_WORDS: usize = 5;

/// What stands for a null in a hashed key. Few values have it, so that it seldom makes a key repeat.
const NULL_WORD: u64 = 0x9e37_79b9_7f4a_7c15;

/// Which rows the program keeps. Its bits are for those with no key, those with a key whose word is 0, and the others.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Keep {
    #[default]
    All = 0b111,
    WithKey = 0b110,
    Matched = 0b100,
    Unmatched = 0b011,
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

/// The words that tell `value` from others of its kind.
fn words_of(value: &Value) -> Vec<Term> {
    let term = &value.term;
    match value.kind {
        Kind::Text => vec![call!(Hash, term)],
        // -0.0 matches 0.0.
        Kind::F32 | Kind::F64 => vec![term.is_not(0).or_zero(&term.word(0))],
        kind => (0..kind.words()).map(|index| term.word(index)).collect(),
    }
}

fn key_word(keys: &[Value], nulls_are_equal: bool) -> Term {
    let kinds = Vec::from_iter(keys.iter().map(|key| key.kind));
    let is_exact = fit_in_a_word(&kinds, nulls_are_equal);
    let mut key = Term::zero(Kind::U64);
    for (index, value) in keys.iter().enumerate() {
        for word in words_of(value) {
            key = match is_exact {
                true if index == 0 => word,
                true => (key << 32) | word.to(Kind::U32),
                false => call!(Mix, key) + value.is_valid().choose(word, NULL_WORD),
            };
        }
    }
    key
}

/// The word that a table has for the row's key, whether there is a key, and whether computing that fails. `view`
/// gives each word of the table's view.
pub(super) fn look_up(
    builder: &mut Builder,
    keys: &JoinKeys,
    view: impl Fn(&mut Builder, usize) -> Term,
) -> Lowered<(Term, Option<Term>, Option<Term>)> {
    let (values, fails) = builder.deferring_faults(|builder| {
        keys.columns
            .iter()
            .map(|index| builder.column(*index)?.flat())
            .collect::<Lowered<Vec<_>>>()
    });
    let values = values?;
    let has_key = Value::all_valid(values.iter().filter(|_| !keys.nulls_are_equal));
    let mut operands = vec![or_true(&has_key), key_word(&values, keys.nulls_are_equal)];
    operands.extend((0..PROBED_VIEW_WORDS).map(|word| view(builder, word)));
    Ok((Term::apply(Op::Probe, operands), has_key, fails))
}

/// A row that the table drops raises no error in the steps, as stock's dynamic filter may prune it.
pub(crate) fn join_input(input: &Input, keys: &JoinKeys) -> Lowered<Materialize> {
    let (mut builder, fails) = Builder::before_failing(input)?;
    let view = |builder: &mut Builder, word| builder.binding(Binding::JoinView(word));
    let (word, has_key, key_fails) = look_up(&mut builder, keys, view)?;
    let valid = or_true(&has_key);
    let keep = builder.binding(Binding::Keep) >> (valid + word.is_not(0));
    builder.keep_if(
        &key_fails
            .into_iter()
            .fold((keep & 1).is_not(0), |a, b| a | b),
    );
    if let Some(fails) = fails {
        builder.fail_if(&fails);
    }

    let mut columns = Vec::new();
    for index in 0..input.output_schema().fields().len() {
        let value = builder.column(index)?;
        columns.push(narrowest(&mut builder, value, input.layout.is_resident));
    }
    columns.push(narrowest(
        &mut builder,
        Value::new(&DataType::UInt64, word, has_key)?,
        false,
    ));
    Materialize::new(builder, columns)
}
