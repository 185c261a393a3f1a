// Folds any range of entries in a bounded number of steps, without taking one fold from another:
// so it suits minima, and loses no digits of floats. The source defines Group, which has no key.
//
// A level of the tree has its entries, then the fold up to each of them in its block of 32, and
// then the fold from each on. The blocks' totals are the next level, until one block is left.
#pragma once
#include "entry.cuh"
#include "look_back.cuh"

struct Fold : Entry<Group> {
  static INLINE Fold identity() { return {}; }
  static INLINE Fold combine(Fold a, const Fold& b) {
    Group::combine(a.words, b.words);
    return a;
  }
};

extern "C" __global__ void __launch_bounds__(ROW_THREADS) fold_blocks(Fold* level, u64 count) {
  for (u64 first = grid_thread() - lane(); first < count; first += grid_threads()) {
    Fold own = first + lane() < count ? level[first + lane()] : Fold{}, total;
#pragma unroll 1
    for (int side = 1; side <= 2; side++) {
      const u64 at = first + (side == 1 ? lane() : WARP - 1 - lane());
      const Fold fold = Fold::combine(warp_prefix<Fold>(own, total), own);
      if (at < count) level[side * count + at] = fold;
      own = shuffle(own, WARP - 1 - lane());
    }
    if (lane() == 0 && count > WARP) level[3 * count + first / WARP] = total;
  }
}

// The fold of the entries from `start` to before `end`, of the `count` that the tree has.
INLINE Fold fold_range(const Fold* level, u64 count, u32 start, u32 end) {
  Fold total = {};
  for (; start < end; level += 3 * count, count = (count + WARP - 1) / WARP) {
    // A range that lies in one block, and starts with it, needs one step too.
    const bool is_apart = start / WARP != (end - 1) / WARP,
               has_whole = is_apart || start % WARP == 0;
    const u32 steps = has_whole ? 1 + is_apart : end - start;
#pragma unroll 1
    for (u32 i = 0; i < steps; i++) {
      total = Fold::combine(total, level[!has_whole ? start + i
                                         : i        ? 2 * count + start
                                                    : count + end - 1]);
    }
    if (!is_apart) break;
    start = start / WARP + 1, end = (end - 1) / WARP;
  }
  return total;
}
