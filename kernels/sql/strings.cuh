// Parts of strings, and searches in them. Places count bytes, unless they are called characters.
#pragma once
#include "text.cuh"

namespace sql {

constexpr u64 LOW_BIT_OF_BYTES = 0x0101010101010101ull, HIGH_BIT_OF_BYTES = LOW_BIT_OF_BYTES << 7;

// The 8 bytes of any string from `index` < length on, and zeros past its end.
INLINE u64 word_at(Text text, u32 index) {
  if (!text.is_inline()) return text.word(index);
  return (u64)(((u128)text.tail << 32 | text.head >> 32) >> (8 * index));
}

INLINE u64 first_bytes(u64 word, u32 count) {
  return count < 8 ? word & ((1ull << (8 * count)) - 1) : word;
}

// Whether `part` lies at place `at` of `text`.
INLINE bool lies_at(Text text, i64 at, Text part) {
  if (at < 0 || at + part.length() > text.length()) return false;
  for (u32 i = 0; i < part.length(); i += 8) {
    if (first_bytes(word_at(text, at + i), part.length() - i) != word_at(part, i)) return false;
  }
  return true;
}

// These three match a `part`, and give the place after it. They give -1 if it is not there, or if
// `from` is -1, so that they can be chained.
BULKY i64 match_start(Text text, i64 from, Text part) {
  return lies_at(text, from, part) ? from + part.length() : -1;
}

BULKY i64 match_end(Text text, i64 from, Text part) {
  const i64 at = (i64)text.length() - part.length();
  return from >= 0 && from <= at ? match_start(text, at, part) : -1;
}

BULKY i64 match_anywhere(Text text, i64 from, Text part) {
  if (from < 0 || part.length() == 0) return from;
  // A long text is read by aligned words, so the first may start before it.
  const i64 last = (i64)text.length() - part.length();
  if (from > last) return -1;
  const auto word_from = [&](i64 at) {
    return text.is_inline() ? word_at(text, at) : *(const u64*)(text.tail + at);
  };
  // Only where its first three bytes lie is the whole part compared.
  u64 bytes[3], counts[3];
#pragma unroll
  for (u32 i = 0; i < 3; i++) {
    bytes[i] = (u8)(part.head >> (32 + 8 * i)) * LOW_BIT_OF_BYTES;
    counts[i] = i < part.length() ? ~0ull : 0;
  }
  i64 at = text.is_inline() ? from : from - ((text.tail + from) & 7);
  for (u64 word = word_from(at), next; at <= last; at += 8, word = next) {
    next = at + 8 < text.length() ? word_from(at + 8) : 0;
    const u64 differences = (word ^ bytes[0]) |
                            (((word >> 8 | next << 56) ^ bytes[1]) & counts[1]) |
                            (((word >> 16 | next << 48) ^ bytes[2]) & counts[2]);
    // Marks the bytes with no difference, and a few others.
    u64 marks = (differences - LOW_BIT_OF_BYTES) & ~differences & HIGH_BIT_OF_BYTES;
    for (; marks; marks &= marks - 1) {
      const i64 place = at + (__ffsll(marks) - 1) / 8;
      if (place >= from && lies_at(text, place, part)) return place + part.length();
    }
  }
  return -1;
}

// The bytes of the UTF-8 character that starts with `first`.
INLINE u32 character_bytes(u8 first) {
  return 1 + (first >= 0xc0) + (first >= 0xe0) + (first >= 0xf0);
}

BULKY u32 character_count(Text text) {
  u32 count = text.length();
  for (u32 i = 0; i < text.length(); i += 8) {
    const u64 word = word_at(text, i);
    count -= __popcll(word & ~(word << 1) & HIGH_BIT_OF_BYTES);
  }
  return count;
}

// The place that is `count` characters after `from`, or the end.
INLINE u32 skip_characters(Text text, u32 from, i64 count) {
  if (count >= text.length()) return text.length();
  for (; count > 0 && from < text.length(); count--) from += character_bytes(text.byte(from));
  return lesser(from, text.length());
}

INLINE Text slice(Text text, u32 start, u32 end) {
  if (start >= end) return {0, 0};
  const u32 length = end - start;
  const u64 head = length | first_bytes(word_at(text, start), length) << 32;
  if (length > Text::INLINE_BYTES) return {head, text.tail + start};
  return {head, length > 4 ? first_bytes(word_at(text, start + 4), length - 4) : 0};
}

// The characters from the one numbered `first` on. They are numbered from 1.
BULKY Text substring(Text text, i64 first) {
  return slice(text, skip_characters(text, 0, greater(first, 1ll) - 1), text.length());
}

// At most `count` of those, less one for each number before 1.
BULKY Text substring(Text text, i64 first, i64 count) {
  const u32 start = skip_characters(text, 0, greater(first, 1ll) - 1);
  if (first < 1) count = (u64)count + first - 1;
  return slice(text, start, skip_characters(text, start, count));
}

// The first `count` characters or, if that is negative, all but the last so many.
BULKY Text leftmost(Text text, i64 count) {
  return substring(text, 1, count < 0 ? count + character_count(text) : count);
}

// The last `count` characters or, if that is negative, all but the first so many.
BULKY Text rightmost(Text text, i64 count) {
  const i64 all = character_count(text);
  return substring(text, 1 + (count < 0 ? -greater(count, -all) : all - lesser(count, all)));
}

BULKY bool is_utf8(Text text) {
  for (u32 i = 0; i < text.length();) {
    const u64 word = word_at(text, i);
    const u8 first = word, second = word >> 8;
    const u32 bytes = word & HIGH_BIT_OF_BYTES ? character_bytes(first) : 8;
    i += bytes;
    if (first < 0x80) continue;
    if (first < 0xc2 || first > 0xf4) return false;
    if (first_bytes((word & 0xc0c0c000) ^ 0x80808000, bytes)) return false;
    // Neither a longer form than is needed, nor a surrogate, nor past the last code point.
    if (second < (first == 0xe0 ? 0xa0 : first == 0xf0 ? 0x90 : 0x80)) return false;
    if (second > (first == 0xed ? 0x9f : first == 0xf4 ? 0x8f : 0xbf)) return false;
  }
  return true;
}

}  // namespace sql
