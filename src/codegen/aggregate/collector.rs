//! Functions that need all of a group's values: those with `DISTINCT`, the percentiles, and those that stock
//! DataFusion finishes.
//!
//! A collector collects (keys, value) pairs, makes them distinct or sorts them, and then feeds the main
//! table as the rows themselves do.

use std::sync::Arc;

use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::functions_aggregate::nth_value::NthValueAgg;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_expr::expressions::{Column, Literal};

use super::cells::{Cells, TableCode};
use super::flat_arguments;
use super::functions::Function;
use crate::codegen::builder::Builder;
use crate::codegen::derived::{accumulated, collected};
use crate::codegen::packing::Packing;
use crate::codegen::program::Binding;
use crate::codegen::value::Value;
use crate::codegen::{Expr, Hoisted, Lowered, Program, Unsupported, refuse, resolve};
use crate::column::Kind;
use crate::ir::{Term, call};
use crate::primitives::OrderCode;

#[derive(Debug)]
pub(crate) struct Collector {
    /// Gives a pair for each row that counts: to a table if they are to be distinct, and else to
    /// the run's target.
    pub collect: Program,
    /// The pairs, as the entries of a table.
    pub pairs: TableCode,
    pub is_distinct: bool,
    /// If the pairs are to be sorted: their order, and a program that gives them to the sort.
    pub sort: Option<(OrderCode, Program)>,
    /// Reads the pairs, and gives entries of the main table.
    pub fold: Program,
    /// The percentiles that the fold takes, unless it needs all the values.
    pub shares: Option<Vec<f64>>,
}

/// What decides a collector's pairs. Functions that agree on it share the collector.
#[derive(PartialEq)]
pub(super) struct CollectorKey {
    /// What follows the keys in a pair, in its order. Nothing stands for the row's number.
    values: Vec<(Option<Expr>, SortOptions)>,
    filter: Option<Expr>,
    keeps_nulls: bool,
    is_distinct: bool,
    is_sorted: bool,
}

impl CollectorKey {
    pub fn new(
        function: Function,
        call: &AggregateFunctionExpr,
        mut is_distinct: bool,
        filter: Option<&Expr>,
        hoisted: &[Hoisted],
    ) -> Lowered<Self> {
        // Stock DataFusion refuses here what it would fail on.
        call.create_accumulator()?;
        let (mut arguments, mut values) = (flat_arguments(call), Vec::new());
        let value = |expr: &Expr, options| (Some(resolve(hoisted, expr, filter)), options);
        let mut keeps_nulls = arguments != call.expressions();
        if let Function::Stock { is_of_set } = function {
            let is_nth = call.fun().inner().is::<NthValueAgg>();
            (keeps_nulls, is_distinct) = (true, is_of_set || (call.is_distinct() && !is_nth));
            let order = call.order_bys().iter().filter(|_| !is_of_set);
            values.extend(order.map(|key| value(&key.expr, key.options)));
            values.extend((!is_distinct).then_some((None, SortOptions::default())));
            arguments.truncate(1);
        } else if function == Function::Percentile {
            arguments.truncate(1);
        } else if arguments.len() != 1 && !keeps_nulls {
            return Err(Unsupported("DISTINCT takes one argument".into()));
        }
        for argument in arguments
            .iter()
            .map(|expr| value(expr, SortOptions::default()))
        {
            if !values.iter().any(|other| other.0 == argument.0) {
                values.push(argument);
            }
        }
        Ok(Self {
            values,
            filter: filter.map(|filter| resolve(hoisted, filter, None)),
            keeps_nulls,
            is_distinct,
            is_sorted: function.sorts_values(),
        })
    }
}

/// A collector whose functions are still being added.
pub(super) struct CollectorBuilder {
    pub key: CollectorKey,
    pub fold: Builder,
    collect: Program,
    packing: Packing,
    key_words: usize,
    /// That of the first value.
    field: usize,
    shares: Vec<f64>,
}

impl CollectorBuilder {
    /// `rows` is a new program over the input, in which `keys` are the values that `packing` packs.
    pub fn new(
        key: CollectorKey,
        mut rows: Builder,
        keys: &[Value],
        packing: &Packing,
    ) -> Lowered<Self> {
        if let Some(filter) = &key.filter {
            let passes = rows.evaluate(filter, None)?.is_true();
            rows.keep_if(&passes);
        }
        let (key_words, field, mut packing) = (packing.words(), keys.len(), packing.clone());
        let mut values = keys.to_vec();
        // What follows the row's number decides no order.
        let number = key.values.iter().position(|value| value.0.is_none());
        for (place, (expr, options)) in key.values.iter().enumerate() {
            let mut value = match expr {
                Some(expr) if number.is_some_and(|number| number < place) => {
                    rows.carry(expr, key.filter.as_ref())?
                }
                Some(expr) => rows.evaluate(expr, key.filter.as_ref())?,
                None => {
                    let number = rows.binding(Binding::FirstRow) + Term::row();
                    Value::new(&DataType::UInt64, number, None)?
                }
            };
            if let Some(valid) = value.valid.take_if(|_| !key.keeps_nulls) {
                rows.keep_if(&valid);
            }
            packing.push_ordered(&value, *options);
            values.push(value);
        }
        if packing.words() > OrderCode::MOST_WORDS && key.is_sorted {
            return Err(Unsupported(format!(
                "it sorts over {} words",
                OrderCode::MOST_WORDS
            )));
        }
        let words = packing.pack(&mut rows, values.iter().map(Some));
        let collect = match key.is_distinct {
            true => rows.finish_words(words)?,
            false => rows.finish_stored(words)?,
        };
        Ok(Self {
            key,
            fold: Builder::over_entries(),
            collect,
            packing,
            key_words,
            field,
            shares: Vec::new(),
        })
    }

    /// The result of `call`, which takes all the values in order, on the row that starts a group.
    fn accumulated(
        &mut self,
        call: &AggregateFunctionExpr,
        filter: Option<&Expr>,
        hoisted: &[Hoisted],
    ) -> Lowered<Value> {
        let (mut rows, mut values) = (Builder::over_entries(), Vec::new());
        let order = call.order_bys().iter().map(|key| Arc::clone(&key.expr));
        let mut arguments = Vec::from_iter(call.expressions().into_iter().chain(order));
        for argument in &mut arguments {
            let own = Some(resolve(hoisted, argument, filter));
            match self.key.values.iter().position(|value| value.0 == own) {
                Some(index) => {
                    *argument = Arc::new(Column::new("", values.len()));
                    values.push(value_at(&self.packing, &mut rows, self.field + index)?);
                }
                None if argument.is::<Literal>() => {}
                None => {
                    return refuse(format!("this form of {}", call.name()));
                }
            }
        }
        let starts_group = starts_group(&self.packing, &mut rows, self.key_words);
        values.push(Value::new(&DataType::Boolean, starts_group, None)?);
        if arguments[0].is::<Column>()
            && let Some(result) = collected(
                &mut self.fold,
                call,
                &rows,
                [&values[0], &values[values.len() - 1]],
            )?
        {
            return Ok(result);
        }
        accumulated(&mut self.fold, call, (rows, &values), arguments)
    }

    /// The argument that a row of the fold gives to `function`.
    pub fn argument(
        &mut self,
        function: Function,
        call: &AggregateFunctionExpr,
        filter: Option<&Expr>,
        hoisted: &[Hoisted],
    ) -> Lowered<Value> {
        if !self.key.is_sorted {
            let value = value_at(&self.packing, &mut self.fold, self.field);
            // A struct is not null, whatever its fields are.
            return Ok(Value {
                valid: None,
                ..value?
            });
        }
        let (builder, words) = (&mut self.fold, self.packing.words());
        // The first pair of each group speaks for all of them.
        let starts_group = starts_group(&self.packing, builder, self.key_words);
        builder.keep_if(&starts_group);
        if matches!(function, Function::Stock { .. }) {
            return self.accumulated(call, filter, hoisted);
        }
        let first = builder.entry_at(words, &Term::row());
        let (given, rest) = (
            builder.binding(Binding::GroupRows),
            builder.binding(Binding::RowCount) - Term::row(),
        );
        let is_given = given.is_not(0);
        let count = is_given.choose(
            given,
            self.packing.run_length(&first, 1, rest, self.key_words),
        );
        let share = if function == Function::Median {
            0.5
        } else {
            percentile(call)?
        };
        let index = call!(F64OfBits, builder.word(share.to_bits())) * (&count - 1);
        let place = 2 * self.shares.len();
        self.shares.push(share);
        let mut neighbour = |rounded: Term, place: usize| {
            let start = is_given.choose(place, rounded.to(Kind::U64)) * words;
            let word = |_: &mut Builder, word: usize| first.load(Kind::U64, &start + word);
            self.packing.unpack(builder, self.field, None, word)
        };
        let low = neighbour(call!(Floor, &index), place)?;
        let (high, data_type) = (neighbour(call!(Ceil, &index), place + 1)?, &low.data_type);
        let result = match function {
            _ if matches!(low.kind, Kind::I256 | Kind::Text | Kind::Bool)
                || data_type != call.field().data_type() =>
            {
                return refuse(format!("percentiles of {data_type}"));
            }
            Function::Median => (count & 1).is(1).choose(&low, call!(Midpoint, &low, &high)),
            _ if matches!(data_type, DataType::Float32 | DataType::Float64) => {
                call!(Interpolate, &low, &high, index)
            }
            _ => return refuse(format!("percentile_cont of {data_type}")),
        };
        Value::new(data_type, result, None)
    }

    /// Ends the collector, whose fold contributes `value` to the main table.
    pub fn finish(mut self, value: Vec<Term>) -> Lowered<Collector> {
        let words = self.packing.words();
        let keys = (0..self.key_words).map(|index| self.fold.entry_word(words, index));
        let entry = keys.chain(value).collect();
        let fold = self.fold.finish_words(entry)?;
        Ok(Collector {
            collect: self.collect,
            shares: (!self.key.keeps_nulls || !self.key.is_sorted).then_some(self.shares),
            pairs: Cells::default().table(&self.packing),
            is_distinct: self.key.is_distinct,
            sort: match self.key.is_sorted {
                true => Some((
                    OrderCode::new(&self.packing.key_words()),
                    Builder::copying_entries(words)?,
                )),
                false => None,
            },
            fold,
        })
    }
}

/// Whether a pair is the first with its `key_words`, in a program over the sorted pairs.
fn starts_group(packing: &Packing, builder: &mut Builder, key_words: usize) -> Term {
    let row = Term::row();
    let [own, before] =
        [&row, &(row.greater(1) - 1)].map(|at| builder.entry_at(packing.words(), at));
    row.is(0) | !packing.is_same(&before, &own, key_words)
}

/// The `field` of a pair, in a program over the pairs.
fn value_at(packing: &Packing, builder: &mut Builder, field: usize) -> Lowered<Value> {
    packing.unpack(builder, field, None, |builder, index| {
        builder.entry_word(packing.words(), index)
    })
}

/// The share of the values, in ascending order, that lies below the result.
fn percentile(call: &AggregateFunctionExpr) -> Lowered<f64> {
    let arguments = call.expressions();
    let share = match arguments
        .get(1)
        .and_then(|share| share.downcast_ref::<Literal>())
        .map(Literal::value)
    {
        Some(ScalarValue::Float64(Some(share))) => *share,
        Some(ScalarValue::Float32(Some(share))) => f64::from(*share),
        _ => f64::NAN,
    };
    if !(0.0..=1.0).contains(&share) {
        return Err(Unsupported(
            "a percentile must be a literal from 0 to 1".into(),
        ));
    }
    let is_descending = call
        .order_bys()
        .first()
        .is_some_and(|key| key.options.descending);
    Ok(if is_descending { 1.0 - share } else { share })
}
