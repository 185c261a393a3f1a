//! Time zones, as tables of the periods in which their offset from UTC does not change.

use std::collections::BTreeMap;
use std::sync::Arc;

use chrono::{DateTime, Offset, TimeZone};
use datafusion::arrow::array::timezone::Tz;
use datafusion::common::DataFusionError;
use parking_lot::Mutex;

use crate::codegen::Lowered;
use crate::codegen::expression::exact::{Exact, Int, between, number};
use crate::column::Range;
use crate::ir::{Term, call};

/// The seconds from 1811 to 2128. The zone database has changes from 1844 to 2099.
const SEARCHED: std::ops::Range<i64> = -5_000_000_000..5_000_000_000;
/// The shortest period in the database is almost a week.
const SEARCH_STEP: i64 = 3 * 86_400;

/// A start in seconds, and an offset.
type Period = [i64; 2];

/// The zone of a timestamp type, inside a row program. Times are in seconds.
pub(super) struct Zone {
    /// The address of the table, and its periods, unless local time is UTC.
    table: Option<[Term; 2]>,
    offsets: Range,
}

impl Zone {
    pub fn new(exact: &mut Exact, name: Option<&str>) -> Lowered<Self> {
        let periods = name.map(periods_of).transpose()?.unwrap_or_default();
        let offsets = || periods.iter().map(|period| i128::from(period[1]));
        let offsets = between(offsets().min().unwrap_or(0), offsets().max().unwrap_or(0));
        let table = (offsets != between(0, 0)).then(|| {
            let words = periods.iter().flatten().chain(&[i64::MAX, 0]);
            let builder = &mut *exact.builder;
            let table = builder.constant(words.flat_map(|word| word.to_le_bytes()).collect());
            [table, builder.word(periods.len() as u64)]
        });
        Ok(Self { table, offsets })
    }

    pub fn is_utc(&self) -> bool {
        self.table.is_none()
    }

    pub fn local(&self, exact: &mut Exact, utc: &Int) -> Int {
        let Some([table, count]) = &self.table else {
            return utc.clone();
        };
        let offset = number(call!(OffsetAt, table, count, utc), self.offsets);
        exact.add(utc, &offset)
    }

    /// It checks that the clocks neither skipped nor repeated `local`.
    pub fn utc(&self, exact: &mut Exact, local: &Int) -> Int {
        self.resolve(exact, local, |[table, count]| {
            call!(OffsetsOf, table, count, local)
        })
    }

    /// The UTC of `local`, the start of an hour, a day or so on that holds a time with `offset`.
    pub fn utc_of_start(&self, exact: &mut Exact, local: &Int, offset: &Int) -> Int {
        self.resolve(exact, local, |[table, count]| {
            call!(OffsetOfStart, table, count, local, offset)
        })
    }

    fn resolve(
        &self,
        exact: &mut Exact,
        local: &Int,
        search: impl FnOnce(&[Term; 2]) -> Term,
    ) -> Int {
        let Some(table) = &self.table else {
            return local.clone();
        };
        let found = search(table);
        exact.fail_if((&found >> 32).is(0));
        let offset = number(found, self.offsets);
        exact.subtract(local, &offset)
    }
}

fn periods_of(name: &str) -> Lowered<Arc<[Period]>> {
    static KNOWN: Mutex<BTreeMap<String, Arc<[Period]>>> = Mutex::new(BTreeMap::new());
    if let Some(periods) = KNOWN.lock().get(name) {
        return Ok(Arc::clone(periods));
    }
    let periods = search(name.parse().map_err(DataFusionError::from)?);
    KNOWN.lock().insert(name.to_owned(), Arc::clone(&periods));
    Ok(periods)
}

/// Finds the periods by asking for offsets, as the database does not list them.
fn search(zone: Tz) -> Arc<[Period]> {
    let offset_at = |second| {
        let utc = DateTime::from_timestamp(second, 0).unwrap_or_default();
        let offset = zone.offset_from_utc_datetime(&utc.naive_utc());
        i64::from(offset.fix().local_minus_utc())
    };
    let mut offset = offset_at(SEARCHED.start);
    let mut periods = vec![[i64::MIN, offset]];
    for mut after in SEARCHED.step_by(SEARCH_STEP as usize) {
        if offset_at(after) == offset {
            continue;
        }
        let mut before = after - SEARCH_STEP;
        while after - before > 1 {
            let middle = before.midpoint(after);
            match offset_at(middle) == offset {
                true => before = middle,
                false => after = middle,
            }
        }
        offset = offset_at(after);
        periods.push([after, offset]);
    }
    periods.into()
}
