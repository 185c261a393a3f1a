// Restores the values that the host narrowed while it staged them.
#pragma once
#include "common.cuh"

// One word of each of some consecutive rows, as signed distances from `base`, less their low zeros.
struct Piece {
  const void* source;
  u64 first_word;
  u64 base;
  u32 rows;
  u16 distance_bytes;
  u16 shift;

  INLINE u64 word(u32 row) const {
    i64 distance = 0;
    if (distance_bytes == 1) distance = ((const i8*)source)[row];
    if (distance_bytes == 2) distance = ((const i16*)source)[row];
    if (distance_bytes == 4) distance = ((const i32*)source)[row];
    if (distance_bytes == 8) distance = ((const i64*)source)[row];
    return base + ((u64)distance << shift);
  }
};

// A block takes a piece. A row of `target` has `row_bytes`: 4, or whole words of 8.
extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    unpack(const Piece* pieces, void* target, u64 row_bytes) {
  const Piece piece = pieces[blockIdx.x];
  for (u32 row = threadIdx.x; row < piece.rows; row += ROW_THREADS) {
    if (row_bytes == 4) {
      ((u32*)target)[piece.first_word + row] = piece.word(row);
    } else {
      ((u64*)target)[piece.first_word + row * (row_bytes / 8)] = piece.word(row);
    }
  }
}
