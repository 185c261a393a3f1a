// The hash table, as a small view that works over shared or global memory.
//
// Entries lie densely, in the order of their insertion, and never move. An open-addressing index
// of tags finds them. A tag is EMPTY, BUSY while its entry is being written, or the entry's number
// under some bits of its hash. So no key is reserved, and no key is seen before it is whole.
#pragma once
#include "cell.cuh"
#include "entry.cuh"

// The highest bits pick a part, those from 16 up a slot, and the lowest go into the tag. So keys
// that come part by part still spread over a table.
template <class Group>
INLINE u64 hash_key(const u64* key) {
  if constexpr (Group::KEY_WORDS == 1) {
    return mix(key[0]);
  } else {
    return mix(Group::hash(key));
  }
}

template <int WORDS, class Cell>
INLINE void load_words(Cell cell, u64* words) {
#pragma unroll(unrolled(WORDS))
  for (int i = 0; i < WORDS; i++) words[i] = (cell + i).load();
}

template <class Group>
INLINE bool same_key(const u64* a, const u64* b) {
  if constexpr (Group::KEY_WORDS == 1) {
    return a[0] == b[0];
  } else {
    return Group::equal(a, b);
  }
}

// How a table handles the words of its entries: in registers here, and in memory in
// described_table.cuh.
template <class Group>
struct Form {
  static constexpr int KEY_WORDS = Group::KEY_WORDS, VALUE_WORDS = Group::VALUE_WORDS;
  typedef const u64* Key;
  struct HeldKey {
    u64 words[KEY_WORDS];
  };

  static INLINE int key_words() { return KEY_WORDS; }
  static INLINE int value_words() { return VALUE_WORDS; }
  static INLINE u64 hash(Key key) { return hash_key<Group>(key); }

  template <class Cell>
  static INLINE void hold(Cell cell, HeldKey& key) {
    load_words<KEY_WORDS>(cell, key.words);
  }

  template <class Cell>
  static INLINE bool holds(Cell cell, Key key) {
    HeldKey held;
    hold(cell, held);
    return same_key<Group>(held.words, key);
  }

  template <class Cell>
  static INLINE void store(Cell cell, Key key) {
#pragma unroll(unrolled(KEY_WORDS))
    for (int i = 0; i < KEY_WORDS; i++) (cell + i).store(key[i]);
  }

  // Combines two values that no other thread touches.
  static INLINE void merge(SharedCell into, SharedCell from) {
    Entry<Group> kept, other;
    load_words<VALUE_WORDS>(into, kept.value());
    load_words<VALUE_WORDS>(from, other.value());
    Group::combine(kept.value(), other.value());
#pragma unroll(unrolled(VALUE_WORDS))
    for (int i = 0; i < VALUE_WORDS; i++) *(into + i).word = kept.value()[i];
  }

  static INLINE void apply(GlobalCell into, SharedCell from) {
    Entry<Group> entry;
    load_words<VALUE_WORDS>(from, entry.value());
    Group::apply(into, entry.value());
  }
};

// Memory says where the index and the entries lie: see GlobalMemory and SharedMemory.
template <class Group, class Memory>
struct Table : Memory {
  typedef typename Memory::Word Word;
  typedef typename Form<Group>::Key Key;
  static constexpr Word EMPTY = 0, BUSY = 1, FIRST_ID = 2;
  static constexpr int ID_BITS = Memory::ID_BITS;
  // A search starts at a multiple of so many slots, and tries them all before it jumps.
  static constexpr Word BUCKET = Memory::BUCKET;

  // Where the search for one key stands.
  struct Search {
    Word slot, step, check, tag;

    INLINE Word id() const { return (tag ^ check) - FIRST_ID; }
    INLINE Word tag_of(Word id) const { return check | (id + FIRST_ID); }
  };

  INLINE Search search(Key key) const {
    if constexpr (Memory::TAG_IS_KEY) {
      // A key below the number of slots indexes them directly.
      Word small = key[0], over = small >> __popc(this->last_slot);
      return {(small + over * 0x9e5) & this->last_slot, 0, small << ID_BITS, EMPTY};
    }
    u64 hash = Form<Group>::hash(key);
    // Were it 0, a bucket probe would take an empty tag for the key's.
    Word check = ((Word)hash | (BUCKET > 1)) << ID_BITS;
    return {(Word)hash >> 16 & this->last_slot & -BUCKET, 0, check, EMPTY};
  }

  // Steps of 1, 2, 3 and so on visit every bucket of a power of two.
  INLINE void jump(Search& at) const {
    at.step += BUCKET;
    at.slot = ((at.slot & -BUCKET) + at.step) & this->last_slot;
  }

  INLINE void advance(Search& at) const {
    if ((at.slot + 1) % BUCKET) {
      at.slot++;
    } else {
      jump(at);
    }
  }

  INLINE bool holds(Word id, Key key) const { return Form<Group>::holds(this->key(id), key); }

  // Looks at whole buckets, as a warp is as slow as its longest search. It may miss the key.
  INLINE bool probe_bucket(Key key, Search at, Word& id) const {
    for (;; jump(at)) {
      Word tags[BUCKET];
      Memory::load_bucket(this->index + at.slot, tags);
      id = ~Word(0);
#pragma unroll
      for (Word tag : tags) id = lesser(id, tag ^ at.check);
      if (lesser(id, tags[BUCKET - 1]) >> ID_BITS == 0) break;
    }
    id -= FIRST_ID;
    return id < this->capacity && holds(id, key);
  }

  // Goes on to the key's tag and returns true, or stops at a tag that is empty or busy.
  INLINE bool find(Key key, Search& at) const {
    for (;; advance(at)) {
      at.tag = Memory::load_tag(this->index + at.slot);
      // An empty tag, a busy one, and one of another hash all give a number that is too great.
      bool found = at.id() < this->capacity;
      if (!Memory::TAG_IS_KEY && found) found = holds(at.id(), key);
      if (found | (at.tag < FIRST_ID)) return found;
    }
  }

  // Finds or inserts the key of each lane that is `wanted`. The whole warp calls it, and all of it
  // gets false if the table is full. A new entry's value is zero.
  INLINE bool claim(bool wanted, Key key, Word& id) const {
    if constexpr (Memory::MAY_BE_ARRAY) {
      if (!this->index) {
        id = wanted ? this->take_place(key[0]) : 0;
        return true;
      }
    }
    Search at = {0, 0, 0, FIRST_ID};
    if (wanted) at = search(key);
    if constexpr (BUCKET > 1) {
      id = 0;
      bool found = !wanted || probe_bucket(key, at, id);
      if (!__any_sync(ALL_LANES, !found)) return true;
      // The others try their first slot, which is empty only if the key is absent.
      if (found) at.tag = at.tag_of(id);
    } else if (wanted) {
      find(key, at);
    }
    while (__any_sync(ALL_LANES, at.tag < FIRST_ID)) {
      if (!insert(key, at)) return false;
      if (at.tag < FIRST_ID) find(key, at);
    }
    id = at.id();
    return true;
  }

  // One try, by the whole warp, to insert the keys whose searches stopped at an empty tag.
  INLINE bool insert(Key key, Search& at) const {
    Word* slot = this->index + at.slot;
    // Sorted rows bring many lanes to one slot, where they would take turns to lose.
    Word goal = at.tag == EMPTY ? at.slot : ~Word(0);
    bool follows = shuffle_up(goal, 1) == goal && lane() > 0;
    bool won = at.tag == EMPTY && !follows && atomicCAS(slot, EMPTY, BUSY) == EMPTY;
    u32 winners = __ballot_sync(ALL_LANES, won);
    if (!winners) {
      __nanosleep(20);
      return true;
    }
    Word first = shuffle(lane() == 0 ? this->reserve(__popc(winners)) : 0, 0);
    if (won) {
      Word id = first + __popc(winners & lanes_below());
      if (id < this->capacity) {
        write(id, key);
        at.tag = at.tag_of(id);
      }
      atomicExch(slot, at.tag);
    }
    __syncwarp();
    return first + __popc(winners) <= this->capacity;
  }

  // Applies the entry of each lane that is `wanted`, or none of the warp's if the table is full.
  INLINE bool insert_or_apply(bool wanted, const Entry<Group>& entry) const {
    Word id = 0;
    if (!claim(wanted, entry.key(), id)) return false;
    if (wanted) Group::apply(this->value(id), entry.value());
    return true;
  }

  INLINE void write(Word id, Key key) const {
    auto cell = this->key(id);
    Form<Group>::store(cell, key);
    this->clear_value(id);
    cell.fence();
  }
};

// A table in device memory, as the host passes it. Only the index is cleared in advance.
//
// With no index it is an array, all clear, with a place for each value of a one-word key. The key's
// word then only says whether the place is taken.
template <class Group>
struct GlobalMemory {
  typedef u64 Word;
  static constexpr int ID_BITS = 40, BUCKET = 1;
  static constexpr bool TAG_IS_KEY = false, MAY_BE_ARRAY = true;

  u64* index;
  u64 last_slot;
  u64* entries;
  u64 capacity;
  // The entries before this launch, and where it counts the new ones. The count may overshoot.
  u64 size;
  u64* added;

  // Loads that follow see the entry that was written before the tag.
  static INLINE u64 load_tag(const u64* slot) {
#ifdef __CUDACC_RTC__
    u64 tag;
    asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(tag) : "l"(slot) : "memory");
    return tag;
#else
    return peek(slot);
#endif
  }

  INLINE u64 reserve(u32 count) const { return size + atomicAdd(added, (u64)count); }
  INLINE GlobalCell value(u64 id) const { return key(id) + Form<Group>::key_words(); }

  INLINE GlobalCell key(u64 id) const {
    return {entries + id * (Form<Group>::key_words() + Form<Group>::value_words())};
  }

  INLINE u64 take_place(u64 small_key) const {
    const u64 id = small_key & (capacity - 1);
    key(id).store(1);
    return id;
  }

  INLINE void clear_value(u64 id) const {
    for (int i = 0; i < Form<Group>::value_words(); i++) value(id).word[i] = 0;
  }
};

template <class Group>
using GlobalTable = Table<Group, GlobalMemory<Group>>;
