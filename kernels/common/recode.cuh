// Stores rows in another encoding. No kernel depends on a column's type.
#pragma once
#include "text.cuh"
#include "words.cuh"

// One block's rows. Each value is a place in `table`, if there is one, and else has `offset` added.
struct Stretch {
  // In bits.
  u64 values, valid;
  const u8* table;
  u64 offset_low, offset_high, first;
  u32 rows;
  u16 bits, validity_bits;
};

// With no `stretches`, all `rows` rows go on from those of `own`.
extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    recode(const Stretch* stretches, Stretch own, u64 rows, u8* __restrict__ values,
           bool* __restrict__ valid, u32 bytes, u32 keeps_values) {
  if (stretches) {
    own = stretches[blockIdx.x];
  } else {
    own.first = (u64)blockIdx.x * RECODE_ROWS,
    own.rows = lesser<u64>(RECODE_ROWS, rows - own.first);
    own.values += own.first * own.bits, own.valid += own.first * own.validity_bits;
  }
#pragma unroll 4
  for (u32 row = threadIdx.x; row < own.rows; row += ROW_THREADS) {
    const bool is_valid = !own.valid || load_field(own.valid, row, own.validity_bits);
    const u64 source = own.table ? (u64)own.table * 8 : own.values;
    const u32 bits = own.table ? 8 * bytes : own.bits;
    const u64 at = own.table ? load_field(own.values, row, own.bits) : row;
    const u64 low = load_field(source, at, bits) + own.offset_low;
    store_word(values, own.first + row, bytes, is_valid || keeps_values ? low : 0);
#pragma unroll 1
    for (u32 index = 1; index < bytes / 8; index++) {
      const u64 high = bits > 64 ? load_field(source, at, bits, index)
                                 : own.offset_high + (low < own.offset_low);
      store_word(values, own.first + row, bytes, is_valid || keeps_values ? high : 0, index);
    }
    if (valid) valid[own.first + row] = is_valid;
  }
}

// Keeps the low `new_bits` of each value's distance from `least`. A thread fills a word.
extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    pack_bits(u64 first, u32 bits, u64 rows, u64 least, u32 new_bits, u64* packed, u64 words) {
  for (u64 index = grid_thread(); index < words; index += grid_threads()) {
    u64 word = 0, row = index * 64 / new_bits;
    for (int at = row * new_bits - index * 64; at < 64 && row < rows; at += new_bits, row++) {
      const u64 distance = (load_field(first, row, bits) - least) & ~0ull >> (64 - new_bits);
      word |= at < 0 ? distance >> -at : distance << at;
    }
    packed[index] = word;
  }
}

// Gives each block's least and greatest integer.
extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    measure(const u8* values, const bool* valid, u64 rows, u32 bytes, u32 is_signed, i128* bounds) {
  constexpr i128 MOST = ~(u128)0 >> 1;
  __shared__ i128 of_warps[ROW_THREADS / WARP][2];
  i128 least = MOST, greatest = ~MOST;
  const u32 unused = 64 - 8 * lesser(bytes, 8u);
#pragma unroll 4
  for (u64 row = grid_thread(); row < rows; row += grid_threads()) {
    const u64 low = load_word(values, row, bytes);
    const i128 value = bytes > 8   ? (u128)load_word(values, row, bytes, 1) << 64 | low
                       : is_signed ? (u128)((i64)(low << unused) >> unused)
                                   : low;
    if (!valid || valid[row]) least = lesser(least, value), greatest = greater(greatest, value);
  }
  for (int distance = WARP / 2; distance > 0; distance /= 2) {
    least = lesser(least, shuffle_xor(least, distance));
    greatest = greater(greatest, shuffle_xor(greatest, distance));
  }
  if (lane() == 0) of_warps[warp()][0] = least, of_warps[warp()][1] = greatest;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (const auto& other : of_warps) {
    least = lesser(least, other[0]), greatest = greater(greatest, other[1]);
  }
  bounds[2 * blockIdx.x] = least, bounds[2 * blockIdx.x + 1] = greatest;
}

// The place of each text in a dictionary that has it.
extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    find_codes(const sql::Text* texts, u64 rows, const sql::Text* dictionary, u64 entries,
               u8* codes, u32 bytes) {
  for (u64 row = grid_thread(); row < rows; row += grid_threads()) {
    store_word(codes, row, bytes, sql::place_of(texts[row], dictionary, entries));
  }
}
