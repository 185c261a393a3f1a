//! Functions that need all of a group's values: those with `DISTINCT`, and the percentiles.
//!
//! A collector collects (keys, value) pairs, makes them distinct or sorts them, and then feeds the main
//! table as the rows themselves do.

use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_expr::expressions::Literal;

use super::cells::{Cells, TableCode};
use super::functions::Function;
use crate::codegen::builder::Builder;
use crate::codegen::packing::Packing;
use crate::codegen::program::Binding;
use crate::codegen::value::Value;
use crate::codegen::{Expr, Lowered, Program, Unsupported};
use crate::column::Kind;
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
    /// The percentiles that the fold takes.
    pub shares: Vec<f64>,
}

/// What decides a collector's pairs. Functions that agree on it share the collector.
#[derive(PartialEq)]
pub(super) struct CollectorKey {
    /// The argument, and the filter that guards it.
    pub argument: (Expr, Option<Expr>),
    pub is_distinct: bool,
    pub is_sorted: bool,
}

/// A collector whose functions are still being added.
pub(super) struct CollectorBuilder {
    pub key: CollectorKey,
    pub fold: Builder,
    collect: Program,
    packing: Packing,
    key_words: usize,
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
        let (argument, filter) = &key.argument;
        if let Some(filter) = filter {
            let passes = rows.evaluate(filter, None)?.is_true();
            rows.keep_if(&passes);
        }
        let mut value = rows.evaluate(argument, filter.as_ref())?;
        if let Some(valid) = value.valid.take() {
            rows.keep_if(&valid);
        }
        let (key_words, mut packing) = (packing.words(), packing.clone());
        let field = packing.push_ordered(&value, SortOptions::default());
        let words = packing.pack(&mut rows, keys.iter().chain([&value]).map(Some));
        let collect = match key.is_distinct {
            true => rows.finish_words("Entry<Group>", &words, "")?,
            false => rows.finish_stored(&words, "")?,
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

    /// The argument that a row of the fold gives to `function`.
    pub fn argument(&mut self, function: Function, call: &AggregateFunctionExpr) -> Lowered<Value> {
        let (builder, words) = (&mut self.fold, self.packing.words());
        if !self.key.is_sorted {
            return self
                .packing
                .unpack(builder, self.field, None, |builder, index| {
                    builder.entry_word(words, index)
                });
        }
        // The first pair of each group speaks for all of them.
        let (entries, rows) = (
            builder.binding(Binding::Entries),
            builder.binding(Binding::RowCount),
        );
        let first = builder.variable_of(
            "u64*",
            format!("sql::array<u64>({entries}) + row * {words}"),
        );
        builder.keep_if(&format!(
            "row == 0 || !Group::equal({first} - {words}, {first})"
        ));
        let given = builder.binding(Binding::GroupRows);
        let count = builder.variable(
            Kind::U64,
            format!(
                "{given} ? {given} : sql::run_length({first}, {words}, {rows} - row, Group::equal)"
            ),
        );
        let share = if function == Function::Median {
            0.5
        } else {
            percentile(call)?
        };
        let index = format!(
            "bit_cast<f64>({}) * (f64)({count} - 1)",
            builder.word(share.to_bits())
        );
        let index = builder.variable(Kind::F64, index);
        let place = 2 * self.shares.len();
        self.shares.push(share);
        let mut neighbour = |round: &str, place: usize| {
            let word = |_: &mut Builder, word| {
                format!("{first}[({given} ? {place} : (u64){round}({index})) * {words} + {word}]")
            };
            self.packing.unpack(builder, self.field, None, word)
        };
        let (
            Value {
                code: low,
                kind,
                data_type,
                ..
            },
            high,
        ) = (
            neighbour("floor", place)?,
            neighbour("ceil", place + 1)?.code,
        );
        let code = match function {
            _ if matches!(kind, Kind::I256 | Kind::Text | Kind::Bool)
                || data_type != *call.field().data_type() =>
            {
                return Err(Unsupported(format!(
                    "the device lacks percentiles of {data_type}"
                )));
            }
            Function::Median => format!("{count} % 2 ? {low} : sql::midpoint({low}, {high})"),
            _ if matches!(data_type, DataType::Float32 | DataType::Float64) => {
                format!("sql::interpolate({low}, {high}, {index})")
            }
            _ => {
                return Err(Unsupported(format!(
                    "the device lacks percentile_cont of {data_type}"
                )));
            }
        };
        builder.include("average.cuh");
        builder.value(&data_type, code, None)
    }

    /// Ends the collector, whose fold contributes `value` to the main table. If it `is_one_of_many`, the
    /// places of its own words are arguments, so that collectors of one kind share their program.
    pub fn finish(mut self, value: Vec<String>, is_one_of_many: bool) -> Lowered<Collector> {
        let words = self.packing.words();
        let mut entry: Vec<String> = (0..self.key_words)
            .map(|index| self.fold.entry_word(words, index))
            .collect();
        entry.extend(value);
        let fold = match is_one_of_many {
            true => self.fold.finish_sparse("Entry<Group>", &entry)?,
            false => self.fold.finish_words("Entry<Group>", &entry, "")?,
        };
        Ok(Collector {
            collect: self.collect,
            shares: self.shares,
            pairs: Cells::default().table(&self.packing),
            is_distinct: self.key.is_distinct,
            sort: match self.key.is_sorted {
                true => Some((
                    self.packing.order_code(),
                    Builder::copying_entries(&format!("Ranked<{words}>"), words)?,
                )),
                false => None,
            },
            fold,
        })
    }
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
