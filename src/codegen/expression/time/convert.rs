//! `make_date`, `to_unixtime`, `to_local_time`, and durations as intervals.

use datafusion::arrow::datatypes::{DataType, IntervalUnit, TimeUnit};
use datafusion::physical_expr::expressions::CastExpr;

use super::zone::Zone;
use super::{Interval, NANOS_IN_SECOND, calendar, per_day, per_second, with_whole};
use crate::codegen::builder::Builder;
use crate::codegen::expression::exact::{Exact, I32, I64, OnError, number};
use crate::codegen::expression::function::Arguments;
use crate::codegen::expression::{cast::cast, literal_of, lower, refuse, retyped};
use crate::codegen::value::Value;
use crate::codegen::{Expr, Lowered};
use crate::ir::call;

pub(crate) fn make_date(arguments: &mut Arguments) -> Lowered<Value> {
    let parts: [Value; 3] = arguments.values()?;
    if let Some(other) = parts.iter().find(|part| part.data_type != DataType::Int32) {
        return arguments.refuse(other);
    }
    let mut exact = Exact::new(arguments.builder);
    parts.iter().for_each(|part| exact.null_with(part));
    let date = call!(DayOf, &parts[0], &parts[1], &parts[2]);
    exact.fail_if((&date >> 32).is(0));
    let day = number(date, I32);
    let day = exact.within(&day, calendar(1));
    exact.finish(&day, &DataType::Date32, OnError::Fail)
}

pub(crate) fn to_unixtime(arguments: &mut Arguments) -> Lowered<Value> {
    let [mut value] = arguments.values()?;
    let zone = match &value.data_type {
        DataType::Timestamp(_, zone) => Some(zone.clone()),
        DataType::Date32 => Some(None),
        other if other.is_integer() || other.is_floating() => None,
        _ => return arguments.refuse(&value),
    };
    if let Some(zone) = zone {
        let seconds = DataType::Timestamp(TimeUnit::Second, zone);
        value = cast(arguments.builder, value, &seconds, OnError::Fail)?;
    }
    cast(arguments.builder, value, &DataType::Int64, OnError::Fail)
}

pub(crate) fn to_local_time(arguments: &mut Arguments, to: &DataType) -> Lowered<Value> {
    let [value] = arguments.values()?;
    let (unit, zone) = match &value.data_type {
        DataType::Timestamp(_, None) => return Ok(retyped(value, to)),
        DataType::Timestamp(unit, zone) => (*unit, zone.as_deref()),
        _ => return arguments.refuse(&value),
    };
    let mut exact = Exact::new(arguments.builder);
    let time = exact.operand(&value)?;
    let time = exact.within(&time, calendar(per_day(to)));
    let utc = exact.floor_over(&time, per_second(unit));
    let local = Zone::new(&mut exact, zone)?.local(&mut exact, &utc);
    let local = with_whole(&mut exact, &time, per_second(unit), &local);
    let local = exact.within(&local, calendar(per_day(to)));
    exact.finish(&local, to, OnError::Fail)
}

/// Whether `expr` is a literal interval or a cast to one, of the type in which they are compared.
pub(crate) fn is_interval(expr: &Expr) -> bool {
    let data_type = match expr.downcast_ref::<CastExpr>() {
        Some(cast) => Some(cast.cast_type().clone()),
        None => literal_of(expr).map(|literal| literal.data_type()),
    };
    data_type == Some(DataType::Interval(IntervalUnit::MonthDayNano))
}

/// A number that orders as such an interval does: by its months, then its days, and then its nanoseconds.
pub(crate) fn interval_in_order(builder: &mut Builder, expr: &Expr) -> Lowered<Value> {
    let number = DataType::Decimal128(38, 0);
    if let Some(Interval {
        months,
        days,
        nanos,
    }) = Interval::of(expr)
    {
        // A duration has neither of the first two, so only their sign counts.
        let sign = if months == 0 {
            days.signum()
        } else {
            months.signum()
        };
        let mut exact = Exact::new(builder);
        let place = exact.argument((sign << 100) + nanos);
        return exact.finish(&place, &number, OnError::Fail);
    }
    let cast = expr
        .downcast_ref::<CastExpr>()
        .filter(|cast| !cast.cast_options().safe);
    let duration = cast.map(|cast| lower(builder, cast.expr())).transpose()?;
    let Some(
        duration @ Value {
            data_type: DataType::Duration(unit),
            ..
        },
    ) = &duration
    else {
        return refuse("comparisons of intervals");
    };
    let mut exact = Exact::new(builder);
    let count = exact.operand(duration)?;
    let nanos = exact.times_within(&count, NANOS_IN_SECOND / per_second(*unit), I64);
    exact.finish(&nanos, &number, OnError::Fail)
}
