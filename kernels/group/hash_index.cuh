// Indexes the entries of a table that has grown, or that partitioning has produced.
#pragma once
#include "described_table.cuh"

extern "C" __global__ void build_index(GlobalTable<Described> table, Description description) {
  Described::as(description);
  for (u64 id = grid_thread(); id < table.size; id += grid_threads()) {
    auto at = table.search({table.key(id).word, 1});
    // The keys are distinct, so each takes the first empty slot.
    while (atomicCAS(table.index + at.slot, table.EMPTY, at.tag_of(id)) != table.EMPTY) {
      table.advance(at);
    }
  }
}
