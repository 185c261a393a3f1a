//! The words of a group's value, and the accumulators that own them.

use crate::codegen::builder::Builder;
use crate::codegen::packing::Packing;
use crate::codegen::{Lowered, Program};
use crate::column::{EntryLayout, Kind};
use crate::ir::Term;
use crate::primitives::{Accumulator, GroupCode, KeyWord};

/// The last words of an accumulator, which only values near overflow use.
pub(super) fn spare_words(accumulator: &Accumulator) -> usize {
    match accumulator {
        Accumulator::Moments {
            variables,
            is_vast: true,
        } => 2 * variables - 1,
        _ => 0,
    }
}

struct Cell {
    accumulator: Accumulator,
    at: usize,
    stage: usize,
    contribution: Vec<Term>,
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
        Builder::copying_entries(self.entry_words())
    }
}

impl Cells {
    /// An accumulator to which each row of `stage` gives `contribution`, by its first word's place
    /// in the value. Functions that ask for the same one share it.
    pub fn add(
        &mut self,
        stage: usize,
        accumulator: Accumulator,
        contribution: Vec<Term>,
    ) -> usize {
        let is_same = |cell: &&Cell| {
            cell.stage == stage
                && cell.contribution == contribution
                && cell.accumulator == accumulator
        };
        if let Some(cell) = self.cells.iter().find(is_same) {
            return cell.at;
        }
        let at = self.words;
        self.words += contribution.len();
        self.cells.push(Cell {
            accumulator,
            at,
            stage,
            contribution,
        });
        at
    }

    /// See [`spare_words`].
    pub fn spare_words(&self) -> usize {
        self.cells
            .iter()
            .map(|cell| spare_words(&cell.accumulator))
            .sum()
    }

    /// The value that a row of `stage` contributes. With no stage, that is the identity.
    pub fn contribution(&self, stage: Option<usize>) -> Vec<Term> {
        let words = self
            .cells
            .iter()
            .flat_map(|cell| match Some(cell.stage) == stage {
                true => cell.contribution.clone(),
                false => vec![Term::zero(Kind::U64); cell.contribution.len()],
            });
        words.collect()
    }

    /// A table with these accumulators, and the given keys.
    pub fn table(&self, keys: &Packing) -> TableCode {
        let mut text_words: Vec<usize> = keys.text_words().collect();
        for Cell {
            accumulator, at, ..
        } in &self.cells
        {
            if let Accumulator::MaxTuple(tuple) = accumulator {
                let texts =
                    (0..tuple.len()).filter(|word| matches!(tuple[*word], KeyWord::Text { .. }));
                text_words.extend(texts.map(|word| keys.words() + at + 1 + word));
            }
        }
        let accumulators = Vec::from_iter(self.cells.iter().map(|cell| cell.accumulator.clone()));
        let key_bits = keys.single_word_bits().filter(|bits| *bits < 64);
        TableCode {
            group: GroupCode::new(&keys.key_words(), key_bits, &accumulators),
            text_words,
        }
    }
}
