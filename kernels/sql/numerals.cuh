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

// A day of the years 0 to 9999.
BULKY void write_date(Writer& out, i32 day) {
  const u32 month = month_of(day);
  write_digits(out, month / 12, 4);
  out.append('-', 1);
  write_digits(out, month % 12 + 1, 2);
  out.append('-', 1);
  write_digits(out, day - first_day_of(month) + 1u, 2);
}

// A sign, and at most 18 digits, with a point among them or none.
struct Numeral {
  u64 digits;
  u32 scale;
  bool is_negative, is_plain;

  INLINE i128 words() const {
    return from_words(digits, scale | (u64)is_negative << 32 | (u64)is_plain << 33);
  }
};

BULKY Numeral read_numeral(Text text) {
  Numeral numeral = {};
  const u32 length = text.length();
  if (length == 0 || length > 20) return numeral;
  numeral.is_negative = text.byte(0) == '-';
  u32 count = 0;
  for (u32 at = numeral.is_negative; at < length; at++) {
    const u32 byte = text.byte(at);
    if (byte == '.' && count > 0 && !numeral.scale && at + 1 < length) {
      numeral.scale = length - at - 1;
      continue;
    }
    if (byte - '0' > 9) return {};
    numeral.digits = numeral.digits * 10 + (byte - '0'), count++;
  }
  numeral.is_plain = count > 0 && count <= 18;
  return numeral;
}

// Exact up to 10^22 for a double, and 10^10 for a float.
template <class T>
INLINE T power_of_ten(u32 exponent) {
  T power = 1;
  for (; exponent > 0; exponent--) power *= 10;
  return power;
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

}  // namespace sql
