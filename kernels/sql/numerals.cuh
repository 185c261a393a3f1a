// Numbers and dates as text, in their common forms.
#pragma once
#include "calendar.cuh"
#include "text_writer.cuh"

namespace sql {

// The digits of `number`, `least` of them at least, with a point before the last `scale`.
BULKY void write_digits(Writer& out, u64 number, u32 least, u32 scale = 0) {
  // Each digit takes four bits, and the first comes to be the lowest.
  u128 digits = 0;
  u32 count = 0;
  for (; number > 0 || count < least; number /= 10, count++) digits = digits << 4 | number % 10;
  for (; count > 0; count--, digits >>= 4) {
    if (count == scale) out.append('.', 1);
    out.append('0' + ((u32)digits & 15), 1);
  }
}

// An integer, or a decimal of a `scale` up to 30, whose magnitude fits in a word.
INLINE void write_number(Writer& out, i128 number, u32 scale) {
  if (number < 0) out.append('-', 1);
  write_digits(out, number < 0 ? 0 - (u64)number : (u64)number, scale + 1, scale);
}

// The fewest digits that are nearer to `number` than to any other float with so many `bits` in its
// significand, and the nearest such. It must be 0, or lie from 2^-13 to below 2^bits.
BULKY void write_float(Writer& out, f64 number, u32 bits) {
  const u64 word = bit_cast<u64>(number);
  const u64 significand = number == 0 ? 0 : (word << 11 | 1ull << 63) >> (64 - bits);
  const u32 shift = lesser<u32>(1022 + bits - (word >> 52 & 0x7ff), 66), is_even = ~significand & 1;
  // The float below a power of two is half as far.
  const u32 nearness = significand == 1ull << (bits - 1) ? 4 : 2;
  // With `scale` digits after the point, `digits` lies `rest` below it, and floats lie `gap` apart.
  u64 digits = (u128)significand >> shift;
  u128 rest = significand - ((u128)digits << shift), gap = 1;
  const u128 unit = (u128)1 << shift;
  u32 scale = 0;
  for (; scale < 22; scale++, gap *= 10) {
    const bool may_fall = nearness * rest < gap + is_even,
               may_rise = 2 * (unit - rest) < gap + is_even;
    digits += may_rise && (!may_fall || 2 * rest + digits % 2 > unit);
    if (may_fall || may_rise) break;
    rest *= 10;
    digits = 10 * digits + (u64)(rest >> shift), rest &= unit - 1;
  }
  if (word >> 63) out.append('-', 1);
  write_digits(out, scale ? digits : 10 * digits, greater(scale, 1u) + 1, greater(scale, 1u));
}

// A day of the years 0 to 9999.
BULKY void write_date(Writer& out, i32 day) {
  const u32 month = month_of(day);
  write_digits(out, month / 12, 4);
  out.append('-', 1);
  write_digits(out, month % 12 + 1, 2);
  out.append('-', 1);
  write_digits(out, day - first_day_of(month) + 1u, 2);
}

// A sign and some digits, with a point among them or none.
struct Numeral {
  u64 digits;
  u32 scale;
  bool is_negative, is_plain;

  INLINE i128 words() const {
    return from_words(digits, scale | (u64)is_negative << 32 | (u64)is_plain << 33);
  }
};

// It has so many digits at `most` after its first zeros.
BULKY Numeral read_numeral(Text text, u32 most = 18, u32 most_bytes = 20) {
  Numeral numeral = {};
  const u32 length = text.length();
  if (length == 0 || length > most_bytes) return numeral;
  numeral.is_negative = text.byte(0) == '-';
  u32 count = 0, zeros = 0;
  for (u32 at = numeral.is_negative; at < length; at++) {
    const u32 byte = text.byte(at);
    if (byte == '.' && count > 0 && !numeral.scale && at + 1 < length) {
      numeral.scale = length - at - 1;
      continue;
    }
    if (byte - '0' > 9) return {};
    numeral.digits = numeral.digits * 10 + (byte - '0');
    zeros += zeros == count++ && byte == '0';
  }
  numeral.is_plain = count > 0 && count - zeros <= most;
  return numeral;
}

// Exact up to 10^22 for a double, and 10^10 for a float.
template <class T>
INLINE T power_of_ten(u32 exponent) {
  T power = 1;
  for (; exponent > 0; exponent--) power *= 10;
  return power;
}

// The double, or the float if it `is_single`, that is nearest to a numeral of up to 19 digits,
// which may have an exponent. It is NaN unless the last digit's place is from 10^-27 to 10^27.
BULKY f64 read_float(Text text, bool is_single) {
  const u32 length = text.length();
  u32 end = length;
  for (u32 at = length - lesser(length, 5u); at + 1 < length; at++) {
    if ((text.byte(at) | 32) == 'e') end = at;
  }
  const Numeral numeral = read_numeral(slice(text, 0, end), 19, 32);
  i32 exponent = -(i32)numeral.scale;
  bool is_plain = numeral.is_plain;
  if (end < length) {
    const bool has_plus = text.byte(end + 1) == '+';
    const Numeral power = read_numeral(slice(text, end + 1 + has_plus, length));
    is_plain &= power.is_plain && !power.scale && !(has_plus && power.is_negative);
    exponent += power.is_negative ? -(i32)power.digits : (i32)power.digits;
  }
  const u32 steps = exponent < 0 ? -exponent : exponent;
  if (!is_plain || steps > 27) return bit_cast<f64>(~0ull);
  const f64 sign = numeral.is_negative ? -1 : 1;
  if (numeral.digits == 0) return sign * 0.0;
  if (!is_single && numeral.digits >> 53 == 0 && steps <= 22) {
    const f64 digits = sign * numeral.digits, power = power_of_ten<f64>(steps);
    return exponent < 0 ? digits / power : digits * power;
  }
  // The number is `whole` times 2^exponent, or a little more if it `has_rest`.
  u64 fives = 1;
  for (u32 step = 0; step < steps; step++) fives *= 5;
  u128 whole = (u128)numeral.digits * fives;
  bool has_rest = false;
  if (exponent < 0) {
    const u32 shift = 64 + __clzll(numeral.digits);
    const u128 raised = (u128)numeral.digits << shift;
    whole = raised / fives, has_rest = whole * fives != raised, exponent -= shift;
  }
  const u32 extra = 64 - __clzll((u64)(whole >> 64));
  const u64 top = whole >> extra, rounded = top | (has_rest || (u128)top << extra != whole);
  const f64 unit = bit_cast<f64>((u64)(1023 + exponent + (i32)extra) << 52);
  return sign * unit * (is_single ? (f64)(f32)rounded : (f64)rounded);
}

// The day of a date that is written as 2024-02-29.
BULKY Day read_date(Text text) {
  if (text.length() != 10 || text.byte(4) != '-' || text.byte(7) != '-') return {};
  i32 number = 0;
  for (u32 at = 0; at < 10; at++) {
    if (at == 4 || at == 7) continue;
    const u32 digit = text.byte(at) - '0';
    if (digit > 9) return {};
    number = number * 10 + digit;
  }
  return day_of(number / 10000, number / 100 % 100, number % 100);
}

// The seconds, and then the nanoseconds and a bit that says so, of a date that may go on as
// T23:59:59.123456789+01:00. It may have a space for the T, fewer digits, and Z or no zone.
BULKY i128 read_timestamp(Text text) {
  const u32 length = text.length();
  const Day date = read_date(slice(text, 0, lesser(length, 10u)));
  const auto byte = [=](u32 at) -> u32 { return at < length ? text.byte(at) : 0; };
  const auto pair = [=](u32 at) -> u32 {
    return byte(at) - '0' < 10 && byte(at + 1) - '0' < 10 ? 10 * byte(at) + byte(at + 1) - 11 * '0'
                                                          : 99;
  };
  i64 seconds = date.day * 86400ll;
  u32 nanoseconds = 0, at = 10;
  if (length > 10) {
    const bool is_time = (byte(10) == 'T' || byte(10) == ' ') && byte(13) == ':' && byte(16) == ':';
    if (!is_time || pair(11) > 23 || pair(14) > 59 || pair(17) > 59) return 0;
    seconds += pair(11) * 3600 + pair(14) * 60 + pair(17), at = 19;
    if (byte(at) == '.' && byte(at + 1) - '0' < 10) {
      at++;
      for (u32 unit = 100000000; unit && byte(at) - '0' < 10; unit /= 10) {
        nanoseconds += unit * (byte(at++) - '0');
      }
    }
    if (byte(at) == 'Z') {
      at++;
    } else if (byte(at) == '+' || byte(at) == '-') {
      if (pair(at + 1) > 23 || byte(at + 3) != ':' || pair(at + 4) > 59) return 0;
      seconds -= (byte(at) == '+' ? 60 : -60) * (i32)(60 * pair(at + 1) + pair(at + 4)), at += 6;
    }
  }
  return from_words(seconds, nanoseconds | (u64)(date.exists && at == length) << 32);
}

}  // namespace sql
