// Orders entries by a hash of their keys, so that they can leave the device part by part.
// An entry starts with a described key.
#pragma once
#include "described_table.cuh"

struct Split {
  const u64* entries;
  u64 count, words;
  // The keys of one part spread over all parts of the next level.
  u64 level;
  // Both start as zeros.
  u32 *sizes, *filled;
  u64* into;

  INLINE u32 part_of(u64 index) const {
    const u64 hash = mix(mix(Form<Described>::hash({entries + index * words, 1}) + level) + 1);
    return __umulhi((u32)(hash >> 32), SPLIT_PARTS);
  }
};

extern "C" __global__ void count_parts(Split split, Description description) {
  Described::as(description);
  for (u64 i = grid_thread(); i < split.count; i += grid_threads()) {
    atomicAdd(split.sizes + split.part_of(i), 1u);
  }
}

extern "C" __global__ void fill_parts(Split split, Description description) {
  Described::as(description);
  __shared__ u32 starts[SPLIT_PARTS];
  for (u32 part = threadIdx.x; part < SPLIT_PARTS; part += blockDim.x) {
    u32 start = 0;
    for (u32 before = 0; before < part; before++) start += split.sizes[before];
    starts[part] = start;
  }
  __syncthreads();
  for (u64 i = grid_thread(); i < split.count; i += grid_threads()) {
    const u32 part = split.part_of(i);
    const u64 place = starts[part] + atomicAdd(split.filled + part, 1u);
    for (u32 word = 0; word < split.words; word++) {
      split.into[place * split.words + word] = split.entries[i * split.words + word];
    }
  }
}
