// Puts lists, structs and joined strings together from columns, as src/column/nested/mod.rs lays
// them out. One launch measures each row, and others write them to one heap.
#pragma once
#include "strings.cuh"
#include "words.cuh"

// No value may be as long as this.
constexpr u64 TOO_LONG = 1u << 31;

INLINE void put_word(u8* target, u64 word, u32 bytes) {
  if (((u64)target | bytes) % 4 == 0) {
    for (u32 at = 0; at < bytes; at += 4) *(u32*)(target + at) = word >> 8 * at;
  } else {
    for (u32 at = 0; at < bytes; at++) target[at] = word >> 8 * at;
  }
}

INLINE void put_text(u8* target, sql::Text text) {
  for (u32 at = 0; at < text.length(); at += 8) {
    put_word(target + at, sql::word_at(text, at), lesser(8u, text.length() - at));
  }
}

// A plain column whose values have a `width`, or with 0, are strings.
struct Part {
  const u8* values;
  const bool* valid;
  u64 width;

  INLINE bool is_valid(u64 row) const { return !valid || valid[row]; }
  INLINE u64 slot_bytes() const { return width ? width : 4; }
  INLINE sql::Text text(u64 row) const { return ((const sql::Text*)values)[row]; }

  INLINE void put(u64 row, u8* slot) const {
    for (u32 at = 0; at < width; at += 8) {
      put_word(slot + at, load_word(values, row, width, at / 8), lesser<u64>(8, width - at));
    }
  }
};

// The rows that are being made.
struct Target {
  u64 rows;
  // Whether each is valid, unless all are.
  bool* valid;
  // Each row's size, and then whether one is too long.
  u64* sizes;
  const u64* offsets;
  u8* heap;

  INLINE void measure(u64 row, u64 bytes) const {
    sizes[row] = lesser(bytes, TOO_LONG);
    if (bytes >= TOO_LONG) atomicOr(sizes + rows, 1ull);
  }
};

// Each row has some elements that follow each other. They make a list, or a string with a
// `separator` between those that are not null.
struct Runs {
  Part part;
  u64 elements;
  // A row ends where the next starts, unless it is flagged in `is_empty`.
  const u64* starts;
  const bool* is_empty;
  // The bytes, if they are strings, and the nulls, if there are any, before each element.
  const u64 *bytes_before, *nulls_before;
  u64 is_joined, separator_head, separator_tail;

  INLINE sql::Text separator() const { return {separator_head, separator_tail}; }

  INLINE u64 end(const Target& target, u64 row) const {
    if (is_empty && is_empty[row]) return starts[row];
    return row + 1 < target.rows ? starts[row + 1] : elements;
  }

  INLINE u64 bytes(u64 start, u64 end) const {
    return bytes_before ? bytes_before[end] - bytes_before[start] : 0;
  }

  INLINE u64 nulls(u64 start, u64 end) const {
    return nulls_before ? nulls_before[end] - nulls_before[start] : 0;
  }
};

extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    count_nulls(const bool* valid, u64 count, u64* nulls) {
  for (u64 at = grid_thread(); at < count; at += grid_threads()) nulls[at] = !valid[at];
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS) measure_runs(Runs runs, Target target) {
  for (u64 row = grid_thread(); row < target.rows; row += grid_threads()) {
    const u64 start = runs.starts[row], end = runs.end(target, row), count = end - start;
    const u64 bytes = runs.bytes(start, end), nulls = runs.nulls(start, end);
    if (runs.is_joined) {
      target.valid[row] = nulls < count;
      target.measure(row, bytes + (greater(count - nulls, 1ull) - 1) * runs.separator().length());
    } else {
      target.measure(row, 4 + count * (runs.part.slot_bytes() + (nulls > 0)) + bytes);
    }
  }
}

// Threads take the heads of the lists, and then the elements, so that a long list has many.
extern "C" __global__ void __launch_bounds__(ROW_THREADS) write_runs(Runs runs, Target target) {
  for (u64 row = grid_thread(); !runs.is_joined && row < target.rows; row += grid_threads()) {
    const u64 start = runs.starts[row], end = runs.end(target, row);
    put_word(target.heap + target.offsets[row], 2 * (end - start) + (runs.nulls(start, end) > 0),
             4);
  }
  for (u64 at = grid_thread(); at < runs.elements; at += grid_threads()) {
    u64 row = 0;
    for (u64 left = target.rows, half; (half = left / 2) > 0; left -= half) {
      if (runs.starts[row + half] <= at) row += half;
    }
    const u64 start = runs.starts[row], end = runs.end(target, row);
    if (at < start || at >= end) continue;
    u8* value = target.heap + target.offsets[row];
    const u64 place = at - start, count = end - start, before = runs.bytes(start, at);
    if (runs.is_joined) {
      if (!runs.part.is_valid(at)) continue;
      const u64 earlier = place - runs.nulls(start, at), gap = runs.separator().length();
      if (earlier) put_text(value + before + (earlier - 1) * gap, runs.separator());
      put_text(value + before + earlier * gap, runs.part.text(at));
      continue;
    }
    u8* slot = value + 4 + place * runs.part.slot_bytes();
    if (runs.part.width) {
      runs.part.put(at, slot);
    } else {
      const sql::Text text = runs.part.text(at);
      put_word(slot, 4 + 4 * count + before + text.length(), 4);
      put_text(value + 4 + 4 * count + before, text);
    }
    if (runs.nulls(start, end)) {
      target.heap[target.offsets[row + 1] - count + place] = runs.part.is_valid(at);
    }
  }
}

// Measures structs of so many `fields`, whose slots end at `head_bytes`, or with a heap, writes
// them.
extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    make_structs(const Part* fields, u64 count, u64 head_bytes, Target target) {
  for (u64 row = grid_thread(); row < target.rows; row += grid_threads()) {
    u8* value = target.heap ? target.heap + target.offsets[row] : nullptr;
    u64 slot = (count + 7) / 8, end = head_bytes;
    u32 bits = 0;
    for (u64 at = 0; at < count; slot += fields[at++].slot_bytes()) {
      const Part field = fields[at];
      const sql::Text text = field.width ? sql::Text{0, 0} : field.text(row);
      end += text.length();
      if (!value) continue;
      bits = (at % 8 ? bits : 0) | (field.is_valid(row) && (!target.valid || target.valid[row]))
                                       << at % 8;
      value[at / 8] = bits;
      field.put(row, value + slot);
      if (!field.width) put_word(value + slot, end, 4), put_text(value + end - text.length(), text);
    }
    if (!value) target.measure(row, end);
  }
}

// For each of so many elements, its place in its row, and that row. `offsets` are the rows' first.
extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    number_elements(const u64* offsets, u64 rows, u64 elements, u64* entries) {
  for (u64 at = grid_thread(); at < elements; at += grid_threads()) {
    u64 row = 0;
    for (u64 left = rows, half; (half = left / 2) > 0; left -= half) {
      if (offsets[row + half] <= at) row += half;
    }
    entries[2 * at] = at - offsets[row], entries[2 * at + 1] = row;
  }
}
