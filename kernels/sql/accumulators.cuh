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
#pragma unroll(unrolled(N))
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

// How the tuple in a cell stands to a new one.
enum class Held { CHANGED, STAYS, LESS };

// One try to `store()` a tuple after its version, which is 0 while there is none and odd while one
// is being written. `judge(is_whole)` may trust the words that it loaded before `is_whole()`.
template <class Cell, class Judge, class Store>
INLINE bool try_replace(Cell into, Judge judge, Store store) {
  const u64 version = into.load();
  if (version & 1) return false;
  if (version) {
    into.fence();
    const Held held = judge([&] {
      into.fence();
      return into.load() == version;
    });
    if (held != Held::LESS) return held == Held::STAYS;
  }
  if (into.compare_exchange(version, version + 1) != version) return false;
  into.fence();
  store();
  into.fence();
  into.store(version + 2);
  return true;
}

// Keeps the greatest tuple, after the version of `try_replace`.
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
    auto judge = [&](auto is_whole) {
      u64 held[N];
#pragma unroll(unrolled(N))
      for (int i = 0; i < N; i++) held[i] = into[i + 1];
      return !is_whole() ? Held::CHANGED : Order::less(held, from + 1) ? Held::LESS : Held::STAYS;
    };
    auto store = [&] {
#pragma unroll(unrolled(N))
      for (int i = 1; i <= N; i++) (into + i).store(from[i]);
    };
    while (!try_replace(into, judge, store)) __nanosleep(20);
  }
};

// The count, means and co-moments of D variables. Sums are taken about an origin, the first value
// to arrive, so a mean far larger than the spread loses no digits.
//
// Those sums can be greater than the co-moment by a factor of the count. So for values that may be
// VAST, each sum of products has a second word, which takes the large terms scaled down.
template <int D, bool VAST>
struct Moments {
  // After the count come the origins, the sums of distances, and the sums of their products.
  static constexpr int ORIGINS = 1, SUMS = 1 + D, PRODUCTS = 1 + 2 * D;
  static constexpr int LARGE_PRODUCTS = PRODUCTS + 2 * D - 1;
  // Distances are summed in UNITs. A product of at least LARGE has both its factors times SHRINK.
  static constexpr f64 UNIT = VAST ? 0x1p40 : 1, LARGE = 0x1p900, SHRINK = 0x1p-560;

  static INLINE bool is_finite(f64 x) { return x - x == 0; }

  // A value's words. One that is not finite is a distance from 0. An origin's word is never 0.
  static INLINE u64 origin_word(f64 x) { return ~bit_cast<u64>(is_finite(x) ? x : 0.0); }
  static INLINE u64 sum_word(f64 x) { return is_finite(x) ? 0 : bit_cast<u64>(x); }

  static INLINE f64 origin(u64 word) { return bit_cast<f64>(~word); }
  template <class Words>
  static INLINE f64 at(Words words, int word) {
    return bit_cast<f64>(words[word]);
  }

  static INLINE f64 mean(const u64* words, int i) {
    if (!words[0]) return 0;
    const f64 first = origin(words[ORIGINS + i]), distance = at(words, SUMS + i) / (f64)words[0];
    const f64 mean = first + distance * UNIT;
    return is_finite(mean) ? mean : (first / UNIT + distance) * UNIT;
  }

  // The sum of the products of variable i's and variable j's distances from their means.
  static INLINE f64 comoment(const u64* words, int i, int j) {
    if (!words[0]) return 0;
    const f64 a = at(words, SUMS + i), b = at(words, SUMS + j), count = (f64)words[0];
    if (!is_finite(a) || !is_finite(b)) return bit_cast<f64>(0x7ff8000000000000ull);
    const f64 products = at(words, PRODUCTS + i + j);
    f64 result = products - (a * UNIT) * (b * UNIT) / count;
    if constexpr (VAST) {
      const f64 large = at(words, LARGE_PRODUCTS + i + j), unit = UNIT * SHRINK;
      if (large != 0 || !is_finite(result)) {
        result = (products * SHRINK * SHRINK + large - (a * unit) * (b * unit) / count) / SHRINK;
        result /= SHRINK;
      }
    }
    return i == j && result < 0 ? 0 : result;
  }

  // Calls `add(word, amount)` with each of the sums of `from`, moved to the given origins.
  template <class Words, class AddTo>
  static INLINE void shift(Words from, const u64* origins, AddTo add) {
    const f64 count = (f64)from[0];
    f64 by[D];
#pragma unroll
    for (int i = 0; i < D; i++) {
      by[i] = origin(from[ORIGINS + i]) / UNIT - origin(origins[i]) / UNIT;
      add(SUMS + i, at(from, SUMS + i) + count * by[i]);
#pragma unroll
      for (int j = 0; j <= i; j++) {
        auto change = [&](f64 unit) {
          const f64 x = by[i] * unit, y = by[j] * unit;
          return x * (at(from, SUMS + j) * unit) + y * (at(from, SUMS + i) * unit) + count * x * y;
        };
        const f64 products = at(from, PRODUCTS + i + j), amount = products + change(UNIT);
        const bool is_large = VAST && !(-LARGE < amount && amount < LARGE);
        add(PRODUCTS + i + j, is_large ? 0 : amount);
        if constexpr (VAST) {
          const f64 shrunk = is_large ? products * SHRINK * SHRINK + change(UNIT * SHRINK) : 0;
          add(LARGE_PRODUCTS + i + j, at(from, LARGE_PRODUCTS + i + j) + shrunk);
        }
      }
    }
  }

  static INLINE void combine(u64* into, const u64* from) {
    if (!from[0]) return;
#pragma unroll
    for (int i = ORIGINS; i < SUMS; i++) into[i] = into[0] ? into[i] : from[i];
    into[0] += from[0];
    shift(from, into + ORIGINS,
          [&](int word, f64 amount) { into[word] = bit_cast<u64>(at(into, word) + amount); });
  }

  template <class Cell, class Words>
  static INLINE void apply(Cell into, Words from) {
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
