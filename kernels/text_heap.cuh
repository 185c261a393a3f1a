// Two row programs that move long strings, from wherever they lie, into one new heap.
#pragma once
#include "text.cuh"

// Views that lie `step` words apart.
struct Views {
  u64* first;
  u64 step;
  typedef sql::Text Raw;
  INLINE Raw load(u64 row) const { return sql::text_at(first + row * step); }
};

// The bytes that each string takes in the heap.
struct HeapBytes : Views {
  INLINE bool eval(const Raw& text, u64, u64& bytes) const {
    bytes = text.is_inline() ? 0 : text.length();
    return true;
  }
};

// Copies each long string to its offset, and if `repoints`, makes its view point there.
struct HeapCopy : Views {
  const u64* offsets;
  u8* heap;
  u64 repoints;
  typedef sql::Text Output;

  INLINE bool eval(const Raw& text, u64, Output& output) const {
    output = text;
    return !text.is_inline();
  }

  INLINE void store(u64 row, const Output& text) const {
    u8* target = heap + offsets[row];
    for (u32 i = 0; i < text.length(); i++) target[i] = text.bytes()[i];
    if (repoints) first[row * step + 1] = (u64)target;
  }
};
