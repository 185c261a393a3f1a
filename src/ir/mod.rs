//! Row programs as typed terms, and their two back ends: CUDA source, and code for the interpreter.
//!
//! A term is a pure function of the row's number and the program's arguments, so it is computed once however often
//! it is named, and only if something needs it. [`operations`] has all that a term can do, for both back ends.

mod bytecode;
mod cuda;
mod interpreter;
mod kind;
mod operations;
mod operators;
mod term;

use datafusion::common::HashSet;

pub(crate) use bytecode::{Bytecode, Pass};
pub(crate) use interpreter::interpreter_source;
pub(crate) use kind::Kind;
pub(crate) use operations::Op;
pub(crate) use term::{Term, call};

#[derive(Debug)]
pub(crate) struct Program {
    /// The words of its arguments.
    pub arguments: usize,
    /// Tests and stores, in their order. A row that a test drops goes no further.
    pub statements: Vec<Term>,
    pub output: Output,
}

/// What a row that passes gives.
#[derive(Debug)]
pub(crate) enum Output {
    /// An entry, for an algorithm.
    Words(Vec<Term>),
    /// An element of each array. Those of one row lie `stride` elements after those of the row before.
    Stores { stores: Vec<Store>, stride: usize },
}

#[derive(Debug)]
pub(crate) struct Store {
    pub kind: Kind,
    pub address: Term,
    pub value: Term,
}

impl Program {
    fn outputs(&self) -> Vec<&Term> {
        match &self.output {
            Output::Words(words) => words.iter().collect(),
            Output::Stores { stores, .. } => stores.iter().map(|store| &store.value).collect(),
        }
    }

    fn terms(&self) -> Vec<&Term> {
        schedule(self.statements.iter().chain(self.outputs()), |_| true)
    }

    /// How many operations a row takes.
    pub fn operations(&self) -> usize {
        let terms = self.terms().into_iter();
        terms.filter(|term| term.operation().is_some()).count()
    }
}

impl Term {
    /// The terms of `op` that it needs.
    pub fn parts_that_are(&self, op: Op) -> Vec<Term> {
        let parts = schedule([self], |_| true).into_iter();
        let parts = parts.filter(|part| part.operation().is_some_and(|of| of.op == op));
        parts.cloned().collect()
    }

    /// What a row must pass, if this statement drops the others.
    pub fn into_test(self) -> Option<Term> {
        let is_test = self.operation()?.op == Op::Keep;
        is_test.then(|| self.operands()[0].clone())
    }
}

/// `roots` in their order, each after the terms that it needs and that no earlier one did. The operands of a term are
/// left out unless it `is_opened`. The deepest comes first, so that few values are held at once.
fn schedule<'a>(
    roots: impl IntoIterator<Item = &'a Term>,
    is_opened: impl Fn(&Term) -> bool,
) -> Vec<&'a Term> {
    let (mut order, mut seen, mut pending) = (Vec::new(), HashSet::new(), Vec::new());
    for root in roots {
        pending.push((root, false));
        while let Some((term, has_operands)) = pending.pop() {
            if has_operands {
                order.push(term);
            } else if seen.insert(term) {
                pending.push((term, true));
                let first = pending.len();
                let operands = term.operands().iter().filter(|_| is_opened(term));
                pending.extend(operands.rev().map(|operand| (operand, false)));
                pending[first..].sort_by_key(|operand| operand.0.depth());
            }
        }
    }
    order
}

#[cfg(test)]
mod tests;
