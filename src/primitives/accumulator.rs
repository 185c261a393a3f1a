//! The operations of `kernels/sql/accumulators.cuh`, and the C++ of a group that is made of them.

use std::fmt::Write;

use super::keys::{KeyWord, MOST_UNROLLED_WORDS, key_members, order_struct};
use crate::device::LONG_PROGRAM;

/// The words of eight repeatable sums.
const MOST_INLINE_DIGITS: usize = 32;

/// An operation that owns some words of an entry's value.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Accumulator {
    /// Adds integers of so many words.
    Add(usize),
    AddFloat,
    /// One word of a sum of `kernels/sql/repeatable_sum.cuh`.
    AddDigit,
    MaxWord,
    Or,
    Xor,
    /// A version, then the tuple.
    MaxTuple(Vec<KeyWord>),
    Moments {
        /// 1 or 2.
        variables: usize,
        /// Whether products of the values can overflow.
        is_vast: bool,
    },
}

impl Accumulator {
    pub fn words(&self) -> usize {
        match *self {
            Self::Add(words) => words,
            Self::MaxTuple(ref tuple) => 1 + tuple.len(),
            Self::Moments { variables, is_vast } => {
                4 * variables + usize::from(is_vast) * (2 * variables - 1)
            }
            _ => 1,
        }
    }

    /// The C++ struct, if the operation starts at word `at` of the value.
    fn name(&self, at: usize) -> String {
        match self {
            Self::Add(words) => format!("Add<{words}>"),
            Self::AddFloat => "AddFloat".into(),
            Self::AddDigit => "AddDigit".into(),
            Self::MaxWord => "MaxWord".into(),
            Self::Or => "Or".into(),
            Self::Xor => "Xor".into(),
            Self::Moments { variables, is_vast } => format!("Moments<{variables}, {is_vast}>"),
            Self::MaxTuple(_) => format!("MaxTuple<sql::Tuple{at}>"),
        }
    }
}

/// CUDA source, includes and all, that defines the `Group` of `kernels/group/entry.cuh`.
pub(super) fn group_source(keys: &[KeyWord], accumulators: &[Accumulator]) -> String {
    let (mut tuples, mut named, mut value_words) = (String::new(), Vec::new(), 0);
    for accumulator in accumulators {
        if let Accumulator::MaxTuple(tuple) = accumulator {
            tuples += &order_struct(&format!("Tuple{value_words}"), tuple);
        }
        named.push((accumulator.name(value_words), value_words));
        value_words += accumulator.words();
    }
    let calls = |function: &str| {
        let mut calls = String::new();
        for run in named.chunk_by(|a, b| value_words > MOST_UNROLLED_WORDS && a.0 == b.0) {
            let (name, first) = &run[0];
            let (each, at) = match run.get(1) {
                None => (String::new(), first.to_string()),
                Some((_, second)) => (
                    format!(
                        "#pragma unroll 1\n    for (int i = 0; i < {}; i++)\n",
                        run.len()
                    ),
                    format!("({first} + i * {})", second - first),
                ),
            };
            let _ = writeln!(
                calls,
                "{each}    sql::{name}::{function}(into + {at}, from + {at});"
            );
        }
        calls
    };
    let is_digit = |accumulator: &&Accumulator| **accumulator == Accumulator::AddDigit;
    let digits = match accumulators.iter().filter(is_digit).count() {
        0 => String::new(),
        1..=MOST_INLINE_DIGITS => "#include \"repeatable_sum.cuh\"\n".into(),
        _ => format!("{LONG_PROGRAM}#include \"repeatable_sum.cuh\"\n"),
    };
    format!(
        "{digits}#include \"accumulators.cuh\"\n#include \"entry.cuh\"\n#include \"text.cuh\"
namespace sql {{\n{tuples}}}
struct Group {{
  static constexpr int KEY_WORDS = {}, VALUE_WORDS = {value_words};
{}  static INLINE void combine(u64* into, const u64* from) {{\n{}  }}
  template <class Cell>
  static INLINE void apply(Cell into, const u64* from) {{\n{}  }}
}};
",
        keys.len(),
        key_members(keys),
        calls("combine"),
        calls("apply")
    )
}
