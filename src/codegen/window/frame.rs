//! Where a row stands in its partition, and where its frame starts and ends. All places are `i64`.

use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{WindowFrame, WindowFrameBound, WindowFrameUnits};
use datafusion::physical_expr::expressions::lit;

use super::function::FAR;
use crate::codegen::builder::Builder;
use crate::codegen::expression::{Interval, choose};
use crate::codegen::value::Value;
use crate::codegen::{Lowered, refuse};
use crate::column::Kind;
use crate::ir::{Op, Term};

/// A program over sorted rows, which the three columns of their runs follow.
pub(super) struct Runs {
    pub builder: Builder,
    first_column: usize,
    /// The number of the row's peers, and the ends of its partition.
    pub peers: Term,
    pub start: Term,
    pub end: Term,
}

/// The sort key by whose values a `RANGE` is measured: its column, and its order.
pub(super) type RangeKey = (usize, SortOptions);

/// Whether an end of `frame` lies at a distance from the row's value.
pub(super) fn measures_values(frame: &WindowFrame) -> bool {
    let has_distance =
        |bound: &WindowFrameBound| !bound.is_unbounded() && *bound != WindowFrameBound::CurrentRow;
    frame.units == WindowFrameUnits::Range
        && (has_distance(&frame.start_bound) || has_distance(&frame.end_bound))
}

impl Runs {
    pub fn new(mut builder: Builder, first_column: usize) -> Lowered<Self> {
        let numbers = builder.read(first_column, None)?.term;
        let mut partition = |offset: u64| -> Lowered<Term> {
            let first = builder.read(first_column + 1, Some(&((&numbers >> 32) + offset)))?;
            Ok(first.term.to(Kind::I64))
        };
        Ok(Self {
            start: partition(0)?,
            end: partition(1)?,
            peers: numbers.to(Kind::U32).to(Kind::I64),
            first_column,
            builder,
        })
    }

    /// The number of the peers of the row `at`.
    pub fn peers_at(&mut self, at: &Term) -> Lowered<Term> {
        let numbers = self.builder.read(self.first_column, Some(at))?.term;
        Ok(numbers.to(Kind::U32).to(Kind::I64))
    }

    /// The first row of the row's peers or, if `is_past`, the one after their last.
    pub fn peer_edge(&mut self, is_past: bool) -> Lowered<Term> {
        self.first_of_peers(&(&self.peers + is_past))
    }

    fn first_of_peers(&mut self, number: &Term) -> Lowered<Term> {
        let first = self.builder.read(self.first_column + 2, Some(number))?;
        Ok(first.term.to(Kind::I64))
    }

    /// The value of a `column` on the row `at`, or `otherwise` if that is not from `start` to before `end`.
    pub fn fetch(
        &mut self,
        column: usize,
        at: Term,
        [start, end]: &[Term; 2],
        otherwise: &ScalarValue,
    ) -> Lowered<Value> {
        let at = at.to(Kind::I64);
        let is_inside = at.is_at_least(start) & at.is_below(end);
        let value = self
            .builder
            .read(column, Some(&is_inside.choose(at, Term::row())))?;
        choose(&is_inside, &value, &self.builder.literal(otherwise)?)
    }

    /// The frame's first row, and the one after its last.
    pub fn frame(&mut self, frame: &WindowFrame, key: Option<RangeKey>) -> Lowered<[Term; 2]> {
        Ok([
            self.edge(frame.units, &frame.start_bound, false, key)?,
            self.edge(frame.units, &frame.end_bound, true, key)?,
        ])
    }

    fn edge(
        &mut self,
        units: WindowFrameUnits,
        bound: &WindowFrameBound,
        is_past: bool,
        key: Option<RangeKey>,
    ) -> Lowered<Term> {
        let (distance, follows) = match bound {
            WindowFrameBound::Preceding(none) if none.is_null() && !is_past => {
                return Ok(self.start.clone());
            }
            WindowFrameBound::Following(none) if none.is_null() && is_past => {
                return Ok(self.end.clone());
            }
            WindowFrameBound::CurrentRow if units != WindowFrameUnits::Rows => {
                return self.peer_edge(is_past);
            }
            WindowFrameBound::CurrentRow => (&ScalarValue::UInt64(Some(0)), true),
            WindowFrameBound::Preceding(distance) => (distance, false),
            WindowFrameBound::Following(distance) => (distance, true),
        };
        let count = match (units, distance, key) {
            (WindowFrameUnits::Range, _, Some(key)) if !distance.is_null() => {
                return self.edge_by_value(key, distance, follows, is_past);
            }
            (
                WindowFrameUnits::Rows | WindowFrameUnits::Groups,
                ScalarValue::UInt64(Some(count)),
                _,
            ) => (*count).min(FAR as u64) as i64,
            _ => {
                return refuse(format!("the frame bound {bound}"));
            }
        };
        let step = self
            .builder
            .word((if follows { count } else { -count } + i64::from(is_past)) as u64);
        let (start, end) = (self.start.clone(), self.end.clone());
        if units == WindowFrameUnits::Rows {
            return Ok((Term::row() + step)
                .to(Kind::I64)
                .greater(start)
                .lesser(end));
        }
        let (first, last) = (self.peers_at(&start)?, self.peers_at(&(end - 1))?);
        self.first_of_peers(
            &(&self.peers + step)
                .to(Kind::I64)
                .greater(first)
                .lesser(last + 1),
        )
    }

    /// As in stock DataFusion, a null's frame is its peers, and a target that overflows takes the partition's end.
    fn edge_by_value(
        &mut self,
        (column, options): RangeKey,
        distance: &ScalarValue,
        follows: bool,
        is_past: bool,
    ) -> Lowered<Term> {
        let (own, peer_edge) = (self.builder.read(column, None)?, self.peer_edge(is_past)?);
        let Self {
            builder,
            start,
            end,
            ..
        } = self;
        let (start, end) = (&*start, &*end);
        // Stock's start never moves back, so the nulls at the end share an overflow of the value before them.
        let follows_value = follows && !is_past && !options.nulls_first;
        let before = own
            .is_valid()
            .choose(Term::row(), (&peer_edge - 1).greater(start));
        let value = builder.read(column, follows_value.then_some(&before))?;
        let (target, overflows) = target(builder, &value, distance, follows == options.descending)?;
        let layout = builder.output_layout().layouts[column]
            .clone()
            .expect("it has been read");
        let (values, validity) = builder.addresses(column, &layout);
        let mut operands = vec![values, validity.unwrap_or_else(|| 0.into())];
        operands.extend([options.descending, options.nulls_first, is_past].map(Term::from));
        operands.extend([start.clone(), end.clone(), target, !&overflows]);
        let found = Term::apply_for(Op::Edge, value.kind, operands);
        let found = match (follows, is_past) {
            (true, _) => overflows.choose(end, found),
            (false, false) => overflows.choose(start, found),
            (false, true) => found,
        };
        let of_null = (value.is_valid() & overflows).choose(end, peer_edge);
        Ok(own.is_valid().choose(found, of_null))
    }
}

/// `value` plus a `distance`, or minus it, and whether that overflows.
fn target(
    builder: &mut Builder,
    value: &Value,
    distance: &ScalarValue,
    subtracts: bool,
) -> Lowered<(Term, Term)> {
    let (of, x) = (&value.data_type, &value.term);
    // Stock searches on from the last row's frame, which is the same only while targets keep their rows' order.
    let keeps_order = |interval: &Interval| match of {
        DataType::Timestamp(_, None) => interval.months == 0,
        DataType::Timestamp(..) => interval.months == 0 && interval.days == 0,
        _ => true,
    };
    if let Some(interval) = Interval::of(&lit(distance.clone())).filter(keeps_order) {
        let (target, fails) =
            builder.deferring_faults(|builder| interval.add_to(builder, value, subtracts));
        return Ok((target?.term, fails.unwrap_or_else(|| false.into())));
    }
    let is_narrow_decimal = matches!(of, DataType::Decimal128(..=36, _));
    if distance.data_type() != *of || !(of.is_integer() || of.is_floating() || is_narrow_decimal) {
        return refuse(format!("a RANGE of {distance:?} over {of}"));
    }
    let distance = builder.literal(distance)?.term;
    let moved = |x: &Term| {
        if subtracts {
            x - &distance
        } else {
            x + &distance
        }
    };
    let Some(all) = value.kind.range().filter(|_| of.is_integer()) else {
        return Ok((x.is(x).choose(moved(x), x), false.into()));
    };
    let mut target = moved(&x.to(Kind::I128));
    if all.least == 0 {
        target = target.greater(0);
    }
    let [least, greatest] = [all.least, all.greatest].map(|end| Term::number(Kind::I128, end));
    Ok((
        target.to(value.kind),
        target.is_below(least) | target.is_above(greatest),
    ))
}
