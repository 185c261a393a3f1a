// Folds runs of equal keys into dense entries. The source defines ROWS_PER_THREAD, Group, and Rows
// whose output is an Entry<Group>.
//
// It takes two prefixes. The first finds the last row that passed before each thread's, however far
// back, whose key tells whether the thread starts a run. The second counts and folds the runs.
#pragma once
#include "entry.cuh"
#include "look_back.cuh"
#include "operators.cuh"

// How many runs start in a stretch of rows, and the value of the rows since the last start.
template <int WORDS>
struct Runs {
  static constexpr int BYTES = 8 * WORDS + COUNT_BYTES;
  u64 words[WORDS + 1];

  INLINE u64& starts() { return words[WORDS]; }
  INLINE void set_value(const u64* value) {
#pragma unroll(unrolled(WORDS))
    for (int i = 0; i < WORDS; i++) words[i] = value[i];
  }
  INLINE void store_value(u64* value) const {
#pragma unroll(unrolled(WORDS))
    for (int i = 0; i < WORDS; i++) value[i] = words[i];
  }
  INLINE void add(bool start, const u64* value) {
    if (start) {
      set_value(value);
    } else {
      Group::combine(words, value);
    }
  }

  static INLINE Runs identity() { return {}; }
  static INLINE Runs combine(Runs earlier, Runs later) {
    earlier.add(later.starts() > 0, later.words);
    earlier.starts() += later.starts();
    return earlier;
  }
};

typedef Runs<Group::VALUE_WORDS> GroupRuns;

extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    reduce_by_key(Rows rows, u64 count, TileState<u64, COUNT_BYTES>* row_tiles,
                  TileState<GroupRuns, GroupRuns::BYTES>* run_tiles, Entry<Group>* output,
                  u64* total) {
  u64 first = grid_thread() * ROWS_PER_THREAD;
  Rows::Raw raw[ROWS_PER_THREAD];
  load_rows(rows, first, 1, count, raw);
  Entry<Group> entries[ROWS_PER_THREAD];
  u32 passed = 0;
  u64 end = 0;
#pragma unroll
  for (int i = 0; i < ROWS_PER_THREAD; i++) {
    if (first + i < count && rows.eval(raw[i], first + i, entries[i])) {
      passed |= 1u << i;
      end = first + i + 1;
    }
  }

  u64 earlier_end = grid_prefix<Max<u64>, ROW_THREADS>(row_tiles, end);
  Entry<Group> previous;
  bool follows =
      passed && earlier_end && rows.eval(rows.load(earlier_end - 1), earlier_end - 1, previous);
  u32 starts = 0;
  GroupRuns runs = {};
#pragma unroll
  for (int i = 0; i < ROWS_PER_THREAD; i++) {
    if (!(passed >> i & 1)) continue;
    bool start = !follows || !Group::equal(previous.key(), entries[i].key());
    starts |= (u32)start << i;
    runs.add(start, entries[i].value());
    previous = entries[i];
    follows = true;
  }
  runs.starts() = __popc(starts);

  // The row that starts a run writes its key, and the value of the run before.
  runs = grid_prefix<GroupRuns, ROW_THREADS>(run_tiles, runs);
#pragma unroll
  for (int i = 0; i < ROWS_PER_THREAD; i++) {
    if (starts >> i & 1) {
      u64 run = runs.starts()++;
      if (run > 0) runs.store_value(output[run - 1].value());
#pragma unroll(unrolled(Group::KEY_WORDS))
      for (int word = 0; word < Group::KEY_WORDS; word++) {
        output[run].words[word] = entries[i].words[word];
      }
    }
    if (passed >> i & 1) runs.add(starts >> i & 1, entries[i].value());
  }
  if (last_in_grid()) {
    if (runs.starts() > 0) runs.store_value(output[runs.starts() - 1].value());
    *total = runs.starts();
  }
}
