// The operations that SQL aggregates are made of. Each works on a few words of an entry's value,
// takes all zeros as its identity, and has the `combine` and `apply` that entry.cuh describes.
#pragma once
#include "common.cuh"

namespace sql {

// Wrapping addition of integers of N words.
template <int N>
struct Add {
  static INLINE void combine(u64* into, const u64* from) {
    u64 carry = 0;
#pragma unroll
    for (int i = 0; i < N; i++) {
      const u64 part = from[i] + carry;
      into[i] += part;
      carry = (part < carry) | (into[i] < part);
    }
  }
  template <class Cell>
  static INLINE void apply(Cell into, const u64* from) {
    if constexpr (N > 1) {
      into.template add_wide<N>(from);
    } else if (from[0]) {
      into.add(from[0]);
    }
  }
};

struct AddFloat {
  static INLINE void combine(u64* into, const u64* from) {
    into[0] = bit_cast<u64>(bit_cast<f64>(into[0]) + bit_cast<f64>(from[0]));
  }
  template <class Cell>
  static INLINE void apply(Cell into, const u64* from) {
    if (from[0]) into.add_float(bit_cast<f64>(from[0]));
  }
};

struct MaxWord {
  static INLINE void combine(u64* into, const u64* from) { into[0] = greater(into[0], from[0]); }
  template <class Cell>
  static INLINE void apply(Cell into, const u64* from) {
    into.max(from[0]);
  }
};

struct Or {
  static INLINE void combine(u64* into, const u64* from) { into[0] |= from[0]; }
  template <class Cell>
  static INLINE void apply(Cell into, const u64* from) {
    if (from[0] & ~into.load()) into.bit_or(from[0]);
  }
};

struct Xor {
  static INLINE void combine(u64* into, const u64* from) { into[0] ^= from[0]; }
  template <class Cell>
  static INLINE void apply(Cell into, const u64* from) {
    if (from[0]) into.bit_xor(from[0]);
  }
};

// Keeps the greatest tuple. It follows a version, which is 0 while there is none and odd while one
// is being written. A reader compares only a copy that it made under one even version.
template <class Order>
struct MaxTuple {
  static constexpr int N = Order::WORDS;

  static INLINE void combine(u64* into, const u64* from) {
    if (!from[0] || (into[0] && !Order::less(into + 1, from + 1))) return;
#pragma unroll
    for (int i = 0; i <= N; i++) into[i] = from[i];
  }

  template <class Cell>
  static INLINE void apply(Cell into, const u64* from) {
    // A first word that is a number only grows, so it turns most tuples away without the version.
    if (!from[0] || (Order::PLAIN && from[1] < (into + 1).load())) return;
    while (!try_apply(into, from + 1)) __nanosleep(20);
  }

  template <class Cell>
  static INLINE bool try_apply(Cell into, const u64* tuple) {
    const u64 version = into.load();
    if (version & 1) return false;
    if (version) {
      u64 held[N];
      into.fence();
#pragma unroll
      for (int i = 0; i < N; i++) held[i] = (into + (i + 1)).load();
      into.fence();
      if (into.load() != version) return false;
      if (!Order::less(held, tuple)) return true;
    }
    if (into.compare_exchange(version, version + 1) != version) return false;
    into.fence();
#pragma unroll
    for (int i = 0; i < N; i++) (into + (i + 1)).store(tuple[i]);
    into.fence();
    into.store(version + 2);
    return true;
  }
};

// The count, means and co-moments of D variables. Sums are taken about an origin, the first value
// to arrive, so a mean far larger than the spread loses no digits.
template <int D>
struct Moments {
  // After the count come the origins, the sums of distances, and the sums of their products.
  static constexpr int ORIGINS = 1, SUMS = 1 + D, PRODUCTS = 1 + 2 * D;
  static constexpr int WORDS = PRODUCTS + 2 * D - 1;

  // An origin's word is never 0.
  static INLINE u64 origin_word(f64 x) {
    return x == x ? ~bit_cast<u64>(x) : ~0x7ff8000000000000ull;
  }
  static INLINE f64 origin(u64 word) { return bit_cast<f64>(~word); }
  static INLINE f64 sum(const u64* words, int i) { return bit_cast<f64>(words[SUMS + i]); }

  static INLINE f64 mean(const u64* words, int i) {
    return words[0] ? origin(words[ORIGINS + i]) + sum(words, i) / (f64)words[0] : 0;
  }

  // The sum of the products of variable i's and variable j's distances from their means.
  static INLINE f64 comoment(const u64* words, int i, int j) {
    if (!words[0]) return 0;
    const f64 products = bit_cast<f64>(words[PRODUCTS + i + j]);
    const f64 result = products - sum(words, i) * sum(words, j) / (f64)words[0];
    return i == j && result < 0 ? 0 : result;
  }

  // Calls `add(word, amount)` with each of the sums of `from`, moved to the given origins.
  template <class AddTo>
  static INLINE void shift(const u64* from, const u64* origins, AddTo add) {
    const f64 count = (f64)from[0];
    f64 by[D];
#pragma unroll
    for (int i = 0; i < D; i++) {
      by[i] = origin(from[ORIGINS + i]) - origin(origins[i]);
      add(SUMS + i, sum(from, i) + count * by[i]);
#pragma unroll
      for (int j = 0; j <= i; j++) {
        const f64 change = by[i] * sum(from, j) + by[j] * sum(from, i) + count * by[i] * by[j];
        add(PRODUCTS + i + j, bit_cast<f64>(from[PRODUCTS + i + j]) + change);
      }
    }
  }

  static INLINE void combine(u64* into, const u64* from) {
    if (!from[0]) return;
#pragma unroll
    for (int i = ORIGINS; i < SUMS; i++) into[i] = into[0] ? into[i] : from[i];
    into[0] += from[0];
    shift(from, into + ORIGINS, [&](int word, f64 amount) {
      into[word] = bit_cast<u64>(bit_cast<f64>(into[word]) + amount);
    });
  }

  template <class Cell>
  static INLINE void apply(Cell into, const u64* from) {
    if (!from[0]) return;
    u64 origins[D];
#pragma unroll
    for (int i = 0; i < D; i++) {
      u64 held = (into + (ORIGINS + i)).load();
      if (!held) held = (into + (ORIGINS + i)).compare_exchange(0, from[ORIGINS + i]);
      origins[i] = held ? held : from[ORIGINS + i];
    }
    into.add(from[0]);
    shift(from, origins, [&](int word, f64 amount) { (into + word).add_float(amount); });
  }
};

}  // namespace sql
