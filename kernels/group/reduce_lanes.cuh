// The reduction tree of a warp.
#pragma once
#include "entry.cuh"

// Combines the entries of the first LANES lanes into lane 0's.
template <int LANES, class Group>
INLINE void reduce_lanes(Entry<Group>& entry) {
#pragma unroll 1
  for (int distance = LANES / 2; distance > 0; distance /= 2) {
    Group::combine(entry.value(), shuffle_down(entry, distance).value());
  }
}
