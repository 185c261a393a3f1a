// Writes an entry for each row that passes, in no order, and combines none.
// The program defines Group, Rows and THREADS.
#pragma once
#include "entry.cuh"
#include "row_batch.cuh"

// `total` starts as 0.
extern "C" __global__ void __launch_bounds__(THREADS)
    list_entries(Rows rows, u64 count, Entry<Group>* into, u64* total) {
  for (u64 row = grid_thread(); row - lane() < count; row += grid_threads()) {
    RowBatch<1, Rows> batch;
    batch.load(rows, row, 1, count);
    Entry<Group> entry;
    const bool passes = batch.eval(rows, 0, entry);
    const u32 lanes = __ballot_sync(ALL_LANES, passes);
    const u64 first = shuffle(lane() == 0 ? atomicAdd(total, (u64)__popc(lanes)) : 0, 0);
    if (passes) into[first + __popc(lanes & lanes_below())] = entry;
  }
}
