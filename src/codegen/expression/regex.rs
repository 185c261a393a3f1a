//! Matches and replacements of a literal regular expression, by an automaton that the host builds.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, LazyLock};

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use parking_lot::Mutex;
use regex::Regex;
use regex_automata::Anchored;
use regex_automata::dfa::{Automaton, StartKind, dense};
use regex_automata::util::start;
use regex_syntax::hir::{Hir, HirKind, Look};

use super::function::Arguments;
use super::{captures, literal_of, refuse};
use crate::codegen::builder::Builder;
use crate::codegen::derived::{TextKernel, by_kernel};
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

/// The tables that were built last, as planning asks for each several times.
type Known<K, T> = LazyLock<Mutex<HashMap<K, Option<Arc<[T]>>>>>;

fn known_or<K: Eq + Hash, T>(
    known: &Known<K, T>,
    key: K,
    build: impl FnOnce(&K) -> Option<Arc<[T]>>,
) -> Option<Arc<[T]>> {
    let table = known.lock().get(&key).cloned();
    table.unwrap_or_else(|| {
        let (table, mut known) = (build(&key), known.lock());
        if known.len() >= MOST_KNOWN {
            known.clear();
        }
        known.entry(key).or_insert(table).clone()
    })
}

/// Stock matches a pattern of the form `^(…).*$` without its end, if the result is the group. That changes
/// its answer unless those are the first and the last parts of the whole.
fn has_doubtful_shortcut(pattern: &str, replacement: &str) -> bool {
    let parts = |pattern| match regex_syntax::parse(pattern).map(Hir::into_kind) {
        Ok(HirKind::Concat(parts)) => parts,
        _ => Vec::new(),
    };
    replacement == "${1}" && pattern.starts_with('^') && pattern.ends_with(".*$") && {
        let own = parts(pattern);
        !(own.starts_with(&[Hir::look(Look::Start)]) && own.ends_with(&parts(".*$")))
    }
}

/// `regexp_replace`.
pub(super) fn replace(arguments: &mut Arguments, to: &DataType) -> Lowered<Value> {
    static GROUP: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\\{1,2}(\d+)").expect("it is valid"));
    let (pattern, replacement, is_global) = match texts_of(arguments.exprs.iter().skip(1))
        .as_deref()
    {
        Some(&[pattern, replacement]) => (pattern.into(), replacement, false),
        Some(&[pattern, replacement, "g"]) => (pattern.into(), replacement, true),
        Some(&[pattern, replacement, flags]) => {
            let pattern = format!("(?{}){pattern}", flags.replace('g', ""));
            (pattern, replacement, flags.contains('g'))
        }
        _ => return arguments.refuse_form("a pattern, replacement or flags that are not literals"),
    };
    let replacement = GROUP.replace_all(replacement, "$${$1}").into_owned();
    if has_doubtful_shortcut(&pattern, &replacement) {
        return refuse("an automaton for this regular expression");
    }
    by_automaton(
        arguments,
        TextKernel::RegexReplace,
        (pattern, replacement, is_global),
        to,
    )
}

fn texts_of<'a>(exprs: impl Iterator<Item = &'a Expr>) -> Option<Vec<&'a str>> {
    exprs.map(|expr| literal_of(expr)?.try_as_str()?).collect()
}

/// What `kernel` makes of the first argument, with the table for a pattern, a replacement, and whether that is global.
fn by_automaton(
    arguments: &mut Arguments,
    kernel: TextKernel,
    search: (String, String, bool),
    to: &DataType,
) -> Lowered<Value> {
    static KNOWN: Known<(String, String, bool), u32> = LazyLock::new(Mutex::default);
    let table = known_or(&KNOWN, search, |(pattern, replacement, is_global)| {
        captures::table_of(pattern, replacement, *is_global).map(Arc::from)
    });
    let (text, Some(table)) = (arguments.string(0)?, table) else {
        return refuse("an automaton for this regular expression");
    };
    by_kernel(arguments.builder, &text, kernel, table, to)
}

/// The pattern of some literals: itself, and perhaps flags that stock takes where it does not replace.
fn flagged<'a>(exprs: impl Iterator<Item = &'a Expr>) -> Lowered<String> {
    match texts_of(exprs).as_deref() {
        Some(&[pattern]) if !pattern.is_empty() => Ok(pattern.into()),
        Some(&[pattern, flags]) if !pattern.is_empty() && !flags.contains('g') => {
            Ok(format!("(?{flags}){pattern}"))
        }
        _ => refuse("this pattern, or these flags"),
    }
}

/// `regexp_match`.
pub(super) fn groups(arguments: &mut Arguments, to: &DataType) -> Lowered<Value> {
    let pattern = flagged(arguments.exprs.iter().skip(1))?;
    let count =
        regex_syntax::parse(&pattern).map_or(0, |hir| hir.properties().explicit_captures_len());
    let groups = (count.min(1)..=count).map(|group| format!("${{{group}}}"));
    let list = by_automaton(
        arguments,
        TextKernel::RegexGroups,
        (pattern, groups.collect(), false),
        to,
    )?;
    let valid = list.is_valid() & list.term.word(0).is_not(0);
    Value::new(to, list.term, Some(valid))
}

/// `regexp_count`, from the first character on.
pub(super) fn count(arguments: &mut Arguments, to: &DataType) -> Lowered<Value> {
    let exprs = arguments.exprs;
    if exprs
        .get(2)
        .is_some_and(|start| literal_of(start) != Some(&ScalarValue::Int64(Some(1))))
    {
        return arguments.refuse_form("a start");
    }
    let pattern = flagged([1, 3].into_iter().filter_map(|index| exprs.get(index)))?;
    let bytes = by_automaton(
        arguments,
        TextKernel::RegexCount,
        (pattern, String::new(), true),
        &DataType::Binary,
    )?;
    Value::of(to, bytes.term.word(0) >> 32, [&bytes])
}

/// Whether `text` has a match of `pattern`, under `flags` such as `i`.
pub(super) fn is_match(
    builder: &mut Builder,
    text: &Value,
    pattern: &Expr,
    flags: Option<&str>,
) -> Lowered<Value> {
    static KNOWN: Known<String, u16> = LazyLock::new(Mutex::default);
    let pattern = literal_of(pattern).and_then(|literal| literal.try_as_str().flatten());
    let Some(pattern) = pattern.filter(|_| plain(&text.data_type).is_string()) else {
        return refuse("regular expressions that are not literals");
    };
    let pattern = flags.map_or_else(|| pattern.into(), |flags| format!("(?{flags}){pattern}"));
    let Some(table) = known_or(&KNOWN, pattern, |pattern| table_of(pattern)) else {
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
