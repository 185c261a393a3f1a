// Turns columns into the arrays of other libraries, and back.
#pragma once
#include "strings.cuh"
#include "words.cuh"

// Arrow's bit for each of the `flags`. It counts those that are not set.
extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    to_bits(const bool* flags, u64 count, u64* bits, u64* unset) {
  for (u64 word = grid_thread(); 64 * word < count; word += grid_threads()) {
    const u32 length = lesser<u64>(64, count - 64 * word);
    u64 own = 0;
    for (u32 at = 0; at < length; at++) own |= (u64)flags[64 * word + at] << at;
    bits[word] = own;
    if (__popcll(own) < length) atomicAdd(unset, (u64)(length - __popcll(own)));
  }
}

// Its elements have so many `bytes`. Strides count elements.
struct Matrix {
  u8* values;
  u64 rows, columns, bytes;
  i64 row_stride, column_stride;
};

// Writes the elements of `lists`, and zeros for a null one. A list of another length or with nulls
// sets a flag.
extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    from_lists(const sql::Text* lists, const bool* valid, Matrix to, u64* is_ragged) {
  for (u64 at = grid_thread(); at < to.rows * to.columns; at += grid_threads()) {
    const u64 row = at / to.columns, first = 4 + at % to.columns * to.bytes;
    const sql::Text list = lists[row];
    const bool is_valid = !valid || valid[row];
    const bool fits = is_valid && list.length() == 4 + to.columns * to.bytes &&
                      (u32)sql::word_at(list, 0) == 2 * to.columns;
    if (is_valid && !fits) *is_ragged = true;
    store_word(to.values, at, to.bytes, fits ? sql::word_at(list, first) : 0);
  }
}

// Copies the elements row by row. Any byte but 0 is true, if they `are_flags`.
extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    from_matrix(Matrix from, u8* values, u64 are_flags) {
  for (u64 at = grid_thread(); at < from.rows * from.columns; at += grid_threads()) {
    const i64 place = at / from.columns * from.row_stride + at % from.columns * from.column_stride;
    const u64 value = load_word(from.values + place * (i64)from.bytes, 0, from.bytes);
    store_word(values, at, from.bytes, are_flags ? value != 0 : value);
  }
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    multiples(u64* numbers, u64 count, u64 step) {
  for (u64 at = grid_thread(); at < count; at += grid_threads()) numbers[at] = at * step;
}
