// The row program of a function of one string that is too large for the interpreter. It runs twice,
// as text_writer.cuh says. `Function::of(writer, text, table)` has the constants in `table`.
#pragma once
#include "text_writer.cuh"

namespace sql {

template <class Function>
struct TextRows {
  const Text* texts;
  const bool* wanted;
  const u32* table;
  Text* results;
  u64 offsets, heap;

  typedef bool Raw;
  typedef Text Output;
  INLINE Raw load(u64 row) const { return wanted[row]; }
  INLINE bool eval(Raw is_wanted, u64 row, Text& result) const {
    if (!is_wanted || !Writer::has_work(offsets, heap, row)) return false;
    result = Function::of(Writer::of(offsets, heap, row), texts[row], table);
    return true;
  }
  INLINE void store(u64 row, const Text& result) const { results[row] = result; }
};

}  // namespace sql
