//! The builder's part in derived columns, and in taking back code that proved of no use.

use std::sync::Arc;

use super::Builder;
use crate::codegen::derived::Derived;
use crate::codegen::program::{Argument, Program};
use crate::codegen::{InputLayout, Lowered};
use crate::column::Kind;
use crate::ir::{Term, call};

impl Builder {
    pub fn output_layout(&self) -> &InputLayout {
        &self.layout
    }

    /// Runs `write`. If that refuses, the program is as it was before.
    pub fn attempt<T>(&mut self, write: impl FnOnce(&mut Self) -> Lowered<T>) -> Lowered<T> {
        let statements = self.statements.len();
        let (arguments, words) = (self.arguments.len(), self.argument_words);
        let (faults, by_stock) = (self.deferred.as_ref().map(Vec::len), self.by_stock.len());
        let (loaded, given) = (self.loaded.len(), self.given.len());
        let result = write(self);
        if result.is_err() {
            self.statements.truncate(statements);
            self.arguments.truncate(arguments);
            self.argument_words = words;
            self.by_stock.truncate(by_stock);
            self.loaded.truncate(loaded);
            self.given.truncate(given);
            if let Some((deferred, faults)) = self.deferred.as_mut().zip(faults) {
                deferred.truncate(faults);
            }
        }
        result
    }

    /// Runs `write`, whose value matters only on the rows where `condition` is true.
    pub fn only_where<T>(&mut self, condition: Term, write: impl FnOnce(&mut Self) -> T) -> T {
        self.wanted.push(condition);
        let result = write(self);
        self.wanted.pop();
        result
    }

    /// A copy of the program so far, which goes on with the rows whose next value matters.
    pub fn pass(&self) -> Self {
        let mut pass = self.clone();
        for condition in self.guard.iter().chain(&self.wanted) {
            pass.keep_if(condition);
        }
        pass
    }

    /// Ends a pass, which has stored all that it has to. A row may be evaluated twice, and then stores the same again.
    pub fn finish_pass(self) -> Lowered<Program> {
        self.finish_stores(Vec::new())
    }

    /// The address of the values, or of the validity, of one column of `derived`.
    pub fn derived_address(
        &mut self,
        derived: &Arc<Derived>,
        column: usize,
        is_validity: bool,
    ) -> Term {
        self.argument(Argument::Derived {
            derived: Arc::clone(derived),
            column,
            is_validity,
        })
    }

    /// Element `index` of one column of `derived`.
    pub fn derived(
        &mut self,
        derived: &Arc<Derived>,
        column: usize,
        kind: Kind,
        index: &Term,
    ) -> Term {
        element(
            self.derived_address(derived, column, false)
                .load(kind, index),
            index,
        )
    }

    pub fn derived_validity(
        &mut self,
        derived: &Arc<Derived>,
        column: usize,
        index: &Term,
    ) -> Term {
        element(
            call!(IsValid, self.derived_address(derived, column, true), index),
            index,
        )
    }
}

fn element(load: Term, index: &Term) -> Term {
    match *index == Term::row() {
        true => call!(Early, load),
        false => load,
    }
}
