// A stable merge sort. The source is as for block_sort.cuh.
//
// Blocks sort a tile each. Then each pass merges runs four at a time, which halves the trips
// through device memory: one kernel finds which parts of the runs make up each tile of the output,
// and another merges those parts in shared memory.
#pragma once
#include "block_sort.cuh"

namespace sorting {

constexpr int WAYS = 4;

// One thread is spare, because two pairs of parts seldom divide evenly among threads.
constexpr int TILE = (THREADS - 1) * ITEMS;

// Wide items need all the registers they can get.
constexpr int BLOCKS = sizeof(Item) <= 32 ? SORT_BLOCKS : 1;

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

}  // namespace sorting

// `input` may be `output`.
extern "C" __global__ void __launch_bounds__(sorting::THREADS, sorting::BLOCKS)
    sort_tiles(const sorting::Item* input, u64 count, sorting::Item* output) {
  u64 begin = (u64)blockIdx.x * sorting::TILE;
  int items = lesser<u64>(sorting::TILE, count - begin);
  sorting::copy(sorting::tile(), input + begin, items);
  sorting::sort(items);
  sorting::copy(output + begin, sorting::tile(), items);
}

// A thread finds where a tile begins. With `left` items still to skip, it looks `left` / 4 ahead in
// each run: fewer than `left` items come before the least of those, so that run can move past it.
extern "C" __global__ void __launch_bounds__(sorting::THREADS)
    cut_runs(const sorting::Item* input, u64 count, u64 run, sorting::Cut* cuts) {
  constexpr int WAYS = sorting::WAYS;
  u64 position = grid_thread() * sorting::TILE;
  if (position >= count) return;
  sorting::Merging runs(position, run, count);
  sorting::Cut cut;
#pragma unroll
  for (int way = 0; way < WAYS; way++) cut.at[way] = runs.start(way);
  for (u64 left = position - runs.begin; left > 0;) {
    // Powers of two make neighbouring threads look at the same items.
    u64 step = 1ull << (63 - __clzll(left / WAYS | 1));
    u64 ahead[WAYS];
    sorting::Item probes[WAYS];
#pragma unroll
    for (int way = 0; way < WAYS; way++) {
      ahead[way] = lesser(cut.at[way] + step, runs.start(way + 1));
      probes[way] = input[ahead[way] - 1];
    }
    int best = -1;
    sorting::Item least = probes[0];
#pragma unroll
    for (int way = 0; way < WAYS; way++) {
      if (ahead[way] > cut.at[way] && (best < 0 || sorting::Comparator::less(probes[way], least))) {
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
  cuts[grid_thread()] = cut;
}

extern "C" __global__ void __launch_bounds__(sorting::THREADS, sorting::BLOCKS)
    merge_runs(const sorting::Item* input, u64 count, u64 run, const sorting::Cut* cuts,
               sorting::Item* output) {
  constexpr int WAYS = sorting::WAYS, ITEMS = sorting::ITEMS, PIECES = sorting::PIECES;
  u64 position = (u64)blockIdx.x * sorting::TILE;
  sorting::Merging runs(position, run, count);
  bool last = position + sorting::TILE >= runs.start(WAYS);

  // Where each part ends in the tile, and where the tile would begin if it lay around that part.
  int ends[WAYS], items = 0;
  const sorting::Piece* origins[WAYS];
#pragma unroll
  for (int way = 0; way < WAYS; way++) {
    u64 from = cuts[blockIdx.x].at[way];
    u64 to = last ? runs.start(way + 1) : cuts[blockIdx.x + 1].at[way];
    origins[way] = (const sorting::Piece*)(input + from - items);
    ends[way] = items += to - from;
  }
  sorting::copy_from(sorting::tile(), items, [&](int piece) {
    const sorting::Piece* origin = origins[0];
#pragma unroll
    for (int way = 1; way < WAYS; way++) {
      if (piece >= ends[way - 1] * PIECES) origin = origins[way];
    }
    return origin[piece];
  });

  int first = threadIdx.x * ITEMS, split = (ends[1] + ITEMS - 1) / ITEMS * ITEMS;
  bool low = first < split;
  sorting::merge(low ? 0 : ends[1], low ? ends[0] : ends[2], low ? ends[1] : items,
                 low ? first : first - split + ends[1]);
  sorting::merge(0, ends[1], items, first);
  sorting::copy(output + position, sorting::tile(), items);
}
