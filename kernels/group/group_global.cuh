// Aggregates rows in the global table, until they end or it is full.
// The program defines Group, Rows and THREADS.
#pragma once
#include "hash_table.cuh"
#include "progress.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    group_global(Rows rows, Progress progress, GlobalTable<Group> table) {
  u64 first = progress.resume();
  for (; first < progress.end(); first += progress.stride()) {
    u64 row = first + lane();
    Entry<Group> entry;
    bool wanted = row < progress.end() && rows.eval(rows.load(row), row, entry);
    if (!table.insert_or_apply(wanted, entry)) break;
  }
  progress.stop_at(first);
}
