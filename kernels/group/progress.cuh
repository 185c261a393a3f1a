// How far the aggregation of one input has come, so that any kernel can stop and another go on.
//
// Every launch on an input has the same grid. A warp has its own share of the rows, and takes it in
// steps of 32 rows, each done wholly or not at all. The program defines THREADS.
#pragma once
#include "common.cuh"

// What a launch tells the host. It starts as zeros.
struct Report {
  // The claims on the global table.
  u64 added;
  // The most steps that a warp has left.
  u64 steps_left;
  // About how many entries would have gone into the global table, had it had the room.
  u64 refused;
  // Whether a block met too many keys for shared memory to be of use.
  u64 crowded;
};

struct Progress {
  Report* report;
  // The steps that each warp has done, besides the `skipped` ones.
  u64* done;
  u64 skipped, steps, rows;

  // A warp's steps start at `origin`, `stride` rows apart, and its rows are below `end`.
  INLINE u32 stride() const { return THREADS; }
  INLINE u64 origin() const { return blockIdx.x * steps * THREADS + warp() * WARP; }
  INLINE u64 end() const { return lesser(rows, (blockIdx.x + 1) * steps * THREADS); }

  // The warp's first row that is not done.
  INLINE u64 resume() const { return origin() + (skipped + done[grid_thread() / WARP]) * stride(); }

  INLINE u64 steps_from(u64 row) const {
    return row < end() ? (end() - row - 1) / stride() + 1 : 0;
  }

  // The whole warp calls it, with the row to resume from.
  INLINE void stop_at(u64 row) const {
    __syncwarp();
    if (lane() > 0) return;
    done[grid_thread() / WARP] = (row - origin()) / stride() - skipped;
    if (row < end()) atomicMax(&report->steps_left, steps_from(row));
  }
};
