// Finds where the rows of some CSV start. A line's end is inside a value if an odd number of quotes
// lie before it. That holds only if all quotes are in their places, which fields.cuh checks.
#pragma once
#include "strings.cuh"

// A thread takes so many bytes, a bit for each.
constexpr u32 SPAN = 64;

// It starts at a row, and has 16 zeros after its end.
struct Csv {
  u8* bytes;
  u64 size, delimiter, quote;
};

// The high bit of each byte of `word` that is `byte`.
INLINE u64 bytes_like(u64 word, u32 byte) {
  constexpr u64 LOW_BITS = ~sql::HIGH_BIT_OF_BYTES;
  const u64 unlike = word ^ sql::LOW_BIT_OF_BYTES * byte;
  return ~(((unlike & LOW_BITS) + LOW_BITS) | unlike | LOW_BITS);
}

INLINE u64 line_ends(u64 word) { return bytes_like(word, '\n') | bytes_like(word, '\r'); }

// A bit for each byte of a span that `marks` marks.
template <class Marks>
INLINE u64 marked(const Csv& csv, u64 span, Marks marks) {
  u64 bits = 0;
  for (u32 at = 0; at < SPAN && span * SPAN + at < csv.size; at += 8) {
    const u64 word = *(const u64*)(csv.bytes + span * SPAN + at);
    bits |= ((marks(word) >> 7) * 0x0102040810204080ull >> 56) << at;
  }
  return bits;
}

INLINE u64 quotes_of(const Csv& csv, u64 span) {
  return marked(csv, span, [&](u64 word) { return bytes_like(word, csv.quote); });
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS) count_quotes(Csv csv, u64* counts) {
  for (u64 span = grid_thread(); span * SPAN < csv.size; span += grid_threads()) {
    counts[span] = __popcll(quotes_of(csv, span));
  }
}

// With no `starts`, it writes the count of each span's rows to `rows`. With them, it reads the rows
// before each span there. An empty line is no row.
extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    find_rows(Csv csv, const u64* quotes_before, u64* rows, u32* starts) {
  for (u64 span = grid_thread(); span * SPAN < csv.size; span += grid_threads()) {
    const u64 first = span * SPAN, is_quoted = quotes_before[span] % 2;
    u64 quoted = quotes_of(csv, span) ^ is_quoted;
    for (u32 step = 1; step < SPAN; step *= 2) quoted ^= quoted << step;
    const u64 ends = marked(csv, span, [](u64 word) { return line_ends(word); });
    const bool follows_end = span == 0 || (!is_quoted && line_ends(csv.bytes[first - 1]));
    u64 own = ((ends & ~quoted) << 1 | follows_end) & ~ends;
    if (csv.size - first < SPAN) own &= (1ull << (csv.size - first)) - 1;
    if (!starts) {
      rows[span] = __popcll(own);
      continue;
    }
    for (u64 row = rows[span]; own; own &= own - 1) starts[row++] = first + __ffsll(own) - 1;
  }
}
