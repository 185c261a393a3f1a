// The row programs and orders that fit plain arrays to the algorithms.
#pragma once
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

// Copies the values whose flag is not zero.
template <class T>
struct FlaggedRows {
  const T* values;
  const u8* flags;
  T* kept;
  struct Raw {
    T value;
    u8 flag;
  };
  typedef T Output;
  INLINE Raw load(u64 row) const { return {values[row], flags[row]}; }
  INLINE bool eval(const Raw& raw, u64, T& output) const {
    output = raw.value;
    return raw.flag;
  }
  INLINE void store(u64 position, const T& value) const { kept[position] = value; }
};

// A value as words that are all zero for the operation's identity.
template <class T, class Op>
struct ZeroBased {
  static INLINE void flip(const u64* from, u64* to) {
    u64 identity[WORDS_OF<T>];
    to_words<T>(Op::identity(), identity);
#pragma unroll
    for (int i = 0; i < WORDS_OF<T>; i++) to[i] = from[i] ^ identity[i];
  }
  static INLINE void encode(const T& value, u64* words) {
    to_words(value, words);
    flip(words, words);
  }
  static INLINE T decode(const u64* words) {
    u64 plain[WORDS_OF<T>];
    flip(words, plain);
    return from_words<T>(plain);
  }
};

template <class T>
struct AsStored {
  static INLINE T decode(const u64* words) { return from_words<T>(words); }
};

// Keys that are equal by their bytes, and values that fold by an operation.
template <class Key, class Value, class Op>
struct PairGroup {
  static constexpr int KEY_WORDS = WORDS_OF<Key>, VALUE_WORDS = WORDS_OF<Value>;
  typedef ZeroBased<Value, Op> Coding;
  static INLINE bool equal(const u64* a, const u64* b) {
    bool same = true;
#pragma unroll
    for (int i = 0; i < KEY_WORDS; i++) same &= a[i] == b[i];
    return same;
  }
  static INLINE void combine(u64* into, const u64* from) {
    Coding::encode(Op::combine(Coding::decode(into), Coding::decode(from)), into);
  }
};

// The entries of a PairGroup.
template <class Key, class Value, class Op>
struct PairRows {
  const Key* keys;
  const Value* values;
  struct Raw {
    Key key;
    Value value;
  };
  INLINE Raw load(u64 row) const { return {keys[row], values[row]}; }
  template <class Output>
  INLINE bool eval(const Raw& raw, u64, Output& output) const {
    to_words(raw.key, output.key());
    ZeroBased<Value, Op>::encode(raw.value, output.value());
    return true;
  }
};

// Each value, followed by its row's number.
template <class T>
struct NumberedRows : ArrayRows<T> {
  template <class Output>
  INLINE bool eval(const T& value, u64 row, Output& output) const {
    to_words(value, output.words);
    output.words[WORDS_OF<T>] = row;
    return true;
  }
};

// Orders NumberedRows by a comparator, and ties by their numbers.
template <class T, class Comparator>
struct NumberedOrder {
  static constexpr int WORDS = WORDS_OF<T> + 1;
  static INLINE bool less(const u64* a, const u64* b) {
    T x = from_words<T>(a), y = from_words<T>(b);
    return Comparator::less(x, y) | (!Comparator::less(y, x) & (a[WORDS - 1] < b[WORDS - 1]));
  }
};

// Splits records of two fields, each in whole words, into two arrays.
template <class First, class Second, class Coding>
struct UnzipRows {
  struct Raw {
    u64 first[WORDS_OF<First>], second[WORDS_OF<Second>];
  };
  typedef Raw Output;
  const Raw* records;
  First* firsts;
  Second* seconds;
  INLINE Raw load(u64 row) const { return records[row]; }
  INLINE bool eval(const Raw& raw, u64, Raw& output) const {
    output = raw;
    return true;
  }
  INLINE void store(u64 position, const Raw& record) const {
    firsts[position] = from_words<First>(record.first);
    seconds[position] = Coding::decode(record.second);
  }
};
