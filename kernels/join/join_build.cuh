// Builds a join table, and lists the matches of its words. The source defines Key and Value.
//
// A first try assumes that no key repeats. If one does, the rows of each key are counted, each key
// gets a stretch of `values`, and the rows are scattered there.
#pragma once
#include "join_table.cuh"

// With no `values`, a row's value is its number. With `valid`, a row may have no key.
struct BuildRows {
  const Key* keys;
  const Value* values;
  const bool* valid;
  u64 count;

  INLINE bool has(u64 row) const { return !valid || valid[row]; }
  INLINE u64 key(u64 row) const { return join_word(keys[row]); }
  INLINE u64 value(u64 row) const { return values ? join_word(values[row]) : row; }
};

// `bounds` starts as zeros. For the keys, then the values, it gets the complement of the least and
// the greatest, in signed order and with the sign flipped.
extern "C" __global__ void __launch_bounds__(ROW_THREADS) join_bounds(BuildRows rows, u64* bounds) {
  u64 own[4] = {};
#pragma unroll 4
  for (u64 row = grid_thread(); row < rows.count; row += grid_threads()) {
    const u64 key = rows.key(row) ^ 1ull << 63, value = rows.value(row) ^ 1ull << 63;
    const u64 words[4] = {~key, key, ~value, value};
    for (int i = 0; i < 4; i++) own[i] = rows.has(row) ? greater(own[i], words[i]) : own[i];
  }
#pragma unroll
  for (int i = 0; i < 4; i++) {
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
      own[i] = greater(own[i], shuffle_xor(own[i], distance));
    }
    if (lane() == 0 && own[i] > peek(bounds + i)) atomicMax(bounds + i, own[i]);
  }
}

// A table too large for the cache fills faster region by region. Each thread of a block keeps count
// of one region.
INLINE u32 region(const JoinView& table, u64 key) {
  return __umul64hi(mix(key - table.least + 1), ROW_THREADS);
}

// Counts the rows of each region.
extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    join_census(BuildRows rows, JoinView table, u32* sizes) {
  __shared__ u32 own[ROW_THREADS];
  own[threadIdx.x] = 0;
  __syncthreads();
#pragma unroll 4
  for (u64 row = grid_thread(); row < rows.count; row += grid_threads()) {
    if (rows.has(row)) atomicAdd(own + region(table, rows.key(row)), 1u);
  }
  __syncthreads();
  atomicAdd(sizes + threadIdx.x, own[threadIdx.x]);
}

// Copies the rows that have a key, region by region. `next` has where each region starts.
extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    join_cluster(BuildRows rows, JoinView table, u32* next, Key* keys, Value* values) {
  constexpr int TILE = ROW_THREADS * JOIN_CLUSTER_ITEMS;
  __shared__ u64 tile_keys[TILE], tile_values[TILE];
  __shared__ u32 places[ROW_THREADS], shifts[ROW_THREADS], used;
  for (u64 first = (u64)blockIdx.x * TILE; first < rows.count; first += (u64)gridDim.x * TILE) {
    places[threadIdx.x] = 0;
    if (threadIdx.x == 0) used = 0;
    __syncthreads();
    u64 key[JOIN_CLUSTER_ITEMS], value[JOIN_CLUSTER_ITEMS];
    u32 rank[JOIN_CLUSTER_ITEMS];
#pragma unroll
    for (int i = 0; i < JOIN_CLUSTER_ITEMS; i++) {
      const u64 row = lesser(first + i * ROW_THREADS + threadIdx.x, rows.count - 1);
      key[i] = rows.key(row), value[i] = rows.value(row);
    }
#pragma unroll
    for (int i = 0; i < JOIN_CLUSTER_ITEMS; i++) {
      const u64 row = first + i * ROW_THREADS + threadIdx.x;
      const bool has = row < rows.count && rows.has(row);
      rank[i] = has ? atomicAdd(places + region(table, key[i]), 1u) : ~0u;
    }
    __syncthreads();
    const u32 size = places[threadIdx.x], place = atomicAdd(&used, size);
    places[threadIdx.x] = place;
    shifts[threadIdx.x] = atomicAdd(next + threadIdx.x, size) - place;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < JOIN_CLUSTER_ITEMS; i++) {
      if (rank[i] == ~0u) continue;
      const u32 at = places[region(table, key[i])] + rank[i];
      tile_keys[at] = key[i], tile_values[at] = value[i];
    }
    __syncthreads();
    for (u32 at = threadIdx.x; at < used; at += ROW_THREADS) {
      const u32 to = shifts[region(table, tile_keys[at])] + at;
      keys[to] = join_element<Key>(tile_keys[at]);
      values[to] = join_element<Value>(tile_values[at]);
    }
    __syncthreads();
  }
}

// The 8-byte word of `key`, for which it takes a slot if need be. It says whether it took one.
INLINE u64* claim(const JoinView& table, u64 key, bool& is_new) {
  const u64 tag = key - table.least + 1;
  JoinSlot* slots = (JoinSlot*)table.slots;
  is_new = false;
  if (!(table.kind & JoinView::HASHED)) return (u64*)table.slots + (tag - 1);
  if (tag == 0) return &slots[table.capacity].word;
  for (u64 at = table.home(tag);; at = table.after(at)) {
    const u64 held = atomicCAS(&slots[at].tag, 0ull, tag);
    is_new = held == 0;
    if (is_new && table.kind & JoinView::BITMAP) {
      atomicOr(table.bitmap() + (tag - 1) / 32, 1u << (tag - 1) % 32);
    }
    if (is_new || held == tag) return &slots[at].word;
  }
}

// Sets `repeats` and gives up, if a key comes twice.
extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    join_insert(BuildRows rows, JoinView table, u64* repeats) {
  if (peek(repeats)) return;
  for (u64 row = grid_thread(); row < rows.count; row += grid_threads()) {
    if (!rows.has(row)) continue;
    const u64 key = rows.key(row), word = rows.value(row) - table.base + 1;
    u64 earlier = 0;
    if (table.kind & JoinView::WIDE) {
      bool is_new;
      u64* place = claim(table, key, is_new);
      // Only the key whose tag wraps has no tag to tell that it was there.
      if (is_new)
        *place = word;
      else
        earlier =
            atomicExch(place, word) | (table.kind & JoinView::HASHED && key - table.least != ~0ull);
    } else {
      earlier = atomicExch((u32*)table.slots + (key - table.least), (u32)word);
    }
    if (earlier) {
      atomicExch(repeats, 1ull);
      return;
    }
  }
}

// Counts each key's rows in its word, and notes how many came before each row.
extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    join_count(BuildRows rows, JoinView table, u32* ranks) {
  for (u64 row = grid_thread(); row < rows.count; row += grid_threads()) {
    bool is_new;
    if (rows.has(row)) ranks[row] = atomicAdd(claim(table, rows.key(row), is_new), 1ull);
  }
}

// Gives each of `count` words, which lie `step` apart, a stretch of the values.
extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    join_allot(u64* words, u64 count, u64 step, u64* total) {
  for (u64 at = grid_thread(); at - lane() < count; at += grid_threads()) {
    const u64 own = at < count ? words[at * step] : 0;
    u64 end = own;
    for (int distance = 1; distance < WARP; distance *= 2) {
      const u64 before = shuffle_up(end, distance);
      if (lane() >= distance) end += before;
    }
    const u64 first = shuffle(lane() == WARP - 1 && end ? atomicAdd(total, end) : 0, WARP - 1);
    if (own) words[at * step] = (first + end - own) << 32 | own;
  }
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    join_scatter(BuildRows rows, JoinView table, const u32* ranks) {
  for (u64 row = grid_thread(); row < rows.count; row += grid_threads()) {
    if (!rows.has(row)) continue;
    ((u64*)table.values)[(table.find(rows.key(row)) >> 32) + ranks[row]] = rows.value(row);
  }
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    join_find(JoinView table, const Key* keys, u64 count, u64* words) {
  for (u64 row = grid_thread(); row < count; row += grid_threads()) {
    words[row] = table.find(join_word(keys[row]));
  }
}

// Writes `count` matches from number `first` on, each as its row and its value. `offsets` has the
// number of each row's first match. Without them, each row has one. A thread takes a match, and not
// a row, so that a hot key is no one thread's work.
extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    join_pairs(JoinView table, const u64* words, const u64* offsets, u64 rows, u64 first, u64 count,
               u64* out_rows, Value* out_values) {
  for (u64 at = grid_thread(); at < count; at += grid_threads()) {
    const u64 match = first + at;
    u64 row = offsets ? 0 : match;
    for (u64 left = offsets ? rows : 0, half; (half = left / 2) > 0; left -= half) {
      if (offsets[row + half] <= match) row += half;
    }
    out_rows[at] = row;
    out_values[at] =
        join_element<Value>(table.value(words[row], offsets ? match - offsets[row] : 0));
  }
}

// Writes a bit for each of the `count` keys from the least on, a multiple of 32: whether the table
// has it.
extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    join_bitmap(JoinView table, u64 count, u32* bits) {
  for (u64 at = grid_thread(); at < count; at += grid_threads()) {
    const u32 word = __ballot_sync(ALL_LANES, table.find(table.least + at) != 0);
    if (lane() == 0) bits[at / WARP] = word;
  }
}
