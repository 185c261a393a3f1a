// Row programs that make the views of a heap, and that move strings into one new heap.
#pragma once
#include "text.cuh"

// Makes the views of strings that follow each other in a heap.
struct ViewsOfEnds {
  // How far each string ends from where it would, if all had `mean_length`.
  const u64* ends;
  u64 mean_length;
  const u8* heap;
  sql::Text* views;
  typedef sql::Text Output;
  struct Raw {
    u64 start, end;
  };

  INLINE Raw load(u64 row) const {
    const u64 even_start = row * mean_length;
    return {even_start + (row ? ends[row - 1] : 0), even_start + mean_length + ends[row]};
  }

  INLINE bool eval(const Raw& raw, u64, Output& text) const {
    const u64 length = raw.end - raw.start;
    // `word` reads from an address, whatever the length.
    const sql::Text bytes = {length, (u64)(heap + raw.start)};
    text.head = length | (length ? bytes.word(0) << 32 : 0);
    text.tail = !bytes.is_inline() ? bytes.tail : length > 4 ? bytes.word(4) : 0;
    return true;
  }

  INLINE void store(u64 row, const Output& text) const { views[row] = text; }
};

// Views that lie `step` words apart. The strings of `least` bytes or more go to the heap.
struct Views {
  u64* first;
  u64 step, least;
  typedef sql::Text Raw;
  INLINE Raw load(u64 row) const { return sql::text_at(first + row * step); }
};

// The bytes that each string takes in the heap.
struct HeapBytes : Views {
  typedef u32 Raw;
  INLINE Raw load(u64 row) const { return first[row * step]; }
  INLINE bool eval(Raw length, u64, u64& bytes) const {
    bytes = length < least ? 0 : length;
    return true;
  }
};

// Copies each such string to its offset, and if `repoints`, makes its view point there. If there
// are `ends`, it notes its own.
struct HeapCopy : Views {
  const u64* offsets;
  u8* heap;
  u64 repoints;
  u32* ends;
  typedef sql::Text Output;

  INLINE bool eval(const Raw& text, u64, Output& output) const {
    output = text;
    return text.length() >= least;
  }

  INLINE void store(u64 row, const Output& text) const {
    u8* target = heap + offsets[row];
    for (u32 i = 0; i < text.length(); i++) target[i] = text.byte(i);
    if (ends) ends[row] = offsets[row] + text.length();
    if (repoints) first[row * step + 1] = (u64)target;
  }
};
