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

/// A program over sorted rows, which the three columns of their runs follow.
pub(super) struct Runs {
    pub builder: Builder,
    first_column: usize,
    /// The number of the row's peers, and the ends of its partition.
    pub peers: String,
    pub start: String,
    pub end: String,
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
        let numbers = builder.read(first_column, None)?.code;
        let mut partition = |offset| -> Lowered<String> {
            let first = builder.read(
                first_column + 1,
                Some(&format!("({numbers} >> 32) + {offset}")),
            )?;
            Ok(builder.variable(Kind::I64, first.code))
        };
        Ok(Self {
            start: partition(0)?,
            end: partition(1)?,
            peers: builder.variable(Kind::I64, format!("(u32){numbers}")),
            first_column,
            builder,
        })
    }

    /// The number of the peers of the row `at`.
    pub fn peers_at(&mut self, at: &str) -> Lowered<String> {
        let numbers = self.builder.read(self.first_column, Some(at))?.code;
        Ok(self.builder.variable(Kind::I64, format!("(u32){numbers}")))
    }

    /// The first row of the row's peers or, if `is_past`, the one after their last.
    pub fn peer_edge(&mut self, is_past: bool) -> Lowered<String> {
        self.first_of_peers(&format!("{} + {}", self.peers, u8::from(is_past)))
    }

    fn first_of_peers(&mut self, number: &str) -> Lowered<String> {
        let first = self.builder.read(self.first_column + 2, Some(number))?;
        Ok(self.builder.variable(Kind::I64, first.code))
    }

    /// The value of a `column` on the row `at`, or `otherwise` if that is not from `start` to before `end`.
    pub fn fetch(
        &mut self,
        column: usize,
        at: String,
        [start, end]: &[String; 2],
        otherwise: &ScalarValue,
    ) -> Lowered<Value> {
        let at = self.builder.variable(Kind::I64, at);
        let is_inside = self
            .builder
            .variable(Kind::Bool, format!("({at} >= {start}) & ({at} < {end})"));
        let value = self
            .builder
            .read(column, Some(&format!("{is_inside} ? {at} : row")))?;
        let otherwise = self.builder.literal(otherwise)?;
        choose(&mut self.builder, &is_inside, &value, &otherwise)
    }

    /// The frame's first row, and the one after its last.
    pub fn frame(&mut self, frame: &WindowFrame, key: Option<RangeKey>) -> Lowered<[String; 2]> {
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
    ) -> Lowered<String> {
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
            return Ok(self.builder.variable(
                Kind::I64,
                format!("lesser(greater((i64)(row + {step}), {start}), {end})"),
            ));
        }
        let (first, last) = (
            self.peers_at(&start)?,
            self.peers_at(&format!("{end} - 1"))?,
        );
        self.first_of_peers(&format!(
            "lesser(greater((i64)({} + {step}), {first}), {last} + 1)",
            self.peers
        ))
    }

    /// As in stock DataFusion, a null's frame is its peers, and a target that overflows takes the partition's end.
    fn edge_by_value(
        &mut self,
        (column, options): RangeKey,
        distance: &ScalarValue,
        follows: bool,
        is_past: bool,
    ) -> Lowered<String> {
        let (own, peer_edge) = (self.builder.read(column, None)?, self.peer_edge(is_past)?);
        // Stock's start never moves back, so the nulls at the end share an overflow of the value before them.
        let follows_value = follows && !is_past && !options.nulls_first;
        let before = format!(
            "{} ? (i64)row : greater({peer_edge} - 1, {})",
            own.is_valid(),
            self.start
        );
        let value = self
            .builder
            .read(column, follows_value.then_some(&before))?;
        let (target, overflows) = target(
            &mut self.builder,
            &value,
            distance,
            follows == options.descending,
        )?;
        let builder = &mut self.builder;
        let layout = builder.supply().layouts[column]
            .clone()
            .expect("it has been read");
        let (values, validity) = builder.addresses(column, &layout);
        builder.include("frames.cuh");
        let sorted = format!(
            "sql::SortedColumn<{}, {}, {}>{{{values}, {}}}",
            value.kind.name(),
            options.descending,
            options.nulls_first,
            validity.as_deref().unwrap_or("0")
        );
        let (start, end) = (&self.start, &self.end);
        let found = format!("{sorted}.edge<{is_past}>({start}, {end}, {target}, !({overflows}))");
        let found = match (follows, is_past) {
            (true, _) => format!("{overflows} ? {end} : {found}"),
            (false, false) => format!("{overflows} ? {start} : {found}"),
            (false, true) => found,
        };
        let of_null = format!("{} & ({overflows}) ? {end} : {peer_edge}", value.is_valid());
        Ok(builder.variable(
            Kind::I64,
            format!("{} ? ({found}) : ({of_null})", own.is_valid()),
        ))
    }
}

/// C++ for `value` plus a `distance`, or minus it, and for whether that overflows.
fn target(
    builder: &mut Builder,
    value: &Value,
    distance: &ScalarValue,
    subtracts: bool,
) -> Lowered<(String, String)> {
    let (of, x, sign) = (
        &value.data_type,
        &value.code,
        if subtracts { '-' } else { '+' },
    );
    // Stock searches on from the last row's frame, which is the same only while targets keep their rows' order.
    let keeps_order = |interval: &Interval| match of {
        DataType::Timestamp(_, None) => interval.months == 0,
        DataType::Timestamp(..) => interval.months == 0 && interval.days == 0,
        _ => true,
    };
    if let Some(interval) = Interval::of(&lit(distance.clone())).filter(keeps_order) {
        let (target, fails) =
            builder.deferring_faults(|builder| interval.add_to(builder, value, subtracts));
        return Ok((target?.code, fails.unwrap_or_else(|| "false".into())));
    }
    let is_narrow_decimal = matches!(of, DataType::Decimal128(..=36, _));
    if distance.data_type() != *of || !(of.is_integer() || of.is_floating() || is_narrow_decimal) {
        return refuse(format!("a RANGE of {distance:?} over {of}"));
    }
    let distance = builder.literal(distance)?.code;
    let Some(all) = value.kind.range().filter(|_| of.is_integer()) else {
        return Ok((
            builder.variable(
                value.kind,
                format!("{x} == {x} ? {x} {sign} {distance} : {x}"),
            ),
            "false".into(),
        ));
    };
    let mut target = builder.variable(Kind::I128, format!("(i128){x} {sign} (i128){distance}"));
    if all.least == 0 {
        target = builder.variable(Kind::I128, format!("greater({target}, (i128)0)"));
    }
    let overflows = format!(
        "({target} < (i128)(i64){}ull) | ({target} > (i128){}ull)",
        all.least as u64, all.greatest
    );
    Ok((
        builder.variable(value.kind, &target),
        builder.variable(Kind::Bool, overflows),
    ))
}
