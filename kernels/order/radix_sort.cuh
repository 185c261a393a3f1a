// A stable radix sort, a byte a pass, that reads and writes each key once a pass (Adinets and
// Merrill, 2022). The source defines, in `namespace radix`:
//
//   Key      the type of a key, of up to 8 bytes
//   Order    a struct with `static u64 word(Key)`, whose unsigned order is that of the keys
//
// One kernel counts the digits of all passes. In a pass, each block ranks a tile's keys by their
// digit, and learns where they go by a look-back over the earlier tiles' counts of each digit.
#pragma once
#include "look_back.cuh"
#include "operators.cuh"

namespace radix {

constexpr int DIGITS = 256, WARPS = RADIX_THREADS / WARP, TILE = RADIX_THREADS * RADIX_ITEMS;

// A tile's count of one digit shares a word with its status.
constexpr int STATUS_SHIFT = 30;

INLINE u32 digit(Key key, u32 pass) { return (u8)(Order::word(key) >> (8 * pass)); }

// The lanes that have the same digit. Votes take a fixed time, which the card's own match does not.
INLINE u32 lanes_with(u32 digit) {
#ifdef __CUDACC_RTC__
  u32 lanes = ALL_LANES;
#pragma unroll
  for (int bit = 0; bit < 8; bit++) {
    u32 alike;
    asm volatile(
        "{ .reg .pred p; and.b32 %0, %1, %2; setp.ne.u32 p, %0, 0;"
        "  vote.sync.ballot.b32 %0, p, 0xffffffff; @!p not.b32 %0, %0; }"
        : "=r"(alike)
        : "r"(digit), "r"(1 << bit));
    lanes &= alike;
  }
  return lanes;
#else
  return __match_any_sync(ALL_LANES, digit);
#endif
}

// The sum of the values of the threads below, among the first DIGITS. All threads call it.
INLINE u32 sum_below(u32 value, u32 (&warps)[WARPS]) {
  u32 total, below = warp_prefix<Sum<u32>>(value, total);
  if (lane() == 0) warps[warp()] = total;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < DIGITS / WARP; i++) below += i < warp() ? warps[i] : 0;
  return below;
}

// Where this tile's keys of a digit go, from the earlier tiles' `states` for that digit.
INLINE u32 look_back(const u32* states) {
  u32 first = 0;
  for (const u32* state = states + (u64)(blockIdx.x - 1) * DIGITS;; state -= DIGITS) {
    u32 word;
    while ((word = peek(state)) >> STATUS_SHIFT == TILE_PENDING) __nanosleep(RADIX_PAUSE);
    first += word & ((1u << STATUS_SHIFT) - 1);
    if (word >> STATUS_SHIFT == TILE_INCLUSIVE) return first;
  }
}

INLINE void publish(u32* states, TileStatus status, u32 count) {
  *(volatile u32*)(states + (u64)blockIdx.x * DIGITS) = status << STATUS_SHIFT | count;
}

}  // namespace radix

// Adds to `counts` how many keys have each digit, for each pass.
extern "C" __global__ void __launch_bounds__(RADIX_THREADS)
    count_digits(const radix::Key* keys, u32 count, u32* counts) {
  constexpr int PASSES = sizeof(radix::Key), ALL = PASSES * radix::DIGITS;
  __shared__ u32 own[ALL];
  for (int i = threadIdx.x; i < ALL; i += RADIX_THREADS) own[i] = 0;
  __syncthreads();
  for (u64 first = (u64)blockIdx.x * radix::TILE + threadIdx.x; first < count;
       first += (u64)gridDim.x * radix::TILE) {
    radix::Key held[RADIX_ITEMS];
    load_rows(ArrayRows<radix::Key>{keys}, first, RADIX_THREADS, count, held);
#pragma unroll
    for (int i = 0; i < RADIX_ITEMS; i++) {
      if (first + i * RADIX_THREADS >= count) break;
#pragma unroll
      for (int pass = 0; pass < PASSES; pass++) {
        atomicAdd(&own[pass * radix::DIGITS + radix::digit(held[i], pass)], 1u);
      }
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; i < ALL; i += RADIX_THREADS) {
    if (own[i]) atomicAdd(&counts[i], own[i]);
  }
}

// One pass. Without `values`, a key's value is its position. Without `out_values`, it has none.
extern "C" __global__ void __launch_bounds__(RADIX_THREADS, RADIX_BLOCKS)
    sort_by_digit(const radix::Key* keys, const u32* values, u32 count, u32 pass, const u32* counts,
                  u32* states, radix::Key* out_keys, u32* out_values) {
  using namespace radix;
  // First each warp's count of each digit, and then the place in the tile of its next such key.
  __shared__ u32 places[WARPS][DIGITS];
  // From a key's place in the tile to its place in the output, for each digit.
  __shared__ u32 shifts[DIGITS];
  __shared__ u32 sums[2][WARPS];
  Key* tile = (Key*)dynamic_shared;
  const u32 begin = blockIdx.x * TILE, size = lesser<u32>(TILE, count - begin);
  const u32 first = warp() * WARP * RADIX_ITEMS + lane();

  // Places past the end get the last digit, and so stay at the end of the tile.
  Key held[RADIX_ITEMS];
  const auto digit_of = [&](int i) {
    return first + i * WARP < size ? digit(held[i], pass) : DIGITS - 1;
  };
#pragma unroll
  for (int i = 0; i < RADIX_ITEMS; i++) held[i] = keys[begin + lesser(first + i * WARP, size - 1)];
  for (int i = lane(); i < DIGITS; i += WARP) places[warp()][i] = 0;
  __syncwarp();
#pragma unroll
  for (int i = 0; i < RADIX_ITEMS; i++) atomicAdd(&places[warp()][digit_of(i)], 1u);
  __syncthreads();

  // Each of the first threads looks after one digit.
  const bool has_digit = threadIdx.x < DIGITS;
  u32 own = 0;
  if (has_digit) {
#pragma unroll
    for (int i = 0; i < WARPS; i++) own += places[i][threadIdx.x];
    if (blockIdx.x > 0) publish(states + threadIdx.x, TILE_ALONE, own);
  }
  const u32 in_tile = sum_below(own, sums[0]);
  u32 in_output = 0;
  if (blockIdx.x == 0) {
    in_output = sum_below(has_digit ? counts[pass * DIGITS + threadIdx.x] : 0, sums[1]);
  }
  if (has_digit) {
    u32 place = in_tile;
#pragma unroll
    for (int i = 0; i < WARPS; i++) {
      const u32 in_warp = places[i][threadIdx.x];
      places[i][threadIdx.x] = place;
      place += in_warp;
    }
  }
  __syncthreads();

  u32 ranks[RADIX_ITEMS];
#pragma unroll
  for (int i = 0; i < RADIX_ITEMS; i++) {
    const u32 key_digit = digit_of(i), alike = lanes_with(key_digit), last = 31 - __clz(alike);
    const u32 below = __popc(alike & lanes_below());
    const u32 place = lane() == last ? atomicAdd(&places[warp()][key_digit], below + 1) : 0;
    ranks[i] = __shfl_sync(ALL_LANES, place, last) + below;
    tile[ranks[i]] = held[i];
  }

  u32 carried[RADIX_ITEMS];
#pragma unroll
  for (int i = 0; i < RADIX_ITEMS; i++) {
    const u32 at = begin + lesser(first + i * WARP, size - 1);
    carried[i] = values ? values[at] : at;
  }
  if (has_digit) {
    if (blockIdx.x > 0) in_output = radix::look_back(states + threadIdx.x);
    publish(states + threadIdx.x, TILE_INCLUSIVE, in_output + own);
    shifts[threadIdx.x] = in_output - in_tile;
  }
  __syncthreads();

  u32 targets[RADIX_ITEMS];
#pragma unroll
  for (int i = 0; i < RADIX_ITEMS; i++) {
    const u32 place = threadIdx.x + i * RADIX_THREADS;
    const Key key = tile[place];
    targets[i] = place + shifts[digit(key, pass)];
    if (place < size) out_keys[targets[i]] = key;
  }
  if (!out_values) return;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < RADIX_ITEMS; i++) ((u32*)dynamic_shared)[ranks[i]] = carried[i];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < RADIX_ITEMS; i++) {
    const u32 place = threadIdx.x + i * RADIX_THREADS;
    if (place < size) out_values[targets[i]] = ((u32*)dynamic_shared)[place];
  }
}
