// What the kernels that read pages of Parquet share. Each page has a block. Its bytes are not
// trusted: every length, offset and index is checked, and a page that fails sets a flag.
#pragma once
#include "words.cuh"

// The bits of a column's status.
constexpr u32 FAILED = 1, HAS_NULLS = 2, HAS_LONG_TEXT = 4;
// No place in a page, which has less than 2 GiB.
constexpr u32 NOWHERE = ~0u;

// Reads a page front to back. Past its end, `at` is NOWHERE and all is zero.
struct Cursor {
  const u8* bytes;
  u32 size, at;

  INLINE bool is_valid() const { return at != NOWHERE; }

  // Passes `count` bytes, and gives the place of the first.
  INLINE u32 skip(u64 count) {
    const u32 first = at;
    at = is_valid() && count <= size - at ? at + (u32)count : NOWHERE;
    return first;
  }

  INLINE u32 byte() {
    const u32 first = skip(1);
    return is_valid() ? bytes[first] : 0;
  }

  INLINE u32 little_endian(u32 count) {
    const u32 first = skip(count);
    return is_valid() ? read_bits(bytes + first, 0, 8 * count) : 0;
  }

  INLINE u64 varint() {
    u64 value = 0;
    for (u32 shift = 0; shift < 64; shift += 7) {
      const u64 next = byte();
      value |= (next & 127) << shift;
      if (next < 128) return value;
    }
    at = NOWHERE;
    return 0;
  }

  INLINE i64 zigzag() {
    const u64 value = varint();
    return (value >> 1) ^ -(value & 1);
  }
};

// The sum of `own` over the block's earlier threads, and over all of them. It is a barrier.
template <int THREADS = PAGE_THREADS>
INLINE u64 sum_before(u64 own, u64& total) {
  __shared__ u64 of_warps[THREADS / WARP];
  u64 sum = own;
  for (int distance = 1; distance < WARP; distance *= 2) {
    const u64 before = shuffle_up(sum, distance);
    if (lane() >= distance) sum += before;
  }
  __syncthreads();
  if (lane() == WARP - 1) of_warps[warp()] = sum;
  __syncthreads();
  total = 0;
  for (u32 other = 0; other < THREADS / WARP; other++) {
    total += of_warps[other];
    if (other < warp()) sum += of_warps[other];
  }
  return sum - own;
}
