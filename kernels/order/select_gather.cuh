// Collects the rows that pass and are not beyond the bound, in any order. The source defines Order,
// Rows and ROWS_PER_THREAD.
#pragma once
#include "ranked.cuh"
#include "warp_rows.cuh"

extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    gather(Rows rows, u64 count, Selection* selection, const Ranked<Order::WORDS>* minima,
           Ranked<Order::WORDS>* candidates, u64 capacity) {
  __shared__ Ranked<Order::WORDS> bound;
  bool bounded = selection->bound > 0;
  if (bounded && threadIdx.x == 0) bound = minima[selection->bound - 1];
  __syncthreads();

  for (u64 first = warp_first_row(ROWS_PER_THREAD); first < count;
       first += grid_threads() * ROWS_PER_THREAD) {
    WarpRows stretch(first, count);
    Rows::Raw raw[ROWS_PER_THREAD];
    stretch.load(rows, raw);
    Ranked<Order::WORDS> elements[ROWS_PER_THREAD] = {};
    u32 kept = 0;
#pragma unroll
    for (int i = 0; i < ROWS_PER_THREAD; i++) {
      if (rows.eval(raw[i], stretch.row(i), elements[i]) && stretch.has(i) &&
          !(bounded && ByRank<Order>::less(bound, elements[i]))) {
        kept |= 1u << i;
      }
    }
    if (!__any_sync(ALL_LANES, kept)) continue;

    u32 lanes[ROWS_PER_THREAD], total = 0;
#pragma unroll
    for (int i = 0; i < ROWS_PER_THREAD; i++) {
      lanes[i] = __ballot_sync(ALL_LANES, kept >> i & 1);
      total += __popc(lanes[i]);
    }
    u64 position = shuffle(lane() == 0 ? atomicAdd(&selection->candidates, (u64)total) : 0, 0);
#pragma unroll
    for (int i = 0; i < ROWS_PER_THREAD; i++) {
      u64 mine = position + __popc(lanes[i] & lanes_below());
      if (kept >> i & 1 && mine < capacity) candidates[mine] = elements[i];
      position += __popc(lanes[i]);
    }
  }
}
