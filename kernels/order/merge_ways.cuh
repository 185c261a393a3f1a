// The steps of a pass that merges sorted runs four at a time. The source is as for block_sort.cuh.
#pragma once
#include "block_sort.cuh"

namespace sorting {

constexpr int WAYS = 4;

// A place in each of the runs that merge together.
struct Cut {
  u64 at[WAYS];
};

// The runs of `run` items that make up the output at `position`.
struct Merging {
  u64 begin, run, count;
  INLINE Merging(u64 position, u64 run, u64 count)
      : begin(position - position % (WAYS * run)), run(run), count(count) {}
  INLINE u64 start(int way) const { return lesser(begin + way * run, count); }
};

// Where the output at `position` begins. With `left` items still to skip, it looks `left` / 4 ahead
// in each run: fewer than `left` items come before the least of those, so that run can move past
// it.
template <class ItemAt, class Less>
INLINE Cut find_cut(u64 position, u64 run, u64 count, ItemAt item_at, Less less) {
  Merging runs(position, run, count);
  Cut cut;
#pragma unroll
  for (int way = 0; way < WAYS; way++) cut.at[way] = runs.start(way);
  for (u64 left = position - runs.begin; left > 0;) {
    // Powers of two make neighbouring threads look at the same items.
    u64 step = 1ull << (63 - __clzll(left / WAYS | 1));
    u64 ahead[WAYS];
    decltype(item_at(0)) probes[WAYS];
#pragma unroll
    for (int way = 0; way < WAYS; way++) {
      ahead[way] = lesser(cut.at[way] + step, runs.start(way + 1));
      probes[way] = item_at(ahead[way] - 1);
    }
    int best = -1;
    auto least = probes[0];
#pragma unroll
    for (int way = 0; way < WAYS; way++) {
      if (ahead[way] > cut.at[way] && (best < 0 || less(probes[way], least))) {
        best = way;
        least = probes[way];
      }
    }
#pragma unroll
    for (int way = 0; way < WAYS; way++) {
      u64 moved = way == best ? ahead[way] - cut.at[way] : 0;
      left -= moved;
      cut.at[way] += moved;
    }
  }
  return cut;
}

// The parts of the runs that make up this block's `tile` items of the output.
struct Parts {
  // Where each part ends in the tile, and where in the input the tile would begin if it lay around
  // that part, which may wrap.
  int ends[WAYS], items = 0;
  u64 origins[WAYS];

  INLINE Parts(u32 tile, u64 run, u64 count, const Cut* cuts) {
    u64 position = (u64)blockIdx.x * tile;
    Merging runs(position, run, count);
    bool last = position + tile >= runs.start(WAYS);
#pragma unroll
    for (int way = 0; way < WAYS; way++) {
      u64 from = cuts[blockIdx.x].at[way];
      u64 to = last ? runs.start(way + 1) : cuts[blockIdx.x + 1].at[way];
      origins[way] = from - items;
      ends[way] = items += to - from;
    }
  }

  // A piece of the tile, where items have so many `pieces`.
  template <class Piece>
  INLINE Piece load(const Piece* input, int pieces, int piece) const {
    const Piece* origin = input + (i64)origins[0] * pieces;
#pragma unroll
    for (int way = 1; way < WAYS; way++) {
      if (piece >= ends[way - 1] * pieces) origin = input + (i64)origins[way] * pieces;
    }
    return origin[piece];
  }

  // Merges them in the tile, which must leave a thread spare: two pairs of parts seldom divide
  // evenly among threads.
  INLINE void merge_tile() const {
    int first = threadIdx.x * ITEMS, split = (ends[1] + ITEMS - 1) / ITEMS * ITEMS;
    bool low = first < split;
    merge(low ? 0 : ends[1], low ? ends[0] : ends[2], low ? ends[1] : items,
          low ? first : first - split + ends[1]);
    merge(0, ends[1], items, first);
  }
};

}  // namespace sorting
