// Aggregates the rows of a few known keys without atomics, into a table that is an array. The
// program defines Group, Rows, THREADS and ITEMS.
#pragma once
#include "hash_table.cuh"
#include "reduce_lanes.cuh"
#include "row_batch.cuh"

// Keys that some row has. Spare places hold NONE.
struct FewKeys {
  static constexpr u32 NONE = ~0u;
  u32 keys[FEW_KEYS];
};

// A thread's own value for one key. It is in shared memory, as registers cannot be indexed: there
// a row would cost an update for each key.
struct PrivateValue {
  u64 (*words)[THREADS];

  INLINE Entry<Group> load() const {
    Entry<Group> entry = {};
#pragma unroll
    for (int i = 0; i < Group::VALUE_WORDS; i++) entry.value()[i] = words[i][threadIdx.x];
    return entry;
  }

  INLINE void store(Entry<Group> entry) const {
#pragma unroll
    for (int i = 0; i < Group::VALUE_WORDS; i++) words[i][threadIdx.x] = entry.value()[i];
  }
};

// Rows of other keys go straight to the table. A thread that meets many sets `failed`, and stops.
extern "C" __global__ void __launch_bounds__(THREADS)
    group_few(Rows rows, u64 count, FewKeys few, GlobalTable<Group> table, u32* failed) {
  __shared__ u64 held[FEW_KEYS][Group::VALUE_WORDS][THREADS];
  for (int slot = 0; slot < FEW_KEYS; slot++) PrivateValue{held[slot]}.store({});
  u32 strays = 0;
  u64 first = (u64)blockIdx.x * THREADS * ITEMS + threadIdx.x;
  // Loading a batch ahead also keeps the compiler from moving loads behind the filter.
  RowBatch<ITEMS, Rows> next;
  next.load(rows, first, THREADS, count);
  while (first < count && strays <= FEW_KEYS_STRAYS) {
    const RowBatch<ITEMS, Rows> batch = next;
    first += grid_threads() * ITEMS;
    next.load(rows, first, THREADS, count);
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
      Entry<Group> entry;
      if (!batch.eval(rows, i, entry)) continue;
      int slot = FEW_KEYS;
#pragma unroll
      for (int other = FEW_KEYS - 1; other >= 0; other--) {
        if ((u32)entry.key()[0] == few.keys[other]) slot = other;
      }
      if (slot < FEW_KEYS) {
        const PrivateValue own{held[slot]};
        Entry<Group> sum = own.load();
        Group::combine(sum.value(), entry.value());
        own.store(sum);
      } else {
        Group::apply(table.value(table.take_place(entry.key()[0])), entry.value());
        strays++;
      }
    }
  }
  if (strays > FEW_KEYS_STRAYS) *failed = 1;
#pragma unroll
  for (int slot = 0; slot < FEW_KEYS; slot++) {
    Entry<Group> sum = PrivateValue{held[slot]}.load();
    reduce_lanes<WARP>(sum);
    if (lane() == 0 && few.keys[slot] != few.NONE) {
      Group::apply(table.value(table.take_place(few.keys[slot])), sum.value());
    }
  }
}
