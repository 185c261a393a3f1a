// The row programs and orders that fit plain arrays to the algorithms.
#pragma once
#include "element_group.cuh"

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

template <class T>
struct AsStored {
  static constexpr int WORDS = WORDS_OF<T>;
  static INLINE T decode(const u64* words) { return from_words<T>(words); }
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
    u64 first[WORDS_OF<First>], second[Coding::WORDS];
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

// Stores the numbers of the rows whose flag is `wanted`.
struct NumberRows {
  const bool* flags;
  u64 wanted;
  u64* numbers;
  typedef bool Raw;
  typedef u64 Output;
  INLINE Raw load(u64 row) const { return flags[row]; }
  INLINE bool eval(const Raw& flag, u64 row, Output& output) const {
    output = row;
    return flag == wanted;
  }
  INLINE void store(u64 at, const Output& output) const { numbers[at] = output; }
};
