// The last step of averages, medians and statistics.
#pragma once
#include "accumulators.cuh"
#include "sql.cuh"

namespace sql {

// sum * scale / count, truncated, in two words. The third says whether it overflows: if the product
// does not fit in `sum_words` words, or if the result's magnitude reaches `limit`.
__device__ __noinline__ i256 decimal_average(i256 sum, int sum_words, u64 scale, u64 count,
                                             i128 limit) {
  const bool negative = (i64)sum.words[3] < 0;
  u64 product[4], increment = negative, carry = 0;
  bool overflows = false;
  for (int i = 0; i < 4; i++) {
    const u64 magnitude = (negative ? ~sum.words[i] : sum.words[i]) + increment;
    increment &= magnitude == 0;
    const u128 part = (u128)magnitude * scale + carry;
    product[i] = (u64)part, carry = (u64)(part >> 64);
    overflows |=
        i >= sum_words ? product[i] != 0 : i == sum_words - 1 && scale > 1 && (i64)product[i] < 0;
  }
  u64 remainder = 0;
  for (int i = 3; i >= 0; i--) {
    const u64 word = product[i];
    product[i] = remainder ? (u64)((u128)from_words(word, remainder) / count) : word / count;
    remainder = word - product[i] * count;
  }
  const u128 magnitude = (u128)from_words(product[0], product[1]);
  overflows |= carry || product[2] || product[3] || magnitude >= (u128)limit;
  const i128 quotient = negative ? 0 - magnitude : magnitude;
  return {{word_of(quotient, 0), word_of(quotient, 1), overflows}};
}

// The mean of the two middle values. Integers give their exact sum halved, towards zero.
template <class T>
INLINE T midpoint(T low, T high) {
  const T floor = (low & high) + ((low ^ high) >> 1);
  return floor + (floor < 0 && ((low ^ high) & 1));
}

template <>
INLINE f32 midpoint(f32 low, f32 high) {
  return (low + high) / 2;
}

template <>
INLINE f64 midpoint(f64 low, f64 high) {
  return (low + high) / 2;
}

// The value at a fractional `index`, given its neighbours. DataFusion cuts the weight to 6 digits.
template <class T>
INLINE T interpolate(T low, T high, f64 index) {
  const f64 fraction = index - floor(index);
  const f64 weight = (f64)(u64)(fraction * 1e6) / 1e6;
  return fraction == 0 ? low : (T)((f64)low + ((f64)high - (f64)low) * weight);
}

// What `read` gives for the moments of so many variables.
template <class Read>
INLINE f64 of_moments(int variables, bool is_vast, Read read) {
  if (variables == 1) return is_vast ? read(Moments<1, true>()) : read(Moments<1, false>());
  return is_vast ? read(Moments<2, true>()) : read(Moments<2, false>());
}

}  // namespace sql
