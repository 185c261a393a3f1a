// Aggregates rows in each block's shared memory, and flushes the groups into the global table.
// The program defines Group, Rows, THREADS and ITEMS.
#pragma once
#include "shared_rounds.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    group_shared(Rows rows, Progress progress, GlobalTable<Group> global, SharedSize largest) {
  in_rounds(progress, global, largest, [&](const auto& table, u64 first, u64 end, bool trial) {
    return fold_rows<ITEMS>(table, rows, first, progress.stride(), end, trial);
  });
}
