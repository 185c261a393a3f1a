// A finished join table, as probes see it: it maps a 64-bit key to a word, or to 0.
//
// Dense keys index an array of words, of 4 or 8 bytes. Others lie with their word in 16-byte slots,
// and are found by linear probing. If no key repeats, a word is its value less `base`, plus 1.
// Otherwise it holds the place of the key's first value in `values`, above their number.
//
// A bitmap of the keys may follow the slots. A key that is absent then costs one small load, and
// keys that come in order share it.
#pragma once
#include "common.cuh"

// A tag is a key's distance from the least, plus 1, so that an empty slot is all zeros. The one key
// whose tag wraps to 0 has the slot after the last.
struct __align__(16) JoinSlot {
  u64 tag, word;
};

struct JoinView {
  static constexpr u64 WIDE = 1, HASHED = 2, REPEATS = 4, BITMAP = 8;
  u64 kind, slots, least, span, capacity, values, base;

  INLINE u64 home(u64 tag) const { return __umul64hi(mix(tag), capacity); }
  INLINE u64 after(u64 at) const { return at + 1 == capacity ? 0 : at + 1; }
  INLINE u32* bitmap() const { return (u32*)((JoinSlot*)slots + capacity + 1); }

  INLINE u64 find(u64 key) const {
    const u64 distance = key - least, tag = distance + 1;
    if (distance > span) return 0;
    if (!(kind & HASHED)) {
      return kind & WIDE ? __ldg((const u64*)slots + distance)
                         : __ldg((const u32*)slots + distance);
    }
    if (kind & BITMAP && !(__ldg(bitmap() + distance / 32) >> distance % 32 & 1)) return 0;
    const JoinSlot* all = (const JoinSlot*)slots;
    if (tag == 0) return all[capacity].word;
    for (u64 at = home(tag);; at = after(at)) {
      const JoinSlot slot = all[at];
      if (slot.tag == tag || slot.tag == 0) return slot.word;
    }
  }

  // The number of values that a word stands for, and one of them.
  INLINE u64 count(u64 word) const { return kind & REPEATS ? (u32)word : word != 0; }
  INLINE u64 value(u64 word, u64 index) const {
    return kind & REPEATS ? ((const u64*)values)[(word >> 32) + index] : base + word - 1;
  }
};

// A key or a value of up to 8 bytes as a word, and back.
template <class T>
INLINE u64 join_word(T element) {
  u64 word = 0;
  memcpy(&word, &element, sizeof element);
  return word;
}

template <class T>
INLINE T join_element(u64 word) {
  T element;
  memcpy(&element, &word, sizeof element);
  return element;
}

// The row program that gives the number of matches of each word.
struct CountRows {
  JoinView view;
  const u64* words;
  typedef u64 Raw;
  INLINE Raw load(u64 row) const { return words[row]; }
  INLINE bool eval(const Raw& word, u64, u64& count) const {
    count = view.count(word);
    return true;
  }
};

// The row program that folds the values of each key, in a table of the given kind.
template <class Group, class Key, class Value, u64 KIND>
struct MatchRows {
  JoinView view;
  const Key* keys;
  typedef Key Raw;
  // Keys are read once, so they should not push the table out of the cache.
  INLINE Raw load(u64 row) const {
    if constexpr (sizeof(Key) == 8 && alignof(Key) == 8) {
      return join_element<Key>(__ldcs((const u64*)keys + row));
    }
    return keys[row];
  }

  template <class Entry>
  INLINE bool eval(const Raw& key, u64, Entry& entry) const {
    JoinView table = view;
    table.kind = KIND;
    const u64 word = table.find(join_word(key));
    if (word == 0) return false;
    Group::encode(join_element<Value>(table.value(word, 0)), entry.value());
    for (u64 index = 1; index < table.count(word); index++) {
      Entry more;
      Group::encode(join_element<Value>(table.value(word, index)), more.value());
      Group::combine(entry.value(), more.value());
    }
    return true;
  }
};
