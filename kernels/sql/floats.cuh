// Floats as the host treats them. SQL sees the bits of a NaN, which a GPU does not keep: a negative
// one is less than all numbers, and NaNs are equal only if their bits are.
#pragma once
#include "common.cuh"

namespace sql {

template <class Float>
struct Format;

template <>
struct Format<f32> {
  typedef i32 Bits;
  static constexpr Bits SIGN = (Bits)(1u << 31), QUIET_NAN = 0x7fc00000;
};

template <>
struct Format<f64> {
  typedef i64 Bits;
  static constexpr Bits SIGN = (Bits)(1ull << 63), QUIET_NAN = 0x7ff8000000000000;
};

template <class Float>
INLINE typename Format<Float>::Bits bits_of(Float x) {
  return bit_cast<typename Format<Float>::Bits>(x);
}

// An integer that compares as `x` does in the total order, where -0.0 is less than 0.0.
template <class Float>
INLINE typename Format<Float>::Bits place_in_order(Float x) {
  return bits_of(x) < 0 ? bits_of(x) ^ ~Format<Float>::SIGN : bits_of(x);
}

// The same, with one place for both zeros.
template <class Float>
INLINE typename Format<Float>::Bits place_in_comparison(Float x) {
  return x == 0 ? 0 : place_in_order(x);
}

template <class Float>
INLINE Float negated(Float x) {
  return bit_cast<Float>(bits_of(x) ^ Format<Float>::SIGN);
}

template <class Float>
INLINE Float absolute(Float x) {
  return bit_cast<Float>(bits_of(x) & ~Format<Float>::SIGN);
}

// The `result` of an operation on `a` and `b`. A NaN is that of the first operand that is one, and
// else a new one, with the sign that the host gives it.
template <class Float>
INLINE Float with_host_nan(Float result, Float a, Float b, bool negative) {
  if (result == result) return result;
  const auto bits = a != a ? bits_of(a) : b != b ? bits_of(b) : negative ? Format<Float>::SIGN : 0;
  return bit_cast<Float>(bits | Format<Float>::QUIET_NAN);
}

INLINE f64 widened(f32 x) {
  const i64 nan = (i64)((u64)(i64)bits_of(x) << 29) | Format<f64>::QUIET_NAN;
  return x == x ? (f64)x : bit_cast<f64>(nan);
}

INLINE f32 narrowed(f64 x) {
  const i32 sign = (i32)(bits_of(x) >> 32) & Format<f32>::SIGN;
  const i32 nan = sign | ((i32)(bits_of(x) >> 29) & ~Format<f32>::SIGN);
  return x == x ? (f32)x : bit_cast<f32>(nan | Format<f32>::QUIET_NAN);
}

}  // namespace sql
