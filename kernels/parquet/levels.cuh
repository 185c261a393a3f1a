// Finds the lists and structs that a leaf's levels describe. Each place has the level of its
// repetition in its high byte, and that of its definition in the low one. Levels that no sound file
// has set FAILED.
#pragma once
#include "page.cuh"

// Flags the places that start a list, whose elements have these two levels.
extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    flag_starts(const u16* levels, u64 count, u64 repetition, u64 definition, bool* flags,
                u32* status) {
  for (u64 at = grid_thread(); at < count; at += grid_threads()) {
    flags[at] = levels[at] >> 8 < repetition;
    if (flags[at]) continue;
    if (at == 0 || lesser(levels[at] & 0xff, levels[at - 1] & 0xff) < definition) {
      atomicOr(status, FAILED);
    }
  }
}

// For the `levels` at the `starts` of lists among so many `elements`. Unless `size` is ~0, each
// that is valid must have so many.
extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    describe_lists(const u16* levels, const u64* starts, u64 count, u64 elements, u64 definition,
                   u64 size, bool* is_empty, bool* valid, u32* status) {
  for (u64 at = grid_thread(); at < count; at += grid_threads()) {
    const u64 own = levels[at] & 0xff, end = at + 1 < count ? starts[at + 1] : elements;
    is_empty[at] = own < definition, valid[at] = own + 1 >= definition;
    if (~size && valid[at] && size != (is_empty[at] ? 0 : end - starts[at])) {
      atomicOr(status, FAILED);
    }
  }
}

// For the `levels` of two fields of structs, which must agree on all that lies above them.
extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    describe_structs(const u16* levels, const u16* others, u64 count, u64 definition, bool* valid,
                     u32* status) {
  for (u64 at = grid_thread(); at < count; at += grid_threads()) {
    const auto above = [=](u32 level) {
      return level >> 8 << 8 | lesser<u32>(level & 0xff, definition);
    };
    valid[at] = (levels[at] & 0xff) >= definition;
    if (above(levels[at]) != above(others[at])) atomicOr(status, FAILED);
  }
}
