// Finds a bound for a selection from a sample. The source defines Order and Rows.
//
// The sample has one random row from each of many equal stretches of the input, so the order of the
// input does not matter. It is dealt into groups, and the bound is one of the groups' minima.
#pragma once
#include "ranked.cuh"

// A warp finds the minimum of a group, if any of its rows passes.
extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    sample_minima(Rows rows, u64 count, u32 groups, u32 group_rows, Selection* selection,
                  Ranked<Order::WORDS>* minima) {
  u32 group = grid_thread() / WARP;
  if (group >= groups) return;
  u64 stretches = (u64)groups * group_rows;
  Ranked<Order::WORDS> least = {};
  bool found = false;
  auto offer = [&](bool valid, const Ranked<Order::WORDS>& element) {
    if (valid && (!found || ByRank<Order>::less(element, least))) least = element;
    found |= valid;
  };
#pragma unroll 1
  for (u32 i = lane(); i < group_rows; i += WARP) {
    // Each round is dealt from a random group on, lest periodic input put its best rows in one.
    u64 stretch = (u64)i * groups + (group + (u32)(mix(~i) >> 40)) % groups;
    u64 begin = stretch * count / stretches, end = (stretch + 1) * count / stretches;
    u64 row = begin + (mix(stretch + 1) >> 24) % (end - begin);
    Ranked<Order::WORDS> element;
    bool passes = rows.eval(rows.load(row), row, element);
    offer(passes, element);
  }
#pragma unroll 1
  for (int distance = WARP / 2; distance > 0; distance /= 2) {
    bool valid = shuffle_xor(found, distance);
    offer(valid, shuffle_xor(least, distance));
  }
  if (lane() == 0 && found) minima[atomicAdd(&selection->minima, 1ull)] = least;
}

// A warp counts the minima below one. That with `rank` - 1 of them is the bound.
extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    choose_bound(const Ranked<Order::WORDS>* minima, u32 rank, Selection* selection) {
  u32 mine = grid_thread() / WARP, count = selection->minima;
  if (mine >= count) return;
  Ranked<Order::WORDS> element = minima[mine];
  u32 below = 0;
#pragma unroll(Order::WORDS <= 4 ? 4 : 1)
  for (u32 i = lane(); i < count; i += WARP) below += ByRank<Order>::less(minima[i], element);
  for (int distance = WARP / 2; distance > 0; distance /= 2) below += shuffle_xor(below, distance);
  if (lane() == 0 && below + 1 == rank) selection->bound = mine + 1;
}
