// A row as selection and sorting see it: its sort keys as words.
//
// They take a struct that says how such rows compare:
//
//   struct Order {
//     static constexpr int WORDS;
//     static bool less(const u64* a, const u64* b);
//   };
//
// Words may point to text, so `less` is only ever given whole elements that `eval` wrote.
#pragma once
#include "common.cuh"

template <int N>
struct alignas(N % 2 ? 8 : 16) Ranked {
  u64 words[N];
};

// Unsigned order of the words, the first foremost.
template <int N>
struct WordOrder {
  static constexpr int WORDS = N;
  static INLINE bool less(const u64* a, const u64* b) {
    bool before = a[N - 1] < b[N - 1];
#pragma unroll
    for (int i = N - 2; i >= 0; i--) before = a[i] == b[i] ? before : a[i] < b[i];
    return before;
  }
};

// An Order as a comparator of elements.
template <class Order>
struct ByRank {
  typedef Ranked<Order::WORDS> Item;
  static INLINE bool less(const Item& a, const Item& b) { return Order::less(a.words, b.words); }
};

// What the kernels of one selection tell each other and the host. It starts as zeros.
struct Selection {
  u64 candidates;  // rows that passed and met the bound, also those that found no room
  u64 bound;       // which of the sample's minima is the bound, counting from 1; 0 for none
  u64 minima;
  u64 finished_blocks;
};
