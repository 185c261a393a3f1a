// Splits entries by hash. A block orders a tile of them by part in shared memory, then appends each
// part's run to that part. The program defines Group, THREADS and ITEMS.
#pragma once
#include "parts.cuh"
#include "row_batch.cuh"

constexpr u32 TILE = THREADS * ITEMS;

// One pass: it splits each part of its input `ways` ways.
struct Split {
  Parts<Group> into;
  u64 ways;
  // A run longer than this has repeated keys, which are combined before it is written. That keeps
  // the parts even, however skewed the keys are.
  u64 longest_run;
};

// A tile's entries in the order of their parts. It fills the dynamic shared memory.
struct Tile {
  static constexpr u32 SLOTS = TILE / 2, NONE = ~0u;
  static constexpr u16 GONE = 0xffff;

  Stored<Group> entries[TILE];
  // Each entry's way.
  u16 ways[TILE];
  // Finds the first of equal keys.
  u32 firsts[SLOTS];

  // By way: the length of its run, where that starts here, and where it starts in the part.
  u32 lengths[PARTITION_WAYS], starts[PARTITION_WAYS], targets[PARTITION_WAYS];
  u32 size;

  // Takes room for `length` more entries in a part. A part that overflows keeps only its count.
  static INLINE u32 reserve(const Split& split, u32 part, u32 length) {
    u32 target = length ? atomicAdd(split.into.counts + part, length) : 0;
    return (u64)target + length <= split.into.capacity ? target : NONE;
  }

  // Turns the lengths into starts, and clears them. Returns the length of this thread's way.
  INLINE u32 place_runs(u32 count) {
    if (threadIdx.x - lane() >= count) return 0;
    u32 length = threadIdx.x < count ? lengths[threadIdx.x] : 0, end = length;
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
      u32 below = shuffle_up(end, distance);
      if (lane() >= distance) end += below;
    }
    end += shuffle(lane() == WARP - 1 ? atomicAdd(&size, end) : 0, WARP - 1);
    if (threadIdx.x < count) {
      starts[threadIdx.x] = end - length;
      lengths[threadIdx.x] = 0;
    }
    return length;
  }

  // Writes the runs that have a target, as consecutive pieces of entries.
  INLINE void write_runs(const Parts<Group>& into, u32 first_part, u32 count) const {
    typedef typename Stored<Group>::Piece Piece;
    constexpr u32 PIECES = sizeof(Stored<Group>) / sizeof(Piece);
#pragma unroll 4
    for (u32 i = threadIdx.x; i < count * PIECES; i += THREADS) {
      u32 way = ways[i / PIECES], target = targets[way];
      if (target == NONE) continue;
      Piece* run = (Piece*)(into.part(first_part + way) + target);
      run[i - starts[way] * PIECES] = ((const Piece*)entries)[i];
    }
  }

  // Applies entry `i` to an earlier arrival with the same key, if it soon finds one.
  INLINE bool combine(u32 i) {
    const Entry<Group>& entry = entries[i].entry;
    u32 slot = (u32)hash_key<Group>(entry.key()) >> 16;
    for (int probe = 0; probe < 4; probe++) {
      u32* first = firsts + (slot + probe) % SLOTS;
      u32 other = peek(first);
      if (other == NONE) other = atomicCAS(first, NONE, i);
      if (other == NONE) break;
      Entry<Group>& kept = entries[other].entry;
      if (same_key<Group>(kept.key(), entry.key())) {
        Group::apply(SharedCell{kept.value(), 1}, entry.value());
        return true;
      }
    }
    return false;
  }

  // Combines the equal keys of the runs that have no target, and writes what is left of them.
  INLINE void write_long_runs(const Split& split, u32 first_part, u32 count) {
    for (u32 slot = threadIdx.x; slot < SLOTS; slot += THREADS) firsts[slot] = NONE;
    __syncthreads();
#pragma unroll 1
    for (u32 i = threadIdx.x; i < TILE; i += THREADS) {
      if (i < count) {
        if (targets[ways[i]] != NONE || combine(i)) {
          ways[i] = GONE;
        } else {
          atomicAdd(lengths + ways[i], 1u);
        }
      }
      __syncwarp();
    }
    __syncthreads();
    if (threadIdx.x < split.ways) {
      targets[threadIdx.x] = reserve(split, first_part + threadIdx.x, lengths[threadIdx.x]);
    }
    __syncthreads();
#pragma unroll 1
    for (u32 i = threadIdx.x; i < count; i += THREADS) {
      u32 way = ways[i];
      if (way == GONE) continue;
      u32 rank = atomicAdd(lengths + way, ~0u) - 1;
      if (targets[way] != NONE) split.into.part(first_part + way)[targets[way] + rank] = entries[i];
    }
    __syncthreads();
  }
};

// Splits all the tiles that `source` has for this block. A source has:
//
//   bool load();        // goes to the next tile; false, in every thread, at the end
//   bool eval(int item, Entry<Group>&) const;
//   u32 part() const;   // the part that the tile comes from
template <class Source>
INLINE void partition(Source source, const Split& split) {
  Tile& tile = *(Tile*)dynamic_shared;
  const u32 ways = split.ways, longest_run = split.longest_run;
  if (threadIdx.x < ways) tile.lengths[threadIdx.x] = 0;
  if (threadIdx.x == 0) tile.size = 0;
  __syncthreads();
  for (bool more = source.load(); more;) {
    const u32 first_part = source.part() * ways;
    Stored<Group> entries[ITEMS];
    // Each entry's way, and under it its rank in that run.
    u32 places[ITEMS];
    bool skewed = false;
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
      places[i] = Tile::NONE;
      if (!source.eval(i, entries[i].entry)) continue;
      u32 way = split.into.part_of(entries[i].entry.key(), split.into.parts) - first_part;
      u32 rank = atomicAdd(tile.lengths + way, 1u);
      places[i] = way << 16 | rank;
      skewed |= rank >= longest_run;
    }
    skewed = __syncthreads_or(skewed);
    u32 length = tile.place_runs(ways);
    u32 target =
        length > longest_run ? Tile::NONE : Tile::reserve(split, first_part + threadIdx.x, length);
    __syncthreads();
    const u32 count = tile.size;
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
      if (places[i] == Tile::NONE) continue;
      u32 way = places[i] >> 16, position = tile.starts[way] + (u16)places[i];
      tile.entries[position] = entries[i];
      tile.ways[position] = way;
    }
    if (threadIdx.x < ways) tile.targets[threadIdx.x] = target;
    // The next tile is on its way while this one is written.
    more = source.load();
    __syncthreads();
    if (threadIdx.x == 0) tile.size = 0;
    tile.write_runs(split.into, first_part, count);
    if (skewed) tile.write_long_runs(split, first_part, count);
  }
}
