// A block's own hash table, in dynamic shared memory. The program defines KEYS_FIT_IN_TAGS and
// SEARCHES_BUCKETS, which pays where most keys are found.
#pragma once
#include "hash_table.cuh"
#include "row_batch.cuh"

// So many bytes of shared memory, and a number of keys that fit in them.
struct SharedSize {
  u32 bytes, keys;
};

// The index, the values, then the keys; keys and values lie word by word, which spreads them over
// the banks. Room that few keys leave is spent on copies of each value, which threads share out by
// their number, so that they seldom meet on a word.
template <class Group>
struct SharedMemory {
  typedef u32 Word;
  static constexpr int ID_BITS = 16;
  static constexpr bool TAG_IS_KEY = KEYS_FIT_IN_TAGS, MAY_BE_ARRAY = false;
  static constexpr int BUCKET = SEARCHES_BUCKETS && !TAG_IS_KEY ? 4 : 1;

  u32* index;
  u32 last_slot, capacity, copies;
  u64 *keys, *values, *own_values;

  // The entries, and the claims that came too late.
  static INLINE u32& claims() {
    __shared__ u32 count;
    return count;
  }

  static INLINE u32 load_tag(const u32* slot) { return peek(slot); }

  static INLINE void load_bucket(const u32* first, u32 (&tags)[4]) {
#ifdef __CUDACC_RTC__
    asm volatile("ld.volatile.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(tags[0]), "=r"(tags[1]), "=r"(tags[2]), "=r"(tags[3])
                 : "r"((u32)__cvta_generic_to_shared(first))
                 : "memory");
#else
    for (int i = 0; i < 4; i++) tags[i] = peek(first + i);
#endif
  }

  // Makes an empty table of `bytes` bytes for at least `wanted` keys, which must be able to fit.
  // The whole block calls it.
  INLINE void reset(u32 bytes, u32 wanted) {
    const int key_words = Form<Group>::key_words(), value_words = Form<Group>::value_words();
    u32 slots = 256, words = bytes / 8;
    while (slots < wanted * SHARED_SLOTS_PER_KEY) slots *= 2;
    while (slots / 2 + wanted * (key_words + value_words) > words) slots /= 2;
    u32 room = words - slots / 2;
    copies = 1;
    while (value_words > 0 && copies < lesser<u32>(blockDim.x, SHARED_COPIES) &&
           wanted * (key_words + 2 * copies * value_words) <= room) {
      copies *= 2;
    }
    capacity = lesser(room / (key_words + copies * value_words), slots * SHARED_LOAD_PERCENT / 100);
    last_slot = slots - 1;
    index = (u32*)dynamic_shared;
    values = dynamic_shared + slots / 2;
    own_values = values + threadIdx.x % copies;
    keys = values + capacity * copies * value_words;
    __syncthreads();
    u32 cleared = keys - dynamic_shared;
    for (u32 i = threadIdx.x; i < cleared; i += blockDim.x) dynamic_shared[i] = 0;
    if (threadIdx.x == 0) claims() = 0;
    __syncthreads();
  }

  // Combines all copies of each value into the first. The whole block calls it, after a barrier.
  INLINE void merge_copies() const {
    if (Form<Group>::value_words() == 0) return;
    for (u32 half = copies / 2; half > 0; half /= 2) {
      for (u32 i = threadIdx.x; i < size() * half; i += blockDim.x) {
        Form<Group>::merge(copy(i / half, i % half), copy(i / half, i % half + half));
      }
      __syncthreads();
    }
  }

  INLINE u32 size() const { return lesser(peek(&claims()), capacity); }
  INLINE bool has_overflowed() const { return peek(&claims()) > capacity; }
  INLINE u32 reserve(u32 count) const { return atomicAdd(&claims(), count); }
  INLINE SharedCell key(u32 id) const { return {keys + id, capacity}; }
  INLINE SharedCell value(u32 id) const { return {own_values + id * copies, capacity * copies}; }
  INLINE void clear_value(u32) const {}

  INLINE SharedCell copy(u32 id, u32 which) const {
    return {values + (id * copies + which), capacity * copies};
  }
};

template <class Group>
using SharedTable = Table<Group, SharedMemory<Group>>;

// A key that has much of a warp's rows, in a table with few copies. Each lane keeps a value of its
// own for it in registers, as all warps would otherwise queue for the same words.
template <class Group>
struct HotKey {
  static constexpr u32 NONE = ~0u;
  static constexpr bool FITS = Group::VALUE_WORDS > 0 && Group::VALUE_WORDS <= HOT_KEY_WORDS;

  u32 id = NONE;
  Entry<Group> held = {};

  // The whole warp calls it, each lane with the number of its row's entry, or NONE.
  INLINE void look_for(const SharedTable<Group>& table, u32 own) {
    if (!FITS || id != NONE || table.copies >= WARP) return;
    u32 candidate = shuffle(own, 0);
    if (__popc(__ballot_sync(ALL_LANES, own == candidate)) >= HOT_KEY_LANES) id = candidate;
  }

  INLINE void apply(const SharedTable<Group>& table, u32 own, const u64* value) {
    if (FITS && own == id) {
      Group::combine(held.value(), value);
    } else {
      Group::apply(table.value(own), value);
    }
  }

  INLINE void flush(const SharedTable<Group>& table) const {
    if (FITS && id != NONE) Group::apply(table.value(id), held.value());
  }
};

// A warp aggregates the 32 rows from `first` on, those `step` further, and so on up to `end`, or
// until the table is full. Returns the first row that it has not done. A trial inserts keys alone.
template <int ITEMS, class Group, class Rows>
INLINE u64 fold_rows(const SharedTable<Group>& table, const Rows& rows, u64 first, u32 step,
                     u64 end, bool trial = false) {
  HotKey<Group> hot;
  while (first < end && !__any_sync(ALL_LANES, table.has_overflowed())) {
    RowBatch<ITEMS, Rows> batch;
    batch.load(rows, first + lane(), step, end);
    int done = 0;
#pragma unroll
    for (; done < ITEMS; done++) {
      Entry<Group> entry;
      u32 id;
      bool wanted = batch.eval(rows, done, entry);
      if (!table.claim(wanted, entry.key(), id)) break;
      wanted &= !trial;
      if (done == 0) hot.look_for(table, wanted ? id : hot.NONE);
      if (wanted) hot.apply(table, id, entry.value());
    }
    first += done * step;
  }
  hot.flush(table);
  return first;
}
