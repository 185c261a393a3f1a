//! Writes one row program.
//!
//! Only fixed numbers go into its terms. Whatever a user wrote is an argument.

mod arguments;
mod derive;
mod finish;
mod probes;

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Schema, SchemaRef};
use datafusion::common::HashMap;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::split_conjunction;

use super::derived::texts_of;
use super::program::{Argument, Binding, Program};
use super::replay::{Evaluation, Trace};
use super::value::{Codes, Value, kind_of, or_true};
use super::{Expr, Hoisted, Input, InputLayout, Lowered, Step, Unsupported, expression, resolve};
use crate::column::{Encoding, Kind, Layout, Range};
use crate::ir::{Op, Term, call};

/// A column of the rows that expressions now see.
#[derive(Clone)]
enum Visible {
    Input(usize),
    /// A value, and whether computing it failed.
    Computed(Value, Option<Term>),
}

#[derive(Clone)]
pub(super) struct Builder {
    /// Whether stock DataFusion may evaluate what the device lacks, and the expressions that it does.
    pub may_visit_host: bool,
    pub by_stock: Vec<String>,
    /// Whether no other program computes the same rows, so that they may have random values.
    may_draw: bool,
    layout: InputLayout,
    hoisted: Vec<Hoisted>,
    schema: SchemaRef,
    visible: Vec<Visible>,
    loaded: Vec<(usize, Value)>,
    evaluated: HashMap<(Expr, Option<Term>), Value>,
    guard: Option<Term>,
    /// Conditions outside which the next value is not used, though it might still fail.
    wanted: Vec<Term>,
    /// Where the failures that are being put off happen, if they are.
    deferred: Option<Vec<Term>>,
    given: Vec<(Binding, Term)>,
    arguments: Vec<Argument>,
    argument_words: usize,
    /// The row of the input columns that a row of the program reads.
    input_row: Term,
    statements: Vec<Term>,
    drops_rows: bool,
    trace: Trace,
}

impl Builder {
    /// A program whose rows are those of `input` that pass its steps.
    pub fn new(input: &Input) -> Lowered<Self> {
        Self::over_rows(input)?.after_steps(input)
    }

    /// The same, for one that may [draw](Self::draw).
    pub fn drawing(input: &Input) -> Lowered<Self> {
        let builder = Self {
            may_draw: true,
            ..Self::over_rows(input)?
        };
        builder.after_steps(input)
    }

    /// As [`Self::new`], with which rows are yet to fail in those steps. Only a row that passes all the filters can.
    pub fn before_failing(input: &Input) -> Lowered<(Self, Option<Term>)> {
        let mut builder = Self::over_rows(input)?;
        let fails = builder.steps(input)?;
        Ok((builder, fails))
    }

    fn steps(&mut self, input: &Input) -> Lowered<Option<Term>> {
        let mut faults = Vec::new();
        input
            .steps
            .iter()
            .try_for_each(|step| self.step(step, &mut faults))?;
        Ok(Term::any(faults))
    }

    fn after_steps(mut self, input: &Input) -> Lowered<Self> {
        if let Some(fails) = self.steps(input)? {
            self.fail_if(&fails);
        }
        Ok(self)
    }

    /// A program with a row for each of its entries, of `words` words. The last word of an entry
    /// is the number of a row of `input` that has passed the filters.
    pub fn gathering(input: &Input, words: usize) -> Lowered<Self> {
        let row = |builder: &mut Self| builder.entry_word(words, words - 1);
        let mut builder = Self::over_known_rows(input, &row)?;
        let mut projections = input
            .steps
            .iter()
            .filter(|step| matches!(step, Step::Project(..)));
        projections.try_for_each(|step| builder.step(step, &mut Vec::new()))?;
        Ok(builder)
    }

    /// A program that reads no columns, but has a row for each of its entries.
    pub fn over_entries() -> Self {
        Self::over_columns(&Input::on_host(Arc::new(Schema::empty()), Vec::new()))
    }

    /// A whole program that gives each of its entries, of `words` words, as it is.
    pub fn copying_entries(words: usize) -> Lowered<Program> {
        let mut builder = Self::over_entries();
        let entry = Vec::from_iter((0..words).map(|index| builder.entry_word(words, index)));
        builder.finish_words(entry)
    }

    fn over_columns(input: &Input) -> Self {
        Self {
            may_visit_host: true,
            may_draw: false,
            by_stock: Vec::new(),
            layout: input.layout.clone(),
            wanted: Vec::new(),
            hoisted: input.hoisted.clone(),
            schema: Arc::clone(&input.schema),
            visible: (0..input.layout.layouts.len())
                .map(Visible::Input)
                .collect(),
            loaded: Vec::new(),
            evaluated: HashMap::new(),
            guard: None,
            deferred: None,
            given: Vec::new(),
            arguments: Vec::new(),
            argument_words: 0,
            input_row: Term::row(),
            statements: Vec::new(),
            drops_rows: false,
            trace: Trace::new(&input.schema),
        }
    }

    fn step(&mut self, step: &Step, faults: &mut Vec<Term>) -> Lowered<()> {
        match step {
            Step::Filter(predicate) => {
                // The terms that visit the host come last, so that fewer rows do.
                let mut terms = split_conjunction(predicate);
                for may_visit_host in [false, true] {
                    self.may_visit_host = may_visit_host;
                    for term in std::mem::take(&mut terms) {
                        match self.attempt(|builder| expression::verdict(builder, term)) {
                            Ok(verdict) => {
                                self.keep_if(&verdict.stays);
                                faults.extend(verdict.fails);
                            }
                            Err(reason) if may_visit_host => return Err(reason),
                            Err(_) => terms.push(term),
                        }
                    }
                }
            }
            Step::Project(expressions, schema) => {
                let visible = expressions.iter().map(|expr| {
                    if let Some(column) = expr.downcast_ref::<Column>() {
                        return self.visible(column.index());
                    }
                    let (value, fails) =
                        self.deferring_faults(|builder| expression::compile(builder, expr));
                    faults.extend(fails.clone());
                    Ok(Visible::Computed(value?, fails))
                });
                self.visible = visible.collect::<Lowered<_>>()?;
                self.schema = Arc::clone(schema);
            }
        }
        self.trace.evaluations.push(Evaluation::Step(step.clone()));
        Ok(())
    }

    /// The value of an operator's own expression. It fails only on rows where `filter` is true.
    pub fn evaluate(&mut self, expr: &Expr, filter: Option<&Expr>) -> Lowered<Value> {
        self.carry(expr, filter)?.flat()
    }

    /// The same, for a value that is only passed on, and so may be nested.
    pub fn carry(&mut self, expr: &Expr, filter: Option<&Expr>) -> Lowered<Value> {
        let expr = &resolve(&self.hoisted, expr, filter);
        let filter = filter.map(|filter| resolve(&self.hoisted, filter, None));
        let guard = filter
            .as_ref()
            .map(|filter| self.evaluate(filter, None))
            .transpose()?
            .map(|filter| filter.is_true());
        let key = (Arc::clone(expr), guard);
        if let Some(value) = self.evaluated.get(&key) {
            return Ok(value.clone());
        }
        let value = match &key.1 {
            Some(guard) => self.guarded(guard, |builder| expression::compile(builder, expr))?,
            None => expression::compile(self, expr)?,
        };
        self.trace
            .evaluations
            .push(Evaluation::Expr(Arc::clone(expr), filter));
        self.evaluated.insert(key, value.clone());
        Ok(value)
    }

    /// The schema that expressions now refer to.
    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn visible(&self, index: usize) -> Lowered<Visible> {
        let column = self.visible.get(index).cloned();
        column.ok_or_else(|| Unsupported(format!("column {index} is not in the input")))
    }

    /// The column at `index` of [`Self::schema`].
    pub fn column(&mut self, index: usize) -> Lowered<Value> {
        let input = match self.visible(index)? {
            Visible::Computed(value, fails) => {
                if let Some(fails) = fails.filter(|_| self.deferred.is_some()) {
                    self.fail_if(&fails);
                }
                return Ok(value);
            }
            Visible::Input(input) => input,
        };
        if let Some((_, value)) = self.loaded.iter().find(|loaded| loaded.0 == input) {
            return Ok(value.clone());
        }
        if self.layout.layouts[input].is_none() {
            return Err(Unsupported::of_type(self.schema.field(index).data_type()));
        }
        let value = self.read(input, None)?;
        self.loaded.push((input, value.clone()));
        Ok(value)
    }

    /// The input's column at `input`, on this program's row or else on the one whose number is `at`.
    pub fn read(&mut self, input: usize, at: Option<&Term>) -> Lowered<Value> {
        let layout = self.layout.layouts[input].clone();
        let layout =
            layout.ok_or_else(|| Unsupported(format!("column {input} is not on the device")))?;
        let row = at.unwrap_or(&self.input_row).clone();
        let (stored, valid) = if layout.is_packed {
            let mut load = |is_validity, bits: u32| {
                let first = self.argument(Argument::FirstBit(input, is_validity));
                call!(LoadBits, first, &row, self.word(bits.into()))
            };
            let valid = layout.nullable.then(|| load(true, 1).is_not(0));
            (load(false, layout.bits()), valid)
        } else {
            let (values, validity) = self.addresses(input, &layout);
            let valid = validity.map(|validity| call!(IsValid, validity, &row));
            (values.load(layout.stored(), &row), valid)
        };
        let load = |term| match at {
            None => call!(Early, term),
            Some(_) => term,
        };
        let (stored, valid) = (load(stored), valid.map(load));
        Ok(Value {
            valid,
            ..self.decoded(&layout, &stored)?
        })
    }

    /// The value that a column of `layout` has `stored`.
    fn decoded(&mut self, layout: &Layout, stored: &Term) -> Lowered<Value> {
        match &layout.encoding {
            Encoding::Plain => Value::new(&layout.data_type, stored, None),
            Encoding::Narrow(range) => self.widen(&layout.data_type, *range, stored),
            Encoding::Dictionary(dictionary) => {
                let codes = Codes::Stored(Arc::clone(dictionary));
                self.look_up(&layout.data_type, &codes, stored)
            }
        }
    }

    /// The addresses of the input's column at `input`: of its values and, if it is nullable, of its validity or 0.
    pub fn addresses(&mut self, input: usize, layout: &Layout) -> (Term, Option<Term>) {
        let values = self.argument(Argument::Values(input, layout.stored()));
        let validity = layout
            .nullable
            .then(|| self.argument(Argument::Validity(input)));
        (values, validity)
    }

    /// In the input's ascending words at `input`: the first row from `start` to `end` that is at least `target` or,
    /// if `is_past`, above it. They are compared as values of `kind`.
    pub fn search(
        &mut self,
        input: usize,
        [start, end]: [Term; 2],
        (kind, target): (Kind, Term),
        is_past: bool,
    ) -> Term {
        let mut operands = vec![self.argument(Argument::Values(input, Kind::U64)), 0.into()];
        operands.extend([false, false, is_past].map(Term::from));
        operands.extend([start, end, target, true.into()]);
        Term::apply_for(Op::Edge, kind, operands)
    }

    /// The integer that lies `distance` above the least value of `range`.
    pub fn widen(&mut self, data_type: &DataType, range: Range, distance: &Term) -> Lowered<Value> {
        let low = self.word(range.least as u64);
        let term = if kind_of(data_type)? != Kind::I128 {
            low + distance
        } else if range.is_within(Range::new(i64::MIN.into(), i64::MAX.into())) {
            (low + distance).to(Kind::I64)
        } else {
            call!(I128OfWords, low, self.word((range.least >> 64) as u64)) + distance
        };
        Ok(Value {
            range: Some(range),
            ..Value::new(data_type, term, None)?
        })
    }

    /// The text that `code` stands for.
    pub fn look_up(&mut self, data_type: &DataType, codes: &Codes, code: &Term) -> Lowered<Value> {
        let views = match codes {
            Codes::Stored(dictionary) => self.buffer(&dictionary.views),
            Codes::Derived(derived, _) => texts_of(self, derived),
        };
        let code = code.to(Kind::U64);
        let value = Value::new(data_type, views.load(Kind::Text, &code), None)?;
        Ok(Value {
            coded: Some((code, codes.clone())),
            ..value
        })
    }

    /// A word of this row's entry, where entries have `words` words.
    pub fn entry_word(&mut self, words: usize, index: usize) -> Term {
        let entries = self.binding(Binding::Entries);
        call!(Early, entries.load(Kind::U64, Term::row() * words + index))
    }

    /// The address of the entry of the row whose number is `at`.
    pub fn entry_at(&mut self, words: usize, at: &Term) -> Term {
        self.binding(Binding::Entries) + at * (8 * words)
    }

    /// Appends a store.
    pub fn statement(&mut self, statement: Term) {
        self.statements.push(statement);
    }

    /// Drops the rows where `condition` is false.
    pub fn keep_if(&mut self, condition: &Term) {
        self.statement(call!(Keep, condition));
        self.drops_rows = true;
    }

    pub fn drops_rows(&self) -> bool {
        self.drops_rows
    }

    /// Runs `write`, whose terms will fail only on rows where `condition` is true. They are still computed on
    /// the others, so they must be harmless on any operands.
    pub fn guarded<T>(&mut self, condition: &Term, write: impl FnOnce(&mut Self) -> T) -> T {
        let inner = or_true(&self.guard) & condition;
        let outer = self.guard.replace(inner);
        let result = write(self);
        self.guard = outer;
        result
    }

    /// Fails the query on a row where `condition` holds, unless a guard excludes the row. The host
    /// then evaluates the row with stock DataFusion, whose error it reports.
    pub fn fail_if(&mut self, condition: &Term) {
        let fails = or_true(&self.guard) & condition;
        if let Some(deferred) = &mut self.deferred {
            return deferred.push(fails);
        }
        let faults = self.binding(Binding::Faults);
        self.statement(call!(Fail, fails, faults, Term::row()));
    }

    /// Runs `write`, and says on which rows its terms would have failed.
    pub fn deferring_faults<T>(&mut self, write: impl FnOnce(&mut Self) -> T) -> (T, Option<Term>) {
        self.deferred = Some(Vec::new());
        let result = write(self);
        (result, Term::any(self.deferred.take().unwrap_or_default()))
    }

    /// Sets the error for a failure that is not an expression's.
    pub fn describe_failure(&mut self, message: &'static str) {
        self.trace.failure = Some(message);
    }

    /// The same, unless a likelier failure has been described, or is later.
    pub fn describe_rare_failure(&mut self, message: &'static str) {
        self.trace.failure.get_or_insert(message);
    }
}
