//! `to_char`, for the common parts of `chrono`'s formats.

use chrono::format::{Fixed, Item, Numeric, Pad, StrftimeItems};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;

use super::extract::{DatePart, Part, part_of};
use crate::codegen::builder::Builder;
use crate::codegen::derived::built_text;
use crate::codegen::expression::fallback::with_rare_cases;
use crate::codegen::expression::function::Arguments;
use crate::codegen::expression::literal_of;
use crate::codegen::value::Value;
use crate::codegen::{Lowered, refuse};
use crate::column::Kind;
use crate::ir::{Term, call};

/// Each name is padded to the longest.
const NAME_BYTES: usize = 9;
const MONTHS: &str = "January  February March    April    May      June     July     August   SeptemberOctober  November December ";
const DAYS: &str = "Sunday   Monday   Tuesday  WednesdayThursday Friday   Saturday ";

enum Piece {
    Text(Term),
    /// A number, with at least so many digits.
    Digits(Term, usize),
}

struct Formatter<'a> {
    builder: &'a mut Builder,
    value: &'a Value,
    pieces: Vec<Piece>,
}

impl Formatter<'_> {
    fn part(&mut self, part: Part) -> Lowered<Term> {
        Ok(part_of(self.builder, self.value, part, &DataType::Int64)?
            .term
            .to(Kind::U64))
    }

    fn text(&mut self, text: &str) -> Lowered<Term> {
        Ok(self.builder.literal(&ScalarValue::from(text))?.term)
    }

    /// The first so many `bytes` of the name that has the `number`, from 0 on.
    fn name(&mut self, names: &str, number: Term, bytes: usize) -> Lowered<Piece> {
        let start = number * NAME_BYTES;
        let padded = call!(Slice, self.text(names)?, &start, &start + bytes);
        Ok(Piece::Text(call!(
            Trimmed,
            padded,
            self.text(" ")?,
            false,
            true
        )))
    }

    /// So many `digits` of the second's fraction.
    fn fraction(&mut self, digits: u32) -> Lowered<Term> {
        let units = 10_u64.pow(digits);
        Ok(self.part(Part::Seconds(units.into()))? - self.part(Part::Seconds(1))? * units)
    }

    fn number(&mut self, field: &Numeric) -> Lowered<(Term, usize)> {
        let mut of_date = |part| self.part(Part::OfDate(part));
        Ok(match field {
            Numeric::Year => (of_date(DatePart::Year)?, 4),
            Numeric::YearMod100 => {
                let year = of_date(DatePart::Year)?;
                (&year - &year / 100 * 100, 2)
            }
            Numeric::Quarter => (of_date(DatePart::Quarter)?, 1),
            Numeric::Month => (of_date(DatePart::Month)?, 2),
            Numeric::Day => (of_date(DatePart::Day)?, 2),
            Numeric::IsoWeek => (of_date(DatePart::Week)?, 2),
            Numeric::Ordinal => (of_date(DatePart::DayOfYear)?, 3),
            Numeric::NumDaysFromSun => (of_date(DatePart::DayOfWeek)?, 1),
            Numeric::WeekdayFromMon => {
                let day = of_date(DatePart::DayOfWeek)?;
                (day.is(0).choose(7, &day), 1)
            }
            Numeric::Hour => (self.part(Part::Hour)?, 2),
            Numeric::Hour12 => {
                let before = self.part(Part::Hour)? + 11;
                (&before - &before / 12 * 12 + 1, 2)
            }
            Numeric::Minute => (self.part(Part::Minute)?, 2),
            Numeric::Second => (self.part(Part::Seconds(1))?, 2),
            Numeric::Nanosecond => (self.fraction(9)?, 9),
            _ => return refuse("this part of a format"),
        })
    }

    fn add(&mut self, item: Item) -> Lowered<()> {
        let piece = match item {
            Item::Literal(text) | Item::Space(text) => Piece::Text(self.text(text)?),
            Item::Numeric(field, pad) => match (self.number(&field)?, pad) {
                ((number, digits), Pad::Zero) => Piece::Digits(number, digits),
                ((number, _), Pad::None) => Piece::Digits(number, 1),
                ((number, 2), Pad::Space) => {
                    let space = number.is_below(10).or_zero(&self.text(" ")?);
                    self.pieces.push(Piece::Text(space));
                    Piece::Digits(number, 1)
                }
                _ => return refuse("this padding in a format"),
            },
            Item::Fixed(name @ (Fixed::ShortMonthName | Fixed::LongMonthName)) => {
                let month = self.part(Part::OfDate(DatePart::Month))? - 1;
                self.name(
                    MONTHS,
                    month,
                    if name == Fixed::LongMonthName {
                        NAME_BYTES
                    } else {
                        3
                    },
                )?
            }
            Item::Fixed(name @ (Fixed::ShortWeekdayName | Fixed::LongWeekdayName)) => {
                let day = self.part(Part::OfDate(DatePart::DayOfWeek))?;
                self.name(
                    DAYS,
                    day,
                    if name == Fixed::LongWeekdayName {
                        NAME_BYTES
                    } else {
                        3
                    },
                )?
            }
            Item::Fixed(half @ (Fixed::LowerAmPm | Fixed::UpperAmPm)) => {
                let names = if half == Fixed::LowerAmPm {
                    ["am", "pm"]
                } else {
                    ["AM", "PM"]
                };
                let is_early = self.part(Part::Hour)?.is_below(12);
                Piece::Text(is_early.choose(self.text(names[0])?, self.text(names[1])?))
            }
            Item::Fixed(fraction) => {
                let digits = match fraction {
                    Fixed::Nanosecond3 => 3,
                    Fixed::Nanosecond6 => 6,
                    Fixed::Nanosecond9 => 9,
                    _ => return refuse("this part of a format"),
                };
                let point = self.text(".")?;
                self.pieces.push(Piece::Text(point));
                Piece::Digits(self.fraction(digits)?, digits as usize)
            }
            _ => return refuse("this part of a format"),
        };
        self.pieces.push(piece);
        Ok(())
    }
}

pub(crate) fn to_char(arguments: &mut Arguments, to: &DataType) -> Lowered<Value> {
    let format = arguments.exprs.get(1).and_then(literal_of);
    let (value, format) = (
        arguments.value(0)?,
        format.and_then(|format| format.try_as_str()?),
    );
    let (DataType::Timestamp(..) | DataType::Date32, Some(format)) = (&value.data_type, format)
    else {
        return arguments.refuse(&value);
    };
    let mut formatter = Formatter {
        builder: arguments.builder,
        value: &value,
        pieces: Vec::new(),
    };
    StrftimeItems::new(format).try_for_each(|item| formatter.add(item))?;
    let Formatter {
        builder, pieces, ..
    } = formatter;
    let year = part_of(
        builder,
        &value,
        Part::OfDate(DatePart::Year),
        &DataType::Int64,
    )?;
    let write = |out, piece: Piece| match piece {
        Piece::Text(text) => call!(AppendIf, out, true, text),
        Piece::Digits(number, digits) => call!(WriteDigits, out, number, digits),
    };
    let text = built_text(builder, to, value.valid.clone(), |out| {
        pieces.into_iter().fold(out, write)
    })?;
    let is_common = year.is_valid() & year.term.to(Kind::U64).is_below(10_000);
    with_rare_cases(builder, arguments.call, (text, is_common))
}
