//! The programs of an aggregate.
//!
//! Each row becomes an entry: its packed keys, then its contribution to every accumulator. A table
//! folds the entries of each group, and a last program turns them into the output columns.

mod call;
mod cells;
mod collector;
mod frame;
mod functions;
mod statistics;

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Schema, SchemaRef};
use datafusion::common::Result;
use datafusion::logical_expr::Volatility;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_expr::expressions::CastExpr;
use datafusion::physical_plan::aggregates::PhysicalGroupBy;

use self::call::{Call, Finish, Group, or_else};
use self::cells::Cells;
use self::collector::{CollectorBuilder, CollectorKey};
use self::functions::Function;
use super::builder::Builder;
use super::derived::result_of_none;
use super::expression::fields_of;
use super::packing::Packing;
use super::program::Binding;
use super::value::Value;
use super::{Expr, Input, Lowered, Materialize, Program, Unsupported, refuse, resolve};
use crate::column::{DeviceBatch, Kind, Range};
use crate::device::Stream;
use crate::ir::Term;
use crate::primitives::Accumulator;

pub(crate) use cells::TableCode;
pub(crate) use collector::Collector;
pub(super) use frame::FrameFold;

/// Bounds the time to compile a kernel, and the registers that it needs.
const MAX_ENTRY_WORDS: usize = 400;
/// Each is a pass over the input.
const MAX_GROUPING_SETS: usize = 4096;

/// What an aggregate computes.
#[derive(Clone, Debug)]
pub(crate) struct AggregationSpec {
    pub group_by: PhysicalGroupBy,
    pub calls: Vec<Arc<AggregateFunctionExpr>>,
    pub filters: Vec<Option<Expr>>,
    /// Whether the input is keys and DataFusion's partial states, and not rows.
    pub reads_state: bool,
    pub writes_state: bool,
    pub repeatable_sums: bool,
    pub schema: SchemaRef,
}

/// Whether `call` is a sum or an average of floats.
pub(crate) fn sums_floats(call: &AggregateFunctionExpr) -> bool {
    call.field().data_type().is_floating()
        && matches!(Function::of(call), Ok(Function::Sum | Function::Average))
}

/// The arguments of `call`. Those of `count(DISTINCT (a, b))` are the struct's fields.
fn flat_arguments(call: &AggregateFunctionExpr) -> Vec<Expr> {
    let arguments = call.expressions();
    let counts_distinct = call.is_distinct() && matches!(Function::of(call), Ok(Function::Count));
    match &arguments[..] {
        [tuple] if counts_distinct => fields_of(tuple, &Schema::empty()).unwrap_or(arguments),
        _ => arguments,
    }
}

impl AggregationSpec {
    /// Whether it is sure to make of any rows what `other` does. DataFusion compares calls by little more than their names.
    pub fn is_same(&self, other: &Self) -> bool {
        let is_same = |(a, b): (&Arc<AggregateFunctionExpr>, &Arc<AggregateFunctionExpr>)| {
            let rest = |call: &AggregateFunctionExpr| {
                (
                    call.is_distinct(),
                    call.ignore_nulls(),
                    call.is_reversed(),
                    call.order_bys().to_vec(),
                )
            };
            a == b && rest(a) == rest(b) && a.fun().signature().volatility != Volatility::Volatile
        };
        let modes = |spec: &Self| {
            (
                spec.reads_state,
                spec.writes_state,
                spec.repeatable_sums,
                spec.calls.len(),
            )
        };
        modes(self) == modes(other)
            && (&self.group_by, &self.filters, &self.schema)
                == (&other.group_by, &other.filters, &other.schema)
            && self.calls.iter().zip(&other.calls).all(is_same)
    }

    /// Whether each group is whole when its rows end, also if stages exchange states `in_stages`.
    pub fn can_stream(&self, in_stages: bool) -> bool {
        self.calls.iter().all(|call| {
            let is_simple = |function: Function| {
                !function.sorts_values() && (function.has_exact_state() || !in_stages)
            };
            !call.is_distinct() && Function::of(call).is_ok_and(is_simple)
        })
    }

    /// The expressions that the aggregate evaluates, each with the filter that guards it.
    pub fn expressions(&self) -> Vec<(Expr, Option<Expr>)> {
        let mut all: Vec<_> = self
            .group_by
            .input_exprs()
            .into_iter()
            .map(|key| (key, None))
            .collect();
        for (call, filter) in self
            .calls
            .iter()
            .zip(&self.filters)
            .filter(|_| !self.reads_state)
        {
            let order = call.order_bys().iter().map(|key| Arc::clone(&key.expr));
            all.extend(filter.clone().map(|filter| (filter, None)));
            all.extend(
                flat_arguments(call)
                    .into_iter()
                    .chain(order)
                    .map(|expr| (expr, filter.clone())),
            );
        }
        all
    }
}

#[derive(Debug)]
pub(crate) struct Aggregation {
    pub table: TableCode,
    /// Gives an entry for each row. It runs once for each of `grouping_ids`, as the collectors do.
    pub rows: Program,
    pub grouping_ids: Vec<u64>,
    /// Gives an entry that holds no row, for each of the grouping sets that have a group even then.
    pub empty_groups: Option<(Program, Vec<u64>)>,
    pub collectors: Vec<Collector>,
    /// Reads the table's entries.
    pub finish: Materialize,
}

impl Aggregation {
    pub fn new(spec: &AggregationSpec, input: &Input) -> Lowered<Self> {
        Self::without_keys(spec, input, &[])
    }

    /// It does not group by a key that is `determined` to be a column of the input, but reads that from one of the
    /// group's rows. So it takes one batch, and its `finish` reads that too.
    pub fn without_keys(
        spec: &AggregationSpec,
        input: &Input,
        determined: &[Option<usize>],
    ) -> Lowered<Self> {
        let sets = GroupingSets {
            determined: determined.to_vec(),
            ..GroupingSets::new(spec)?
        };
        let (mut rows, keys) = sets.keyed_rows(spec, input)?;
        let packing = Packing::of_keys(&keys);
        let key_words = packing.pack(&mut rows, keys.iter().map(Some));

        let mut stages = Stages {
            spec,
            input,
            sets: &sets,
            packing: &packing,
            rows,
            collectors: Vec::new(),
            cells: Cells::default(),
            next_state: keys.len(),
        };
        let calls = spec.calls.iter().zip(&spec.filters);
        let finishes = calls
            .map(|(call, filter)| stages.add(call, filter.as_ref()))
            .collect::<Lowered<Vec<_>>>()?;
        let Stages {
            rows,
            collectors,
            mut cells,
            ..
        } = stages;
        let row =
            (!determined.is_empty()).then(|| cells.add(0, Accumulator::MaxWord, vec![Term::row()]));

        let table = cells.table(&packing);
        let entry_words = table.entry_words();
        let counted_words = entry_words - cells.spare_words();
        if !(1..=MAX_ENTRY_WORDS).contains(&counted_words) {
            return Err(Unsupported(format!(
                "its keys and accumulators take {counted_words} words, and the device takes 1 to {MAX_ENTRY_WORDS}"
            )));
        }
        let word = |builder: &mut Builder, index| builder.entry_word(entry_words, index);
        let mut builder = match row {
            Some(row) => {
                Builder::over_known_rows(input, &|builder| word(builder, packing.words() + row))?
            }
            None => Builder::over_entries(),
        };
        let mut columns = (0..keys.len())
            .map(|key| packing.unpack(&mut builder, key, None, word))
            .collect::<Lowered<Vec<_>>>()?;
        for (key, source) in determined.iter().enumerate() {
            if let Some(source) = source {
                columns.insert(key, as_key(builder.column(*source)?));
            }
        }
        for finish in &finishes {
            columns.extend(finish(&mut Group {
                builder: &mut builder,
                key_words: packing.words(),
                entry_words,
            })?);
        }
        conform(
            &mut columns,
            spec.schema.fields().iter().map(|field| field.data_type()),
        )?;

        let collectors = collectors
            .into_iter()
            .enumerate()
            .map(|(index, collector)| collector.finish(cells.contribution(Some(index + 1))));
        Ok(Self {
            table,
            rows: rows.finish_words([key_words, cells.contribution(Some(0))].concat())?,
            empty_groups: sets.empty_groups(&packing, &cells)?,
            grouping_ids: sets.ids,
            collectors: collectors.collect::<Lowered<_>>()?,
            finish: Materialize::plain(builder, &columns)?,
        })
    }

    /// `batch` with the derived columns of all that read it. They take memory that adding to a table cannot count on.
    pub fn derive(&self, stream: &Stream, batch: DeviceBatch) -> Result<DeviceBatch> {
        let mut collects = self.collectors.iter().map(|each| &each.collect);
        collects.try_fold(self.rows.derive(stream, batch)?, |batch, each| {
            each.derive(stream, batch)
        })
    }

    /// The input columns that any of the programs reads.
    pub fn columns(&self) -> impl Iterator<Item = usize> {
        self.rows.columns().chain(
            self.collectors
                .iter()
                .flat_map(|collector| collector.collect.columns()),
        )
    }
}

/// `value`, as the key of its group: -0.0 is in that of 0.0.
fn as_key(mut value: Value) -> Value {
    if value.kind.is_float() {
        value.term = value.term.is_not(0).or_zero(&value.term);
    }
    value
}

/// Gives `columns` their `types`, which may differ only in how the host stores them.
fn conform<'a>(
    columns: &mut [Value],
    types: impl IntoIterator<Item = &'a DataType>,
) -> Lowered<()> {
    let types = Vec::from_iter(types);
    if !types
        .iter()
        .map(|data_type| Kind::of(data_type))
        .eq(columns.iter().map(|column| Some(column.kind)))
    {
        return Err(Unsupported(format!(
            "the device cannot give columns of {types:?}"
        )));
    }
    for (column, data_type) in columns.iter_mut().zip(types) {
        column.data_type = data_type.clone();
    }
    Ok(())
}

/// An argument of `function`. A statistic of integers takes them before their cast to doubles, and so knows that
/// their products cannot overflow. So does an average, if that cast is exact.
fn argument(
    rows: &mut Builder,
    input: &Input,
    function: Function,
    expr: &Expr,
    filter: Option<&Expr>,
) -> Lowered<Value> {
    if matches!(function, Function::Average | Function::Statistic(_))
        && let Some(cast) = resolve(&input.hoisted, expr, filter).downcast_ref::<CastExpr>()
        && *cast.cast_type() == DataType::Float64
        && cast.expr().data_type(rows.schema())?.is_integer()
    {
        let integer = rows.evaluate(cast.expr(), filter)?;
        let is_exact = |range: Range| range.is_within(Range::new(-1 << 53, 1 << 53));
        if function != Function::Average || integer.bounds().is_some_and(is_exact) {
            return Ok(integer);
        }
    }
    match function {
        Function::Count | Function::First | Function::Last | Function::Any => {
            rows.carry(expr, filter)
        }
        _ => rows.evaluate(expr, filter),
    }
}

/// The programs that feed the table, while functions are added to them. Stage 0 is the rows.
struct Stages<'a> {
    spec: &'a AggregationSpec,
    input: &'a Input,
    sets: &'a GroupingSets,
    packing: &'a Packing,
    rows: Builder,
    collectors: Vec<CollectorBuilder>,
    cells: Cells,
    /// The input column at which the next function's state starts.
    next_state: usize,
}

impl Stages<'_> {
    fn add(&mut self, expr: &AggregateFunctionExpr, filter: Option<&Expr>) -> Lowered<Finish> {
        let (spec, function) = (self.spec, Function::of(expr)?);
        let is_distinct = expr.is_distinct() && function.heeds_distinct()?;
        let is_sorted = function.sorts_values();
        let is_scalar = spec.group_by.is_true_no_grouping();
        let mut state = Vec::new();
        if spec.reads_state || spec.writes_state {
            if expr.is_distinct() || !function.has_state() {
                return refuse(format!("the partial state of {}", expr.name()));
            }
            state.extend(
                expr.state_fields()?
                    .iter()
                    .map(|field| field.data_type().clone()),
            );
        }

        let (mut stage, mut passes, mut order) = (0, None, Vec::new());
        let arguments = if spec.reads_state {
            let columns = self.next_state..self.next_state + state.len();
            self.next_state = columns.end;
            columns
                .map(|column| self.rows.column(column)?.flat())
                .collect::<Lowered<_>>()?
        } else if is_distinct || is_sorted {
            let key = CollectorKey::new(function, expr, is_distinct, filter, &self.input.hoisted)?;
            stage = self.collector(key)? + 1;
            vec![self.collectors[stage - 1].argument(
                function,
                expr,
                filter,
                &self.input.hoisted,
            )?]
        } else {
            passes = filter
                .map(|filter| self.rows.evaluate(filter, None))
                .transpose()?
                .map(|filter| filter.is_true());
            if matches!(function, Function::First | Function::Last) {
                for key in expr.order_bys() {
                    order.push((self.rows.evaluate(&key.expr, filter)?, key.options));
                }
            }
            expr.expressions()
                .iter()
                .map(|expr| argument(&mut self.rows, self.input, function, expr, filter))
                .collect::<Lowered<_>>()?
        };

        let is_stock = matches!(function, Function::Stock { .. });
        let of_none = is_stock.then(|| result_of_none(expr)).transpose()?;
        let mut call = Call {
            builder: if stage == 0 {
                &mut self.rows
            } else {
                &mut self.collectors[stage - 1].fold
            },
            cells: &mut self.cells,
            stage,
            arguments,
            filter: passes,
            outputs: match &of_none {
                _ if spec.writes_state => state,
                Some(result) => vec![result.data_type()],
                None => vec![expr.field().data_type().clone()],
            },
            reads_state: spec.reads_state,
            writes_state: spec.writes_state,
            is_scalar,
            has_empty_groups: is_scalar || stage > 0 || !self.sets.totals.is_empty(),
            most_rows: self.input.layout.most_rows,
            repeatable_sums: spec.repeatable_sums,
        };
        let finish = function.accumulate(&mut call, order, expr.ignore_nulls())?;
        match of_none {
            Some(result) => Ok(or_else(finish, result)),
            None => Ok(finish),
        }
    }

    fn collector(&mut self, key: CollectorKey) -> Lowered<usize> {
        if let Some(index) = self
            .collectors
            .iter()
            .position(|collector| collector.key == key)
        {
            return Ok(index);
        }
        let (rows, keys) = self.sets.keyed_rows(self.spec, self.input)?;
        self.collectors
            .push(CollectorBuilder::new(key, rows, &keys, self.packing)?);
        Ok(self.collectors.len() - 1)
    }
}

/// The sets of keys that an aggregate groups by. An id has a bit for each key that its set leaves
/// out, the first key's highest, and above those the number of equal sets before it.
struct GroupingSets {
    keys: usize,
    ids: Vec<u64>,
    /// The ids of the sets that leave out every key.
    totals: Vec<u64>,
    /// The type of the key that holds the id, unless this is a plain `GROUP BY`.
    id_type: Option<DataType>,
    /// See [`Aggregation::without_keys`].
    determined: Vec<Option<usize>>,
}

impl GroupingSets {
    fn new(spec: &AggregationSpec) -> Lowered<Self> {
        let (keys, sets) = (spec.group_by.expr().len(), spec.group_by.groups());
        if spec.group_by.is_single() {
            return Ok(Self {
                keys,
                ids: vec![0],
                totals: Vec::new(),
                id_type: None,
                determined: Vec::new(),
            });
        }
        if sets.len() > MAX_GROUPING_SETS || keys > 51 {
            return Err(Unsupported(format!(
                "the device takes {MAX_GROUPING_SETS} grouping sets, of 51 keys"
            )));
        }
        let masks: Vec<u64> = sets
            .iter()
            .map(|set| set.iter().fold(0, |mask, out| mask << 1 | u64::from(*out)))
            .collect();
        let id = |(index, mask): (usize, &u64)| {
            mask | (masks[..index].iter().filter(|other| *other == mask).count() as u64) << keys
        };
        let ids: Vec<u64> = masks.iter().enumerate().map(id).collect();
        let totals = ids
            .iter()
            .copied()
            .filter(|id| id.trailing_ones() as usize >= keys)
            .collect();
        Ok(Self {
            keys,
            ids,
            totals,
            id_type: Some(spec.schema.field(keys).data_type().clone()),
            determined: Vec::new(),
        })
    }

    fn id(&self, builder: &mut Builder) -> Lowered<Option<Value>> {
        let Some(id_type) = &self.id_type else {
            return Ok(None);
        };
        let range = Range::new(0, self.ids.iter().max().copied().unwrap_or(0).into());
        let word = builder.binding(Binding::GroupingId);
        Ok(Some(Value {
            range: Some(range),
            ..Value::new(id_type, word, None)?
        }))
    }

    /// A program over `input`, and its keys.
    fn keyed_rows(&self, spec: &AggregationSpec, input: &Input) -> Lowered<(Builder, Vec<Value>)> {
        let mut builder = Builder::new(input)?;
        let mut keys = Vec::new();
        for (index, (expr, _)) in spec.group_by.expr().iter().enumerate() {
            if let Some(Some(_)) = self.determined.get(index) {
                continue;
            }
            let mut key = as_key(builder.evaluate(expr, None)?);
            let bit = self.keys - 1 - index;
            if self.id_type.is_some() && self.ids.iter().any(|id| id >> bit & 1 == 1) {
                let id = builder.binding(Binding::GroupingId);
                let is_in_set = (id & (1_u64 << bit)).is(0);
                key.valid = Some(key.is_valid() & is_in_set);
            }
            keys.push(key);
        }
        keys.extend(self.id(&mut builder)?);
        Ok((builder, keys))
    }

    fn empty_groups(
        &self,
        packing: &Packing,
        cells: &Cells,
    ) -> Lowered<Option<(Program, Vec<u64>)>> {
        if self.totals.is_empty() {
            return Ok(None);
        }
        let mut builder = Builder::over_entries();
        let id = self.id(&mut builder)?;
        let keys = packing.pack(
            &mut builder,
            std::iter::repeat_n(None, self.keys).chain([id.as_ref()]),
        );
        let program = builder.finish_words([keys, cells.contribution(None)].concat())?;
        Ok(Some((program, self.totals.clone())))
    }
}
