// The built-in comparators. Floats are in total order.
#pragma once
#include "operators.cuh"

template <class T>
struct Ascending {
  static INLINE u64 word(T value) { return Ordered<T>::word(value); }
  static INLINE bool less(T a, T b) { return word(a) < word(b); }
};

template <class T>
struct Descending {
  static INLINE u64 word(T value) { return Ordered<T>::GREATEST - Ordered<T>::word(value); }
  static INLINE bool less(T a, T b) { return word(a) < word(b); }
};
