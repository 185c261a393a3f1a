//! `date_trunc` and `date_bin`.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;

use super::zone::Zone;
use super::{
    Interval, MOST_MONTHS, NANOS_IN_DAY, NANOS_IN_SECOND, SECONDS_IN_DAY, add_months, month_of,
    per_second, start_of_months, weekday,
};
use crate::codegen::Lowered;
use crate::codegen::expression::exact::{
    Exact, I64, Int, OnError, Op, between, constant, hull, number,
};
use crate::codegen::expression::function::Arguments;
use crate::codegen::expression::{literal_of, reads_columns};
use crate::codegen::value::Value;
use crate::column::Kind;

#[derive(Clone, Copy)]
enum Span {
    Nanos(i128),
    Week,
    Months(i128),
}

impl Span {
    fn named(name: &str) -> Option<Self> {
        Some(match name.to_lowercase().as_str() {
            "microsecond" => Self::Nanos(1_000),
            "millisecond" => Self::Nanos(1_000_000),
            "second" => Self::Nanos(NANOS_IN_SECOND),
            "minute" => Self::Nanos(60 * NANOS_IN_SECOND),
            "hour" => Self::Nanos(3600 * NANOS_IN_SECOND),
            "day" => Self::Nanos(NANOS_IN_DAY),
            "week" => Self::Week,
            "month" => Self::Months(1),
            "quarter" => Self::Months(3),
            "year" => Self::Months(12),
            _ => return None,
        })
    }

    /// The second at which the span that holds `second` starts. The span is at least a second.
    fn start(self, exact: &mut Exact, second: &Int) -> Int {
        let unit = match self {
            Self::Nanos(nanos) => nanos / NANOS_IN_SECOND,
            _ => SECONDS_IN_DAY,
        };
        let units = exact.floor_over(second, unit);
        let start = match self {
            Self::Nanos(_) => units,
            Self::Week => {
                let weekday = weekday(exact, &units);
                exact.subtract(&units, &weekday)
            }
            Self::Months(months) => start_of_months(exact, &units, months),
        };
        exact.times(&start, unit)
    }
}

pub(crate) fn date_trunc(arguments: &mut Arguments) -> Lowered<Value> {
    let name = arguments.exprs.first().and_then(literal_of);
    let Some(span) = name.and_then(|name| Span::named(name.try_as_str()??)) else {
        return arguments.refuse_form("that granularity");
    };
    let value = arguments.value(1)?;
    let DataType::Timestamp(unit, zone) = &value.data_type else {
        return arguments.refuse(&value);
    };
    if !arguments.exprs.iter().any(reads_columns) {
        return arguments.refuse_form("no column");
    }
    let per_second = per_second(*unit);
    let mut exact = Exact::new(arguments.builder);
    let a = exact.operand(&value)?;
    let result = match span {
        // Stock ignores the zone for minutes, though some old offsets have seconds.
        Span::Nanos(nanos) if zone.is_none() || nanos <= 60 * NANOS_IN_SECOND => {
            let units = (nanos * per_second / NANOS_IN_SECOND).max(1);
            let spans = exact.floor_over(&a, units);
            exact.wrapping(Op::Multiply, &spans, &constant(units), Kind::I64)
        }
        // Here it works in nanoseconds, and fails on what they cannot hold.
        _ => {
            let limit = |nanos| between(I64.least / nanos, I64.greatest / nanos);
            let a = exact.within(&a, limit(NANOS_IN_SECOND / per_second));
            let zone = Zone::new(&mut exact, zone.as_deref())?;
            let utc = exact.floor_over(&a, per_second);
            let local = zone.local(&mut exact, &utc);
            let offset = exact.subtract(&local, &utc);
            let start = span.start(&mut exact, &local);
            let start = zone.utc_of_start(&mut exact, &start, &offset);
            let start = exact.within(&start, limit(NANOS_IN_SECOND));
            exact.times(&start, per_second)
        }
    };
    exact.finish(&result, &value.data_type, OnError::Fail)
}

/// Bins are in UTC whatever the zone. The result is null where nanoseconds overflow.
pub(crate) fn date_bin(arguments: &mut Arguments) -> Lowered<Value> {
    let stride = arguments.exprs.first().and_then(Interval::of);
    let stride = stride.map(|stride| (stride.months, stride.days, stride.nanos));
    let (months, nanos) = match stride {
        Some((months @ 1..=MOST_MONTHS, 0, 0)) => (months, 0),
        Some((0, days, nanos)) => (0, days * NANOS_IN_DAY + nanos),
        _ => (0, 0),
    };
    if months == 0 && !(1..=I64.greatest).contains(&nanos) {
        return arguments.refuse_form("that stride");
    }
    let origin = match arguments.exprs.get(2).map(literal_of) {
        None => 0,
        Some(Some(ScalarValue::TimestampNanosecond(Some(origin), _))) => i128::from(*origin),
        Some(_) => return arguments.refuse_form("that origin"),
    };
    let value = arguments.value(1)?;
    let DataType::Timestamp(unit, _) = value.data_type else {
        return arguments.refuse(&value);
    };
    let nanos_in_unit = NANOS_IN_SECOND / per_second(unit);
    let mut exact = Exact::new(arguments.builder);
    let a = exact.operand(&value)?;
    let time = exact.times_within(&a, nanos_in_unit, I64);
    let start = if months > 0 {
        bin_by_months(&mut exact, &time, origin, months)
    } else {
        let origin = exact.argument(origin);
        let distance = exact.subtract(&time, &origin);
        let distance = exact.within(&distance, I64);
        let stride = exact.argument(nanos);
        let distance = round_down(&mut exact, &distance, &stride);
        let distance = exact.within(&distance, I64);
        exact.add(&origin, &distance)
    };
    let start = exact.within(&start, I64);
    let result = exact.over(&start, nanos_in_unit);
    exact.finish(&result, &value.data_type, OnError::Null)
}

fn round_down(exact: &mut Exact, a: &Int, stride: &Int) -> Int {
    let strides = exact.floor_quotient(a, stride);
    exact.apply(Op::Multiply, &strides, stride)
}

fn bin_by_months(exact: &mut Exact, time: &Int, origin: i128, stride: i128) -> Int {
    let origin_day = exact.argument(origin.div_euclid(NANOS_IN_DAY));
    let time_of_day = exact.argument(origin.rem_euclid(NANOS_IN_DAY));
    let after = |exact: &mut Exact, months: &Int| {
        let day = add_months(&origin_day, months);
        let midnight = exact.times(&day, NANOS_IN_DAY);
        exact.add(&midnight, &time_of_day)
    };
    let day = exact.floor_over(time, NANOS_IN_DAY);
    let (month, origin_month) = (month_of(&day), month_of(&origin_day));
    let months = exact.subtract(&month, &origin_month);
    let stride = exact.argument(stride);
    let months = round_down(exact, &months, &stride);
    // A bin that starts in the time's own month can start after it.
    let start = after(exact, &months);
    let fewer = exact.subtract(&months, &stride);
    let months = number(
        start.is_above(time).choose(&fewer, &months),
        hull(fewer.range, months.range),
    );
    after(exact, &months)
}
