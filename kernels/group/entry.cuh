// An entry is a group's key and its accumulators, or one row's contribution to them.
//
// The aggregating algorithms take a struct that says how entries behave:
//
//   struct Group {
//     static constexpr int KEY_WORDS, VALUE_WORDS;     // either may be 0
//     static u64 hash(const u64* key);                 // by `hash_step`
//     static bool equal(const u64* a, const u64* b);   // a one-word key is equal by its bits
//     static void combine(u64* into, const u64* from);              // values, in registers
//     template <class Cell> static void apply(Cell into, const u64* from);  // atomically
//   };
//
// A value of all zeros is the identity, so clearing memory sets up any accumulator.
#pragma once
#include "common.cuh"

template <class Group>
struct Entry {
  static constexpr int WORDS = Group::KEY_WORDS + Group::VALUE_WORDS;
  u64 words[WORDS > 0 ? WORDS : 1];

  INLINE u64* key() { return words; }
  INLINE const u64* key() const { return words; }
  INLINE u64* value() { return words + Group::KEY_WORDS; }
  INLINE const u64* value() const { return words + Group::KEY_WORDS; }
};

// A key's hash starts as 0, and takes this step for each word or text. The fixed kernels rely on
// it.
INLINE u64 hash_step(u64 hash, u64 part) { return mix(hash) + part; }
