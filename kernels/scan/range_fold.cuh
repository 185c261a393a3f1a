// Folds ranges of entries by the tree of fold_tree.cuh. The source defines Group, which has no key.
#pragma once
#include "entry.cuh"
#include "fold_tree.cuh"

struct Fold : Entry<Group> {
  static INLINE Fold identity() { return {}; }
  static INLINE Fold combine(Fold a, const Fold& b) {
    Group::combine(a.words, b.words);
    return a;
  }
};

struct Folds {
  Fold* entries;
  INLINE Fold load(u64 at) const { return entries[at]; }
  INLINE void store(u64 at, const Fold& fold) const { entries[at] = fold; }
};

extern "C" __global__ void __launch_bounds__(ROW_THREADS) fold_blocks(Folds level, u64 count) {
  for (u64 first = grid_thread() - lane(); first < count; first += grid_threads()) {
    fold_block(level, count, first);
  }
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    fold_ranges(Folds tree, u64 count, const u64* ranges, Folds results) {
  for (u64 i = grid_thread(); i < count; i += grid_threads()) {
    results.store(i, fold_range(tree, count, ranges[i]));
  }
}
