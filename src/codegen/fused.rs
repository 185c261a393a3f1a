//! Joins whose probes are part of the next operator's row program, so that their rows are never written.

use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::Result;

use super::builder::Builder;
use super::materialize::narrowest;
use super::program::Bindings;
use super::value::Value;
use super::{Expr, Input, Keep, Lowered, Materialize, Unsupported};
use crate::column::{DeviceBatch, Layout};
use crate::device::Stream;
use crate::ir::{Op, Term};

const SAMPLED_ROWS: usize = 4096;
/// What a test costs, and each lookup that it adds, in a table that the card's cache holds and in a larger one.
const TEST_COST: usize = 1;
const LOOKUP_COSTS: [usize; 2] = [8, 32];

/// A lookup of each row of `input` in a table that has at most one match for it, or of whose matches only the
/// presence counts. The batch has [the table](DeviceBatch::tables), after those of any lookups that `input` makes.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct FusedProbe {
    /// Its last step gives the columns that the join needs.
    pub input: Input,
    pub keys: Vec<usize>,
    pub nulls_are_equal: bool,
    /// Those of the table's columns, if the join reads any.
    pub table: Vec<Layout>,
    pub is_table_first: bool,
    /// The columns of a pair, and what they must pass beside having the same key.
    pub pair: SchemaRef,
    pub condition: Option<Expr>,
    /// Which rows stay. With all of them, the table's columns are null where there is no match.
    pub keep: Keep,
    /// The pair's column for each of the join's, or nothing for the mark.
    pub output: Vec<Option<usize>>,
    /// The order in which the tests of all the lookups and their filters are made, if it is not that of the plan.
    pub order: Vec<usize>,
}

/// What some of an input's rows show of all.
pub(crate) struct Sample {
    /// The part of the rows that pass.
    pub share: f64,
    /// The tests, in the order that drops rows soonest for their cost.
    pub order: Vec<usize>,
}

impl Sample {
    /// Tries each test of `input`, which has no derived columns, on rows from all over `batch`.
    pub fn of(stream: &Stream, input: &Input, batch: &DeviceBatch) -> Result<Self> {
        let rows = SAMPLED_ROWS.min(batch.rows());
        let (builder, tests, lookups) = Builder::sampling(input, batch.rows() / rows.max(1))?;
        if tests.is_empty() || tests.len() > u64::BITS as usize {
            let order = Vec::new();
            return Ok(Self { share: 1., order });
        }
        let bits = tests.iter().enumerate();
        let word = bits.fold(Term::from(0_u64), |word, (bit, test)| {
            word | (test.word(0) << bit)
        });
        let program = Materialize::plain(builder, &[Value::new(&DataType::UInt64, word, None)?])?;
        let passes = program.run_with(stream, &batch.slice(0, rows), Bindings::default())?;
        let mut passes = stream.download::<u64>(&passes.column(0)?.values, 0, rows)?;

        let cost_of = |lookup: &Term| {
            let table = lookups.iter().position(|own| own == lookup);
            let is_large = table.is_some_and(|table| batch.tables[table].index.misses_cache());
            LOOKUP_COSTS[usize::from(is_large)]
        };
        let needs = Vec::from_iter(tests.iter().map(|test| test.parts_that_are(Op::Probe)));
        let (mut left, mut order) = (Vec::from_iter(0..tests.len()), Vec::new());
        while !left.is_empty() {
            let is_new = |lookup: &&Term| {
                !order
                    .iter()
                    .any(|done: &usize| needs[*done].contains(lookup))
            };
            let worth = |test: usize| {
                let cost: usize = needs[test].iter().filter(is_new).map(cost_of).sum();
                let dropped = passes.iter().filter(|row| *row >> test & 1 == 0).count();
                // Chance must seldom change the order, as each has its own kernels.
                (dropped * 1024 / (TEST_COST + cost) / passes.len().max(1)).checked_ilog2()
            };
            let best = (0..left.len())
                .rev()
                .max_by_key(|place| worth(left[*place]));
            let test = left.remove(best.unwrap_or(0));
            passes.retain(|row| row >> test & 1 == 1);
            order.push(test);
        }
        let share = passes.len() as f64 / rows.max(1) as f64;
        Ok(Self { share, order })
    }
}

impl Materialize {
    /// Writes the rows that the fused `input` stands for, as its last join would have.
    pub fn of_fused(input: &Input) -> Lowered<Self> {
        let mut builder = Builder::new(input)?;
        let columns = (0..input.schema.fields().len()).map(|index| {
            let value = builder.column(index)?;
            Ok::<_, Unsupported>(narrowest(&mut builder, value, true))
        });
        let columns = columns.collect::<Lowered<_>>()?;
        Self::new(builder, columns)
    }
}
