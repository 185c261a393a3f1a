// The first pass of the partitioned aggregation. The program defines Group, Rows, THREADS and
// ITEMS.
#pragma once
#include "partition.cuh"
#include "progress.cuh"

// Each warp's next `tiles` times ITEMS steps.
struct RowSource {
  const Rows& rows;
  u64 end, next;
  u32 stride, tiles;
  RowBatch<ITEMS, Rows> batch;

  INLINE u32 part() const { return 0; }
  INLINE bool eval(int item, Entry<Group>& entry) const { return batch.eval(rows, item, entry); }

  INLINE bool load() {
    if (tiles == 0) return false;
    tiles--;
    batch.load(rows, next, stride, end);
    next += ITEMS * stride;
    return true;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    partition_rows(Rows rows, Progress progress, u32 tiles, Split split) {
  partition(RowSource{rows, progress.end(), progress.resume() + lane(), progress.stride(), tiles},
            split);
}
