// The Gregorian calendar and time zones. Days and seconds count from the start of 1970.
//
// Results are right within 280,000 years of year 0. The arithmetic is unsigned, so it is harmless
// on other days.
#pragma once
#include "search.cuh"

namespace sql {

// Inside these functions, years start in March, and the first is a multiple of 400 years ago.
constexpr u32 DAYS_IN_400_YEARS = 146097, YEARS_BEFORE_0 = 280000;
constexpr u32 DAYS_BEFORE_1970 = YEARS_BEFORE_0 / 400 * DAYS_IN_400_YEARS + 719468;

// The months from January of year 0 to the one that holds `day`.
INLINE i32 month_of(u32 day) {
  const u32 quarter_days = 4 * (day + DAYS_BEFORE_1970) + 3;
  const u32 in_century = quarter_days % DAYS_IN_400_YEARS | 3;
  const u32 year = quarter_days / DAYS_IN_400_YEARS * 100 + in_century / 1461;
  const u32 since_march = (5 * (in_century % 1461 / 4) + 2) / 153;
  return 12 * (year - YEARS_BEFORE_0) + since_march + 2;
}

// The first day of a month that is counted in that way.
INLINE i32 first_day_of(u32 month) {
  const u32 months = month + 12 * YEARS_BEFORE_0 - 2, year = months / 12;
  const u32 leap_days = year / 4 - year / 100 + year / 400;
  return 365 * year + leap_days + (153 * (months % 12) + 2) / 5 - DAYS_BEFORE_1970;
}

struct Day {
  i32 day;
  bool exists;

  INLINE u64 word() const { return (u32)day | (u64)exists << 32; }
};

// The day of a date, whose month and day count from 1.
BULKY Day day_of(i32 year, u32 month, u32 day) {
  const u32 months = 12 * (u32)year + month - 1, first = first_day_of(months);
  const bool has_month =
      year > -(i32)YEARS_BEFORE_0 && year < (i32)YEARS_BEFORE_0 && month - 1 < 12;
  return {(i32)(first + day - 1), has_month && day - 1 < first_day_of(months + 1) - first};
}

// The same day of another month, or its last day if that month is too short.
BULKY i32 add_months(u32 day, u32 months) {
  const u32 from = month_of(day), first = first_day_of(from + months);
  return first + lesser(day - first_day_of(from), first_day_of(from + months + 1) - first - 1);
}

// The offsets from UTC that a local time can have: none if clocks skipped it, two if they
// repeated it.
struct Offsets {
  i32 count, earlier, later;

  // The offset, below whether it is the only one.
  INLINE u64 word() const { return (u32)earlier | (u64)(count == 1) << 32; }
};

// A table of `count` periods of at least two days each, and then one that starts at the end of
// time.
struct Zone {
  struct __align__(16) Period {
    i64 start, offset;
  };

  u64 table;
  u64 count;

  INLINE const Period* period_at(i64 utc) const {
    const Period* periods = array<Period>(table);
    return periods + last_place(count, [=](u32 i) { return periods[i].start <= utc; });
  }

  BULKY i32 offset_at(i64 utc) const { return period_at(utc)->offset; }

  BULKY Offsets offsets_of(i64 local) const {
    // No offset is as much as a day, so only these two periods can hold the time.
    const Period* period = period_at((u64)local - 86400);
    const Period before = period[0], after = period[1];
    const bool is_before = (i64)((u64)local - before.offset) < after.start;
    const bool is_after = (i64)((u64)local - after.offset) >= after.start;
    return {is_before + is_after, (i32)(is_before ? before.offset : after.offset),
            (i32)(is_after ? after.offset : before.offset)};
  }

  // The offset for `local`, the start of a span that holds a time whose offset is `known`. A start
  // that clocks skipped takes the offset of three hours before.
  BULKY Offsets offset_of_start(i64 local, i32 known) const {
    const Offsets offsets = offsets_of(local);
    if (offsets.count == 0) return offsets_of((u64)local - 3 * 3600);
    const i32 offset = offsets.earlier == known ? known : offsets.later;
    return {1, offset, offset};
  }
};

}  // namespace sql
