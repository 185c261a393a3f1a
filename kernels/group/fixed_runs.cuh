// The fixed forms of reduce_by_key.cuh, and of reduce.cuh, whose rows are all one run. Both take
// entries that lie word by word.
#pragma once
#include "described_table.cuh"
#include "look_back.cuh"
#include "operators.cuh"

constexpr bool KEYS_FIT_IN_TAGS = false, SEARCHES_BUCKETS = false;
#include "shared_table.cuh"

// Numbers each row's run, and starts an entry for each new one. Run 0 is the last that is in
// `output` already, if it `continues` one.
extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    number_runs(Strided entries, u32 count, u32 continues, TileState<u64, COUNT_BYTES>* tiles,
                u32* runs, u64* output, u64* total, Description description) {
  Described::as(description);
  const u32 first = grid_thread() * FIXED_RUN_ITEMS, end = lesser(count, first + FIXED_RUN_ITEMS);
  u32 starts = 0;
#pragma unroll 1
  for (u32 row = first; row < end; row++) {
    const Strided previous = row ? entries.row(row - 1) : Strided{output, 1};
    const bool follows = (row || continues) && Described::equal(previous, entries.row(row));
    starts |= (u32)!follows << (row - first);
  }
  u64 run = grid_prefix<Sum<u64>, ROW_THREADS>(tiles, (u64)__popc(starts));
  const int key_words = Described::key_words(), words = Described::words();
#pragma unroll 1
  for (u32 row = first; row < end; row++) {
    if (starts >> (row - first) & 1) {
      u64* entry = output + ++run * words;
#pragma unroll 1
      for (int i = 0; i < words; i++) entry[i] = i < key_words ? entries.row(row)[i] : 0;
    }
    runs[row] = run;
  }
  if (last_in_grid()) *total = run;
}

// Applies each row to the entry of its run, or with no `runs` to the first. A block has `share`
// rows, at least one of which exists, and folds them in shared memory if their runs fit there.
extern "C" __global__ void __launch_bounds__(FIXED_RUN_THREADS, 2)
    fold_runs(Strided entries, u32 count, u32 share, const u32* runs, u64* output,
              SharedSize largest, Description description) {
  constexpr u32 THREADS = FIXED_RUN_THREADS, ITEMS = FIXED_GROUP_ITEMS;
  Described::as(description);
  const Strided values = entries + Described::key_words();
  const u32 first = blockIdx.x * share, end = lesser(count, first + share);
  auto run_of = [&](u32 row) { return runs ? runs[lesser(row, end - 1)] : 0; };
  auto result = [&](u64 run) {
    return GlobalCell{output + run * Described::words() + Described::key_words()};
  };
  const u32 least = run_of(first), size = run_of(end - 1) - least + 1;
  if (size > largest.keys) {
    for (u32 row = first + threadIdx.x; row - lane() < end; row += THREADS) {
      const u32 run = run_of(row);
      apply_value(result(run), values.row(row), row < end, Peers(row < end, run));
    }
    return;
  }

  SharedMemory<Described> table;
  table.reset(largest.bytes, size);
  if (threadIdx.x == 0) table.reserve(size);
  for (u32 row = first + threadIdx.x; row < end; row += THREADS * ITEMS) {
    SharedIds ids;
#pragma unroll
    for (u32 i = 0; i < ITEMS; i++) {
      if (row + i * THREADS < end) ids.set(i, run_of(row + i * THREADS) - least);
    }
    ids.apply(table, values.row(row), THREADS);
  }
  __syncthreads();
  table.merge_copies();
  for (u32 id = threadIdx.x; id < size; id += THREADS) {
    Form<Described>::apply(result(least + id), table.copy(id, 0));
  }
}
