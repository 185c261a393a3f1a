// The first pass of the partitioned aggregation. The program defines Group, Rows, THREADS and
// ITEMS.
#pragma once
#include "partition.cuh"
#include "progress.cuh"

// Each warp's next `tiles` times ITEMS sets of rows.
struct RowSource {
  typedef Rows::Raw Raw;

  const Rows& rows;
  u64 end, next;
  // The tiles to come, and the rows from this thread's first in the current one to the end.
  u32 tiles, left;

  INLINE u32 step() const { return gridDim.x * THREADS; }
  INLINE u32 part() const { return 0; }

  INLINE bool load(Raw (&raw)[ITEMS]) {
    if (tiles == 0) return false;
    tiles--;
    load_rows(rows, next, step(), end, raw);
    left = next < end ? lesser<u64>(end - next, ITEMS * step()) : 0;
    next += ITEMS * step();
    return true;
  }

  INLINE bool eval(const Raw& raw, int item, Entry<Group>& entry) const {
    return item * step() < left && rows.eval(raw, next - (ITEMS - item) * step(), entry);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS)
    partition_rows(Rows rows, Progress progress, u32 tiles, Split split) {
  partition(RowSource{rows, progress.end, progress.resume() + lane(), tiles, 0}, split);
}
