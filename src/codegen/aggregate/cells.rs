//! The words of a group's value, and the operations of `kernels/sql/accumulators.cuh` that own them.

use std::fmt::Write;

use crate::codegen::builder::Builder;
use crate::codegen::packing::{MOST_UNROLLED_WORDS, Packing};
use crate::codegen::{Lowered, Program};
use crate::column::EntryLayout;
use crate::device::LONG_PROGRAM;
use crate::primitives::GroupCode;

/// The words of eight repeatable sums.
const MOST_INLINE_DIGITS: usize = 32;

#[derive(Clone, Debug)]
pub(super) enum Operation {
    Add(usize),
    AddFloat,
    /// One word of a sum of `kernels/sql/repeatable_sum.cuh`.
    AddDigit,
    MaxWord,
    Or,
    Xor,
    MaxTuple(Packing),
    Moments {
        variables: usize,
        /// Whether products of the values can overflow.
        is_vast: bool,
    },
}

impl Operation {
    /// The C++ struct, if the operation starts at word `at` of the value.
    pub fn name(&self, at: usize) -> String {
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

    /// What that struct needs defined.
    fn definition(&self, at: usize) -> String {
        match self {
            Self::MaxTuple(packing) => {
                format!("struct Tuple{at} {{\n{}}};\n", packing.order_members())
            }
            _ => String::new(),
        }
    }

    /// The last words, which only values near overflow use.
    pub fn spare_words(&self) -> usize {
        match self {
            Self::Moments {
                variables,
                is_vast: true,
            } => 2 * variables - 1,
            _ => 0,
        }
    }
}

struct Cell {
    operation: Operation,
    at: usize,
    stage: usize,
    contribution: Vec<String>,
}

/// The accumulators of an aggregate. Each is fed by one stage: the rows, or one collector's entries.
#[derive(Default)]
pub(super) struct Cells {
    cells: Vec<Cell>,
    words: usize,
}

/// How the entries of one table behave.
#[derive(Clone, Debug)]
pub(crate) struct TableCode {
    pub group: GroupCode,
    /// Where views lie in an entry.
    pub text_words: Vec<usize>,
}

impl TableCode {
    pub fn entry_words(&self) -> usize {
        self.group.key_words + self.group.value_words
    }

    pub fn layout(&self) -> EntryLayout {
        EntryLayout {
            words: self.entry_words(),
            text_words: self.text_words.clone(),
        }
    }

    /// A program that gives entries of this table as they are, to be folded again.
    pub fn merge(&self) -> Lowered<Program> {
        Builder::copying_entries("Entry<Group>", self.entry_words())
    }
}

impl Cells {
    /// An accumulator to which each row of `stage` gives `contribution`, by its first word's place
    /// in the value. Functions that ask for the same one share it.
    pub fn add(&mut self, stage: usize, operation: Operation, contribution: Vec<String>) -> usize {
        let is_same = |cell: &&Cell| {
            cell.stage == stage
                && cell.contribution == contribution
                && cell.operation.name(0) == operation.name(0)
                && cell.operation.definition(0) == operation.definition(0)
        };
        if let Some(cell) = self.cells.iter().find(is_same) {
            return cell.at;
        }
        let at = self.words;
        self.words += contribution.len();
        self.cells.push(Cell {
            operation,
            at,
            stage,
            contribution,
        });
        at
    }

    /// See [`Operation::spare_words`].
    pub fn spare_words(&self) -> usize {
        self.cells
            .iter()
            .map(|cell| cell.operation.spare_words())
            .sum()
    }

    /// The value that a row of `stage` contributes. With no stage, that is the identity.
    pub fn contribution(&self, stage: Option<usize>) -> Vec<String> {
        let words = self.cells.iter().flat_map(|cell| {
            cell.contribution
                .iter()
                .map(move |word| if Some(cell.stage) == stage { word } else { "0" })
        });
        words.map(str::to_owned).collect()
    }

    /// A table with these accumulators, and the given keys.
    pub fn table(&self, keys: &Packing) -> TableCode {
        let (key_words, value_words) = (keys.words(), self.words);
        let mut text_words: Vec<usize> = keys.text_words().collect();
        let (mut definitions, mut combine, mut apply) =
            (String::new(), String::new(), String::new());
        for Cell { operation, at, .. } in &self.cells {
            definitions += &operation.definition(*at);
            if let Operation::MaxTuple(tuple) = operation {
                text_words.extend(tuple.text_words().map(|word| key_words + at + 1 + word));
            }
        }
        let name = |cell: &Cell| cell.operation.name(cell.at);
        for run in self
            .cells
            .chunk_by(|a, b| value_words > MOST_UNROLLED_WORDS && name(a) == name(b))
        {
            let (name, first, words) = (name(&run[0]), run[0].at, run[0].contribution.len());
            let (each, at) = match run.len() {
                1 => (String::new(), first.to_string()),
                count => (
                    format!("#pragma unroll 1\n    for (int i = 0; i < {count}; i++)\n"),
                    format!("({first} + i * {words})"),
                ),
            };
            let _ = writeln!(
                combine,
                "{each}    sql::{name}::combine(into + {at}, from + {at});"
            );
            let _ = writeln!(
                apply,
                "{each}    sql::{name}::apply(into + {at}, from + {at});"
            );
        }
        let (hash, equal) = (
            keys.hash_function(),
            keys.equal_function("equal", key_words),
        );
        let is_digit = |cell: &&Cell| matches!(cell.operation, Operation::AddDigit);
        let digits = match self.cells.iter().filter(is_digit).count() {
            0 => String::new(),
            1..=MOST_INLINE_DIGITS => "#include \"repeatable_sum.cuh\"\n".into(),
            _ => format!("{LONG_PROGRAM}#include \"repeatable_sum.cuh\"\n"),
        };
        let source = format!(
            "{digits}#include \"accumulators.cuh\"\n#include \"entry.cuh\"\n#include \"text.cuh\"
namespace sql {{\n{definitions}}}
struct Group {{
  static constexpr int KEY_WORDS = {key_words}, VALUE_WORDS = {value_words};
{hash}{equal}  static INLINE void combine(u64* into, const u64* from) {{\n{combine}  }}
  template <class Cell>
  static INLINE void apply(Cell into, const u64* from) {{\n{apply}  }}
}};
"
        );
        let key_bits = keys.single_word_bits().filter(|bits| *bits < 64);
        TableCode {
            group: GroupCode {
                source,
                key_words,
                value_words,
                key_bits,
            },
            text_words,
        }
    }
}
