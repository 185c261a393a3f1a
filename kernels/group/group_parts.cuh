// The end of the partitioned aggregation: one block aggregates one part in shared memory.
// The program defines Group and ITEMS.
#pragma once
#include "parts.cuh"

constexpr bool SEARCHES_BUCKETS = false;
#include "shared_table.cuh"

// Counts the keys of part 0, a fair sample of all keys, by the bits that they set in a clear map.
extern "C" __global__ void count_keys(Parts<Group> from, u32* map, u32 bits, u32* count) {
  for (u64 i = grid_thread(); i - lane() < from.size(0); i += grid_threads()) {
    bool fresh = false;
    if (i < from.size(0)) {
      u32 bit = __umulhi((u32)hash_key<Group>(from.part(0)[i].entry.key()), bits);
      u32 *word = map + bit / 32, mask = 1u << bit % 32;
      fresh = !(peek(word) & mask) && !(atomicOr(word, mask) & mask);
    }
    u32 lanes = __ballot_sync(ALL_LANES, fresh);
    if (lanes && lane() == 0) atomicAdd(count, (u32)__popc(lanes));
  }
}

// The entries of a part that are this block's, where several blocks share it.
struct ShareRows : PartRows<Group> {
  bool alone;

  INLINE bool eval(const Raw& raw, u64, Entry<Group>& entry) const {
    entry = raw.entry;
    return alone || Parts<Group>::part_of(entry.key(), gridDim.x) == blockIdx.x;
  }
};

// The groups of all parts. If any part fails, `size` ends above `capacity`.
struct Output {
  u64* entries;
  u64 capacity;
  u64* size;
};

extern "C" __global__ void __launch_bounds__(1024, 1)
    group_parts(Parts<Group> from, Output output, SharedSize expected) {
  constexpr int WORDS = Entry<Group>::WORDS, KEY_WORDS = Group::KEY_WORDS;
  __shared__ u64 first;
  const u32 shares = gridDim.x / (u32)from.parts, part = blockIdx.x / shares;
  const u32 count = from.size(part);
  const ShareRows rows = {{from.part(part)}, shares == 1};
  SharedTable<Group> table;
  table.reset(expected.bytes, expected.keys);
  u64 reached = fold_rows<ITEMS>(table, rows, warp() * WARP, blockDim.x, count);
  bool failed = __syncthreads_or(reached < count || from.counts[part] > count);
  const u32 size = table.size();
  if (threadIdx.x == 0) first = atomicAdd(output.size, failed ? output.capacity + 1 : size);
  table.merge_copies();
  __syncthreads();
  if (failed || first + size > output.capacity) return;
  u64* into = output.entries + first * WORDS;
  for (u32 i = threadIdx.x; i < size * WORDS; i += blockDim.x) {
    int id = i / WORDS, word = i % WORDS;
    into[i] =
        *(word < KEY_WORDS ? table.key(id) + word : table.copy(id, 0) + (word - KEY_WORDS)).word;
  }
}
