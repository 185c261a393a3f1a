// Stable merging and sorting of a block's tile, which is its dynamic shared memory.
//
// The source defines, in `namespace sorting`:
//
//   Item, Comparator   what is sorted, and a struct with `static bool less(Item, Item)`
//   THREADS            the block's threads
//   ITEMS              a thread's items: odd, so that its neighbours' lie in other banks
//
// Every thread of the block calls each function. None compares anything but the items it is given.
#pragma once
#include "common.cuh"

namespace sorting {

INLINE Item* tile() { return (Item*)dynamic_shared; }

// Items are copied in pieces as wide as their alignment, so that a warp's accesses are contiguous.
template <int BYTES>
struct PieceOf {
  struct alignas(16) Type {
    u64 low, high;
  };
};
template <>
struct PieceOf<8> {
  typedef u64 Type;
};
template <>
struct PieceOf<4> {
  typedef u32 Type;
};
template <>
struct PieceOf<2> {
  typedef u16 Type;
};
template <>
struct PieceOf<1> {
  typedef u8 Type;
};
typedef PieceOf<alignof(Item)>::Type Piece;
constexpr int PIECES = sizeof(Item) / sizeof(Piece);

// Writes `count` items, whose pieces `source` gives by number. It has no barrier.
template <class Source>
INLINE void copy_from(Item* to, int count, Source source) {
  constexpr int IN_FLIGHT = ITEMS * PIECES < 24 ? ITEMS * PIECES : 24;
#pragma unroll 1
  for (int first = threadIdx.x; first < count * PIECES; first += IN_FLIGHT * THREADS) {
    Piece held[IN_FLIGHT] = {};
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) {
      if (first + i * THREADS < count * PIECES) held[i] = source(first + i * THREADS);
    }
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) {
      if (first + i * THREADS < count * PIECES) ((Piece*)to)[first + i * THREADS] = held[i];
    }
  }
}

INLINE void copy(Item* to, const Item* from, int count) {
  copy_from(to, count, [=](int piece) { return ((const Piece*)from)[piece]; });
}

// Merges the tile's sorted runs [begin, middle) and [middle, end) in place, between barriers. This
// thread makes the items from `first` on. Different threads may work on different pairs of runs.
INLINE void merge(int begin, int middle, int end, int first) {
  Item* items = tile();
  Item merged[ITEMS] = {};
  __syncthreads();
  if (first < end) {
    // Find how many of the items before `first` come from each run.
    int sum = first + middle;
    int a = greater(begin, sum - end), most = lesser(middle, first);
    while (a < most) {
      int probe = (a + most) / 2;
      if (Comparator::less(items[sum - probe - 1], items[probe])) {
        most = probe;
      } else {
        a = probe + 1;
      }
    }
    int b = sum - a;
    Item left = items[lesser(a, end - 1)], right = items[lesser(b, end - 1)];
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
      bool from_right = a >= middle || (b < end && Comparator::less(right, left));
      merged[i] = from_right ? right : left;
      if (from_right) right = items[lesser(++b, end - 1)];
      if (!from_right) left = items[lesser(++a, end - 1)];
    }
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < ITEMS; i++) {
    if (first + i < end) items[first + i] = merged[i];
  }
  __syncthreads();
}

// Sorts each thread's share of the tile's first `count` items, after a barrier.
INLINE void sort_shares(int count) {
  Item* share = tile() + threadIdx.x * ITEMS;
  int valid = count - (int)threadIdx.x * ITEMS;
  Item held[ITEMS];
  __syncthreads();
  if (valid <= 1) return;
#pragma unroll
  for (int i = 0; i < ITEMS; i++) held[i] = share[lesser(i, valid - 1)];
#pragma unroll 1
  for (int round = 0; round < ITEMS; round += 2) {
#pragma unroll
    for (int step = 0; step < ITEMS - 1; step++) {
      // The even pairs, then the odd ones.
      int i = 2 * step < ITEMS - 1 ? 2 * step : 2 * step - ITEMS + 2;
      Item a = held[i], b = held[i + 1];
      bool swap = i + 1 < valid && Comparator::less(b, a);
      held[i] = swap ? b : a;
      held[i + 1] = swap ? a : b;
    }
  }
#pragma unroll
  for (int i = 0; i < ITEMS; i++) {
    if (i < valid) share[i] = held[i];
  }
}

// Sorts the tile's first `count` items, between barriers.
template <void MERGE(int, int, int, int) = merge>
INLINE void sort(int count) {
  sort_shares(count);
#pragma unroll 1
  for (int threads = 1; threads * ITEMS < count; threads *= 2) {
    int begin = (threadIdx.x & -2 * threads) * ITEMS, run = threads * ITEMS;
    MERGE(begin, lesser(begin + run, count), lesser(begin + 2 * run, count), threadIdx.x * ITEMS);
  }
  __syncthreads();
}

}  // namespace sorting
