// The fixed form of group_global.cuh, over entries that lie word by word. No partitioning comes
// before it to even out skewed keys, so a warp combines its rows of one key first.
#pragma once
#include "described_table.cuh"

constexpr int THREADS = FIXED_GROUP_THREADS;
#include "progress.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    group_global(Strided entries, Progress progress, GlobalTable<Described> table,
                 Description description) {
  Described::as(description);
  u64 first = progress.resume();
  for (; first < progress.end(); first += progress.stride()) {
    const bool wanted = first + lane() < progress.end();
    const Strided own = entries.row(first + lane());
    u64 id;
    if (!table.claim(wanted, own, id)) break;
    apply_value(table.value(id), own + Described::key_words(), wanted, Peers(wanted, id));
  }
  progress.stop_at(first);
}
