// A prefix over a whole grid in one pass, by decoupled look-back (Merrill and Garland, 2016).
//
// A block is a tile. It publishes its own total at once, folds the totals of earlier tiles back to
// the first that knows its inclusive prefix, and publishes its own. Blocks start in the order of
// their numbers, so a tile waits only for ones that are running.
//
// The tiles' states start as zeros. A state takes at most 16 + 2 * sizeof(T) bytes.
#pragma once
#include "common.cuh"

enum TileStatus : u32 { TILE_PENDING, TILE_ALONE, TILE_INCLUSIVE };

INLINE u64 load_whole(const u64* word) { return peek(word); }
INLINE void store_whole(u64* word, u64 value) { *(volatile u64*)word = value; }

// A plain 16-byte access may tear on a card. The scoped one does not, and came with CUDA 12.3.
#ifndef __CUDACC_RTC__
constexpr int WHOLE_BYTES = 16;
INLINE u128 load_whole(const u128* word) { return peek(word); }
INLINE void store_whole(u128* word, u128 value) { *(volatile u128*)word = value; }
#elif __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1203
constexpr int WHOLE_BYTES = 16;
INLINE u128 load_whole(const u128* word) {
  u64 low, high;
  asm volatile("{ .reg .b128 w; ld.relaxed.gpu.b128 w, [%2]; mov.b128 {%0, %1}, w; }"
               : "=l"(low), "=l"(high)
               : "l"(word)
               : "memory");
  return (u128)high << 64 | low;
}
INLINE void store_whole(u128* word, u128 value) {
  asm volatile("{ .reg .b128 w; mov.b128 w, {%1, %2}; st.relaxed.gpu.b128 [%0], w; }"
               :
               : "l"(word), "l"((u64)value), "l"((u64)(value >> 64))
               : "memory");
}
#else
constexpr int WHOLE_BYTES = 8;
#endif

// A state whose status is the top byte of the word that holds its value, so one load reads both.
template <class T, class Word>
struct PackedTile {
  static constexpr int SHIFT = 8 * sizeof(Word) - 8;
  Word word;

  INLINE void publish(TileStatus status, const T& value) {
    Word packed = 0;
    memcpy(&packed, &value, sizeof(T));
    store_whole(&word, packed | (Word)status << SHIFT);
  }

  INLINE u32 read(T& value) const {
    Word packed = load_whole(&word);
    u32 status = packed >> SHIFT;
    packed ^= (Word)status << SHIFT;
    memcpy(&value, &packed, sizeof(T));
    return status;
  }
};

// A state for wider values. Each is written once, and a fence orders it with the status.
template <class T>
struct FencedTile {
  u32 latest;
  T values[2];

  INLINE void publish(TileStatus status, const T& value) {
    values[status - TILE_ALONE] = value;
    __threadfence();
    *(volatile u32*)&latest = status;
  }

  INLINE u32 read(T& value) const {
    u32 status = peek(&latest);
    if (status == TILE_PENDING) return status;
    __threadfence();
    value = values[status - TILE_ALONE];
    return status;
  }
};

// The state for a T of which only the first BYTES bytes can be other than zero.
template <class T, int BYTES,
          int WORD = (BYTES < 8             ? 8
                      : BYTES < WHOLE_BYTES ? 16
                                            : 0)>
struct TileState : FencedTile<T> {};
template <class T, int BYTES>
struct TileState<T, BYTES, 8> : PackedTile<T, u64> {};
template <class T, int BYTES>
struct TileState<T, BYTES, 16> : PackedTile<T, u128> {};

// Numbers of rows leave their top byte free.
constexpr int COUNT_BYTES = 7;

// The fold of the values of the lanes below. `total` becomes that of all lanes.
template <class Op, class T>
INLINE T warp_prefix(T value, T& total) {
  // Unrolled for wide values, this would take seconds to compile.
#pragma unroll(sizeof(T) <= 16 ? 5 : 1)
  for (int distance = 1; distance < WARP; distance *= 2) {
    T earlier = shuffle_up(value, distance);
    if (lane() >= distance) value = Op::combine(earlier, value);
  }
  total = shuffle(value, WARP - 1);
  value = shuffle_up(value, 1);
  return lane() == 0 ? Op::identity() : value;
}

// The fold of all tiles before this block's, which one warp finds 32 tiles at a time.
template <class Op, class T, int BYTES>
INLINE T look_back(const TileState<T, BYTES>* tiles) {
  T prefix = Op::identity();
  __nanosleep(LOOK_BACK_DELAY);
  for (int tile = (int)blockIdx.x - WARP + (int)lane();; tile -= WARP) {
    T value = Op::identity();
    u32 status = tile < 0 ? TILE_INCLUSIVE : TILE_PENDING;
    u32 inclusive;
    bool needed;
    while (true) {
      if (status == TILE_PENDING) status = tiles[tile].read(value);
      inclusive = __ballot_sync(ALL_LANES, status == TILE_INCLUSIVE);
      needed = inclusive >> lane() <= 1;
      if (!__any_sync(ALL_LANES, needed && status == TILE_PENDING)) break;
      __nanosleep(LOOK_BACK_PAUSE);
    }
    T window;
    warp_prefix<Op>(needed ? value : Op::identity(), window);
    prefix = Op::combine(window, prefix);
    if (inclusive) return prefix;
  }
}

// The fold of the values of all earlier threads of the grid. Every thread calls it, once for each
// array of `tiles`.
template <class Op, int THREADS, class T, int BYTES>
INLINE T grid_prefix(TileState<T, BYTES>* tiles, T value) {
  __shared__ T warps[THREADS / WARP];
  T total;
  T within_warp = warp_prefix<Op>(value, total);
  if (lane() == 0) warps[warp()] = total;
  __syncthreads();
  if (warp() == 0) {
    T prefix = warp_prefix<Op>(lane() < THREADS / WARP ? warps[lane()] : Op::identity(), total);
    if (blockIdx.x > 0) {
      if (lane() == 0) tiles[blockIdx.x].publish(TILE_ALONE, total);
      T earlier = look_back<Op>(tiles);
      prefix = Op::combine(earlier, prefix);
      total = Op::combine(earlier, total);
    }
    if (lane() == 0) tiles[blockIdx.x].publish(TILE_INCLUSIVE, total);
    if (lane() < THREADS / WARP) warps[lane()] = prefix;
  }
  __syncthreads();
  return Op::combine(warps[warp()], within_warp);
}

INLINE bool last_in_grid() { return grid_thread() == grid_threads() - 1; }
