// Entries that are split by hash into parts, each in a region of its own.
#pragma once
#include "hash_table.cuh"

// An entry, aligned for the widest loads and stores that its size allows.
template <class Group>
struct alignas(Entry<Group>::WORDS % 2 ? 8 : 16) Stored {
  struct alignas(Entry<Group>::WORDS % 2 ? 8 : 16) Piece {
    u64 words[2 - Entry<Group>::WORDS % 2];
  };

  Entry<Group> entry;
};

template <class Group>
struct Parts {
  Stored<Group>* entries;
  // The entries that each part was given. A part that overflowed has gaps, and is not read.
  u32* counts;
  u64 parts, capacity;

  INLINE Stored<Group>* part(u32 which) const { return entries + (u64)which * (u32)capacity; }
  INLINE u32 size(u32 which) const { return counts[which] > capacity ? 0 : counts[which]; }

  // With n times the parts, the keys of part p go to the n parts from p * n on.
  static INLINE u32 part_of(const u64* key, u32 parts) {
    return __umulhi((u32)(hash_key<Group>(key) >> 32), parts);
  }
};

// The row program of one part.
template <class Group>
struct PartRows {
  const Stored<Group>* entries;
  typedef Stored<Group> Raw;
  INLINE Raw load(u64 row) const { return entries[row]; }
  INLINE bool eval(const Raw& raw, u64, Entry<Group>& entry) const {
    entry = raw.entry;
    return true;
  }
};
