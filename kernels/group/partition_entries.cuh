// The later passes of the partitioned aggregation. The program defines Group, THREADS and ITEMS.
#pragma once
#include "partition.cuh"

// The tiles of all parts, each taken as if it were as long as the longest, dealt out to the blocks.
struct PartSource {
  const Parts<Group>& from;
  u32 tiles_per_part, next, current;
  RowBatch<ITEMS, PartRows<Group>> batch;

  INLINE u32 part() const { return current; }
  INLINE bool eval(int item, Entry<Group>& entry) const { return batch.eval({}, item, entry); }

  INLINE bool load() {
    for (;; next += gridDim.x) {
      current = next / tiles_per_part;
      if (current >= from.parts) return false;
      u32 first = next % tiles_per_part * TILE, end = from.size(current);
      if (first >= end) continue;
      batch.load({from.part(current)}, first + threadIdx.x, THREADS, end);
      next += gridDim.x;
      return true;
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    partition_entries(Parts<Group> from, u32 tiles_per_part, Split split) {
  partition(PartSource{from, tiles_per_part, blockIdx.x}, split);
}
