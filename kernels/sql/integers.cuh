// Integer arithmetic that is defined for all operands. The callers report what SQL calls an error.
#pragma once
#include "sql.cuh"

namespace sql {

INLINE u128 magnitude(i128 x) { return x < 0 ? -(u128)x : (u128)x; }
INLINE bool fits_a_word(i128 x) { return x == (i64)x; }

// Whether `sum`, which is `a + b` wrapped, is not their sum.
INLINE bool sum_overflows(i128 a, i128 b, i128 sum) { return ((a ^ sum) & (b ^ sum)) < 0; }

__device__ __noinline__ inline bool wide_product_overflows(i128 a, i128 b) {
  const u128 x = magnitude(a), y = magnitude(b), small = lesser(x, y), large = greater(x, y);
  const u128 high = (large >> 64) * (u64)small + ((u128)(u64)large * (u64)small >> 64);
  if ((small | high) >> 64) return true;
  return x * y > ((u128)1 << 127) - ((a < 0) == (b < 0));
}

BULKY bool product_overflows(i128 a, i128 b, i128) {
  return !(fits_a_word(a) & fits_a_word(b)) && wide_product_overflows(a, b);
}

// `a / b`, wrapped, or anything if `b` is 0.
INLINE i32 quotient(i32 a, i32 b) { return b == 0 || b == -1 ? (i32)(0 - (u32)a) : a / b; }
BULKY i64 quotient(i64 a, i64 b) { return b == 0 || b == -1 ? (i64)(0 - (u64)a) : a / b; }

__device__ __noinline__ inline u128 wide_quotient(u128 a, u128 b) { return a / b; }

BULKY i128 quotient(i128 a, i128 b) {
  const u128 x = magnitude(a), y = magnitude(b) | (b == 0);
  const u128 result = (x | y) >> 64 ? wide_quotient(x, y) : (u64)x / (u64)y;
  return (a < 0) == (b < 0) ? result : -result;
}

// `a` over a positive divisor whose reciprocal is `multiplier / 2^(64 + shift)`, rounded up.
INLINE i64 quotient_by(i64 a, u64 multiplier, u32 shift) {
  const u64 result = __umul64hi(a < 0 ? -(u64)a : (u64)a, multiplier) >> shift;
  return a < 0 ? -result : result;
}

// The nearest double, with ties to even.
BULKY f64 to_double(i128 x) {
  if (fits_a_word(x)) return (f64)(i64)x;
  const u128 size = magnitude(x);
  // Keeps at least 62 bits, the last of which says whether any were dropped.
  const int dropped = 65 - __clzll((u64)(size >> 64));
  const u64 kept = (u64)(size >> dropped) | ((size << (128 - dropped)) != 0);
  const f64 result = (f64)kept * bit_cast<f64>((u64)(1023 + dropped) << 52);
  return x < 0 ? -result : result;
}

// A whole number that is smaller than 2^127 in size.
BULKY i128 from_double(f64 x) {
  const f64 size = fabs(x), high = floor(size * 0x1p-64);
  const i128 result = from_words((u64)(size - high * 0x1p64), (u64)high);
  return x < 0 ? -result : result;
}

}  // namespace sql
