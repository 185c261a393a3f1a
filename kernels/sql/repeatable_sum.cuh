// Sums of doubles that depend on the values alone, and never on their order.
//
// The bits that a double can have are cut into bins of 22, and a value has a digit in at most four
// bins in a row. A sum has four words, and bin b belongs to word b % 4. Each word keeps the exact
// sum of the digits of the highest bin that has come to it, and forgets the lower ones. So at least
// the 66 bits below the greatest value's first are summed exactly, and the result is rounded once.
#pragma once
#include "integers.cuh"

namespace sql {

// One of the four words: a signed sum of digits, above a tag that is the bin's number over 4.
struct AddDigit {
  static constexpr int DIGIT_BITS = 22, TAG_BITS = 5, LEAST_EXPONENT = -1074;
  static constexpr u64 TAG = (1 << TAG_BITS) - 1;
  // Tags above every bin's. The first needs over 2^35 values in one group. The second stands, word
  // by word, for an infinity, a negative one, a NaN and a negative one.
  static constexpr u64 OVERFLOWED = 30, NOT_FINITE = 31;

  // What `x` gives to word `which`.
  static BULKY u64 of(f64 x, int which) {
    const u64 bits = bit_cast<u64>(x), fraction = bits & ((1ull << 52) - 1);
    const int exponent = bits >> 52 & 2047, negative = bits >> 63;
    if (exponent == 2047) return which == 2 * (fraction != 0) + negative ? NOT_FINITE : 0;
    const u64 mantissa = fraction | (u64)(exponent != 0) << 52;
    const int lowest_bit = greater(exponent, 1) - 1, lowest_bin = lowest_bit / DIGIT_BITS;
    const int bin = lowest_bin + ((which - lowest_bin) & 3), shift = bin * DIGIT_BITS - lowest_bit;
    const u64 shifted = shift < 0 ? mantissa << -shift : mantissa >> lesser(shift, 63);
    const u64 digit = shifted & ((1 << DIGIT_BITS) - 1);
    return digit ? (negative ? 0 - digit : digit) << TAG_BITS | bin >> 2 : 0;
  }

  static INLINE u64 sum(u64 a, u64 b) {
    if ((a ^ b) & TAG) return (a & TAG) > (b & TAG) ? a : b;
    const u64 both = a + (b & ~TAG);
    return (i64)(both ^ both << 1) < 0 ? OVERFLOWED : both;
  }

  static INLINE void combine(u64* into, const u64* from) { into[0] = sum(into[0], from[0]); }

  template <class Cell>
  static INLINE void apply(Cell into, const u64* from) {
    if (from[0]) add(into, from[0]);
  }

  template <class Cell>
  static BULKY void add(Cell into, u64 word) {
    if constexpr (Cell::ADDS_WHOLE_WORDS) {
      add_in_place(into, word);
    } else {
      into.update(word, [](u64 a, u64 b) { return sum(a, b); });
    }
  }

  // Stores `word` if its tag is higher than the cell's. Gives whether the tags were equal instead.
  template <class Cell>
  static INLINE bool raise(Cell into, u64 word) {
    u64 held = into.load();
    while ((held & TAG) < (word & TAG)) {
      const u64 found = into.compare_exchange(held, word);
      if (found == held) return false;
      held = found;
    }
    return !((held ^ word) & TAG);
  }

  // Only a change of the tag takes a compare-and-swap, so threads that meet on a word do not retry.
  template <class Cell>
  static INLINE void add_in_place(Cell into, u64 word) {
    if (!raise(into, word)) return;
    u64 amount = word & ~TAG, before = into.fetch_add(amount);
    if (!((before ^ word) & TAG)) {
      if (sum(before, word) == OVERFLOWED) raise(into, OVERFLOWED);
      return;
    }
    // The tag rose just before. Taking the amount back can meet yet another rise, and so on.
    u64 held;
    do {
      held = before, amount = 0 - amount;
      before = into.fetch_add(amount);
    } while ((held ^ before) & TAG);
  }
};

struct RepeatableSum {
  u64 words[4];

  INLINE bool has(int which, u64 tag) const { return (words[which] & AddDigit::TAG) == tag; }

  INLINE bool has_overflowed() const {
    constexpr u64 TAG = AddDigit::OVERFLOWED;
    return has(0, TAG) | has(1, TAG) | has(2, TAG) | has(3, TAG);
  }

  // Infinities of both signs give the NaN that the host makes.
  __device__ __noinline__ f64 value(bool new_nan_is_negative) const {
    constexpr u64 TAG = AddDigit::NOT_FINITE, INFINITE = 0x7ffull << 52, QUIET = 1ull << 51;
    const bool both = has(0, TAG) & has(1, TAG), is_nan = has(2, TAG) | has(3, TAG) | both;
    if (is_nan | has(0, TAG) | has(1, TAG)) {
      const bool negative =
          !has(2, TAG) && (has(3, TAG) || (both ? new_nan_is_negative : has(1, TAG)));
      return bit_cast<f64>((u64)negative << 63 | INFINITE | (is_nan ? QUIET : 0));
    }
    int bins[4], lowest = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      bins[i] = 4 * (int)(words[i] & AddDigit::TAG) + i;
      if (words[i] >> AddDigit::TAG_BITS) lowest = greater(lowest, bins[i] - 3);
    }
    u128 total = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const i128 digits = (i64)words[i] >> AddDigit::TAG_BITS;
      const int place = bins[i] - lowest;
      if (digits && place >= 0) total += (u128)digits << (AddDigit::DIGIT_BITS * place);
    }
    return ldexp(to_double((i128)total), AddDigit::DIGIT_BITS * lowest + AddDigit::LEAST_EXPONENT);
  }
};

}  // namespace sql
