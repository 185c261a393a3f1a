// The fixed form of a selection's pass, over entries that lie word by word.
#pragma once
#include "description.cuh"

// Appends to `kept`, in any order, the entries that come before `bound`, or all if that is null.
// It takes either the sample, which is one random row of each whole `stretch`, or all the others.
// `total` starts as 0.
extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    keep_before(Strided entries, u32 count, u32 stretch, u32 takes_sample, const u64* bound,
                u64* kept, u64* total, Description description) {
  Described::as(description);
  const u32 stretches = count / stretch, items = takes_sample ? stretches : count;
  auto sampled = [=](u32 which) { return which * stretch + __umulhi(mix(~which) >> 32, stretch); };
  for (u32 i = grid_thread(); i - lane() < items; i += grid_threads()) {
    const Strided own = entries.row(takes_sample ? sampled(i) : i);
    const bool keeps = i < items && (!bound || Described::less(own, bound)) &&
                       (takes_sample || i / stretch == stretches || i != sampled(i / stretch));
    const u32 lanes = __ballot_sync(ALL_LANES, keeps);
    if (!lanes) continue;
    const u64 first = shuffle(lane() == 0 ? atomicAdd(total, (u64)__popc(lanes)) : 0, 0);
    const int words = Described::words();
    u64* into = kept + (first + __popc(lanes & lanes_below())) * words;
    for (int word = 0; keeps && word < words; word++) into[word] = own[word];
  }
}
