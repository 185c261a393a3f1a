// Work on columns of order-preserving words, of 4 or 8 bytes. The leading bits of a row's words are
// its partition's, and the next ones order it there.
#pragma once
#include "operators.cuh"
#include "words.cuh"

constexpr u8 STARTS_PARTITION = 1, STARTS_PEERS = 2;

// Adds to the marks of sorted rows what one of their words shows, in the bits of each mask.
extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    mark_starts(const u8* words, u64 bytes, u64 partition, u64 peers, u64 count, u8* marks) {
  for (u64 row = 1 + grid_thread(); row < count; row += grid_threads()) {
    const u64 changed = load_word(words, row, bytes) ^ load_word(words, row - 1, bytes);
    marks[row] |=
        (changed & partition ? STARTS_PARTITION : 0) | (changed & peers ? STARTS_PEERS : 0);
  }
}

// Its scan numbers each row's partition in the high half of a word, and its peers in the low one.
struct MarkRows {
  const u8* marks;
  typedef u8 Raw;
  INLINE Raw load(u64 row) const { return marks[row]; }
  INLINE bool eval(Raw mark, u64, u64& starts) const {
    starts = (u64)(mark & STARTS_PARTITION) << 32 | (mark != 0);
    return true;
  }
};

// Lists the first row of each partition and of each run of peers, and then `count`.
extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    list_starts(const u8* marks, const u64* numbers, u64 count, u32* partitions, u32* peers) {
  for (u64 row = grid_thread(); row < count; row += grid_threads()) {
    const u8 mark = row == 0 ? STARTS_PARTITION : marks[row];
    if (mark & STARTS_PARTITION) partitions[numbers[row] >> 32] = row;
    if (mark) peers[(u32)numbers[row]] = row;
    if (row == count - 1) {
      partitions[(numbers[row] >> 32) + 1] = peers[(u32)numbers[row] + 1] = count;
    }
  }
}

// Rows that are not sorted, and a bound for each partition. All of a partition's bits are in the
// first word, above its low `rest` ones.
struct Bounded {
  const u8 *first, *second;
  u64 first_bytes, second_bytes, rest, second_bits;
  u64* bounds;

  struct Raw {
    u64 partition, key;
  };

  // The key is the 63 bits after the partition's, plus one, so that 0 is below all keys.
  INLINE Raw load(u64 row) const {
    const u64 word = load_word(first, row, first_bytes);
    const u64 next = second ? load_word(second, row, second_bytes) << (64 - second_bits) : 0;
    const u64 key = rest == 64 ? word : rest ? word << (64 - rest) | next >> rest : next;
    return {rest == 64 ? 0 : word >> rest, (key >> 1) + 1};
  }
};

// Lowers each of `next`, which start at the greatest word, to the least key above its bound.
extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    raise_bounds(Bounded rows, u64 count, u64* next) {
  for (u64 row = grid_thread(); row < count; row += grid_threads()) {
    const Bounded::Raw raw = rows.load(row);
    u64* least = next + raw.partition;
    // A cached word may be stale, but spares most rows the trip to the current one.
    if (raw.key < *least && raw.key > rows.bounds[raw.partition] && raw.key < peek(least)) {
      atomicMin(least, raw.key);
    }
  }
}

// Keeps the numbers of the rows within their bounds.
struct BoundedRows : Bounded {
  u32* kept;
  typedef u32 Output;
  INLINE bool eval(const Raw& raw, u64 row, Output& output) const {
    output = row;
    return raw.key <= bounds[raw.partition];
  }
  INLINE void store(u64 at, Output row) const { kept[at] = row; }
};
