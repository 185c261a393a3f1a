//! The builder's arguments: literals, addresses, and what differs from run to run.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;

use super::Builder;
use crate::codegen::program::{Argument, Binding, argument_word, integer_of};
use crate::codegen::value::{Value, kind_of};
use crate::codegen::{Expr, Lowered, refuse};
use crate::column::{Kind, Range};
use crate::device::Buffer;
use crate::ir::{Term, call};

impl Builder {
    fn words_of(&mut self, argument: Argument) -> Vec<Term> {
        let first = self.argument_words;
        self.argument_words += argument.words();
        self.arguments.push(argument);
        (first..self.argument_words).map(argument_word).collect()
    }

    /// An argument of one word.
    pub(super) fn argument(&mut self, argument: Argument) -> Term {
        self.words_of(argument).remove(0)
    }

    /// An argument that holds `word`.
    pub fn word(&mut self, word: u64) -> Term {
        self.argument(Argument::Word(word))
    }

    /// The address of a copy of `bytes`, aligned to 16.
    pub fn constant(&mut self, bytes: Vec<u8>) -> Term {
        self.argument(Argument::Constant(bytes))
    }

    /// The address of `buffer`.
    pub fn buffer(&mut self, buffer: &Arc<Buffer>) -> Term {
        self.argument(Argument::Buffer(Arc::clone(buffer)))
    }

    /// A word that each run of the program sets.
    pub fn binding(&mut self, slot: Binding) -> Term {
        if let Some((_, word)) = self.given.iter().find(|given| given.0 == slot) {
            return word.clone();
        }
        let word = self.argument(Argument::Bound(slot));
        self.given.push((slot, word.clone()));
        word
    }

    /// A double from 0 to below 1. It depends on the run's seed, the row and the mention, so a row that is evaluated twice keeps it.
    pub fn draw(&mut self) -> Lowered<Term> {
        if !self.may_draw {
            return refuse("random() in an operator that may read a row twice");
        }
        self.describe_failure("an expression beside random() failed on a row, as by a division by zero or an overflow");
        let mention = self.word(self.argument_words as u64);
        let start = call!(Mix, self.binding(Binding::Seed) + mention);
        let bits = call!(Mix, call!(Mix, &start + Term::row()) ^ &start) >> 11;
        Ok(bits.to(Kind::F64) * 0.5_f64.powi(53))
    }

    /// A literal, passed as arguments.
    pub fn literal(&mut self, literal: &ScalarValue) -> Lowered<Value> {
        let (data_type, valid) = (literal.data_type(), literal.is_null().then(|| false.into()));
        let words = self.words_of(Argument::Scalar(kind_of(&data_type)?, literal.clone()));
        let value = Value::of_words(&data_type, &words, valid)?;
        // A range changes the program, so only wide decimals get one, which saves them 128-bit
        // arithmetic, and it is coarse.
        let integer = integer_of(literal).filter(|_| value.kind == Kind::I128);
        let mut ranges = [Kind::I16, Kind::I32, Kind::I64]
            .into_iter()
            .filter_map(Kind::range);
        let range =
            ranges.find(|range| integer.is_some_and(|n| Range::new(n, n).is_within(*range)));
        Ok(Value { range, ..value })
    }

    /// The value of an expression that reads no column, which the host evaluates before each run.
    pub fn evaluated_on_host(&mut self, expr: &Expr, data_type: &DataType) -> Lowered<Value> {
        let mut words = self.words_of(Argument::Evaluated(kind_of(data_type)?, Arc::clone(expr)));
        let valid = words.pop().map(|word| word.to(Kind::Bool));
        Value::of_words(data_type, &words, valid)
    }
}
