// Runs a caller's own code on the queue. The source is as for block_sort.cuh, and defines `run`.
#pragma once
#include "priority_queue.cuh"

extern "C" __global__ void __launch_bounds__(sorting::THREADS)
    run_program(sorting::Queue queue, sorting::Item* data, u64 count) {
  run(queue, data, count);
}
