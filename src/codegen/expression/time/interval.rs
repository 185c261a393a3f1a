//! A date or a timestamp, plus or minus a literal interval.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;

use super::zone::Zone;
use super::{MOST_MONTHS, NANOS_IN_DAY, SECONDS_IN_DAY, add_months, calendar, per_day, with_whole};
use crate::codegen::builder::Builder;
use crate::codegen::expression::exact::{Exact, Int, OnError};
use crate::codegen::expression::{literal_of, refuse};
use crate::codegen::value::Value;
use crate::codegen::{Expr, Lowered};

/// Its parts are added in this order, and the first two by the local calendar.
#[derive(Clone, Copy)]
pub(crate) struct Interval {
    pub months: i128,
    pub days: i128,
    pub nanos: i128,
}

impl Interval {
    /// The interval that `expr` is, if it is a literal one.
    pub fn of(expr: &Expr) -> Option<Self> {
        let (months, days, nanos) = match *literal_of(expr)? {
            ScalarValue::IntervalYearMonth(Some(months)) => (months, 0, 0),
            ScalarValue::IntervalDayTime(Some(parts)) => {
                (0, parts.days, i64::from(parts.milliseconds) * 1_000_000)
            }
            ScalarValue::IntervalMonthDayNano(Some(parts)) => {
                (parts.months, parts.days, parts.nanoseconds)
            }
            _ => return None,
        };
        Some(Self {
            months: months.into(),
            days: days.into(),
            nanos: nanos.into(),
        })
    }

    /// Adds the interval to `value`, or subtracts it. Each part fails if it leaves the calendar, or
    /// ends on a local time that the clocks skipped or repeated.
    pub fn add_to(self, builder: &mut Builder, value: &Value, subtract: bool) -> Lowered<Value> {
        let zone = match &value.data_type {
            DataType::Date32 => None,
            DataType::Timestamp(_, zone) => zone.as_deref(),
            other => return refuse(format!("arithmetic on {other} and an interval")),
        };
        if self.months.abs() > MOST_MONTHS {
            return refuse(format!("intervals of over {MOST_MONTHS} months"));
        }
        let (sign, per_day) = (if subtract { -1 } else { 1 }, per_day(&value.data_type));
        let mut exact = Exact::new(builder);
        let zone = Zone::new(&mut exact, zone)?;
        let time = exact.operand(value)?;
        let mut time = exact.within(&time, calendar(per_day));
        if self.months != 0 {
            let months = exact.argument(sign * self.months);
            let change = |_: &mut Exact, day: &Int| add_months(day, &months);
            time = change_day(&mut exact, &time, per_day, &zone, change);
        }
        if self.days != 0 && !zone.is_utc() {
            let days = exact.argument(sign * self.days);
            let change = |exact: &mut Exact, day: &Int| exact.add(day, &days);
            time = change_day(&mut exact, &time, per_day, &zone, change);
        }
        let days = if zone.is_utc() { sign * self.days } else { 0 };
        // A date drops the part of a day, and a timestamp rounds down to its unit.
        let rest = match per_day {
            1 => sign * self.nanos / NANOS_IN_DAY,
            _ => (sign * self.nanos).div_euclid(NANOS_IN_DAY / per_day),
        };
        for units in [days * per_day, rest].into_iter().filter(|n| *n != 0) {
            let units = exact.argument(units);
            let sum = exact.add(&time, &units);
            time = exact.within(&sum, calendar(per_day));
        }
        exact.finish(&time, &value.data_type, OnError::Fail)
    }
}

/// The same local time of day on another day.
fn change_day(
    exact: &mut Exact,
    time: &Int,
    per_day: i128,
    zone: &Zone,
    change: impl FnOnce(&mut Exact, &Int) -> Int,
) -> Int {
    if per_day == 1 {
        let day = change(exact, time);
        return exact.within(&day, calendar(1));
    }
    let per_second = per_day / SECONDS_IN_DAY;
    let utc = exact.floor_over(time, per_second);
    let local = zone.local(exact, &utc);
    let day = exact.floor_over(&local, SECONDS_IN_DAY);
    let day = change_day(exact, &day, 1, zone, change);
    let local = with_whole(exact, &local, SECONDS_IN_DAY, &day);
    let utc = zone.utc(exact, &local);
    let utc = exact.within(&utc, calendar(SECONDS_IN_DAY));
    with_whole(exact, time, per_second, &utc)
}
