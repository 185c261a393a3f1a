// Ends the aggregations that need no hash table. Entries have `words` words.
#pragma once
#include "common.cuh"

// Copies the entries that a table that is an array has, densely and in any order.
extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    list_array(const u64* entries, u64 places, u64 words, u64* output, u64* total) {
  __shared__ u32 taken;
  __shared__ u64 first;
  for (u64 key = grid_thread(); key - threadIdx.x < places; key += grid_threads()) {
    if (threadIdx.x == 0) taken = 0;
    __syncthreads();
    const bool is_present = key < places && entries[key * words];
    const u32 rank = is_present ? atomicAdd(&taken, 1u) : 0;
    __syncthreads();
    if (threadIdx.x == 0 && taken) first = atomicAdd(total, (u64)taken);
    __syncthreads();
    for (u64 word = 0; is_present && word < words; word++) {
      output[(first + rank) * words + word] = word ? entries[key * words + word] : key;
    }
  }
}

// An entry that starts a stretch whose first words ascend: its number, and the first words of the
// entry before it and of itself. The last entry stands before the first.
struct Descent {
  u64 at, before, own;
};

// Lists the `most` descents that it finds first. `total` ends above that if there are more.
extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    find_descents(const u64* entries, u64 count, u64 words, u64 most, u64* total) {
  Descent* descents = (Descent*)(total + 1);
#pragma unroll 4
  for (u64 at = grid_thread(); at < count; at += grid_threads()) {
    const u64 before = entries[((at ? at : count) - 1) * words], own = entries[at * words];
    if ((at && before < own) || peek(total) > most) continue;
    const u64 place = atomicAdd(total, 1ull);
    if (place < most) descents[place] = {at, before, own};
  }
}
