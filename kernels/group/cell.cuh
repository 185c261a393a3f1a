// A cell is a 64-bit word that many threads update at once. `cell + n` is the same entry's word
// `n` further on. Both kinds have the same methods, so one `Group::apply` serves both memories.
#pragma once
#include "common.cuh"

// Adds `part` and a carry to one limb of a wide number, and returns the carry into the next.
template <class Limb>
INLINE bool add_limb(Limb* limb, Limb part, bool carry) {
  Limb sum = part + carry, old = 0;
  if (sum) old = atomicAdd(limb, sum);
  return (sum < part) | ((Limb)(old + sum) < sum);
}

struct GlobalCell {
  static constexpr bool ADDS_WHOLE_WORDS = true;
  u64* word;

  INLINE GlobalCell operator+(int n) const { return {word + n}; }
  INLINE u64 load() const { return peek(word); }
  INLINE u64 operator[](int n) const { return (*this + n).load(); }
  INLINE void store(u64 value) const { *(volatile u64*)word = value; }
  INLINE void fence() const { __threadfence(); }

  // Returns the old word.
  INLINE u64 compare_exchange(u64 expected, u64 desired) const {
    return atomicCAS(word, expected, desired);
  }

  INLINE void add(u64 value) const {
    if (value) atomicAdd(word, value);
  }

  INLINE u64 fetch_add(u64 value) const { return atomicAdd(word, value); }

  // Returns the carry into the next word.
  INLINE bool add_carrying(u64 value, bool carry) const { return add_limb(word, value, carry); }

  // Adds a little-endian number of N words.
  template <int N>
  INLINE void add_wide(const u64* value) const {
    bool carry = false;
#pragma unroll(unrolled(N))
    for (int i = 0; i < N; i++) carry = (*this + i).add_carrying(value[i], carry);
  }

  INLINE void add_float(f64 value) const {
    if (value != 0) atomicAdd((f64*)word, value);
  }

  INLINE void max(u64 value) const {
    if (value > load()) atomicMax(word, value);
  }

  INLINE void bit_or(u64 value) const {
    if (value & ~load()) atomicOr(word, value);
  }

  INLINE void bit_xor(u64 value) const {
    if (value) atomicXor(word, value);
  }
};

// Shared memory has 32-bit atomics. Its 64-bit ones are loops that collapse under contention, so
// whatever can be done by halves is.
struct SharedCell {
  static constexpr bool ADDS_WHOLE_WORDS = false;
  u64* word;
  u32 stride;

  INLINE SharedCell operator+(int n) const { return {word + n * stride, stride}; }
  INLINE u64 load() const { return peek(word); }
  INLINE u64 operator[](int n) const { return (*this + n).load(); }
  INLINE void store(u64 value) const { atomicExch(word, value); }
  INLINE void fence() const { __threadfence_block(); }

  INLINE u64 compare_exchange(u64 expected, u64 desired) const {
    return atomicCAS(word, expected, desired);
  }

  INLINE void add(u64 value) const { add_carrying(value, false); }

  INLINE bool add_carrying(u64 value, bool carry) const {
    carry = add_limb((u32*)word, (u32)value, carry);
    return add_limb((u32*)word + 1, (u32)(value >> 32), carry);
  }

  template <int N>
  INLINE void add_wide(const u64* value) const {
    bool carry = false;
#pragma unroll(unrolled(N))
    for (int i = 0; i < N; i++) carry = (*this + i).add_carrying(value[i], carry);
  }

  // Replaces the word with `combine` of it and `value`.
  template <class Combine>
  INLINE void update(u64 value, Combine combine) const {
    u64 old = load();
    if (compare_exchange(old, combine(old, value)) == old) return;
    // The lanes that lost on the same word would take turns, so one of them combines for all.
    u32 losers = __activemask(), peers = __match_any_sync(losers, (u32)(word - dynamic_shared));
    // Each has the values of the peers from itself up to `next`, and doubles that reach every
    // round.
    for (int next = __ffs(peers & ~1u << lane()) - 1; __any_sync(losers, next >= 0);) {
      int source = next >= 0 ? next : lane();
      u64 further = __shfl_sync(losers, value, source);
      if (next >= 0) value = combine(value, further);
      next = __shfl_sync(losers, next, source);
    }
    if (peers & lanes_below()) return;
    u64 found = load();
    do {
      old = found;
      found = compare_exchange(old, combine(old, value));
    } while (found != old);
  }

  INLINE void add_float(f64 value) const {
    if (value == 0) return;
    update(bit_cast<u64>(value),
           [](u64 a, u64 b) { return bit_cast<u64>(bit_cast<f64>(a) + bit_cast<f64>(b)); });
  }

  INLINE void max(u64 value) const {
    if (value > load()) atomicMax(word, value);
  }

  INLINE void bit_or(u64 value) const {
    value &= ~load();
    if ((u32)value) atomicOr((u32*)word, (u32)value);
    if (value >> 32) atomicOr((u32*)word + 1, (u32)(value >> 32));
  }

  INLINE void bit_xor(u64 value) const {
    if ((u32)value) atomicXor((u32*)word, (u32)value);
    if (value >> 32) atomicXor((u32*)word + 1, (u32)(value >> 32));
  }
};
