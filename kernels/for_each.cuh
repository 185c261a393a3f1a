// Stores each row that passes at its own number. The source defines ROWS_PER_THREAD, and Rows with
//
//   struct Output;
//   void store(u64 position, const Output&) const;
#pragma once
#include "common.cuh"

extern "C" __global__ void __launch_bounds__(ROW_THREADS) for_each(Rows rows, u64 count) {
  constexpr int TILE = ROW_THREADS * ROWS_PER_THREAD;
  for (u64 first = (u64)blockIdx.x * TILE + threadIdx.x; first < count;
       first += (u64)gridDim.x * TILE) {
    Rows::Raw raw[ROWS_PER_THREAD];
    load_rows(rows, first, ROW_THREADS, count, raw);
#pragma unroll
    for (int i = 0; i < ROWS_PER_THREAD; i++) {
      u64 row = first + i * ROW_THREADS;
      Rows::Output output;
      if (row < count && rows.eval(raw[i], row, output)) rows.store(row, output);
    }
  }
}
