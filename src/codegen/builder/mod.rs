//! Writes one row program: straight-line C++ in which each variable is set once.
//!
//! Only fixed text and numbers go into the source. Whatever a user wrote is an argument.

mod derive;
mod finish;

use std::collections::{BTreeSet, HashMap};
use std::fmt::Write;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Schema, SchemaRef};
use datafusion::common::ScalarValue;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::split_conjunction;

use super::derived::texts_of;
use super::program::{Argument, Binding, Program, argument_word};
use super::replay::{Evaluation, Trace};
use super::value::{Codes, Value, converted, is_small, kind_of};
use super::{Expr, Hoisted, Input, Lowered, Step, Supply, Unsupported, expression, resolve};
use crate::column::{Encoding, Kind, Layout, Range};
use crate::device::Buffer;

/// A column of the rows that expressions now see.
#[derive(Clone)]
enum Visible {
    Input(usize),
    /// A value, and the flag that says whether computing it failed.
    Computed(Value, Option<String>),
}

#[derive(Clone)]
pub(super) struct Builder {
    /// Whether stock DataFusion may evaluate what the device lacks, and the expressions that it does.
    pub may_visit_host: bool,
    pub by_stock: Vec<String>,
    supply: Supply,
    hoisted: Vec<Hoisted>,
    schema: SchemaRef,
    visible: Vec<Visible>,
    loaded: Vec<(usize, Value)>,
    evaluated: HashMap<(Expr, Option<String>), Value>,
    variables: HashMap<String, usize>,
    guard: Option<String>,
    /// Conditions outside which the next value is not used, though it might still fail.
    wanted: Vec<String>,
    /// The flags of the failures that are being put off, if they are.
    deferred: Option<Vec<String>>,
    flags: usize,
    given: Vec<(Binding, String)>,
    headers: BTreeSet<&'static str>,
    arguments: Vec<Argument>,
    argument_words: usize,
    raw_fields: Vec<(Kind, String)>,
    /// C++ for the row of the input columns that a row of the program reads.
    input_row: String,
    /// The variable that holds a row's entry, if that is not in memory.
    pub entry: Option<String>,
    /// Source that goes before the program's own.
    pub prelude: String,
    body: String,
    drops_rows: bool,
    trace: Trace,
}

impl Builder {
    /// A program whose rows are those of `input` that pass its steps.
    pub fn new(input: &Input) -> Lowered<Self> {
        let (mut builder, fails) = Self::before_failing(input)?;
        fails.iter().for_each(|fails| builder.fail_if(fails));
        Ok(builder)
    }

    /// The same, with a flag for the rows that are yet to fail in those steps. Only a row that passes all the filters can.
    pub fn before_failing(input: &Input) -> Lowered<(Self, Option<String>)> {
        let (mut builder, mut faults) = (Self::over_columns(input), Vec::new());
        input
            .steps
            .iter()
            .try_for_each(|step| builder.step(step, &mut faults))?;
        let fails = builder.any(faults);
        Ok((builder, fails))
    }

    /// A program with a row for each of its entries, of `words` words. The last word of an entry
    /// is the number of a row of `input` that has passed the filters.
    pub fn gathering(input: &Input, words: usize) -> Lowered<Self> {
        let mut builder = Self::over_columns(input);
        builder.input_row = builder.entry_word_code(words, words - 1);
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

    /// A whole program that gives each of its entries, of `words` words, as a struct `output`.
    pub fn copying_entries(output: &str, words: usize) -> Lowered<Program> {
        let mut builder = Self::over_entries();
        let entry: Vec<String> = (0..words)
            .map(|index| builder.entry_word(words, index))
            .collect();
        builder.finish_words(output, &entry, "")
    }

    fn over_columns(input: &Input) -> Self {
        Self {
            may_visit_host: true,
            by_stock: Vec::new(),
            supply: input.supply.clone(),
            wanted: Vec::new(),
            entry: None,
            prelude: String::new(),
            hoisted: input.hoisted.clone(),
            schema: Arc::clone(&input.schema),
            visible: (0..input.supply.layouts.len())
                .map(Visible::Input)
                .collect(),
            loaded: Vec::new(),
            evaluated: HashMap::new(),
            variables: HashMap::new(),
            guard: None,
            deferred: None,
            flags: 0,
            given: Vec::new(),
            headers: BTreeSet::from(["sql.cuh"]),
            arguments: Vec::new(),
            argument_words: 0,
            raw_fields: Vec::new(),
            input_row: "row".into(),
            body: String::new(),
            drops_rows: false,
            trace: Trace::new(&input.schema),
        }
    }

    fn step(&mut self, step: &Step, faults: &mut Vec<String>) -> Lowered<()> {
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
        if self.supply.layouts[input].is_none() {
            return Err(Unsupported::of_type(self.schema.field(index).data_type()));
        }
        let value = self.read(input, None)?;
        self.loaded.push((input, value.clone()));
        Ok(value)
    }

    /// The input's column at `input`, on this program's row or else on the one whose number is `at`.
    pub fn read(&mut self, input: usize, at: Option<&str>) -> Lowered<Value> {
        let layout = self.supply.layouts[input].clone();
        let layout =
            layout.ok_or_else(|| Unsupported(format!("column {input} is not on the device")))?;
        let row = at.unwrap_or(&self.input_row).to_owned();
        let load = |builder: &mut Self, kind, code| match at {
            None => builder.load(kind, code),
            Some(_) => builder.variable(kind, code),
        };
        let (values, validity) = self.addresses(input, &layout);
        let stored = layout.stored();
        let stored = load(
            self,
            stored,
            format!("sql::array<{}>({values})[{row}]", stored.name()),
        );
        let valid = validity.map(|validity| {
            load(
                self,
                Kind::Bool,
                format!("!{validity} || sql::array<bool>({validity})[{row}]"),
            )
        });
        let value = match &layout.encoding {
            Encoding::Plain => self.value(&layout.data_type, stored, None)?,
            Encoding::Narrow(range) => self.widen(&layout.data_type, *range, &stored)?,
            Encoding::Dictionary(dictionary) => {
                let codes = Codes::Stored(Arc::clone(dictionary));
                self.look_up(&layout.data_type, &codes, &stored)?
            }
        };
        Ok(Value { valid, ..value })
    }

    /// C++ for the addresses of the input's column at `input`: of its values and, if it is nullable, of its validity or 0.
    pub fn addresses(&mut self, input: usize, layout: &Layout) -> (String, Option<String>) {
        let values = self.argument(Argument::Values(input, layout.stored()));
        (
            values,
            layout
                .nullable
                .then(|| self.argument(Argument::Validity(input))),
        )
    }

    /// The integer that lies `distance` above the least value of `range`.
    pub fn widen(&mut self, data_type: &DataType, range: Range, distance: &str) -> Lowered<Value> {
        let kind = kind_of(data_type)?;
        let low = self.word(range.least as u64);
        let code = if kind != Kind::I128 {
            format!("{low} + {distance}")
        } else if range.is_within(Range::new(i64::MIN.into(), i64::MAX.into())) {
            format!("(i64)({low} + {distance})")
        } else {
            format!(
                "sql::from_words({low}, {}) + {distance}",
                self.word((range.least >> 64) as u64)
            )
        };
        Ok(Value {
            range: Some(range),
            ..self.value(data_type, code, None)?
        })
    }

    /// The text that `code` stands for.
    pub fn look_up(&mut self, data_type: &DataType, codes: &Codes, code: &str) -> Lowered<Value> {
        let views = match codes {
            Codes::Stored(dictionary) => self.buffer(&dictionary.views),
            Codes::Derived(derived, _) => texts_of(self, derived),
        };
        let code = self.variable(Kind::U64, code);
        let value = self.value(
            data_type,
            format!("sql::array<sql::Text>({views})[{code}]"),
            None,
        )?;
        Ok(Value {
            coded: Some((code, codes.clone())),
            ..value
        })
    }

    /// Reads `code`, a load that depends only on `row` and arguments, ahead of the row's other work.
    fn load(&mut self, kind: Kind, code: String) -> String {
        let known = self.raw_fields.iter().position(|field| field.1 == code);
        let index = known.unwrap_or_else(|| {
            self.raw_fields.push((kind, code));
            self.raw_fields.len() - 1
        });
        format!("raw.r{index}")
    }

    /// A word of this row's entry, where entries have `words` words.
    pub fn entry_word(&mut self, words: usize, index: usize) -> String {
        if let Some(entry) = &self.entry {
            return format!("{entry}.words[{index}]");
        }
        let code = self.entry_word_code(words, index);
        self.load(Kind::U64, code)
    }

    fn entry_word_code(&mut self, words: usize, index: usize) -> String {
        format!(
            "sql::array<u64>({})[row * {words} + {index}]",
            self.binding(Binding::Entries)
        )
    }

    /// A variable that holds `code`. The same code gives the same variable.
    pub fn variable(&mut self, kind: Kind, code: impl AsRef<str>) -> String {
        match is_small(kind) {
            true => self.variable_of("i32", converted(kind, code.as_ref())),
            false => self.variable_of(kind.name(), code),
        }
    }

    /// As [`Self::variable`], for any C++ type.
    pub fn variable_of(&mut self, type_name: &str, code: impl AsRef<str>) -> String {
        let (count, code) = (self.variables.len(), code.as_ref());
        let variable = self
            .variables
            .entry(format!("{type_name}={code}"))
            .or_insert_with(|| {
                let _ = writeln!(self.body, "    const {type_name} v{count} = {code};");
                count
            });
        format!("v{variable}")
    }

    /// A value of type `data_type` that `code` computes.
    pub fn value(
        &mut self,
        data_type: &DataType,
        code: impl AsRef<str>,
        valid: Option<String>,
    ) -> Lowered<Value> {
        let code = self.variable(kind_of(data_type)?, code);
        Value::new(data_type, code, valid)
    }

    /// A variable that is true where all of `conditions` are, unless there are none.
    pub fn all<'a>(
        &mut self,
        conditions: impl IntoIterator<Item = &'a Option<String>>,
    ) -> Option<String> {
        let conditions: BTreeSet<&str> = conditions
            .into_iter()
            .filter_map(Option::as_deref)
            .collect();
        match Vec::from_iter(conditions)[..] {
            [] => None,
            [only] => Some(only.to_owned()),
            ref several => Some(self.variable(Kind::Bool, several.join(" & "))),
        }
    }

    /// Appends a statement.
    pub fn statement(&mut self, code: impl AsRef<str>) {
        let _ = writeln!(self.body, "    {};", code.as_ref());
    }

    /// Drops the rows where `condition` is false.
    pub fn keep_if(&mut self, condition: &str) {
        self.statement(format!("if (!({condition})) return false"));
        self.drops_rows = true;
    }

    pub fn drops_rows(&self) -> bool {
        self.drops_rows
    }

    /// Runs `write`, whose code will fail only on rows where `condition` is true. It still runs on
    /// the others, so it must be harmless on any operands.
    pub fn guarded<T>(&mut self, condition: &str, write: impl FnOnce(&mut Self) -> T) -> T {
        let outer = self.guard.clone();
        self.guard = self.all([&outer, &Some(format!("({condition})"))]);
        let result = write(self);
        self.guard = outer;
        result
    }

    /// Fails the query on a row where `condition` holds, unless a guard excludes the row. The host
    /// then evaluates the row with stock DataFusion, whose error it reports.
    pub fn fail_if(&mut self, condition: &str) {
        let fails = format!(
            "{} & ({condition})",
            self.guard.as_deref().unwrap_or("true")
        );
        if self.deferred.is_some() {
            let flag = self.flag(fails);
            return self.deferred.get_or_insert_default().push(flag);
        }
        let faults = self.binding(Binding::Faults);
        self.statement(format!("if ({fails}) return sql::fail({faults}, row)"));
    }

    /// Runs `write`, and gives a flag for the rows on which its code would have failed.
    pub fn deferring_faults<T>(
        &mut self,
        write: impl FnOnce(&mut Self) -> T,
    ) -> (T, Option<String>) {
        self.deferred = Some(Vec::new());
        let result = write(self);
        let faults = self.deferred.take().unwrap_or_default();
        (result, self.any(faults))
    }

    /// A variable that holds `condition`, and is too cheap to count as an operation.
    pub fn flag(&mut self, condition: String) -> String {
        self.flags += 1;
        let flag = format!("f{}", self.flags);
        self.statement(format!("const bool {flag} = {condition}"));
        flag
    }

    /// A flag that is true where any of `flags` is, unless there are none.
    pub fn any(&mut self, flags: impl IntoIterator<Item = String>) -> Option<String> {
        flags
            .into_iter()
            .reduce(|a, b| self.flag(format!("{a} | {b}")))
    }

    /// Sets the error for a failure that is not an expression's.
    pub fn describe_failure(&mut self, message: &'static str) {
        self.trace.failure = Some(message);
    }

    /// The same, unless a likelier failure has been described, or is later.
    pub fn describe_rare_failure(&mut self, message: &'static str) {
        self.trace.failure.get_or_insert(message);
    }

    /// Includes a file of `kernels/`.
    pub fn include(&mut self, header: &'static str) {
        self.headers.insert(header);
    }

    /// C++ for the `u64` that `argument` starts with.
    fn argument(&mut self, argument: Argument) -> String {
        let first = self.argument_words;
        self.argument_words += argument.words();
        self.arguments.push(argument);
        argument_word(first)
    }

    /// C++ for a `u64` argument that holds `word`.
    pub fn word(&mut self, word: u64) -> String {
        self.argument(Argument::Word(word))
    }

    /// C++ for a `u64` argument that holds the address of a copy of `bytes`, aligned to 16.
    pub fn constant(&mut self, bytes: Vec<u8>) -> String {
        self.argument(Argument::Constant(bytes))
    }

    /// C++ for a `u64` argument that holds the address of `buffer`.
    pub fn buffer(&mut self, buffer: &Arc<Buffer>) -> String {
        self.argument(Argument::Buffer(Arc::clone(buffer)))
    }

    /// C++ for a `u64` argument that each run of the program sets.
    pub fn binding(&mut self, slot: Binding) -> String {
        if let Some((_, word)) = self.given.iter().find(|given| given.0 == slot) {
            return word.clone();
        }
        let word = self.argument(Argument::Bound(slot));
        self.given.push((slot, word.clone()));
        word
    }

    /// A literal, passed as arguments.
    pub fn literal(&mut self, literal: &ScalarValue) -> Lowered<Value> {
        let valid = literal.is_null().then(|| "false".to_owned());
        let first = self.argument_words;
        let value = self.scalar(&literal.data_type(), first, valid)?;
        self.argument(Argument::Scalar(value.kind, literal.clone()));
        // A range changes the source, so only wide decimals get one, which saves them 128-bit
        // arithmetic, and it is coarse.
        let integer = super::program::integer_of(literal).filter(|_| value.kind == Kind::I128);
        let ranges = [Kind::I16, Kind::I32, Kind::I64]
            .into_iter()
            .filter_map(Kind::range);
        let mut ranges =
            ranges.filter(|range| integer.is_some_and(|n| Range::new(n, n).is_within(*range)));
        let range = ranges.find(|range| value.kind.range().is_some_and(|all| range.is_within(all)));
        Ok(Value { range, ..value })
    }

    /// The value of an expression that reads no column, which the host evaluates before each run.
    pub fn evaluated_on_host(&mut self, expr: &Expr, data_type: &DataType) -> Lowered<Value> {
        let first = self.argument_words;
        let argument = Argument::Evaluated(kind_of(data_type)?, Arc::clone(expr));
        let valid = self.variable(Kind::Bool, argument_word(first + argument.words() - 1));
        self.argument(argument);
        self.scalar(data_type, first, Some(valid))
    }

    fn scalar(
        &mut self,
        data_type: &DataType,
        first: usize,
        valid: Option<String>,
    ) -> Lowered<Value> {
        let words = kind_of(data_type)?.bytes().div_ceil(8);
        let words: Vec<_> = (first..first + words).map(argument_word).collect();
        self.value_of_words(data_type, &words, valid)
    }

    /// The value whose bytes are the first ones of `words`.
    pub fn value_of_words(
        &mut self,
        data_type: &DataType,
        words: &[String],
        valid: Option<String>,
    ) -> Lowered<Value> {
        let (kind, words) = (kind_of(data_type)?, words.join(", "));
        let code = match kind {
            Kind::F32 => format!("bit_cast<f32>((u32)({words}))"),
            Kind::F64 => format!("bit_cast<f64>({words})"),
            Kind::I128 => format!("sql::from_words({words})"),
            Kind::I256 | Kind::Text => format!("{{{words}}}"),
            _ => words,
        };
        self.value(data_type, code, valid)
    }
}
