//! The programs of a join that has no keys, but compares columns of its two sides by order.
//!
//! The table is sorted by a column that must be at most the probe's, so one search finds where its candidates end.
//! Another, in the running maximum of a column that must be at least the probe's, finds where they start. The join's
//! condition still tests each candidate, so the words of two values may be equal, as long as they are never out of order.
//!
//! One long interval that starts early makes candidates of all the short ones after it.

use datafusion::arrow::datatypes::DataType;

use super::builder::Builder;
use super::value::Value;
use super::{Input, Lowered, Materialize};
use crate::column::{Kind, Layout};
use crate::ir::{Term, call};

/// The columns of one comparison.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Compared {
    pub table: usize,
    pub probe: usize,
}

#[derive(Debug)]
pub(crate) struct Band {
    /// Writes each table row's word to sort by, its word to take the maximum of, and its number.
    pub table: Materialize,
    /// Reads probe rows, whose last column is the word of the whole table, then the sorted words and the maxima.
    /// It writes the word of each row's candidates.
    pub probe: Materialize,
}

fn word(term: Term) -> Lowered<Value> {
    Value::new(&DataType::UInt64, term, None)
}

/// A word in the order of `value`, or else `null`.
fn ordered(value: &Value, null: u64) -> Term {
    let [least, greatest] = [i64::MIN, i64::MAX].map(|end| Term::number(Kind::I128, end.into()));
    let place = match value.kind {
        Kind::F32 | Kind::F64 => call!(PlaceInComparison, value),
        Kind::I128 => value.term.greater(least).lesser(greatest),
        Kind::U64 => return value.is_valid().choose(&value.term, null),
        _ => value.term.clone(),
    };
    let word = place.to(Kind::I64).to(Kind::U64) ^ (1_u64 << 63);
    value.is_valid().choose(word, null)
}

impl Band {
    pub fn orders(kind: Kind) -> bool {
        !matches!(kind, Kind::Text | Kind::I256)
    }

    /// The table's column of `lower` is at most the probe's, and that of `upper` at least. One of them is there.
    pub fn new(
        [table, probe]: [&Input; 2],
        lower: Option<Compared>,
        upper: Option<Compared>,
    ) -> Lowered<Self> {
        let mut builder = Builder::new(table)?;
        let mut read = |bound: Option<Compared>, null| {
            let value = bound.map(|bound| builder.read(bound.table, None));
            Lowered::Ok(value.transpose()?.map(|value| ordered(&value, null)))
        };
        let (least, greatest) = (read(lower, u64::MAX)?, read(upper, 0)?);
        let greatest = greatest.unwrap_or_else(|| u64::MAX.into());
        let words = [
            least.unwrap_or_else(|| greatest.clone()),
            greatest,
            Term::row(),
        ];
        let words = words.into_iter().map(word).collect::<Lowered<Vec<_>>>()?;
        Ok(Self {
            table: Materialize::plain(builder, &words)?,
            probe: searches(probe, lower, upper)?,
        })
    }
}

fn searches(
    probe: &Input,
    lower: Option<Compared>,
    upper: Option<Compared>,
) -> Lowered<Materialize> {
    let (mut input, sorted) = (probe.clone(), probe.layout.layouts.len());
    let words = Layout::of(&DataType::UInt64, Kind::U64, false);
    input
        .layout
        .layouts
        .extend([Some(words.clone()), Some(words)]);
    let mut builder = Builder::new(&input)?;
    let whole = builder.read(sorted - 1, None)?.term;
    let (mut start, mut end) = (Term::zero(Kind::I64), whole.to(Kind::U32).to(Kind::I64));
    for (bound, column, is_end) in [(lower, sorted, true), (upper, sorted + 1, false)] {
        let Some(bound) = bound else { continue };
        let value = builder.read(bound.probe, None)?;
        end = value.is_valid().or_zero(&end);
        let target = (Kind::U64, ordered(&value, 0));
        let found = builder.search(column, [start.clone(), end.clone()], target, is_end);
        *(if is_end { &mut end } else { &mut start }) = found;
    }
    let stretch = (start.word(0) << 32) | (&end - &start).word(0);
    Materialize::plain(builder, &[word(start.is_below(end).or_zero(&stretch))?])
}
