// The fixed form of merge_sort.cuh. A block keeps a tile of entries in shared memory, and sorts
// their offsets there. The host chooses the `tile` that fits.
#pragma once
#include "description.cuh"

namespace sorting {

typedef u32 Item;
constexpr int THREADS = SORT_THREADS, ITEMS = FIXED_SORT_ITEMS;

// They follow the offsets.
INLINE u64* entries() { return dynamic_shared + THREADS * ITEMS / 2; }

struct Comparator {
  static INLINE bool less(Item a, Item b) { return Described::less(entries() + a, entries() + b); }
};

}  // namespace sorting

#include "merge_ways.cuh"

namespace sorting {

// Fills the tile with `items` entries, whose words `source` gives by number. It has no barrier.
template <class Source>
INLINE void load_entries(int items, Source source) {
  const int words = Described::words();
#pragma unroll 4
  for (int i = threadIdx.x; i < items * words; i += THREADS) entries()[i] = source(i);
  for (int i = threadIdx.x; i < items; i += THREADS) tile()[i] = i * words;
}

INLINE void store_entries(int items, u64* output) {
  const u32 words = Described::words();
  for (u32 i = threadIdx.x; i < items * words; i += THREADS) {
    output[i] = entries()[tile()[i / words] + i % words];
  }
}

}  // namespace sorting

// `input` may be `output`.
extern "C" __global__ void __launch_bounds__(sorting::THREADS)
    sort_tiles(const u64* input, u64 count, u64* output, u64 tile, Description description) {
  Described::as(description);
  const u64 begin = blockIdx.x * tile, offset = begin * Described::words();
  const int items = lesser(tile, count - begin);
  sorting::load_entries(items, [&](int word) { return input[offset + word]; });
  sorting::sort(items);
  sorting::store_entries(items, output + offset);
}

extern "C" __global__ void __launch_bounds__(sorting::THREADS)
    cut_runs(const u64* input, u64 count, u64 run, sorting::Cut* cuts, u64 tile,
             Description description) {
  Described::as(description);
  const u64 position = grid_thread() * tile;
  if (position >= count) return;
  cuts[grid_thread()] = sorting::find_cut(
      position, run, count, [=](u64 at) { return input + at * Described::words(); },
      [](const u64* a, const u64* b) { return Described::less(a, b); });
}

extern "C" __global__ void __launch_bounds__(sorting::THREADS)
    merge_runs(const u64* input, u64 count, u64 run, const sorting::Cut* cuts, u64* output,
               u64 tile, Description description) {
  Described::as(description);
  const int words = Described::words();
  const sorting::Parts parts(tile, run, count, cuts);
  sorting::load_entries(parts.items, [&](int word) { return parts.load(input, words, word); });
  parts.merge_tile();
  sorting::store_entries(parts.items, output + blockIdx.x * tile * words);
}
