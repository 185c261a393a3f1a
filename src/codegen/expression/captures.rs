//! Builds the table of `kernels/sql/captures.cuh` from the automaton of the `regex` crate.
//!
//! That crate finds groups by running the automaton's threads side by side, in the order of their priority. Here each such
//! list of threads becomes one state, so a byte takes one look-up, and a copy of some places if the list changes.

use std::collections::{HashMap, HashSet};

use regex_automata::nfa::thompson::{NFA, State};
use regex_automata::util::interpolate;
use regex_automata::util::look::Look;
use regex_automata::util::primitives::{PatternID, StateID};

use crate::primitives::tuned;

const MOST_SLOTS: usize = tuned("REGEX_SLOTS");
const MOST_THREADS: usize = tuned("REGEX_THREADS");
/// These bound the table, and the time to build it.
const MOST_STEPS: usize = 1 << 18;
const MOST_VISITS: usize = 1 << 20;
const MOST_BUILDING_BYTES: usize = 1 << 20;
const HEADER_WORDS: usize = 6 + 257;
const STEP_WORDS: usize = 3;

/// Where a list's threads are before they follow what takes no byte, and whether that is the text's start.
type Threads = (Vec<StateID>, bool);

struct Automaton {
    nfa: NFA,
    /// The groups that have slots, in the order of those. The first is the whole match.
    groups: Vec<usize>,
    visits: usize,
}

impl Automaton {
    /// The threads that wait for a byte, and the match if one comes before the rest, each with its move.
    fn advanced(
        &mut self,
        (threads, is_start): &Threads,
        is_end: bool,
    ) -> (Vec<(StateID, u32)>, Option<u32>) {
        let numbered = threads.iter().enumerate().rev();
        let mut unvisited =
            Vec::from_iter(numbered.map(|(at, id)| (*id, (at as u32) << MOST_SLOTS)));
        let (mut waiting, mut visited) = (Vec::new(), HashSet::new());
        while let Some((id, moved)) = unvisited.pop() {
            self.visits += 1;
            if !visited.insert(id) {
                continue;
            }
            match self.nfa.state(id) {
                State::Match { .. } => return (waiting, Some(moved)),
                State::Look { look, next } => {
                    let holds = if *look == Look::Start {
                        *is_start
                    } else {
                        is_end
                    };
                    unvisited.extend(holds.then_some((*next, moved)));
                }
                State::Union { alternates } => {
                    unvisited.extend(alternates.iter().rev().map(|id| (*id, moved)));
                }
                State::BinaryUnion { alt1, alt2 } => {
                    unvisited.extend([(*alt2, moved), (*alt1, moved)])
                }
                State::Capture { next, slot, .. } => {
                    let (group, is_end) = (slot.as_usize() / 2, slot.as_usize() % 2);
                    let place = self.groups.iter().position(|own| *own == group);
                    unvisited.push((*next, moved | place.map_or(0, |it| 1 << (2 * it + is_end))));
                }
                _ => waiting.push((id, moved)),
            }
        }
        (waiting, None)
    }

    /// Sets `taken` to the threads that take `byte`, each with its move.
    fn take(&self, waiting: &[(StateID, u32)], byte: u8, taken: &mut Vec<(StateID, u32)>) {
        taken.clear();
        for (id, moved) in waiting {
            let next = match self.nfa.state(*id) {
                State::ByteRange { trans } => trans.matches_byte(byte).then_some(trans.next),
                State::Sparse(transitions) => transitions.matches_byte(byte),
                State::Dense(transitions) => transitions.matches_byte(byte),
                _ => None,
            };
            let is_new = |next: &StateID| {
                taken.len() <= MOST_THREADS && taken.iter().all(|it| it.0 != *next)
            };
            taken.extend(next.filter(is_new).map(|next| (next, *moved)));
        }
    }

    /// Appends the steps of all states to the header in `table`, and then their moves.
    fn write_steps(&mut self, table: &mut Vec<u32>) -> Option<()> {
        let classes = *self.nfa.byte_classes();
        let bytes = Vec::from_iter(classes.representatives(..).filter_map(|unit| unit.as_u8()));
        let first_step =
            |state: usize| (HEADER_WORDS + state * (bytes.len() + 1) * STEP_WORDS) as u32;
        table.extend([0, 1].map(first_step));
        table.extend((0..=u8::MAX).map(|byte| u32::from(classes.get(byte))));
        table.push(bytes.len() as u32);

        let start = self.nfa.start_unanchored();
        let mut states = Vec::from([true, false].map(|is_start| (vec![start], is_start)));
        let mut numbers = HashMap::from([(vec![start], 1)]);
        let (mut steps, mut moves, mut places) = (Vec::new(), Vec::new(), HashMap::new());
        let mut done = 0;
        while let Some(state) = states.get(done).cloned() {
            let (waiting, found) = self.advanced(&state, false);
            let (mut taken, mut before) = (Vec::new(), Vec::new());
            for byte in &bytes {
                std::mem::swap(&mut taken, &mut before);
                self.take(&waiting, *byte, &mut taken);
                self.visits += waiting.len() / 8;
                if taken.len() > MOST_THREADS {
                    return None;
                } else if *byte > 0 && taken == before {
                    steps.push(steps[steps.len() - 1]);
                    continue;
                }
                let (threads, own): (Vec<_>, Vec<_>) = taken.iter().copied().unzip();
                let next = (!threads.is_empty()).then(|| {
                    *numbers.entry(threads).or_insert_with_key(|threads| {
                        states.push((threads.clone(), false));
                        states.len() - 1
                    })
                });
                let stay = (0..own.len() as u32).map(|thread| thread << MOST_SLOTS);
                let place = (!stay.eq(own.iter().copied())).then(|| {
                    *places.entry(own).or_insert_with_key(|own| {
                        moves.extend([own.len() as u32].iter().chain(own));
                        (moves.len() - own.len() - 1) as u32
                    })
                });
                steps.push((next, found, place));
            }
            steps.push((None, self.advanced(&state, true).1, None));
            done += 1;
            if steps.len() > MOST_STEPS || self.visits > MOST_VISITS {
                return None;
            }
        }
        let first_move = first_step(states.len());
        table.extend(steps.into_iter().flat_map(|(next, found, place)| {
            [
                next.map_or(0, first_step),
                found.map_or(0, |moved| moved + 1),
                place.map_or(0, |place| first_move + place),
            ]
        }));
        table.extend::<Vec<u32>>(moves);
        Some(())
    }
}

/// The parts of a `replacement` in the crate's syntax. It adds the groups that those name to `groups`.
fn parts(nfa: &NFA, replacement: &str, groups: &mut Vec<usize>) -> Vec<u32> {
    let (mut parts, mut text) = (Vec::new(), String::new());
    let flush = |text: &mut String, parts: &mut Vec<u32>| {
        for bytes in std::mem::take(text).as_bytes().chunks(4) {
            let word = bytes
                .iter()
                .rev()
                .fold(0, |word, byte| word << 8 | u32::from(*byte));
            parts.extend([word, bytes.len() as u32]);
        }
    };
    let info = nfa.group_info();
    let append = |group: usize, text: &mut String| {
        if group < info.group_len(PatternID::ZERO) {
            flush(text, &mut parts);
            let place = groups.iter().position(|own| *own == group);
            parts.extend([2 * place.unwrap_or(groups.len()) as u32, 0]);
            groups.extend(place.is_none().then_some(group));
        }
    };
    interpolate::string(
        replacement,
        append,
        |name| info.to_index(PatternID::ZERO, name),
        &mut text,
    );
    flush(&mut text, &mut parts);
    parts
}

/// The table that replaces the first match of `pattern`, or all, unless it would be too large or has to look around.
pub(super) fn table_of(pattern: &str, replacement: &str, is_global: bool) -> Option<Vec<u32>> {
    let config = NFA::config().nfa_size_limit(Some(MOST_BUILDING_BYTES));
    let nfa = NFA::compiler().configure(config).build(pattern).ok()?;
    let mut groups = vec![0];
    let parts = parts(&nfa, replacement, &mut groups);
    let looks = nfa.look_set_any().remove(Look::Start).remove(Look::End);
    if !looks.is_empty() || 2 * groups.len() > MOST_SLOTS {
        return None;
    }
    let mut table = vec![
        2 * groups.len() as u32,
        is_global.into(),
        0,
        parts.len() as u32 / 2,
    ];
    let mut automaton = Automaton {
        nfa,
        groups,
        visits: 0,
    };
    automaton.write_steps(&mut table)?;
    table[2] = table.len() as u32;
    table.extend(parts);
    Some(table)
}
