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

// Notes where two numbers are.
extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    find_rows(Numbers rows, u64 first, u64 second, u64* places) {
  for (u64 at = grid_thread(); at < rows.count; at += grid_threads()) {
    if (rows[at] == first) places[0] = at;
    if (rows[at] == second) places[1] = at;
  }
}

// Counts the rows of each hash of their `words`. With `numbers`, the counts start as the first
// place of each hash there, and each row's number goes to its own. A null has the hash of its row.
extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    place_by_hash(const u64* words, const bool* valid, u64 count, u64 level, u32* counts,
                  u32* numbers) {
  __shared__ u32 own[SPLIT_PARTS];
  const u64 share = (count + gridDim.x - 1) / gridDim.x;
  const u64 first = blockIdx.x * share + threadIdx.x, end = lesser(count, (blockIdx.x + 1) * share);
  const auto hash = [&](u64 row) {
    const u64 word = !valid || valid[row] ? words[row] : row;
    return __umulhi((u32)(mix(mix(word + level) + 1) >> 32), SPLIT_PARTS);
  };
  for (u32 part = threadIdx.x; part < SPLIT_PARTS; part += ROW_THREADS) own[part] = 0;
  __syncthreads();
  for (u64 row = first; row < end; row += ROW_THREADS) atomicAdd(own + hash(row), 1u);
  __syncthreads();
  for (u32 part = threadIdx.x; part < SPLIT_PARTS; part += ROW_THREADS) {
    own[part] = atomicAdd(counts + part, own[part]);
  }
  if (!numbers) return;
  __syncthreads();
  for (u64 row = first; row < end; row += ROW_THREADS)
    numbers[atomicAdd(own + hash(row), 1u)] = row;
}
