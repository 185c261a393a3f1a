// Indexes the entries of a table that has grown, or that partitioning has produced.
// The program defines Group.
#pragma once
#include "hash_table.cuh"

extern "C" __global__ void build_index(GlobalTable<Group> table) {
  for (u64 id = grid_thread(); id < table.size; id += grid_threads()) {
    auto at = table.search(table.key(id).word);
    // The keys are distinct, so each takes the first empty slot.
    while (atomicCAS(table.index + at.slot, table.EMPTY, at.tag_of(id)) != table.EMPTY) {
      table.advance(at);
    }
  }
}
