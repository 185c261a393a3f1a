//! The ways in which a CSV column spells its values.

use std::sync::Arc;

use chrono::{NaiveDate, NaiveDateTime, NaiveTime, Utc};
use datafusion::arrow::compute::kernels::cast_utils::{Parser, string_to_datetime};
use datafusion::arrow::datatypes::{DataType, Date32Type, TimeUnit};

use crate::files::exact::is_integer;

/// They stand for a null among numbers, dates or Booleans. Among text they are text, as `NA` is Namibia.
pub const MISSING: [&str; 9] = ["NA", "N/A", "#N/A", "NULL", "None", "\\N", "-", ".", "<NA>"];
const NOT_FINITE: [&str; 6] = ["NaN", "nan", "inf", "-inf", "Infinity", "-Infinity"];
const DATES: [&str; 10] = [
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d-%m-%Y",
    "%m-%d-%Y",
    "%d.%m.%Y",
    "%Y/%m/%d",
    "%d %B %Y",
    "%d-%B-%Y",
    "%B %d, %Y",
    "%B %d %Y",
];
const TIMES: [&str; 4] = [" %H:%M:%S", " %H:%M", " %I:%M:%S %p", " %I:%M %p"];
const UNITS: [TimeUnit; 4] = [
    TimeUnit::Second,
    TimeUnit::Millisecond,
    TimeUnit::Microsecond,
    TimeUnit::Nanosecond,
];

#[derive(Clone, Debug, PartialEq)]
pub enum Spelling {
    Boolean,
    Integer,
    Float,
    /// A float, whose point is a comma in a file of semicolons.
    DecimalComma,
    /// Such as `1,234`. It is never chosen: while it fits, a comma may not be a point.
    Thousands,
    /// A date, or a timestamp of a unit. With no format, it is ISO 8601.
    Time(Option<Arc<str>>, Option<TimeUnit>),
}

/// What the cells of a column that were sampled have in common.
#[derive(Clone, Debug)]
pub struct Cells {
    /// Those that fit each value, the plainest first.
    spellings: Vec<Spelling>,
    has_values: bool,
    has_missing: bool,
    /// Where the value is that left one spelling or none, or else the first.
    pub witness: Option<String>,
}

/// `text` without the spaces around it, unless it stands for a null in a column that is not text.
pub fn value(text: &str, knows_missing: bool) -> Option<&str> {
    let text = text.trim();
    let is_missing = || {
        MISSING
            .iter()
            .any(|missing| missing.eq_ignore_ascii_case(text))
    };
    let is_null = text
        .as_bytes()
        .last()
        .is_none_or(|last| !last.is_ascii_digit() && knows_missing && is_missing());
    (!is_null).then_some(text)
}

fn float(text: &str) -> Option<f64> {
    let value = text.parse::<f64>().ok();
    value.filter(|value| value.is_finite() || NOT_FINITE.contains(&text))
}

fn is_iso_date(text: &str) -> bool {
    matches!(text.as_bytes(), [_, _, _, _, b'-', _, _, b'-', _, _])
}

fn iso_time(text: &str) -> Option<NaiveDateTime> {
    Some(string_to_datetime(&Utc, text).ok()?.naive_utc())
}

fn formatted_time(text: &str, format: &str) -> Option<NaiveDateTime> {
    let (date, rest) = NaiveDate::parse_and_remainder(text, format).ok()?;
    let time = match rest {
        "" => NaiveTime::MIN,
        _ => TIMES
            .iter()
            .find_map(|format| NaiveTime::parse_from_str(rest, format).ok())?,
    };
    // `%Y` takes any digits, and `1.2.3` is no date.
    (date >= NaiveDate::from_yo_opt(1000, 1)?).then(|| date.and_time(time))
}

impl Spelling {
    pub fn data_type(&self) -> DataType {
        match self {
            Self::Boolean => DataType::Boolean,
            Self::Integer => DataType::Int64,
            Self::Float | Self::DecimalComma => DataType::Float64,
            Self::Thousands => DataType::Utf8,
            Self::Time(_, None) => DataType::Date32,
            Self::Time(_, Some(unit)) => DataType::Timestamp(*unit, None),
        }
    }

    /// The number that stores `text`, or a float's bits, unless that would change it.
    pub fn read(&self, text: &str, delimiter: u8) -> Option<i64> {
        match self {
            Self::Boolean => ["false", "true"]
                .iter()
                .position(|word| word.eq_ignore_ascii_case(text))
                .map(|index| index as i64),
            Self::Integer => text.parse().ok(),
            Self::DecimalComma if delimiter == b';' => match text.contains('.') {
                true => None,
                false => Self::Float.read(&text.replace(',', "."), delimiter),
            },
            Self::Float | Self::DecimalComma => Some(float(text)?.to_bits() as i64),
            Self::Thousands => None,
            Self::Time(None, None) if is_iso_date(text) => Date32Type::parse(text).map(Into::into),
            Self::Time(format, unit) => {
                let own = format
                    .as_ref()
                    .and_then(|format| formatted_time(text, format));
                let time = own.or_else(|| iso_time(text))?;
                let Some(unit) = unit else {
                    return (time.time() == NaiveTime::MIN)
                        .then(|| Date32Type::from_naive_date(time.date()).into());
                };
                let (time, each_second) = (time.and_utc(), 1000_i64.pow(*unit as u32));
                let (nanoseconds, tick) = (
                    i64::from(time.timestamp_subsec_nanos()),
                    1_000_000_000 / each_second,
                );
                let whole = time
                    .timestamp()
                    .checked_mul(each_second)
                    .filter(|_| nanoseconds % tick == 0);
                whole?.checked_add(nanoseconds / tick)
            }
        }
    }

    /// Whether a column of such values should have it. That asks for more than that they can be read.
    fn fits(&self, text: &str, delimiter: u8) -> bool {
        let suits = match self {
            Self::Boolean => true,
            // A telephone number and a long id stay text.
            Self::Integer | Self::Float | Self::DecimalComma => {
                !text.starts_with('+') && (!is_integer(text) || text.parse::<i64>().is_ok())
            }
            Self::Thousands => {
                return text.split(',').skip(1).all(|group| group.len() == 3)
                    && Self::DecimalComma.fits(text, delimiter);
            }
            Self::Time(Some(format), unit) => match NaiveDate::parse_and_remainder(text, format) {
                Ok((_, time)) => time.is_empty() || unit.is_some(),
                Err(_) => false,
            },
            Self::Time(None, None) => is_iso_date(text),
            Self::Time(None, Some(unit)) => {
                let fraction = text.split_once('.').unwrap_or_default().1;
                fraction.bytes().take_while(u8::is_ascii_digit).count() <= 3 * *unit as usize
            }
        };
        suits && self.read(text, delimiter).is_some()
    }
}

impl Cells {
    /// Those of a column of which nothing is known, but perhaps the format of its dates.
    pub fn new(date_format: Option<&str>) -> Self {
        use Spelling::*;
        let formats = date_format.map_or(DATES.to_vec(), |format| vec![format]);
        let formatted = |unit| {
            formats
                .iter()
                .map(move |format| Time(Some((*format).into()), unit))
        };
        let spellings = [
            Boolean,
            Integer,
            Float,
            Thousands,
            DecimalComma,
            Time(None, None),
        ]
        .into_iter()
        .chain(UNITS.map(|unit| Time(None, Some(unit))))
        .chain(formatted(None))
        .chain(formatted(Some(TimeUnit::Second)));
        Self {
            spellings: spellings.collect(),
            has_values: false,
            has_missing: false,
            witness: None,
        }
    }

    /// Takes note of a cell that is not empty, and says whether it is the new witness.
    pub fn add(&mut self, text: &str, delimiter: u8, knows_missing: bool) -> bool {
        let Some(text) = value(text, knows_missing) else {
            self.has_missing = true;
            return false;
        };
        let is_open = !self.spellings.is_empty();
        self.spellings
            .retain(|spelling| spelling.fits(text, delimiter));
        !std::mem::replace(&mut self.has_values, true) || (is_open && self.spellings.is_empty())
    }

    pub fn merge(&mut self, other: Self) {
        if !self.has_values || (other.spellings.is_empty() && !self.spellings.is_empty()) {
            self.witness = other.witness;
        }
        self.spellings
            .retain(|spelling| other.spellings.contains(spelling));
        self.has_values |= other.has_values;
        self.has_missing |= other.has_missing;
    }

    pub fn spelling(&self) -> Option<&Spelling> {
        self.spellings.first().filter(|_| self.has_values)
    }

    /// Its type, unless all its cells were empty.
    pub fn data_type(&self) -> Option<DataType> {
        let text = (self.has_values || self.has_missing).then_some(DataType::Utf8);
        self.spelling().map(Spelling::data_type).or(text)
    }

    /// Two formats that fit all its dates, if there are two.
    pub fn rival_formats(&self) -> Option<[&str; 2]> {
        match &self.spellings[..] {
            [
                Spelling::Time(Some(a), unit),
                Spelling::Time(Some(b), other),
                ..,
            ] if self.has_values && unit == other => Some([a, b]),
            _ => None,
        }
    }
}
