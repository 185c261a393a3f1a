//! What the code of an aggregate function works with, and the accumulators that several share.

use std::hint::black_box;

use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::DataType;

use datafusion::common::ScalarValue;

use super::cells::{Cells, Operation};
use crate::codegen::builder::Builder;
use crate::codegen::expression::choose;
use crate::codegen::packing::Packing;
use crate::codegen::value::Value;
use crate::codegen::{Lowered, Unsupported};
use crate::column::{Kind, Range};

/// One call of an aggregate function, as a row sees it.
pub(super) struct Call<'a> {
    pub builder: &'a mut Builder,
    pub cells: &'a mut Cells,
    pub stage: usize,
    /// The arguments, or the columns of DataFusion's state.
    pub arguments: Vec<Value>,
    /// The `FILTER` clause.
    pub filter: Option<String>,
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
        let chosen = choose(group.builder, value.is_valid(), &value, &default)?;
        Ok(vec![Value {
            valid: default.valid.and(chosen.valid.clone()),
            ..chosen
        }])
    })
}

impl Group<'_> {
    /// The word at place `at` of the value.
    pub fn word(&mut self, at: usize) -> String {
        self.builder
            .entry_word(self.entry_words, self.key_words + at)
    }

    /// Whether the group has had a value, given what [`Call::presence`] made.
    pub fn is_present(&mut self, presence: Option<usize>) -> Option<String> {
        let word = self.word(presence?);
        Some(self.builder.variable(Kind::Bool, format!("{word} != 0")))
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
        valid: Option<String>,
    ) -> Lowered<Value> {
        let mut words: Vec<String> = match self {
            Self::Integer(at, words) => (at..at + words).map(|at| group.word(at)).collect(),
            Self::Float(at) => {
                let word = group.word(at);
                return group.builder.value_of_words(data_type, &[word], valid);
            }
            Self::Repeatable(places) => {
                let words = places.map(|at| group.word(at)).join(", ");
                let builder = &mut *group.builder;
                builder.include("repeatable_sum.cuh");
                let sum = builder.variable_of("sql::RepeatableSum", format!("{{{{{words}}}}}"));
                builder.describe_rare_failure(
                    "a float sum has over 34 billion values in one group. Run SET cuda.repeatable_sums = false",
                );
                builder.fail_if(&format!("{sum}.has_overflowed()"));
                let negative =
                    (black_box(f64::INFINITY) - black_box(f64::INFINITY)).is_sign_negative();
                return builder.value(data_type, format!("{sum}.value<{negative}>()"), valid);
            }
        };
        let sign = format!("(u64)((i64){} >> 63)", words[words.len() - 1]);
        let kind = Kind::of(data_type).ok_or_else(|| Unsupported::of_type(data_type))?;
        if kind.is_float() {
            words.resize(2, sign);
            group.builder.include("integers.cuh");
            let code = format!("sql::to_double(sql::from_words({}))", words.join(", "));
            return group.builder.value(data_type, code, valid);
        }
        words.resize(kind.bytes().div_ceil(8), sign);
        group.builder.value_of_words(data_type, &words, valid)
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
    pub fn counts<'v>(&mut self, values: impl IntoIterator<Item = &'v Value>) -> Option<String> {
        let valid: Vec<_> = values
            .into_iter()
            .map(|value| value.valid.clone())
            .collect();
        self.builder.all(valid.iter().chain([&self.filter]))
    }

    /// An accumulator that gets `words` from the rows that count.
    pub fn cell(
        &mut self,
        operation: Operation,
        counts: &Option<String>,
        words: Vec<String>,
    ) -> usize {
        let words = match counts {
            Some(counts) => words
                .iter()
                .map(|word| format!("{counts} ? {word} : 0"))
                .collect(),
            None => words,
        };
        self.cells.add(self.stage, operation, words)
    }

    /// Counts the rows that count.
    pub fn count(&mut self, counts: &Option<String>) -> usize {
        self.cell(Operation::Add(1), counts, vec!["1".into()])
    }

    /// An accumulator that is 0 while no row has counted, unless every group has such a row.
    pub fn presence(&mut self, counts: &Option<String>) -> Option<usize> {
        (counts.is_some() || self.has_empty_groups).then(|| self.count(counts))
    }

    /// Sums `value`. An integer wraps at `words` words, and takes fewer where it cannot fill them.
    pub fn total(&mut self, value: &Value, counts: &Option<String>, words: usize) -> Total {
        let code = &value.code;
        if value.kind.is_float() && self.repeatable_sums {
            return Total::Repeatable([0, 1, 2, 3].map(|word| {
                let digit = format!("sql::AddDigit::of({code}, {word})");
                self.cell(Operation::AddDigit, counts, vec![digit])
            }));
        }
        if value.kind.is_float() {
            let bits = format!("bit_cast<u64>((f64){code})");
            return Total::Float(self.cell(Operation::AddFloat, counts, vec![bits]));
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
        let parts = (0..words)
            .map(|index| format!("sql::word_of({code}, {index})"))
            .collect();
        Total::Integer(self.cell(Operation::Add(words), counts, parts), words)
    }

    /// Keeps the greatest of the tuples of the rows that count, and outputs its last value.
    pub fn greatest(&mut self, tuple: &[(Value, SortOptions)], counts: &Option<String>) -> Finish {
        let mut packing = Packing::default();
        let last = tuple
            .iter()
            .map(|(value, options)| packing.push_ordered(value, *options))
            .max()
            .unwrap_or(0);
        let mut words = packing.pack(self.builder, tuple.iter().map(|part| Some(&part.0)));
        let (at, presence) = if words.len() == 1 {
            (
                self.cell(Operation::MaxWord, counts, words),
                self.presence(counts),
            )
        } else {
            words.insert(0, "2".into());
            let version = self.cell(Operation::MaxTuple(packing.clone()), counts, words);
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
