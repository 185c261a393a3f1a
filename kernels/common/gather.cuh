// Moves rows by their numbers, whatever they hold.
#pragma once
#include "common.cuh"

struct __align__(16) Wide {
  u64 low, high;
};

template <class T>
INLINE void copy_element(const void* from, u64 row, void* to, u64 at) {
  ((T*)to)[at] = ((const T*)from)[row];
}

// Copies the elements of `bytes` bytes at `rows`, and their validity if they have any.
extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    take(const u64* rows, u64 count, u64 bytes, const void* values, const bool* valid,
         void* out_values, bool* out_valid) {
  for (u64 at = grid_thread(); at < count; at += grid_threads()) {
    const u64 row = rows[at];
    if (bytes == 1) copy_element<u8>(values, row, out_values, at);
    if (bytes == 2) copy_element<u16>(values, row, out_values, at);
    if (bytes == 4) copy_element<u32>(values, row, out_values, at);
    if (bytes == 8) copy_element<u64>(values, row, out_values, at);
    for (u64 piece = 0, pieces = bytes / sizeof(Wide); piece < pieces; piece++) {
      copy_element<Wide>(values, row * pieces + piece, out_values, at * pieces + piece);
    }
    if (valid) out_valid[at] = valid[row];
  }
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    flag_rows(const u64* rows, u64 count, bool* flags) {
  for (u64 at = grid_thread(); at < count; at += grid_threads()) flags[rows[at]] = true;
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    flag_nonzero(const u64* words, u64 count, bool* flags) {
  for (u64 at = grid_thread(); at < count; at += grid_threads()) flags[at] = words[at] != 0;
}
