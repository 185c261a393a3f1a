// Types and small tools for every kernel. No toolkit header is included anywhere.
//
// The algorithms are templates over a row program, which says what a row is:
//
//   struct Rows {
//     u64 words[N];                   // addresses and literals; the struct is a kernel argument
//     struct Raw { ... };             // a row as memory holds it
//     Raw load(u64 row) const;        // only loads, so that several rows' loads overlap
//     bool eval(const Raw&, u64 row, Output& output) const;  // false if the row is filtered out
//   };
//
// `Output` depends on the algorithm. `eval` may be called more than once for a row.
#pragma once
#include "tuning.cuh"

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef __int128 i128;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef unsigned __int128 u128;
typedef float f32;
typedef double f64;

#define INLINE __device__ __forceinline__

// Marks a large function. A long program calls it, as a copy at each use would compile for minutes.
#ifdef LONG_PROGRAM
#define BULKY __device__ __noinline__
#else
#define BULKY INLINE
#endif

// How far to unroll a loop over so many words. More than registers hold only cost compile time.
constexpr int unrolled(int words) { return words < 1 || words > 128 ? 1 : words; }

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffffu;

extern __shared__ __align__(16) unsigned long long dynamic_shared[];

INLINE u32 lane() { return threadIdx.x % WARP; }
INLINE u32 warp() { return threadIdx.x / WARP; }
INLINE u32 lanes_below() { return (1u << lane()) - 1; }
INLINE u64 grid_thread() { return (u64)blockIdx.x * blockDim.x + threadIdx.x; }
INLINE u64 grid_threads() { return (u64)gridDim.x * blockDim.x; }

template <class T>
INLINE T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
INLINE T greater(T a, T b) {
  return a < b ? b : a;
}

template <class To, class From>
INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From), "a bit cast keeps the size");
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Loads a word that other threads may be changing.
template <class T>
INLINE T peek(const T* address) {
  return *(const volatile T*)address;
}

// Passes a value of any type between lanes, 32 bits at a time, through `exchange`.
template <class T, class Exchange>
INLINE T shuffle_with(T value, Exchange exchange) {
  constexpr int WORDS = (sizeof(T) + 3) / 4;
  u32 words[WORDS] = {};
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (int i = 0; i < WORDS; i++) words[i] = exchange(words[i]);
  memcpy(&value, words, sizeof(T));
  return value;
}

template <class T>
INLINE T shuffle(T value, int source) {
  return shuffle_with(value, [=](u32 word) { return __shfl_sync(ALL_LANES, word, source); });
}

template <class T>
INLINE T shuffle_up(T value, int distance) {
  return shuffle_with(value, [=](u32 word) { return __shfl_up_sync(ALL_LANES, word, distance); });
}

template <class T>
INLINE T shuffle_down(T value, int distance) {
  return shuffle_with(value, [=](u32 word) { return __shfl_down_sync(ALL_LANES, word, distance); });
}

template <class T>
INLINE T shuffle_xor(T value, int mask) {
  return shuffle_with(value, [=](u32 word) { return __shfl_xor_sync(ALL_LANES, word, mask); });
}

// Spreads every bit of `x` over the high half of the result. No two words give the same result.
INLINE u64 mix(u64 x) {
  x = (x ^ (x >> 32)) * 0x9e3779b97f4a7c15ull;
  return (x ^ (x >> 32)) * 0xd6e8feb86659fd93ull;
}

// The row program of a plain array.
template <class T>
struct ArrayRows {
  const T* values;
  typedef T Raw;
  INLINE Raw load(u64 row) const { return values[row]; }
  INLINE bool eval(const Raw& raw, u64, T& output) const {
    output = raw;
    return true;
  }
};

// Loads the ITEMS rows `first`, `first + step` and so on, of an input of `count` > 0 rows. A row
// past the end loads the last one instead.
template <int ITEMS, class Rows>
INLINE void load_rows(const Rows& rows, u64 first, u32 step, u64 count,
                      typename Rows::Raw (&raw)[ITEMS]) {
#pragma unroll
  for (int i = 0; i < ITEMS; i++) raw[i] = rows.load(lesser(first + i * step, count - 1));
}
