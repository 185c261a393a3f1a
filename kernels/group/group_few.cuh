// Aggregates the rows of a few known keys in registers, into a table that is an array. The program
// defines Group, Rows, THREADS and ITEMS.
#pragma once
#include "hash_table.cuh"
#include "reduce_lanes.cuh"
#include "row_batch.cuh"

// Keys that some row has. Spare places hold NONE.
struct FewKeys {
  static constexpr u32 NONE = ~0u;
  u32 keys[FEW_KEYS];
};

// Rows of other keys go straight to the table. A thread that meets many sets `failed`, and stops.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    group_few(Rows rows, u64 count, FewKeys few, GlobalTable<Group> table, u32* failed) {
  Entry<Group> held[FEW_KEYS] = {};
  u32 strays = 0;
  u64 first = (u64)blockIdx.x * THREADS * ITEMS + threadIdx.x;
  for (; first < count && strays <= FEW_KEYS_STRAYS; first += grid_threads() * ITEMS) {
    RowBatch<ITEMS, Rows> batch;
    batch.load(rows, first, THREADS, count);
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
      Entry<Group> entry;
      bool is_left = batch.eval(rows, i, entry);
#pragma unroll
      for (int slot = 0; slot < FEW_KEYS; slot++) {
        const bool is_own = is_left & ((u32)entry.key()[0] == few.keys[slot]);
        if (is_own) Group::combine(held[slot].value(), entry.value());
        is_left &= !is_own;
      }
      if (is_left) {
        Group::apply(table.value(table.take_place(entry.key()[0])), entry.value());
        strays++;
      }
    }
  }
  if (strays > FEW_KEYS_STRAYS) *failed = 1;
#pragma unroll
  for (int slot = 0; slot < FEW_KEYS; slot++) {
    reduce_lanes<WARP>(held[slot]);
    if (lane() == 0 && few.keys[slot] != few.NONE) {
      Group::apply(table.value(table.take_place(few.keys[slot])), held[slot].value());
    }
  }
}
