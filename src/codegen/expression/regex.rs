//! Matches of a literal regular expression, by an automaton that the host builds.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use datafusion::arrow::datatypes::DataType;
use parking_lot::Mutex;
use regex_automata::Anchored;
use regex_automata::dfa::{Automaton, StartKind, dense};
use regex_automata::util::start;

use super::{literal_of, refuse};
use crate::codegen::builder::Builder;
use crate::codegen::value::{Value, plain};
use crate::codegen::{Expr, Lowered};
use crate::ir::call;

/// These bound a table, which takes 514 bytes a state, and the time to build it.
const MOST_STATES: usize = 4096;
const MOST_BUILDING_BYTES: usize = 1 << 20;
const MOST_KNOWN: usize = 32;
/// The states that are never left, and the first of the others.
const REJECTED: u16 = 0;
const ACCEPTED: u16 = 1;
const START: u16 = 2;

/// The table of `sql::is_accepted`.
type Table = Arc<[u16]>;

/// Whether `text` has a match of `pattern`, under `flags` such as `i`.
pub(super) fn is_match(
    builder: &mut Builder,
    text: &Value,
    pattern: &Expr,
    flags: Option<&str>,
) -> Lowered<Value> {
    static KNOWN: LazyLock<Mutex<HashMap<String, Option<Table>>>> = LazyLock::new(Mutex::default);
    let pattern = literal_of(pattern).and_then(|literal| literal.try_as_str().flatten());
    let Some(pattern) = pattern.filter(|_| plain(&text.data_type).is_string()) else {
        return refuse("regular expressions that are not literals");
    };
    let pattern = flags.map_or_else(|| pattern.into(), |flags| format!("(?{flags}){pattern}"));
    let known = KNOWN.lock().get(&pattern).cloned();
    let table = known.unwrap_or_else(|| {
        let (table, mut known) = (table_of(&pattern), KNOWN.lock());
        if known.len() >= MOST_KNOWN {
            known.clear();
        }
        known.entry(pattern).or_insert(table).clone()
    });
    let Some(table) = table else {
        return refuse("an automaton for this regular expression");
    };
    let table = builder.constant(bytemuck::cast_slice(&table).to_vec());
    Value::of(
        &DataType::Boolean,
        call!(IsAccepted, text, table, u32::from(START)),
        [text],
    )
}

fn table_of(pattern: &str) -> Option<Table> {
    let config = dense::Config::new()
        .start_kind(StartKind::Unanchored)
        .dfa_size_limit(Some(MOST_BUILDING_BYTES))
        .determinize_size_limit(Some(MOST_BUILDING_BYTES));
    let nfa =
        regex_automata::nfa::thompson::Config::new().nfa_size_limit(Some(MOST_BUILDING_BYTES));
    let dfa = dense::Builder::new()
        .configure(config)
        .thompson(nfa)
        .build(pattern)
        .ok()?;
    // An empty match at a word's edge may lie inside a character, where it does not count.
    if dfa.has_empty() && (pattern.contains("\\b") || pattern.contains("\\B")) {
        return None;
    }
    let start = dfa
        .start_state(&start::Config::new().anchored(Anchored::No))
        .ok()?;
    let (mut states, mut numbers) = (vec![start], HashMap::from([(start, START)]));
    let (mut table, mut done) = ([[REJECTED; 257], [ACCEPTED; 257]].concat(), 0);
    while let Some(&state) = states.get(done) {
        table.extend((0..=u8::MAX).map(|byte| match dfa.next_state(state, byte) {
            next if dfa.is_match_state(next) => ACCEPTED,
            next if dfa.is_dead_state(next) => REJECTED,
            next => *numbers.entry(next).or_insert_with(|| {
                states.push(next);
                START + states.len() as u16 - 1
            }),
        }));
        table.push(dfa.is_match_state(dfa.next_eoi_state(state)).into());
        done += 1;
        if states.len() > MOST_STATES {
            return None;
        }
    }
    Some(table.into())
}
