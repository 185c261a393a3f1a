// A block fills a table in shared memory, and flushes it into the global one, round by round.
// The program defines THREADS and ITEMS.
#pragma once
#include "progress.cuh"

constexpr bool SEARCHES_BUCKETS = true;
#include "shared_table.cuh"

// Applies all of a block's groups to the global table, or none if it lacks the room: every key is
// claimed before any value is applied.
template <class Group>
INLINE bool flush(const SharedTable<Group>& from, const GlobalTable<Group>& into) {
  from.merge_copies();
#pragma unroll 1
  for (int applying = 0; applying < 2; applying++) {
    bool fits = true;
    for (u32 id = threadIdx.x; fits && id - lane() < from.size(); id += THREADS) {
      bool wanted = id < from.size();
      typename Form<Group>::HeldKey key;
      u64 target = 0;
      if (wanted) Form<Group>::hold(from.key(id), key);
      fits = into.claim(wanted, key.words, target);
      if (wanted && applying) Form<Group>::apply(into.value(target), from.copy(id, 0));
    }
    if (__syncthreads_or(!fits)) return false;
  }
  return true;
}

// Whether so many keys among one batch of rows point to over twice as many as a table holds. Of k
// even keys, far fewer rows n repeat about n * n / 2k.
INLINE bool too_many_keys(u32 keys, u32 most) {
  constexpr u32 ROWS = THREADS * ITEMS, BY_CHANCE = 8;
  return keys > ROWS / 2 && (ROWS - keys + BY_CHANCE) * 4 * most < ROWS * ROWS;
}

// `fold(table, first, end, trial)` does a warp's rows, as `fold_rows` does.
template <class Group, class Fold>
INLINE void in_rounds(const Progress& progress, const GlobalTable<Group>& global,
                      SharedSize largest, Fold fold) {
  const u32 stride = progress.stride(), most = largest.keys;
  // The warp's rows before this one are in the global table.
  u64 flushed = progress.resume();
  // The first round is a trial that counts the keys of a few rows, to size the table by.
  u32 wanted = lesser<u32>(most, THREADS * ITEMS);
  bool crowded = false;
  for (bool trial = true; !crowded; trial = false) {
    SharedTable<Group> table;
    table.reset(largest.bytes, wanted);
    u64 end = trial ? lesser(progress.end(), flushed + ITEMS * stride) : progress.end();
    u64 reached = fold(table, flushed, end, trial);
    bool full = __syncthreads_or(reached < end);
    u32 keys = table.size();
    if (trial) {
      crowded = too_many_keys(keys, most);
      wanted = keys > THREADS * ITEMS / 2 ? most : lesser(most, keys + keys / 4 + 2);
      continue;
    }
    // The cardinality check: a table that filled is flushed only if it has saved enough work.
    u64 steps = (reached - flushed) / stride;
    bool saved = steps * THREADS >= keys * SHARED_ROWS_PER_KEY;
    if (full && __syncthreads_count(saved) <= THREADS / 2) {
      crowded = wanted == most;
    } else if (flush(table, global)) {
      flushed = reached;
      if (!full) break;
    } else {
      u64 rounds = 1 + progress.steps_from(reached) / greater<u64>(steps, 1);
      if (threadIdx.x == 0) atomicAdd(&progress.report->refused, keys * rounds);
      break;
    }
    wanted = lesser(most, table.capacity * 4);
  }
  if (crowded && threadIdx.x == 0) progress.report->crowded = 1;
  progress.stop_at(flushed);
}
