//! Casts to and from dates, timestamps and durations.

use datafusion::arrow::datatypes::{DataType, TimeUnit};

use super::zone::Zone;
use super::{SECONDS_IN_DAY, calendar, per_day, per_second, with_whole};
use crate::codegen::Lowered;
use crate::codegen::builder::Builder;
use crate::codegen::expression::cast::lacking;
use crate::codegen::expression::exact::{Exact, I64, Int, OnError, Op, constant};
use crate::codegen::value::Value;
use crate::column::Kind;

/// A cast that Arrow has, between types of which at least one is temporal.
pub(crate) fn cast(
    builder: &mut Builder,
    value: &Value,
    to: &DataType,
    mut on_error: OnError,
) -> Lowered<Value> {
    use DataType::{Date32, Date64, Duration, Int32, Int64, Time32, Time64, Timestamp};
    let from = &value.data_type;
    let mut exact = Exact::new(builder);
    let a = exact.operand(value)?;
    let result = match (from, to) {
        (Timestamp(unit, zone), Date32 | Time32(_) | Time64(_)) => {
            // Even TRY_CAST fails outside the calendar.
            on_error = OnError::Fail;
            let (a, per_second) = (exact.within(&a, calendar(per_day(from))), per_second(*unit));
            let utc = exact.floor_over(&a, per_second);
            let local = Zone::new(&mut exact, zone.as_deref())?.local(&mut exact, &utc);
            if *to == Date32 {
                exact.floor_over(&local, SECONDS_IN_DAY)
            } else {
                let second = exact.modulo(&local, SECONDS_IN_DAY);
                let time = with_whole(&mut exact, &a, per_second, &second);
                convert(&mut exact, &time, from, to)
            }
        }
        (Date32 | Date64 | Timestamp(..), Timestamp(unit, zone)) => {
            let factor = per_day(to) / per_day(from);
            let a = if *from == Date64 && on_error == OnError::Null && factor > 1 {
                exact.wrapping(Op::Multiply, &a, &constant(factor), Kind::I64)
            } else {
                convert(&mut exact, &a, from, to)
            };
            match (from, zone) {
                (Timestamp(_, Some(_)), _) | (_, None) => a,
                (_, Some(zone)) => from_local(&mut exact, &a, *unit, zone)?,
            }
        }
        (Int32 | Date32 | Timestamp(..), Date64)
        | (Date64, Date32)
        | (Duration(_), Duration(_)) => convert(&mut exact, &a, from, to),
        (Int32 | Int64, Date32 | Date64 | Time32(_) | Time64(_))
        | (Date32 | Date64 | Time32(_) | Time64(_), Int32 | Int64) => a,
        _ => return lacking(from, to),
    };
    exact.finish(&result, to, on_error)
}

/// Changes the unit: toward zero, or with a check that the result fits.
fn convert(exact: &mut Exact, a: &Int, from: &DataType, to: &DataType) -> Int {
    let (from, to) = (per_day(from), per_day(to));
    match from > to {
        true => exact.over(a, from / to),
        false => exact.times_within(a, to / from, I64),
    }
}

/// The moment at which the clocks of `zone` show `local`.
fn from_local(exact: &mut Exact, local: &Int, unit: TimeUnit, zone: &str) -> Lowered<Int> {
    let per_second = per_second(unit);
    let local = exact.within(local, calendar(SECONDS_IN_DAY * per_second));
    let second = exact.floor_over(&local, per_second);
    let zone = Zone::new(exact, Some(zone))?;
    let utc = zone.utc(exact, &second);
    Ok(with_whole(exact, &local, per_second, &utc))
}
