// The scalar reduction: registers, warp, block, then one atomic update a block.
// The program defines Group, Rows, THREADS and ITEMS.
#pragma once
#include "cell.cuh"
#include "reduce_lanes.cuh"
#include "row_batch.cuh"

// Applies every thread's entry to `result`.
template <int WARPS, class Group>
INLINE void reduce_block(Entry<Group>& entry, u64* result) {
  reduce_lanes<WARP>(entry);
  // The warps' entries meet in shared memory, unless they are too wide for it.
  if constexpr (WARPS * sizeof entry <= 32 << 10) {
    __shared__ Entry<Group> of_warps[WARPS];
    if (lane() == 0) of_warps[warp()] = entry;
    __syncthreads();
    if (warp() > 0) return;
    entry = of_warps[lane() % WARPS];
    reduce_lanes<WARPS>(entry);
  }
  if (lane() == 0) Group::apply(GlobalCell{result}, entry.value());
}

extern "C" __global__ void __launch_bounds__(THREADS) reduce(Rows rows, u64 count, u64* result) {
  Entry<Group> total = {};
  u64 first = (u64)blockIdx.x * THREADS * ITEMS + threadIdx.x;
  for (; first < count; first += grid_threads() * ITEMS) {
    RowBatch<ITEMS, Rows> batch;
    batch.load(rows, first, THREADS, count);
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
      Entry<Group> entry;
      if (batch.eval(rows, i, entry)) Group::combine(total.value(), entry.value());
    }
  }
  reduce_block<THREADS / WARP>(total, result);
}
