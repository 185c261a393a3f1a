// The Group and the Rows of plain arrays of keys and values, under one operator.
#pragma once
#include "entry.cuh"
#include "operators.cuh"

template <class T>
constexpr int WORDS_OF = (sizeof(T) + 7) / 8;

template <class T>
INLINE void to_words(const T& value, u64* words) {
  words[WORDS_OF<T> - 1] = 0;
  memcpy(words, &value, sizeof(T));
}

template <class T>
INLINE T from_words(const u64* words) {
  T value;
  memcpy(&value, words, sizeof(T));
  return value;
}

// How words accumulate values under any operator. They hold the value's bits, exclusive-or the
// identity's. A value of one word is swapped in; a wider one has a lock after it.
template <class T, class Operator>
struct Accumulator {
  static constexpr int DATA = WORDS_OF<T>, WORDS = DATA == 1 ? 1 : DATA + 1;

  static INLINE void flip(const u64* from, u64* to) {
    u64 identity[DATA];
    to_words<T>(Operator::identity(), identity);
    for (int i = 0; i < DATA; i++) to[i] = from[i] ^ identity[i];
  }

  static INLINE void encode(const T& value, u64* words) {
    words[WORDS - 1] = 0;
    to_words(value, words);
    flip(words, words);
  }

  static INLINE T decode(const u64* words) {
    u64 plain[DATA];
    flip(words, plain);
    return from_words<T>(plain);
  }

  static INLINE void combine(u64* into, const u64* from) {
    encode(Operator::combine(decode(into), decode(from)), into);
  }

  template <class Cell>
  static INLINE void apply(Cell into, const u64* from) {
    u64 words[WORDS];
    if constexpr (DATA == 1) {
      for (u64 old = into.load();;) {
        words[0] = old;
        combine(words, from);
        u64 seen = words[0] == old ? old : into.compare_exchange(old, words[0]);
        if (seen == old) return;
        old = seen;
      }
    } else {
      while ((into + DATA).compare_exchange(0, 1) != 0) __nanosleep(20);
      into.fence();
      for (int i = 0; i < DATA; i++) words[i] = (into + i).load();
      combine(words, from);
      for (int i = 0; i < DATA; i++) (into + i).store(words[i]);
      into.fence();
      (into + DATA).store(0);
    }
  }
};

// Integers add as 64-bit ones, and floats as f64.
template <class T>
struct Accumulator<T, Sum<T>> {
  static constexpr int WORDS = 1;
  static constexpr bool IS_FLOAT = Sum<T>::IS_FLOAT;

  static INLINE void encode(T value, u64* words) {
    *words = IS_FLOAT ? bit_cast<u64>((f64)value) : (u64)value & Ordered<T>::GREATEST;
  }

  static INLINE T decode(const u64* words) {
    return IS_FLOAT ? (T)bit_cast<f64>(*words) : (T)*words;
  }

  static INLINE void combine(u64* into, const u64* from) {
    *into = IS_FLOAT ? bit_cast<u64>(bit_cast<f64>(*into) + bit_cast<f64>(*from)) : *into + *from;
  }

  template <class Cell>
  static INLINE void apply(Cell into, const u64* from) {
    IS_FLOAT ? into.add_float(bit_cast<f64>(*from)) : into.add(*from);
  }
};

// The greatest of order-preserving words, which FLIP reverses for a minimum.
template <class T, u64 FLIP>
struct Extreme {
  static constexpr int WORDS = 1;

  static INLINE void encode(T value, u64* words) { *words = Ordered<T>::word(value) ^ FLIP; }
  static INLINE T decode(const u64* words) { return Ordered<T>::value(*words ^ FLIP); }
  static INLINE void combine(u64* into, const u64* from) { *into = greater(*into, *from); }

  template <class Cell>
  static INLINE void apply(Cell into, const u64* from) {
    into.max(*from);
  }
};

template <class T>
struct Accumulator<T, Max<T>> : Extreme<T, 0> {};
template <class T>
struct Accumulator<T, Min<T>> : Extreme<T, Ordered<T>::GREATEST> {};

// Keys are equal by their bits. A reduction has no key words.
template <int KEYS, class Value, class Operator>
struct ElementGroup : Accumulator<Value, Operator> {
  static constexpr int KEY_WORDS = KEYS, VALUE_WORDS = Accumulator<Value, Operator>::WORDS;

  static INLINE u64 hash(const u64* key) {
    u64 hash = key[0];
    for (int i = 1; i < KEY_WORDS; i++) hash = hash_step(hash, key[i]);
    return hash;
  }

  static INLINE bool equal(const u64* a, const u64* b) {
    bool equal = true;
    for (int i = 0; i < KEY_WORDS; i++) equal &= a[i] == b[i];
    return equal;
  }
};

template <class Group, class Value>
struct ValueRows {
  const Value* values;
  typedef Value Raw;
  INLINE Raw load(u64 row) const { return values[row]; }
  INLINE bool eval(const Raw& raw, u64, Entry<Group>& entry) const {
    Group::encode(raw, entry.value());
    return true;
  }
};

template <class Group, class Key, class Value>
struct PairRows {
  const Key* keys;
  const Value* values;
  struct Raw {
    Key key;
    Value value;
  };
  INLINE Raw load(u64 row) const { return {keys[row], values[row]}; }
  INLINE bool eval(const Raw& raw, u64, Entry<Group>& entry) const {
    to_words(raw.key, entry.key());
    Group::encode(raw.value, entry.value());
    return true;
  }
};
