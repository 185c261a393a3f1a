// The later passes of the partitioned aggregation. The program defines Group, THREADS and ITEMS.
#pragma once
#include "partition.cuh"

// The tiles of all parts, each taken as if it were as long as the longest, dealt out to the blocks.
struct PartSource {
  typedef Stored<Group> Raw;

  const Parts<Group>& from;
  u32 tiles_per_part, next, current, size;

  INLINE u32 part() const { return current; }

  INLINE bool load(Raw (&raw)[ITEMS]) {
    for (;; next += gridDim.x) {
      current = next / tiles_per_part;
      if (current >= from.parts) return false;
      u32 first = next % tiles_per_part * TILE, end = from.size(current);
      if (first >= end) continue;
      size = end - first;
      next += gridDim.x;
      const Raw* tile = from.part(current) + first;
#pragma unroll
      for (int i = 0; i < ITEMS; i++) raw[i] = tile[lesser(threadIdx.x + i * THREADS, size - 1)];
      return true;
    }
  }

  INLINE bool eval(const Raw& raw, int item, Entry<Group>& entry) const {
    entry = raw.entry;
    return threadIdx.x + item * THREADS < size;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS)
    partition_entries(Parts<Group> from, u32 tiles_per_part, Split split) {
  partition(PartSource{from, tiles_per_part, blockIdx.x, 0, 0}, split);
}
