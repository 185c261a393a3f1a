// Finishes a selection on the priority queue. The source is as for block_sort.cuh.
#pragma once
#include "priority_queue.cuh"
#include "ranked.cuh"

// Each block pushes those of its candidates that can be among the least k. The last block to finish
// takes the least k of all. k is at most SELECT_QUEUE_K.
extern "C" __global__ void __launch_bounds__(sorting::THREADS)
    select_least(Selection* selection, const sorting::Item* candidates, u64 capacity,
                 sorting::Queue queue, u64 k, sorting::Item* output) {
  constexpr u64 NODE = sorting::Queue::NODE;
  u64 count = selection->candidates;
  if (count > capacity) return;
  u64 share = k <= NODE ? 2 * NODE : NODE;
  for (u64 first = blockIdx.x * share; first < count; first += gridDim.x * share) {
    u64 items = lesser(share, count - first);
    queue.push_least(candidates + first, items, lesser(items, k));
  }

  __threadfence();
  bool last = threadIdx.x == 0 && atomicAdd(&selection->finished_blocks, 1ull) == gridDim.x - 1;
  if (!__syncthreads_or(last)) return;
  u64 left = lesser(k, count);
  if constexpr (NODE < SELECT_QUEUE_K) {
    for (; left > NODE; left -= NODE) output += queue.pop(output, NODE);
  }
  queue.top(output, left);
}
