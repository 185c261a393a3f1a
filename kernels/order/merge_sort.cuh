// A stable merge sort. The source is as for block_sort.cuh.
//
// Blocks sort a tile each. Then each pass merges runs four at a time, which halves the trips
// through device memory: one kernel finds which parts of the runs make up each tile of the output,
// and another merges those parts in shared memory.
#pragma once
#include "merge_ways.cuh"

namespace sorting {

// One thread is spare.
constexpr int TILE = (THREADS - 1) * ITEMS;

// Wide items need all the registers they can get.
constexpr int BLOCKS = sizeof(Item) <= 32 ? SORT_BLOCKS : 1;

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

// A thread finds where a tile begins.
extern "C" __global__ void __launch_bounds__(sorting::THREADS)
    cut_runs(const sorting::Item* input, u64 count, u64 run, sorting::Cut* cuts) {
  u64 position = grid_thread() * sorting::TILE;
  if (position >= count) return;
  cuts[grid_thread()] = sorting::find_cut(
      position, run, count, [=](u64 at) { return input[at]; },
      [](const sorting::Item& a, const sorting::Item& b) {
        return sorting::Comparator::less(a, b);
      });
}

extern "C" __global__ void __launch_bounds__(sorting::THREADS, sorting::BLOCKS)
    merge_runs(const sorting::Item* input, u64 count, u64 run, const sorting::Cut* cuts,
               sorting::Item* output) {
  const sorting::Parts parts(sorting::TILE, run, count, cuts);
  sorting::copy_from(sorting::tile(), parts.items, [&](int piece) {
    return parts.load((const sorting::Piece*)input, sorting::PIECES, piece);
  });
  parts.merge_tile();
  sorting::copy(output + (u64)blockIdx.x * sorting::TILE, sorting::tile(), parts.items);
}
