// How far the aggregation of one input has come, so that any kernel can stop and another go on.
//
// Every launch on an input has the same number of threads. A warp's rows are the 32 from its first
// thread's number on, then those one grid further, and so on. It does each 32 wholly or not at all.
#pragma once
#include "common.cuh"

// What a launch tells the host. It starts as zeros.
struct Report {
  // The claims on the global table.
  u64 added;
  // The most rows between where a warp stopped and the end.
  u64 rows_left;
  // About how many entries would have gone into the global table, had it had the room.
  u64 refused;
  // Whether a block met too many keys for shared memory to be of use.
  u64 crowded;
};

struct Progress {
  Report* report;
  // How far each warp is ahead of `start`.
  u64* ahead;
  u64 start, end;

  INLINE u64 origin() const { return start + grid_thread() - lane(); }

  // The warp's first row that is not done.
  INLINE u64 resume() const { return origin() + ahead[grid_thread() / WARP]; }

  // The whole warp calls it, with the row to resume from.
  INLINE void stop_at(u64 row) const {
    __syncwarp();
    if (lane() > 0) return;
    ahead[grid_thread() / WARP] = row - origin();
    if (row < end) atomicMax(&report->rows_left, end - row);
  }
};
