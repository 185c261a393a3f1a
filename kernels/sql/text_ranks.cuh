// Gives each text its rank: the number of texts before it in order.
//
// Rows that have not been told apart share a rank. A round finds the first byte at which some of
// them differ, and sorts them by the seven from there on. So a common prefix costs no round, and
// the rows that are alone, or among their equals, take no part in the next.
//
// That is slow for texts that part from the others one by one, such as a, aa, aaa. So some rounds
// take a random row of each rank as a pivot, and sort by where and to which side a row leaves it.
// As in quicksort, such rounds alone would settle all rows in a logarithmic number.
#pragma once
#include "strings.cuh"

constexpr u32 ALL_EQUAL = ~0u;
// A leader is stored as its row times this, so that the greatest is a random one.
constexpr u32 SCRAMBLE = 0x9e3779b1, UNSCRAMBLE = 0x0e8b2f51;
static_assert(SCRAMBLE * UNSCRAMBLE == 1, "they undo each other");

INLINE u32 first_difference(sql::Text a, sql::Text b) {
  if (sql::equal(a, b)) return ALL_EQUAL;
  const u32 common = lesser(a.length(), b.length());
  for (u32 i = 0; i < common; i += 8) {
    const u64 differences = sql::word_at(a, i) ^ sql::word_at(b, i);
    if (differences) return lesser(i + (__ffsll(differences) - 1) / 8, common);
  }
  return common;
}

// The next `count` bytes of `text`, at most seven, the first highest. The lowest byte says how many
// it has left, up to one more.
INLINE u64 next_bytes(sql::Text text, u32 depth, u32 count) {
  const u32 left = text.length() - depth;
  const u64 word = left ? sql::first_bytes(sql::word_at(text, depth), count) : 0;
  const u64 bytes = (u64)__byte_perm(word, 0, 0x0123) << 32 | __byte_perm(word >> 32, 0, 0x0123);
  return bytes >> 8 * (7 - count) | lesser(left, count + 1);
}

struct Ranking {
  const sql::Text* texts;
  u32* ranks;
  // For each rank: one of its rows, and the bytes in which all its rows agree.
  u32 *leaders, *depths;
  // The rows of this round, unless they are all.
  const u32* rows;
  u64 has_pivots;

  INLINE u32 row(u64 at) const { return rows ? rows[at] : at; }
  INLINE sql::Text leader(u32 row) const { return texts[leaders[ranks[row]] * UNSCRAMBLE]; }

  // What this round sorts the rows of a rank by.
  INLINE u64 key(u32 row) const {
    const sql::Text text = texts[row];
    if (!has_pivots) return next_bytes(text, depths[ranks[row]], 7);
    const u32 depth = first_difference(text, leader(row));
    if (depth == ALL_EQUAL) return 1ull << 62;
    const u64 own = next_bytes(text, depth, 2);
    // Below the pivot, a row that follows it further is greater. Above, it is less.
    const bool is_less = own < next_bytes(leader(row), depth, 2);
    return (is_less ? (u64)depth : 1ull << 39 | ~depth) << 24 | own;
  }
};

extern "C" __global__ void __launch_bounds__(ROW_THREADS) elect(Ranking ranking, u64 count) {
  for (u64 at = grid_thread(); at < count; at += grid_threads()) {
    const u32 row = ranking.row(at), rank = ranking.ranks[row];
    ranking.leaders[rank] = row * SCRAMBLE, ranking.depths[rank] = ALL_EQUAL;
  }
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS) draw_pivots(Ranking ranking, u64 count) {
  for (u64 at = grid_thread(); at < count; at += grid_threads()) {
    const u32 row = ranking.row(at);
    u32* leader = ranking.leaders + ranking.ranks[row];
    if (row * SCRAMBLE > peek(leader)) atomicMax(leader, row * SCRAMBLE);
  }
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS) find_depths(Ranking ranking, u64 count) {
  for (u64 at = grid_thread(); at < count; at += grid_threads()) {
    const u32 row = ranking.row(at), rank = ranking.ranks[row];
    const u32 depth = first_difference(ranking.texts[row], ranking.leader(row));
    u32* least = ranking.depths + rank;
    if (depth < *least && depth < peek(least)) atomicMin(least, depth);
  }
}

// Keeps the rows whose rank has different texts, each with its key.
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
  INLINE void store(u64 at, Output row) const { kept[at] = row, keys[at] = key(row); }
};

// Where the rows of a rank start among the sorted ones, and where those with its key do.
struct Starts {
  u32 of_rank, of_key;
  static INLINE Starts identity() { return {}; }
  static INLINE Starts combine(Starts a, Starts b) {
    return {greater(a.of_rank, b.of_rank), greater(a.of_key, b.of_key)};
  }
};

struct StartRows : Ranking {
  struct Raw {
    u32 before, own;
  };
  INLINE Raw load(u64 at) const { return {rows[at - (at > 0)], rows[at]}; }
  INLINE bool eval(Raw raw, u64 at, Starts& starts) const {
    const bool is_first = ranks[raw.before] != ranks[raw.own];
    const bool differs = is_first || key(raw.before) != key(raw.own);
    starts = {is_first ? (u32)at : 0, differs ? (u32)at : 0};
    return true;
  }
};

extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    refine(Ranking ranking, u64 count, const Starts* starts) {
  for (u64 at = grid_thread(); at < count; at += grid_threads()) {
    ranking.ranks[ranking.rows[at]] += starts[at].of_key - starts[at].of_rank;
  }
}
