// Folds any range of entries in a bounded number of steps, without taking one fold from another:
// so it suits minima, and loses no digits of floats.
//
// A level of the tree has its entries, then the fold up to each of them in its block of 32, and
// then the fold from each on. The blocks' totals are the next level, until one block is left.
//
// `Folds` has `load(at)` and `store(at, fold)`. A fold has `identity()` and `combine(a, b)`.
#pragma once
#include "look_back.cuh"

// A warp folds the block from `first` on, of a level of `count` entries.
template <class Folds>
INLINE void fold_block(Folds level, u64 count, u64 first) {
  typedef decltype(level.load(0)) Fold;
  Fold own = first + lane() < count ? level.load(first + lane()) : Fold::identity(), total;
#pragma unroll 1
  for (int side = 1; side <= 2; side++) {
    const u64 at = first + (side == 1 ? lane() : WARP - 1 - lane());
    const Fold fold = Fold::combine(warp_prefix<Fold>(own, total), own);
    if (at < count) level.store(side * count + at, fold);
    own = shuffle(own, WARP - 1 - lane());
  }
  if (lane() == 0 && count > WARP) level.store(3 * count + first / WARP, total);
}

// The fold of the entries from the low half of `range` to before its high half, of the `count`
// that the tree has.
template <class Folds>
INLINE auto fold_range(Folds tree, u64 count, u64 range) {
  typedef decltype(tree.load(0)) Fold;
  Fold total = Fold::identity();
  u32 start = range, end = range >> 32;
  for (u64 level = 0; start < end; level += 3 * count, count = (count + WARP - 1) / WARP) {
    // A range that lies in one block, and starts with it, needs one step too.
    const bool is_apart = start / WARP != (end - 1) / WARP,
               has_whole = is_apart || start % WARP == 0;
    const u32 steps = has_whole ? 1 + is_apart : end - start;
#pragma unroll 1
    for (u32 i = 0; i < steps; i++) {
      const u64 at = !has_whole ? start + i : i ? 2 * count + start : count + end - 1;
      total = Fold::combine(total, tree.load(level + at));
    }
    if (!is_apart) break;
    start = start / WARP + 1, end = (end - 1) / WARP;
  }
  return total;
}
