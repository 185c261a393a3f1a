// Applies values word by word, each by the operation of accumulators.cuh that its role names.
#pragma once
#include "accumulators.cuh"
#include "cell.cuh"
#include "description.cuh"
#include "repeatable_sum.cuh"

// Calls `work` with the operation of a role from ADD to XOR.
template <class Work>
INLINE void with_operation(Role role, Work work) {
  if (role == Role::ADD) {
    work(sql::Add<1>{});
  } else if (role == Role::ADD_DIGIT) {
    work(sql::AddDigit{});
  } else if (role == Role::MAX_WORD) {
    work(sql::MaxWord{});
  } else if (role == Role::ADD_FLOAT) {
    work(sql::AddFloat{});
  } else if (role == Role::OR) {
    work(sql::Or{});
  } else {
    work(sql::Xor{});
  }
}

// Each lane applies its own words.
struct Alone {
  template <class Combine>
  INLINE u64 fold(u64 word, Combine) const {
    return word;
  }
};

// The lanes whose rows go to one entry. In device memory they would queue for its words.
struct Peers {
  u32 lanes;

  // The whole warp makes them.
  INLINE Peers(bool wanted, u64 id)
      : lanes(__match_any_sync(ALL_LANES, wanted ? id : ~(u64)lane())) {}

  // The first of them gets all their words, combined by a tree, and the others get 0.
  template <class Combine>
  INLINE u64 fold(u64 word, Combine combine) const {
    const u32 rank = __popc(lanes & lanes_below());
    int next = __ffs(lanes & ~1u << lane()) - 1;
#pragma unroll 1
    for (u32 mask = 1; __any_sync(ALL_LANES, next >= 0); mask += mask + 1) {
      const int source = next >= 0 ? next : lane();
      const u64 further = shuffle(word, source);
      if (next >= 0 && !(rank & mask)) combine(&word, &further);
      next = shuffle(next, source);
    }
    return rank ? 0 : word;
  }
};

// A cell with one copy of the code that adds floats, where moments would take dozens.
template <class Cell>
struct Compact : Cell {
  static __device__ __noinline__ void add_to(Cell cell, f64 value) { cell.add_float(value); }

  INLINE Compact operator+(int n) const { return {Cell::operator+(n)}; }
  INLINE void add_float(f64 value) const { add_to(*this, value); }
};

// The tuple's role is at `first`.
template <class Cell>
INLINE void apply_tuple(Cell into, Strided from, int first) {
  if (Described::role(first + 1) == Role::BITS && from[1] < into[1]) return;
  auto judge = [&](auto is_whole) {
    const int order = Described::compare(into + 1, from + 1, first + 1, is_whole);
    return !is_whole() ? sql::Held::CHANGED : order < 0 ? sql::Held::LESS : sql::Held::STAYS;
  };
  auto store = [&] {
#pragma unroll 1
    for (int i = 1; Described::is_in_tuple(first + i); i++) (into + i).store(from[i]);
  };
  while (!sql::try_replace(into, judge, store)) __nanosleep(20);
}

// Applies a value's tuples and moments. As a call, it would make its callers spill registers.
template <class Cell>
INLINE void apply_wide(Cell into, Strided from) {
#pragma unroll 1
  for (int at = Described::key_words(); at < Described::words(); at++) {
    const Role role = Described::role(at);
    if (role >= Role::TUPLE && from[0]) {
      const Compact<Cell> cell = {into};
      if (role == Role::TUPLE) apply_tuple(into, from, at);
      if (role == Role::MOMENTS) sql::Moments<1, false>::apply(cell, from);
      if (role == Role::VAST_MOMENTS) sql::Moments<1, true>::apply(cell, from);
      if (role == Role::COMOMENTS) sql::Moments<2, false>::apply(cell, from);
      if (role == Role::VAST_COMOMENTS) sql::Moments<2, true>::apply(cell, from);
    }
    into = into + 1, from = from + 1;
  }
}

// Applies the value of row `item * step` of `from` to `cell_of(item)`, for each bit of `wanted`.
// All rows' loads of a word overlap. With Peers, the whole warp calls it.
template <int ITEMS, class CellOf, class Lanes>
INLINE void apply_values(CellOf cell_of, u32 wanted, Strided from, u32 step, Lanes lanes) {
  const int first = Described::key_words(), count = Described::value_words();
  u32 carries[ITEMS] = {};
  bool has_wide = false;
#pragma unroll 1
  for (int at = 0; at < count; at++) {
    const Role role = Described::role(first + at);
    if (role < Role::ADD_LOW || role >= Role::TUPLE) {
      has_wide = true;
      continue;
    }
    u64 words[ITEMS];
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
      words[i] = (wanted >> i & 1 ? from.row(i * step)[at] : 0) + carries[i];
      carries[i] = role == Role::ADD_LOW && words[i] < carries[i];
    }
    if (role == Role::ADD_LOW) {
#pragma unroll
      for (int i = 0; i < ITEMS; i++) {
        // A carry stays with the lane where it arose, which adds it to its next word.
        const u64 word = lanes.fold(words[i], [&](u64* into, const u64* other) {
          *into += *other;
          carries[i] += *into < *other;
        });
        if (word) carries[i] += (cell_of(i) + at).add_carrying(word, false);
      }
    } else {
      with_operation(role, [&](auto operation) {
        typedef decltype(operation) Operation;
#pragma unroll
        for (int i = 0; i < ITEMS; i++) {
          const u64 word = lanes.fold(
              words[i], [](u64* into, const u64* other) { Operation::combine(into, other); });
          if (word) Operation::apply(cell_of(i) + at, &word);
        }
      });
    }
  }
  if (!has_wide) return;
#pragma unroll 1
  for (int i = 0; i < ITEMS; i++) {
    if (wanted >> i & 1) apply_wide(cell_of(i), from.row(i * step));
  }
}

template <class Cell, class Lanes = Alone>
INLINE void apply_value(Cell into, Strided from, bool wanted = true, Lanes lanes = {}) {
  apply_values<1>([=](int) { return into; }, wanted, from, 0, lanes);
}
