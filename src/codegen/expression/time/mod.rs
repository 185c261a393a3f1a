//! Dates and timestamps.
//!
//! Stock computes with `chrono`, so it has no answer for days outside that library's calendar.

mod bucket;
mod cast;
mod convert;
mod extract;
mod format;
mod interval;
mod zone;

use chrono::NaiveDate;
use datafusion::arrow::datatypes::{DataType, Date32Type, TimeUnit};

use super::exact::{Exact, Int, between, constant, number};
use crate::column::Range;
use crate::ir::call;

pub(super) use bucket::{date_bin, date_trunc};
pub(super) use cast::cast;
pub(super) use convert::{interval_in_order, is_interval, make_date, to_local_time, to_unixtime};
pub(super) use extract::date_part;
pub(super) use format::to_char;
pub(in crate::codegen) use interval::Interval;

const SECONDS_IN_DAY: i128 = 86_400;
const NANOS_IN_SECOND: i128 = 1_000_000_000;
const NANOS_IN_DAY: i128 = SECONDS_IN_DAY * NANOS_IN_SECOND;
/// The most months that a date is moved by. `kernels/sql/calendar.cuh` has room for them.
const MOST_MONTHS: i128 = 120_000;

pub(super) fn per_second(unit: TimeUnit) -> i128 {
    match unit {
        TimeUnit::Second => 1,
        TimeUnit::Millisecond => 1_000,
        TimeUnit::Microsecond => 1_000_000,
        TimeUnit::Nanosecond => NANOS_IN_SECOND,
    }
}

/// The times in `chrono`'s calendar, in units of which a day has `per_day`.
fn calendar(per_day: i128) -> Range {
    let start = |date| i128::from(Date32Type::from_naive_date(date)) * per_day;
    between(start(NaiveDate::MIN), start(NaiveDate::MAX) + per_day - 1)
}

/// The months from January of year 0 to the one that holds `day`.
fn month_of(day: &Int) -> Int {
    // 400 years have 146,097 days, and no month starts over 3 days from where their mean puts it.
    let estimate = |day: i128| 1970 * 12 + (day * 4800).div_euclid(146_097);
    let (least, greatest) = (day.range.least - 4, day.range.greatest + 4);
    let range = between(estimate(least), estimate(greatest));
    number(call!(MonthOf, day), range)
}

/// The first day of the month, quarter or year, of so many `months`, that holds `day`.
fn start_of_months(exact: &mut Exact, day: &Int, months: i128) -> Int {
    let month = month_of(day);
    let period = exact.floor_over(&month, months);
    let month = exact.times(&period, months);
    let range = between(day.range.least - 31 * months, day.range.greatest);
    number(call!(FirstDayOf, &month), range)
}

fn add_months(day: &Int, months: &Int) -> Int {
    let least = day.range.least + 31 * months.range.least.min(0);
    let greatest = day.range.greatest + 31 * months.range.greatest.max(0);
    number(call!(AddMonths, day, months), between(least, greatest))
}

/// The days since the last Monday.
fn weekday(exact: &mut Exact, day: &Int) -> Int {
    // 1970 began on a Thursday.
    let since_monday = exact.add(day, &constant(3));
    exact.modulo(&since_monday, 7)
}

/// The time that is as far into the second or day `whole`, of so many `units`, as `time` is into
/// its own.
fn with_whole(exact: &mut Exact, time: &Int, units: i128, whole: &Int) -> Int {
    let start = exact.times(whole, units);
    let fraction = exact.modulo(time, units);
    exact.add(&start, &fraction)
}

/// The units of a temporal type in a day.
fn per_day(data_type: &DataType) -> i128 {
    use DataType::{Date64, Duration, Time32, Time64, Timestamp};
    match data_type {
        Timestamp(unit, _) | Duration(unit) | Time32(unit) | Time64(unit) => {
            SECONDS_IN_DAY * per_second(*unit)
        }
        Date64 => SECONDS_IN_DAY * 1000,
        _ => 1,
    }
}
