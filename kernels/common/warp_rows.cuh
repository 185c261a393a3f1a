// A stretch of rows that a warp takes together. Row `i` of a lane is WARP * i + lane() into it.
#pragma once
#include "common.cuh"

class WarpRows {
 public:
  // The rows from `first` on, which may be past the end of an input of `count` > 0 rows.
  INLINE WarpRows(u64 first, u64 count)
      : begin(lesser(first, count - 1)),
        size(lesser<u64>(count - lesser(first, count), 1 << 30)),
        last(greater(size, 1u) - 1) {}

  INLINE bool has(int i) const { return offset(i) < size; }

  // A row past the end stands for the last one, so that it can be loaded and evaluated.
  INLINE u64 row(int i) const { return begin + lesser(offset(i), last); }

  template <class Rows, int ITEMS>
  INLINE void load(const Rows& rows, typename Rows::Raw (&raw)[ITEMS]) const {
#pragma unroll
    for (int i = 0; i < ITEMS; i++) raw[i] = rows.load(row(i));
  }

 private:
  u64 begin;
  u32 size, last;

  static INLINE u32 offset(int i) { return WARP * i + lane(); }
};

// The first row of this warp, where each thread of the grid takes `per_thread`.
INLINE u64 warp_first_row(u32 per_thread) { return (grid_thread() - lane()) * per_thread; }
