// Stores the rows that pass, densely and in order. The source is as for for_each.cuh.
//
// A tile first only tests its rows, which loads just the columns of the filter. Once it knows its
// place, it loads the rows that passed. So a tile can be larger than its registers would hold.
#pragma once
#include "look_back.cuh"
#include "operators.cuh"
#include "warp_rows.cuh"

// Evaluates a row that has passed. A generated program then leaves out its tests.
template <class R>
INLINE auto eval_again(const R& rows, const typename R::Raw& raw, u64 row,
                       typename R::Output& output, int)
    -> decltype(rows.template eval<true>(raw, row, output)) {
  return rows.template eval<true>(raw, row, output);
}

template <class R>
INLINE bool eval_again(const R& rows, const typename R::Raw& raw, u64 row,
                       typename R::Output& output, long) {
  return rows.eval(raw, row, output);
}

// A thread takes `per_thread` rows: a multiple of ROWS_PER_THREAD, and at most 32.
extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    compact(Rows rows, u64 count, u32 per_thread, TileState<u64, COUNT_BYTES>* tiles, u64* total) {
  u64 first = warp_first_row(per_thread);
  Rows::Raw raw[ROWS_PER_THREAD];

  u32 passed = 0;
#pragma unroll 1
  for (u32 done = 0; done < per_thread; done += ROWS_PER_THREAD) {
    WarpRows stretch(first + done * WARP, count);
    stretch.load(rows, raw);
#pragma unroll
    for (int i = 0; i < ROWS_PER_THREAD; i++) {
      Rows::Output unused;
      if (rows.eval(raw[i], stretch.row(i), unused) && stretch.has(i)) passed |= 1u << (done + i);
    }
  }

  u64 position = shuffle(grid_prefix<Sum<u64>, ROW_THREADS>(tiles, (u64)__popc(passed)), 0);

  first += lane();
#pragma unroll 1
  for (; __any_sync(ALL_LANES, passed); passed >>= ROWS_PER_THREAD) {
#pragma unroll
    for (int i = 0; i < ROWS_PER_THREAD; i++) {
      raw[i] = rows.load(passed >> i & 1 ? first + i * WARP : 0);
    }
#pragma unroll
    for (int i = 0; i < ROWS_PER_THREAD; i++) {
      u32 lanes = __ballot_sync(ALL_LANES, passed >> i & 1);
      Rows::Output output = {};
      if (passed >> i & 1 && eval_again(rows, raw[i], first + i * WARP, output, 0)) {
        rows.store(position + __popc(lanes & lanes_below()), output);
      }
      position += __popc(lanes);
    }
    first += ROWS_PER_THREAD * WARP;
  }
  if (last_in_grid()) *total = position;
}
