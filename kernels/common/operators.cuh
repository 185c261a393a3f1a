// The built-in associative operations, and numbers as words that keep their order.
#pragma once
#include "common.cuh"

// Maps a number to a word such that unsigned order is the number's order, and back. The least
// number maps to 0. Floats are in total order: -NaN, -inf, -0.0, 0.0, inf, NaN.
template <class T>
struct Ordered {
  static constexpr u64 GREATEST = ~0ull >> (64 - 8 * sizeof(T));
  static constexpr u64 SIGN = T(-1) < T(0) ? GREATEST / 2 + 1 : 0;
  static INLINE u64 word(T value) { return ((u64)value & GREATEST) ^ SIGN; }
  static INLINE T value(u64 word) { return (T)(word ^ SIGN); }
};

template <class T, class Bits>
struct OrderedFloat {
  static constexpr u64 GREATEST = Ordered<Bits>::GREATEST;
  static constexpr Bits SIGN = GREATEST / 2 + 1;
  static INLINE u64 word(T value) {
    Bits bits = bit_cast<Bits>(value);
    return bits & SIGN ? (Bits)~bits : bits | SIGN;
  }
  static INLINE T value(u64 word) { return bit_cast<T>((Bits)(word & SIGN ? word ^ SIGN : ~word)); }
};

template <>
struct Ordered<f32> : OrderedFloat<f32, u32> {};
template <>
struct Ordered<f64> : OrderedFloat<f64, u64> {};

template <class T>
struct Sum {
  static constexpr bool IS_FLOAT = T(0.5) != T(0);
  static INLINE T identity() { return 0; }
  static INLINE T combine(T a, T b) {
    if constexpr (IS_FLOAT) return a + b;
    return (T)((u64)a + (u64)b);
  }
};

template <class T>
struct Min {
  static INLINE T identity() { return Ordered<T>::value(Ordered<T>::GREATEST); }
  static INLINE T combine(T a, T b) { return Ordered<T>::word(b) < Ordered<T>::word(a) ? b : a; }
};

template <class T>
struct Max {
  static INLINE T identity() { return Ordered<T>::value(0); }
  static INLINE T combine(T a, T b) { return Ordered<T>::word(a) < Ordered<T>::word(b) ? b : a; }
};
