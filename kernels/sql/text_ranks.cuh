// Gives each text its rank: the number of texts before it in order.
//
// Rows that have not been told apart share a rank. A round finds the first byte at which some of
// them differ, and sorts them by the seven from there on. So a common prefix costs no round, and
// the rows that are alone, or among their equals, take no part in the next.
#pragma once
#include "strings.cuh"

constexpr u32 ALL_EQUAL = ~0u;

struct Ranking {
  const sql::Text* texts;
  u32* ranks;
  // For each rank: one of its rows, and the bytes in which all its rows agree.
  u32 *leaders, *depths;
  // The rows of this round, unless they are all.
  const u32* rows;

  INLINE u32 row(u64 at) const { return rows ? rows[at] : at; }

  // The next seven bytes of a row, the first highest, and then how many it has left, up to 8.
  INLINE u64 next_bytes(u32 row) const {
    const sql::Text text = texts[row];
    const u32 depth = depths[ranks[row]], left = text.length() - depth;
    const u64 word = left ? sql::first_bytes(sql::word_at(text, depth), 7) : 0;
    return (u64)__byte_perm(word, 0, 0x0123) << 32 | __byte_perm(word >> 32, 0, 0x0123) |
           lesser(left, 8u);
  }
};

INLINE u32 first_difference(sql::Text a, sql::Text b) {
  if (sql::equal(a, b)) return ALL_EQUAL;
  const u32 common = lesser(a.length(), b.length());
  for (u32 i = 0; i < common; i += 8) {
    const u64 differences = sql::word_at(a, i) ^ sql::word_at(b, i);
    if (differences) return lesser(i + (__ffsll(differences) - 1) / 8, common);
  }
  return common;
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS) elect(Ranking ranking, u64 count) {
  for (u64 at = grid_thread(); at < count; at += grid_threads()) {
    const u32 row = ranking.row(at), rank = ranking.ranks[row];
    ranking.leaders[rank] = row, ranking.depths[rank] = ALL_EQUAL;
  }
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS) find_depths(Ranking ranking, u64 count) {
  for (u64 at = grid_thread(); at < count; at += grid_threads()) {
    const u32 row = ranking.row(at), rank = ranking.ranks[row];
    const u32 depth = first_difference(ranking.texts[row], ranking.texts[ranking.leaders[rank]]);
    u32* least = ranking.depths + rank;
    if (depth < *least && depth < peek(least)) atomicMin(least, depth);
  }
}

// Keeps the rows whose rank has different texts, each with its next bytes.
struct UnsettledRows : Ranking {
  u32* kept;
  u64* keys;
  typedef u32 Raw;
  typedef u32 Output;
  INLINE Raw load(u64 at) const { return row(at); }
  INLINE bool eval(Raw row, u64, Output& output) const {
    output = row;
    return depths[ranks[row]] != ALL_EQUAL;
  }
  INLINE void store(u64 at, Output row) const { kept[at] = row, keys[at] = next_bytes(row); }
};

// Where the rows of a rank start among the sorted ones, and where those with its next bytes do.
struct Starts {
  u32 of_rank, of_bytes;
  static INLINE Starts identity() { return {}; }
  static INLINE Starts combine(Starts a, Starts b) {
    return {greater(a.of_rank, b.of_rank), greater(a.of_bytes, b.of_bytes)};
  }
};

struct StartRows : Ranking {
  struct Raw {
    u32 before, own;
  };
  INLINE Raw load(u64 at) const { return {rows[at - (at > 0)], rows[at]}; }
  INLINE bool eval(Raw raw, u64 at, Starts& starts) const {
    const bool is_first = ranks[raw.before] != ranks[raw.own];
    const bool differs = is_first || next_bytes(raw.before) != next_bytes(raw.own);
    starts = {is_first ? (u32)at : 0, differs ? (u32)at : 0};
    return true;
  }
};

extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    refine(Ranking ranking, u64 count, const Starts* starts) {
  for (u64 at = grid_thread(); at < count; at += grid_threads()) {
    ranking.ranks[ranking.rows[at]] += starts[at].of_bytes - starts[at].of_rank;
  }
}
