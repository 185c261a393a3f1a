// The rows `first`, `first + step` and so on, that one thread has in flight.
#pragma once
#include "common.cuh"

// A row past the end is the last one again, and is evaluated too: that is cheaper than a branch.
template <int ITEMS, class Rows>
struct RowBatch {
  typename Rows::Raw raw[ITEMS];
  u64 base;
  // The offsets from `base` up to `last` can be loaded, and those below `limit` are this batch's.
  u32 step, last, limit;

  INLINE u64 row(int item) const { return base + lesser(item * step, last); }

  // `end` is not 0.
  INLINE void load(const Rows& rows, u64 first, u32 step, u64 end) {
    this->step = step;
    base = lesser(first, end - 1);
    last = lesser<u64>(end - 1 - base, ITEMS * step);
    limit = first < end ? last + 1 : 0;
#pragma unroll
    for (int i = 0; i < ITEMS; i++) raw[i] = rows.load(row(i));
  }

  template <class Output>
  INLINE bool eval(const Rows& rows, int item, Output& output) const {
    output = {};
    return rows.eval(raw[item], row(item), output) & (item * step < limit);
  }
};
