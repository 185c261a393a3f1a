// Fits described entries to the hash tables. Their keys and values stay in memory.
#pragma once
#include "described_values.cuh"
#include "hash_table.cuh"

template <>
struct Form<Described> {
  typedef Strided Key;
  struct HeldKey {
    Strided words;
  };

  static INLINE int key_words() { return Described::key_words(); }
  static INLINE int value_words() { return Described::value_words(); }
  static INLINE u64 hash(Key key) { return mix(Described::hash(key)); }
  static INLINE Strided words_of(SharedCell cell) { return {cell.word, cell.stride}; }
  static INLINE void hold(SharedCell cell, HeldKey& key) { key.words = words_of(cell); }

  template <class Cell>
  static INLINE bool holds(Cell cell, Key key) {
    return Described::equal(cell, key);
  }

  template <class Cell>
  static INLINE void store(Cell cell, Key key) {
#pragma unroll 1
    for (int i = 0; i < key_words(); i++) (cell + i).store(key[i]);
  }

  static INLINE void merge(SharedCell into, SharedCell from) { apply_value(into, words_of(from)); }
  static INLINE void apply(GlobalCell into, SharedCell from) { apply_value(into, words_of(from)); }
};

// The entries of a shared table that a thread's rows go to.
class SharedIds {
 public:
  INLINE void set(int item, u32 id) { ids |= (u64)id << BITS * item, wanted |= 1u << item; }

  // The value of each item is row `item * step` of `from`.
  template <class Memory>
  INLINE void apply(const Memory& table, Strided from, u32 step) const {
    static_assert(Memory::ID_BITS <= BITS, "an id fits in its share of a word");
    auto cell_of = [&](int item) { return table.value(ids >> BITS * item & (1ull << BITS) - 1); };
    apply_values<FIXED_GROUP_ITEMS>(cell_of, wanted, from, step, Alone{});
  }

 private:
  static constexpr int BITS = 64 / FIXED_GROUP_ITEMS;
  u64 ids = 0;
  u32 wanted = 0;
};
