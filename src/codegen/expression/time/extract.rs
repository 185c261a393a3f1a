//! `date_part`, which is also `extract`.

use datafusion::arrow::compute::kernels::cast_utils::IntervalUnit;
use datafusion::arrow::datatypes::DataType;

use super::zone::Zone;
use super::{SECONDS_IN_DAY, calendar, month_of, per_day, start_of_months, weekday, with_whole};
use crate::codegen::builder::Builder;
use crate::codegen::expression::exact::{Exact, Int, OnError, between, constant, number};
use crate::codegen::expression::function::Arguments;
use crate::codegen::expression::literal_of;
use crate::codegen::value::Value;
use crate::codegen::{Lowered, refuse};
use crate::column::Kind;

#[derive(Clone, Copy)]
pub(super) enum Part {
    OfDate(DatePart),
    Hour,
    Minute,
    /// The time since the start of the minute, in units of which a second has so many.
    Seconds(i128),
    Epoch,
}

#[derive(Clone, Copy)]
pub(super) enum DatePart {
    Year,
    IsoYear,
    Quarter,
    Month,
    Week,
    Day,
    DayOfYear,
    DayOfWeek,
    IsoDayOfWeek,
}

impl Part {
    fn named(name: &str) -> Option<Self> {
        const QUOTES: [char; 2] = ['\'', '"'];
        let unquoted = name.strip_prefix(QUOTES);
        let unquoted = unquoted.and_then(|name| name.strip_suffix(QUOTES));
        let name = unquoted.unwrap_or(name).to_lowercase();
        Some(match (name.parse().ok(), name.as_str()) {
            (Some(IntervalUnit::Year), _) => Self::OfDate(DatePart::Year),
            (Some(IntervalUnit::Month), _) => Self::OfDate(DatePart::Month),
            (Some(IntervalUnit::Week), _) => Self::OfDate(DatePart::Week),
            (Some(IntervalUnit::Day), _) => Self::OfDate(DatePart::Day),
            (Some(IntervalUnit::Hour), _) => Self::Hour,
            (Some(IntervalUnit::Minute), _) => Self::Minute,
            (Some(IntervalUnit::Second), _) => Self::Seconds(1),
            (Some(IntervalUnit::Millisecond), _) => Self::Seconds(1_000),
            (Some(IntervalUnit::Microsecond), _) => Self::Seconds(1_000_000),
            (Some(IntervalUnit::Nanosecond), _) => Self::Seconds(1_000_000_000),
            (_, "isoyear") => Self::OfDate(DatePart::IsoYear),
            (_, "qtr" | "quarter") => Self::OfDate(DatePart::Quarter),
            (_, "doy") => Self::OfDate(DatePart::DayOfYear),
            (_, "dow") => Self::OfDate(DatePart::DayOfWeek),
            (_, "isodow") => Self::OfDate(DatePart::IsoDayOfWeek),
            (_, "epoch") => Self::Epoch,
            _ => return None,
        })
    }
}

pub(crate) fn date_part(arguments: &mut Arguments, to: &DataType) -> Lowered<Value> {
    let name = arguments.exprs.first().and_then(literal_of);
    let Some(part) = name.and_then(|name| Part::named(name.try_as_str()??)) else {
        return arguments.refuse_form("that part");
    };
    let value = arguments.value(1)?;
    part_of(arguments.builder, &value, part, to)
}

/// The part is null for a value outside the calendar, or for a time of day outside the day.
pub(super) fn part_of(
    builder: &mut Builder,
    value: &Value,
    part: Part,
    to: &DataType,
) -> Lowered<Value> {
    use DataType::{Date32, Date64, Time32, Time64, Timestamp};
    let per_day = per_day(&value.data_type);
    let per_second = per_day / SECONDS_IN_DAY;
    let (limit, zone) = match (&value.data_type, part) {
        (Timestamp(_, zone), _) => (calendar(per_day), zone.as_deref()),
        (Date32 | Date64, _) => (calendar(per_day), None),
        (Time32(_) | Time64(_), _) if !matches!(part, Part::OfDate(_)) => {
            (between(0, per_day - 1), None)
        }
        (other, _) => return refuse(format!("date_part of {other}")),
    };

    let mut exact = Exact::new(builder);
    let a = exact.operand(value)?;
    let local_second = |exact: &mut Exact| -> Lowered<Int> {
        let a = exact.within(&a, limit);
        let utc = exact.floor_over(&a, per_second);
        Ok(Zone::new(exact, zone)?.local(exact, &utc))
    };
    let result = match (&value.data_type, part) {
        (from, Part::Epoch) => {
            let seconds = match from {
                Date32 => a.to(Kind::F64) * SECONDS_IN_DAY as f64,
                _ => a.to(Kind::F64) / per_second as f64,
            };
            return Value::of(to, seconds, [value]);
        }
        (Date32, Part::OfDate(part)) => {
            let day = exact.within(&a, limit);
            part_of_day(&mut exact, &day, part)
        }
        (Date32, _) | (Date64, Part::Seconds(2..)) => constant(0),
        (_, Part::OfDate(part)) => {
            let second = local_second(&mut exact)?;
            let day = exact.floor_over(&second, SECONDS_IN_DAY);
            part_of_day(&mut exact, &day, part)
        }
        (_, Part::Hour | Part::Minute) => {
            let (length, count) = match part {
                Part::Hour => (3600, 24),
                _ => (60, 60),
            };
            let second = local_second(&mut exact)?;
            let second = exact.modulo(&second, length * count);
            exact.over(&second, length)
        }
        (_, Part::Seconds(units)) => {
            let second = local_second(&mut exact)?;
            let second = exact.modulo(&second, 60);
            let time = with_whole(&mut exact, &a, per_second, &second);
            let time = exact.times(&time, (units / per_second).max(1));
            exact.over(&time, (per_second / units).max(1))
        }
    };
    exact.finish(&result, to, OnError::Null)
}

fn part_of_day(exact: &mut Exact, day: &Int, part: DatePart) -> Int {
    let from_zero = match part {
        DatePart::Year => {
            let month = month_of(day);
            return exact.floor_over(&month, 12);
        }
        DatePart::IsoYear => {
            let thursday = thursday(exact, day);
            return part_of_day(exact, &thursday, DatePart::Year);
        }
        DatePart::DayOfWeek => {
            let tomorrow = exact.add(day, &constant(1));
            return weekday(exact, &tomorrow);
        }
        DatePart::IsoDayOfWeek => weekday(exact, day),
        DatePart::Month | DatePart::Quarter => {
            let month = month_of(day);
            let month = exact.modulo(&month, 12);
            exact.over(
                &month,
                if matches!(part, DatePart::Month) {
                    1
                } else {
                    3
                },
            )
        }
        DatePart::Week => {
            let thursday = thursday(exact, day);
            let days = days_into(exact, &thursday, 12);
            exact.over(&days, 7)
        }
        DatePart::Day => days_into(exact, day, 1),
        DatePart::DayOfYear => days_into(exact, day, 12),
    };
    exact.add(&from_zero, &constant(1))
}

/// The days since the start of the month or year, of so many `months`.
fn days_into(exact: &mut Exact, day: &Int, months: i128) -> Int {
    let start = start_of_months(exact, day, months);
    let days = exact.subtract(day, &start);
    number(&days, between(0, 31 * months - 1))
}

/// A week belongs to the year that its Thursday is in.
fn thursday(exact: &mut Exact, day: &Int) -> Int {
    let weekday = weekday(exact, day);
    let monday = exact.subtract(day, &weekday);
    exact.add(&monday, &constant(3))
}
