// The fixed form of group_shared.cuh, over entries that lie word by word.
#pragma once
#include "described_table.cuh"

constexpr int THREADS = FIXED_GROUP_THREADS, ITEMS = FIXED_GROUP_ITEMS;
constexpr bool KEYS_FIT_IN_TAGS = false;
#include "shared_rounds.cuh"

// As `fold_rows`: a warp claims the keys of ITEMS steps, and then applies their values together.
INLINE u64 fold_entries(const SharedTable<Described>& table, Strided entries, u64 first, u32 step,
                        u64 end, bool trial) {
  while (first < end && !__any_sync(ALL_LANES, table.has_overflowed())) {
    const Strided own = entries.row(first + lane());
    SharedIds ids;
    u32 done = 0;
#pragma unroll 1
    for (; done < ITEMS; done++) {
      const bool wanted = first + lane() + done * step < end;
      u32 id;
      if (!table.claim(wanted, own.row(done * step), id)) break;
      if (wanted) ids.set(done, id);
    }
    if (!trial) ids.apply(table, own + Described::key_words(), step);
    first += done * step;
  }
  return first;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    group_shared(Strided entries, Progress progress, GlobalTable<Described> global,
                 SharedSize largest, Description description) {
  Described::as(description);
  in_rounds(progress, global, largest, [&](const auto& table, u64 first, u64 end, bool trial) {
    return fold_entries(table, entries, first, progress.stride(), end, trial);
  });
}
