// Bulk push and pop. The source is as for block_sort.cuh.
#pragma once
#include "priority_queue.cuh"

extern "C" __global__ void __launch_bounds__(sorting::THREADS)
    push(sorting::Queue queue, const sorting::Item* items, u64 count) {
  constexpr u64 NODE = sorting::Queue::NODE;
  for (u64 first = blockIdx.x * NODE; first < count; first += gridDim.x * NODE) {
    queue.push(items + first, lesser(NODE, count - first));
  }
}

// `popped` is how many items the queue has given before. Blocks take their turns in any order.
extern "C" __global__ void __launch_bounds__(sorting::THREADS)
    pop(sorting::Queue queue, sorting::Item* items, u64 count, u64 popped) {
  constexpr u64 NODE = sorting::Queue::NODE;
  for (u64 first = blockIdx.x * NODE; first < count; first += gridDim.x * NODE) {
    queue.pop_to([=](u64 before) { return items + (before - popped); },
                 lesser(NODE, count - first));
  }
}
