//! What the code of an aggregate function works with, and the accumulators that several share.

use std::hint::black_box;

use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::DataType;

use datafusion::common::ScalarValue;

use super::cells::Cells;
use crate::codegen::builder::Builder;
use crate::codegen::expression::choose;
use crate::codegen::packing::Packing;
use crate::codegen::value::{Value, or_true};
use crate::codegen::{Lowered, Unsupported};
use crate::column::{Kind, Range};
use crate::ir::{Op, Term, call};
use crate::primitives::Accumulator;

/// One call of an aggregate function, as a row sees it.
pub(super) struct Call<'a> {
    pub builder: &'a mut Builder,
    pub cells: &'a mut Cells,
    pub stage: usize,
    /// The arguments, or the columns of DataFusion's state.
    pub arguments: Vec<Value>,
    /// The `FILTER` clause.
    pub filter: Option<Term>,
    /// The function's type, or the types of its state.
    pub outputs: Vec<DataType>,
    pub reads_state: bool,
    pub writes_state: bool,
    pub is_scalar: bool,
    /// Whether a group can exist that no row of this stage has reached.
    pub has_empty_groups: bool,
    pub most_rows: Option<usize>,
    pub repeatable_sums: bool,
}

/// One group's entry, after the last row.
pub(super) struct Group<'a> {
    pub builder: &'a mut Builder,
    pub key_words: usize,
    pub entry_words: usize,
}

/// Computes a function's output columns.
pub(super) type Finish = Box<dyn Fn(&mut Group) -> Lowered<Vec<Value>>>;

/// `finish`, with `default` in the place of a null.
pub(super) fn or_else(finish: Finish, default: ScalarValue) -> Finish {
    Box::new(move |group| {
        let (value, default) = (finish(group)?.remove(0), group.builder.literal(&default)?);
        let chosen = choose(&value.is_valid(), &value, &default)?;
        Ok(vec![Value {
            valid: default.valid.and(chosen.valid.clone()),
            ..chosen
        }])
    })
}

impl Group<'_> {
    /// The word at place `at` of the value.
    pub fn word(&mut self, at: usize) -> Term {
        self.builder
            .entry_word(self.entry_words, self.key_words + at)
    }

    /// Whether the group has had a value, given what [`Call::presence`] made.
    pub fn is_present(&mut self, presence: Option<usize>) -> Option<Term> {
        Some(self.word(presence?).is_not(0))
    }
}

/// An accumulator that holds a sum.
#[derive(Clone, Copy)]
pub(super) enum Total {
    /// The place of its first word, and its words.
    Integer(usize, usize),
    Float(usize),
    Repeatable([usize; 4]),
}

impl Total {
    /// The sum as a value of `data_type`. An integer is cut or extended to that type's width.
    pub fn value(
        self,
        group: &mut Group,
        data_type: &DataType,
        valid: Option<Term>,
    ) -> Lowered<Value> {
        let mut words: Vec<Term> = match self {
            Self::Integer(at, words) => (at..at + words).map(|at| group.word(at)).collect(),
            Self::Float(at) => return Value::of_words(data_type, &[group.word(at)], valid),
            Self::Repeatable(places) => {
                let mut operands = Vec::from(places.map(|at| group.word(at)));
                group.builder.describe_rare_failure(
                    "a float sum has over 34 billion values in one group. Run SET cuda.repeatable_sums = false",
                );
                group
                    .builder
                    .fail_if(&Term::apply(Op::DigitsOverflow, operands.clone()));
                let nan = black_box(f64::INFINITY) - black_box(f64::INFINITY);
                operands.push(nan.is_sign_negative().into());
                return Value::new(data_type, Term::apply(Op::SumOfDigits, operands), valid);
            }
        };
        let sign = words[words.len() - 1].to(Kind::I64).word(1);
        words.resize(Kind::I256.words(), sign);
        match data_type.is_floating() {
            true => Value::new(
                data_type,
                call!(ToDouble, Term::of_words(Kind::I128, &words)),
                valid,
            ),
            false => Value::of_words(data_type, &words, valid),
        }
    }
}

impl Call<'_> {
    pub fn argument(&self, index: usize) -> Lowered<Value> {
        self.arguments
            .get(index)
            .cloned()
            .ok_or_else(|| Unsupported("a function lacks an argument".into()))
    }

    /// Whether a row counts: it passes the filter, and none of `values` is null.
    pub fn counts<'v>(&self, values: impl IntoIterator<Item = &'v Value>) -> Option<Term> {
        Term::all([&Value::all_valid(values), &self.filter])
    }

    /// An accumulator that gets `words` from the rows that count.
    pub fn cell(
        &mut self,
        accumulator: Accumulator,
        counts: &Option<Term>,
        words: Vec<Term>,
    ) -> usize {
        let words = words
            .iter()
            .map(|word| or_true(counts).or_zero(&word.to(Kind::U64)));
        self.cells.add(self.stage, accumulator, words.collect())
    }

    /// Counts the rows that count.
    pub fn count(&mut self, counts: &Option<Term>) -> usize {
        self.cell(Accumulator::Add(1), &None, vec![or_true(counts)])
    }

    /// An accumulator that is 0 while no row has counted, unless every group has such a row.
    pub fn presence(&mut self, counts: &Option<Term>) -> Option<usize> {
        (counts.is_some() || self.has_empty_groups).then(|| self.count(counts))
    }

    /// Sums `value`. An integer wraps at `words` words, and takes fewer where it cannot fill them.
    pub fn total(&mut self, value: &Value, counts: &Option<Term>, words: usize) -> Total {
        if value.kind.is_float() && self.repeatable_sums {
            let digit = |word| {
                self.cell(
                    Accumulator::AddDigit,
                    counts,
                    vec![call!(Digit, value, word)],
                )
            };
            return Total::Repeatable([0, 1, 2, 3].map(digit));
        }
        if value.kind.is_float() {
            let bits = value.term.to(Kind::F64).word(0);
            return Total::Float(self.cell(Accumulator::AddFloat, counts, vec![bits]));
        }
        let rows = self.most_rows.map_or(u64::MAX.into(), |rows| rows as i128);
        let sums = value.bounds().and_then(|range| {
            Some(Range::new(
                range.least.min(0).checked_mul(rows)?,
                range.greatest.max(0).checked_mul(rows)?,
            ))
        });
        let words = match sums {
            Some(sums) if Kind::I64.range().is_some_and(|word| sums.is_within(word)) => 1,
            Some(_) => words.min(2),
            None => words,
        };
        let parts = (0..words).map(|index| value.term.word(index)).collect();
        Total::Integer(self.cell(Accumulator::Add(words), counts, parts), words)
    }

    /// Keeps the greatest of the tuples of the rows that count, and outputs its last value.
    pub fn greatest(&mut self, tuple: &[(Value, SortOptions)], counts: &Option<Term>) -> Finish {
        let mut packing = Packing::default();
        let last = tuple
            .iter()
            .map(|(value, options)| packing.push_ordered(value, *options))
            .max()
            .unwrap_or(0);
        let mut words = packing.pack(self.builder, tuple.iter().map(|part| Some(&part.0)));
        let (at, presence) = if words.len() == 1 {
            (
                self.cell(Accumulator::MaxWord, counts, words),
                self.presence(counts),
            )
        } else {
            words.insert(0, 2.into());
            let version = self.cell(Accumulator::MaxTuple(packing.key_words()), counts, words);
            (version + 1, Some(version))
        };
        let data_type = self.outputs[0].clone();
        Box::new(move |group| {
            let present = group.is_present(presence);
            let (words, first) = (group.entry_words, group.key_words + at);
            let value = packing.unpack(group.builder, last, present, |builder, i| {
                builder.entry_word(words, first + i)
            })?;
            Ok(vec![Value {
                data_type: data_type.clone(),
                ..value
            }])
        })
    }
}
