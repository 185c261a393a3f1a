// The built-in comparators. Floats are in total order.
#pragma once
#include "operators.cuh"

template <class T>
struct Ascending {
  static INLINE bool less(T a, T b) { return Ordered<T>::word(a) < Ordered<T>::word(b); }
};

template <class T>
struct Descending {
  static INLINE bool less(T a, T b) { return Ascending<T>::less(b, a); }
};
