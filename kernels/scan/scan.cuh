// The prefix scan. The source defines Rows, and in `namespace scanning`:
//
//   Value, Op    what `eval` gives, and how two of them combine
//   ITEMS        a thread's values: odd, so that its neighbours' lie in other banks
//   IN_FLIGHT    how many of them it loads at a time
//
// A row that is filtered out counts as the identity.
#pragma once
#include "look_back.cuh"
#include "warp_rows.cuh"

// Writes `count` prefixes. An exclusive scan adds the total after them.
extern "C" __global__ void __launch_bounds__(SCAN_THREADS, SCAN_BLOCKS)
    scan(Rows rows, u64 count, TileState<scanning::Value, sizeof(scanning::Value)>* tiles,
         u32 inclusive, scanning::Value* output) {
  typedef scanning::Value T;
  typedef scanning::Op Op;
  constexpr int ITEMS = scanning::ITEMS, IN_FLIGHT = scanning::IN_FLIGHT;

  // Neighbouring lanes load and store neighbouring rows. In between, each has a run to itself.
  T* striped = (T*)dynamic_shared + warp() * WARP * ITEMS + lane();
  T* run = (T*)dynamic_shared + threadIdx.x * ITEMS;
  u64 first = warp_first_row(ITEMS);

#pragma unroll 1
  for (int done = 0; done < ITEMS; done += IN_FLIGHT) {
    WarpRows stretch(first + done * WARP, count);
    Rows::Raw raw[IN_FLIGHT];
    stretch.load(rows, raw);
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) {
      if (done + i >= ITEMS) continue;
      T value;
      if (!rows.eval(raw[i], stretch.row(i), value) || !stretch.has(i)) value = Op::identity();
      striped[(done + i) * WARP] = value;
    }
  }
  __syncwarp();

  T total = run[0];
#pragma unroll
  for (int i = 1; i < ITEMS; i++) total = Op::combine(total, run[i]);
  T prefix = grid_prefix<Op, SCAN_THREADS>(tiles, total);
#pragma unroll
  for (int i = 0; i < ITEMS; i++) {
    T next = Op::combine(prefix, run[i]);
    run[i] = inclusive ? next : prefix;
    prefix = next;
  }
  __syncwarp();

  WarpRows stretch(first, count);
#pragma unroll
  for (int i = 0; i < ITEMS; i++) {
    if (stretch.has(i)) output[first + lane() + i * WARP] = striped[i * WARP];
  }
  if (!inclusive && last_in_grid()) output[count] = prefix;
}
