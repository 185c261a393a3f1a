// Stores each row that passes at its own number. The source defines ROWS_PER_THREAD, and Rows with
//
//   struct Output;
//   void store(u64 position, const Output&) const;
#pragma once
#include "warp_rows.cuh"

extern "C" __global__ void __launch_bounds__(ROW_THREADS) for_each(Rows rows, u64 count) {
  for (u64 first = warp_first_row(ROWS_PER_THREAD); first < count;
       first += grid_threads() * ROWS_PER_THREAD) {
    WarpRows stretch(first, count);
    Rows::Raw raw[ROWS_PER_THREAD];
    stretch.load(rows, raw);
#pragma unroll
    for (int i = 0; i < ROWS_PER_THREAD; i++) {
      u64 row = stretch.row(i);
      Rows::Output output = {};
      if (rows.eval(raw[i], row, output) && stretch.has(i)) rows.store(row, output);
    }
  }
}
