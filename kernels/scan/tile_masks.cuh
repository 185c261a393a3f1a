// The row program that counts the rows that the interpreter has left in each tile.
#pragma once
#include "common.cuh"

struct TileMasks {
  struct __align__(16) Raw {
    u64 low, high;
  };
  const Raw* masks;
  INLINE Raw load(u64 tile) const { return masks[tile]; }
  INLINE bool eval(const Raw& raw, u64, u64& rows) const {
    rows = __popcll(raw.low) + __popcll(raw.high);
    return true;
  }
};
