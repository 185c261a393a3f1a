// Moves rows by their numbers, whatever they hold.
#pragma once
#include "words.cuh"

struct __align__(16) Wide {
  u64 low, high;
};

// The numbers of `count` rows, of `bytes` bytes each.
struct Numbers {
  const u8* numbers;
  u64 bytes, count;
  INLINE u64 operator[](u64 at) const { return load_word(numbers, at, bytes); }
};

// From one array of elements of `bytes` bytes to another, with their validity if the second has
// any.
struct Move {
  u64 bytes;
  const void* values;
  const bool* valid;
  void* out_values;
  bool* out_valid;

  template <class T>
  INLINE void copy(u64 from, u64 to) const {
    ((T*)out_values)[to] = ((const T*)values)[from];
  }

  INLINE void operator()(u64 from, u64 to) const {
    if (bytes == 1) copy<u8>(from, to);
    if (bytes == 2) copy<u16>(from, to);
    if (bytes == 4) copy<u32>(from, to);
    if (bytes == 8) copy<u64>(from, to);
#pragma unroll 1
    for (u64 piece = 0, pieces = bytes / sizeof(Wide); piece < pieces; piece++) {
      copy<Wide>(from * pieces + piece, to * pieces + piece);
    }
    if (out_valid) out_valid[to] = !valid || valid[from];
  }
};

extern "C" __global__ void __launch_bounds__(ROW_THREADS) take(Numbers rows, Move move) {
  for (u64 at = grid_thread(); at < rows.count; at += grid_threads()) move(rows[at], at);
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS) put(Numbers rows, Move move) {
  for (u64 at = grid_thread(); at < rows.count; at += grid_threads()) move(at, rows[at]);
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS) flag_rows(Numbers rows, bool* flags) {
  for (u64 at = grid_thread(); at < rows.count; at += grid_threads()) flags[rows[at]] = true;
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    flag_nonzero(const u64* words, u64 count, bool* flags) {
  for (u64 at = grid_thread(); at < count; at += grid_threads()) flags[at] = words[at] != 0;
}
