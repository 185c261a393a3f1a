//! Ends a row program.

use super::Builder;
use crate::codegen::program::{Binding, PASSED_WORDS, Program};
use crate::codegen::{Lowered, Unsupported};
use crate::column::Kind;
use crate::ir::{self, Output, Store, Term};
use crate::primitives::RowCode;

/// These bound the time to compile a kernel.
const MAX_OPERATIONS: usize = 20_000;
const MAX_ARGUMENT_WORDS: usize = 4000;

impl Builder {
    /// Ends a program that gives an algorithm entries of these `words`.
    pub fn finish_words(self, words: Vec<Term>) -> Lowered<Program> {
        let words = words.iter().map(|word| word.to(Kind::U64));
        self.finish(Output::Words(words.collect()))
    }

    /// Ends a program that stores `words` as an entry of its target.
    pub fn finish_stored(mut self, words: Vec<Term>) -> Lowered<Program> {
        let (target, stride) = (self.binding(Binding::Target), words.len());
        let store = |(index, word): (usize, Term)| Store {
            kind: Kind::U64,
            address: &target + 8 * index,
            value: word.to(Kind::U64),
        };
        let stores = words.into_iter().enumerate().map(store).collect();
        self.finish(Output::Stores { stores, stride })
    }

    /// Ends a program that stores an element of each of some arrays.
    pub fn finish_stores(self, stores: Vec<Store>) -> Lowered<Program> {
        self.finish(Output::Stores { stores, stride: 1 })
    }

    fn finish(self, output: Output) -> Lowered<Program> {
        let program = ir::Program {
            arguments: self.argument_words.min(PASSED_WORDS + 1),
            statements: self.statements,
            output,
        };
        if self.argument_words > MAX_ARGUMENT_WORDS || program.operations() > MAX_OPERATIONS {
            return Err(Unsupported(format!(
                "its expressions take over {MAX_OPERATIONS} operations or {MAX_ARGUMENT_WORDS} arguments"
            )));
        }
        Ok(Program {
            code: RowCode::of(program),
            arguments: self.arguments,
            trace: self.trace,
        })
    }
}
