// The fixed form of range_fold.cuh. It folds one accumulator at a time, by the same tree, so that
// floats round alike. It takes no moments, and integers of at most FIXED_FOLD_WORDS words.
#pragma once
#include "described_values.cuh"
#include "fold_tree.cuh"

// The `words` words from `first` on of each entry.
struct Field {
  u64* entries;
  int first, words;

  INLINE u64* of(u64 entry) const { return entries + entry * Described::words() + first; }
};

// A field of up to N words, which is folded in registers.
template <class Operation, int N>
struct WordFolds : Field {
  struct Fold {
    u64 words[N];

    static INLINE Fold identity() { return {}; }
    static INLINE Fold combine(Fold a, const Fold& b) {
      Operation::combine(a.words, b.words);
      return a;
    }
  };

  INLINE Fold load(u64 at) const {
    Fold fold;
#pragma unroll
    for (int i = 0; i < N; i++) fold.words[i] = i < words ? of(at)[i] : 0;
    return fold;
  }

  INLINE void store(u64 at, const Fold& fold) const {
#pragma unroll
    for (int i = 0; i < N; i++) {
      if (i < words) of(at)[i] = fold.words[i];
    }
  }
};

// A fold of tuples is the address of the greatest, if there is any.
struct TupleFolds : Field {
  struct Fold {
    const u64* greatest;
    int first;

    static INLINE Fold identity() { return {}; }
    static __device__ __noinline__ Fold combine(Fold a, Fold b) {
      if (!a.greatest || !b.greatest) return a.greatest ? a : b;
      return Described::less(a.greatest + 1, b.greatest + 1, a.first + 1) ? b : a;
    }
  };

  INLINE Fold load(u64 at) const { return {*of(at) ? of(at) : nullptr, first}; }

  INLINE void store(u64 at, const Fold& fold) const {
#pragma unroll 1
    for (int i = 0; i < words; i++) of(at)[i] = fold.greatest ? fold.greatest[i] : 0;
  }
};

// Calls `work` with the Folds of each accumulator of `entries`.
template <class Work>
INLINE void for_each_field(u64* entries, Work work) {
#pragma unroll 1
  for (Field field = {entries, 0, 1}; field.first < Described::words();) {
    const Role role = Described::role(field.first);
    if (role == Role::TUPLE) {
      while (Described::is_in_tuple(field.first + field.words)) field.words++;
      work(TupleFolds{field});
    } else if (role == Role::ADD_LOW) {
      while (Described::role(field.first + field.words - 1) == Role::ADD_LOW) field.words++;
      work(WordFolds<sql::Add<FIXED_FOLD_WORDS>, FIXED_FOLD_WORDS>{field});
    } else {
      with_operation(role, [&](auto operation) { work(WordFolds<decltype(operation), 1>{field}); });
    }
    field = {entries, field.first + field.words, 1};
  }
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    fold_blocks(u64* level, u64 count, Description description) {
  Described::as(description);
  for (u64 first = grid_thread() - lane(); first < count; first += grid_threads()) {
    for_each_field(level, [&](auto folds) { fold_block(folds, count, first); });
  }
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    fold_ranges(u64* tree, u64 count, const u64* ranges, u64* results, Description description) {
  Described::as(description);
  for (u64 i = grid_thread(); i < count; i += grid_threads()) {
    for_each_field(tree, [&](auto folds) {
      const auto fold = fold_range(folds, count, ranges[i]);
      folds.entries = results;
      folds.store(i, fold);
    });
  }
}
