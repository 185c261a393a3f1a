// Decodes inflated pages into plain columns. Unless the program defines ANY_PAGE as true, they have
// no delta or split encoding and no INT96, which halves the time to compile.
#pragma once
#include "encodings.cuh"
#include "text.cuh"
#include "utf8.cuh"
#include "words.cuh"

struct Page {
  // The first are Parquet's own numbers. A constant page repeats its dictionary's one value, and a
  // counting one has the numbers from its `factor` on.
  enum : u32 {
    PLAIN = 0,
    RLE = 3,
    DELTA = 5,
    DELTA_LENGTH = 6,
    DELTA_PREFIX = 7,
    DICTIONARY = 8,
    SPLIT = 9,
    CONSTANT = 100,
    COUNTING = 101,
  };
  enum : u32 { BOOLEAN, NUMBER, INT96, BIG_ENDIAN_DECIMAL, BINARY, UTF8 };
  enum : u32 { NO_LEVELS, LEVELS_IN_DATA, LEVELS_APART };

  const u8 *data, *levels, *dictionary;
  // Those of the page's first row. There is no `valid` unless the column may have nulls.
  u8* values;
  bool* valid;
  // A word for each row if it has levels, and two more for the delta encodings of strings.
  u32* scratch;
  // Two encodings must write their values out. With no `heap`, they only say what it takes.
  u8* heap;
  u64* heap_bytes;
  u32* status;
  // For a leaf of a nested column: the levels of its values, as levels.cuh has them, which start as
  // zeros, and the count of its chunk's rows. A value in a list is a row to all else here.
  u8* kept_levels;
  u32* row_count;
  // What a number, or the day of an INT96, is multiplied by.
  i64 factor;
  u32 data_bytes, level_bytes, dictionary_values, rows;
  // The nulls that the page's header counts, or NOWHERE.
  u32 nulls;
  u32 encoding, storage, level_place;
  // A stored value's bytes, or 0 if they vary, and a decoded value's.
  u32 stored_bytes, bytes;
  // A row of a lower definition level is null, or a struct around it is.
  u32 valid_level;
  // The lists that it lies in, and the first `levels` that are theirs.
  u32 repetitions, repetition_bytes;
  // Whether it starts its chunk.
  u32 is_first;
};

// One thread's part in decoding a page.
struct Decoder {
  const Page page;
  // The values, and the row of each unless no row is null.
  u32 count;
  const u32* rows;
  u32 status;

  // Stores a row whose 8-byte words `word` gives.
  template <class Word>
  INLINE void store_row(u32 row, Word word) {
#pragma unroll 1
    for (u32 index = 0; 8 * index < page.bytes; index++)
      store_word(page.values, row, page.bytes, word(index), index);
  }

  template <class Word>
  INLINE void store(u32 at, Word word) {
    store_row(rows ? rows[at] : at, word);
  }

  INLINE void store_number(u32 at, u64 stored) {
    const u64 number = (page.stored_bytes == 4 ? (u64)(i32)stored : stored) * page.factor;
    store(at, [=](u32 index) { return index ? (u64)((i64)number >> 63) : number; });
  }

  INLINE void store_entry(u32 at, u32 entry) {
    if (entry >= page.dictionary_values) {
      status |= FAILED;
    } else {
      store(at, [=](u32 index) { return load_word(page.dictionary, entry, page.bytes, index); });
    }
  }

  INLINE void store_bytes(u32 at, const u8* bytes, u32 length) {
    if (page.stored_bytes && length != page.stored_bytes) {
      status |= FAILED;
    } else if (page.storage == Page::NUMBER) {
      store_number(at, read_bits(bytes, 0, 8 * length));
    } else if (ANY_PAGE && page.storage == Page::INT96) {
      constexpr i64 DAY_NANOSECONDS = 86400000000000, EPOCH_DAY = 2440588;
      const i64 day = (i32)read_bits(bytes, 64, 32) - EPOCH_DAY;
      const i64 time = (i64)read_bits(bytes, 0, 64) / (DAY_NANOSECONDS / page.factor);
      store(at, [&](u32) { return (u64)day * page.factor + time; });
    } else if (page.storage == Page::BIG_ENDIAN_DECIMAL) {
      if (length - 1 >= page.bytes) return (void)(status |= FAILED);
      const u64 sign = bytes[0] < 128 ? 0 : ~0ull;
      store(at, [=](u32 index) {
        u64 word = sign;
        const int end = length - 8 * index;
#pragma unroll 1
        for (int next = greater(end - 8, 0); next < end; next++) word = word << 8 | bytes[next];
        return word;
      });
    } else {
      const bool is_long = length > sql::Text::INLINE_BYTES;
      const u64 head = length | read_bits(bytes, 0, 8 * lesser(length, 4u)) << 32;
      const u64 tail = is_long ? (u64)bytes : read_bits(bytes, 32, 8 * (greater(length, 4u) - 4));
      if (is_long) status |= HAS_LONG_TEXT;
      if (page.storage == Page::UTF8 && !is_utf8(bytes, length)) status |= FAILED;
      store(at, [=](u32 index) { return index ? tail : head; });
    }
  }

  // The levels that come next `in` the page's data, or else that lie apart from `start` to `end`.
  INLINE Cursor levels_at(Cursor& in, u32 start, u32 end) const {
    if (page.level_place == Page::LEVELS_APART) return {page.levels + start, end - start, 0};
    const u32 size = in.little_endian(4);
    return {in.bytes + in.skip(size), size, 0};
  }

  INLINE bool read_repetitions(Cursor& in) {
    const Cursor levels = levels_at(in, 0, page.repetition_bytes);
    u32 starts = 0;
    const auto emit = [&](u32 at, u32 level) {
      page.kept_levels[2 * at + 1] = level, starts += level == 0;
      if (level > (at == 0 && page.is_first ? 0 : page.repetitions)) status |= FAILED;
    };
    if (!in.is_valid() || !read_runs(levels, 32 - __clz(page.repetitions), page.rows, emit))
      return false;
    const bool only_measures = page.heap_bytes && !page.heap;
    if (starts && !only_measures) atomicAdd(page.row_count, starts);
    return true;
  }

  // Writes which rows are valid, and finds the row of each value.
  INLINE bool read_levels(Cursor& in) {
    bool has_nulls = false;
    if (page.level_place == Page::NO_LEVELS) {
      has_nulls = page.encoding == Page::CONSTANT && page.nulls > 0;
      for (u32 row = threadIdx.x; page.valid && row < page.rows; row += PAGE_THREADS) {
        page.valid[row] = !has_nulls;
      }
    } else {
      if (page.repetitions && !read_repetitions(in)) return false;
      const Cursor levels = levels_at(in, page.repetition_bytes, page.level_bytes);
      const u32 valid_level = page.valid_level, width = 32 - __clz(valid_level);
      const auto emit = [&](u32 row, u32 level) {
        page.valid[row] = level == valid_level, has_nulls |= level != valid_level;
        if (page.kept_levels) page.kept_levels[2 * row] = level;
        if (level > valid_level) status |= FAILED;
      };
      if (!in.is_valid() || !read_runs(levels, width, page.rows, emit)) return false;
    }
    if (__syncthreads_or(has_nulls)) {
      status |= HAS_NULLS, rows = page.scratch, count = 0;
      for (u32 row = threadIdx.x; row - threadIdx.x < page.rows; row += PAGE_THREADS) {
        const bool is_valid = row < page.rows && page.valid[row];
        u64 more;
        const u32 at = count + sum_before(is_valid, more);
        if (is_valid) page.scratch[at] = row;
        if (!is_valid && row < page.rows) store_row(row, [](u32) { return 0; });
        count += more;
      }
      __syncthreads();
    }
    return page.nulls == NOWHERE || page.nulls == page.rows - count;
  }

  INLINE bool read_fixed(const u8* bytes, u64 size) {
    if ((u64)count * page.stored_bytes > size) return false;
    for (u32 at = threadIdx.x; at < count; at += PAGE_THREADS) {
      store_bytes(at, bytes + (u64)at * page.stored_bytes, page.stored_bytes);
    }
    return true;
  }

  INLINE bool has_heap(u64 bytes) {
    if (!page.heap && threadIdx.x == 0) *page.heap_bytes = bytes;
    return page.heap;
  }

  // Strings whose lengths come first and, if they share prefixes, before those the prefixes'
  // lengths.
  INLINE bool read_delta_strings(Cursor in) {
    const bool has_prefixes = page.encoding == Page::DELTA_PREFIX;
    u32 *prefixes = page.scratch + page.rows, *suffixes = prefixes + page.rows;
    for (u32* lengths = has_prefixes ? prefixes : suffixes; lengths <= suffixes;
         lengths += page.rows) {
      if (!read_deltas(in, 32, count, [=](u32 at, u64 length) { lengths[at] = length; })) {
        return false;
      }
    }
    __syncthreads();
    const auto length = [=](u32 at) {
      return (u64)suffixes[at] + (has_prefixes ? prefixes[at] : 0);
    };
    const u8* bytes = in.bytes + in.at;
    u64 size = in.size - in.at;
    if (has_prefixes) {
      u64 own_stored = 0, own = 0, stored;
      bool is_bad = false;
      for (u32 at = threadIdx.x; at < count; at += PAGE_THREADS) {
        is_bad |= prefixes[at] > (at ? length(at - 1) : 0);
        own_stored += suffixes[at], own += length(at);
      }
      sum_before(own_stored, stored);
      if (__syncthreads_or(is_bad) || stored > size) return false;
      sum_before(own, size);
      if (!has_heap(size)) return true;
      // A thread has the same bytes of each string, so it copies only what it wrote itself.
      u8 *last = page.heap, *next = page.heap;
      for (u32 at = 0; at < count; last = next, next += length(at), bytes += suffixes[at++]) {
        for (u32 byte = threadIdx.x; byte < length(at); byte += PAGE_THREADS) {
          next[byte] = byte < prefixes[at] ? last[byte] : bytes[byte - prefixes[at]];
        }
      }
      bytes = page.heap;
    }
    return read_joined(bytes, size, count, length,
                       [&](u32 at, const u8* text, u32 length) { store_bytes(at, text, length); });
  }

  INLINE bool decode() {
    Cursor in = {page.data, page.data_bytes, 0};
    if (!read_levels(in)) return false;
    const u8* bytes = in.bytes + in.at;
    u64 size = in.size - in.at;
    switch (page.encoding) {
      case Page::CONSTANT:
        for (u32 at = threadIdx.x; at < count; at += PAGE_THREADS) store_entry(at, 0);
        return true;
      case Page::COUNTING:
        for (u32 at = threadIdx.x; at < count; at += PAGE_THREADS) {
          store(at, [&](u32) { return (u64)page.factor + at; });
        }
        return true;
      case Page::DICTIONARY: {
        const u32 width = in.byte();
        return in.is_valid() && width <= 32 &&
               read_runs(in, width, count, [&](u32 at, u32 entry) { store_entry(at, entry); });
      }
      case Page::RLE: {
        const u32 size = in.little_endian(4), first = in.skip(size);
        return in.is_valid() &&
               read_runs({in.bytes + first, size, 0}, 1, count, [&](u32 at, u32 bit) {
                 store_number(at, bit);
                 if (bit > 1) status |= FAILED;
               });
      }
      case Page::DELTA:
        return ANY_PAGE && read_deltas(in, 8 * page.stored_bytes, count,
                                       [&](u32 at, u64 number) { store_number(at, number); });
      case Page::DELTA_LENGTH:
      case Page::DELTA_PREFIX:
        return ANY_PAGE && read_delta_strings(in);
      case Page::SPLIT:
        if (!ANY_PAGE || size != (u64)count * page.stored_bytes) return false;
        if (!has_heap(size)) return true;
        for (u32 at = threadIdx.x; at < size; at += PAGE_THREADS) {
          page.heap[at] = bytes[at % page.stored_bytes * count + at / page.stored_bytes];
        }
        __syncthreads();
        bytes = page.heap;
    }
    if (page.storage == Page::BOOLEAN) {
      if (count > 8 * size) return false;
      for (u32 at = threadIdx.x; at < count; at += PAGE_THREADS) {
        store_number(at, read_bits(bytes, at, 1));
      }
      return true;
    }
    if (page.stored_bytes) return read_fixed(bytes, size);
    return read_strings(in, count,
                        [&](u32 at, const u8* text, u32 length) { store_bytes(at, text, length); });
  }
};

extern "C" __global__ void __launch_bounds__(PAGE_THREADS) decode(const Page* pages) {
  Decoder decoder = {pages[blockIdx.x], pages[blockIdx.x].rows, nullptr, 0};
  u32* status = decoder.page.status;
  // The page's dictionary may then be unwritten.
  if (__syncthreads_or(peek(status) & FAILED)) return;
  if (!decoder.decode()) decoder.status |= FAILED;
  if (decoder.status & ~peek(status)) atomicOr(status, decoder.status);
}
