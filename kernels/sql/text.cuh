// Text and binary values, which are compared in full, byte by byte.
#pragma once
#include "common.cuh"

namespace sql {

// Arrow's view, with an address in place of the buffer and offset. A string of up to 12 bytes is
// always inline, padded with zeros, so short strings are equal if their views are.
struct __align__(16) Text {
  static constexpr u32 INLINE_BYTES = 12;

  u64 head;  // the length, then the first 4 bytes
  u64 tail;  // the next 8 bytes of a short string, or the address of all of a long one

  INLINE u32 length() const { return (u32)head; }
  INLINE bool is_inline() const { return length() <= INLINE_BYTES; }
  INLINE const u8* bytes() const { return (const u8*)tail; }

  INLINE u8 byte(u32 index) const {
    if (!is_inline()) return bytes()[index];
    return index < 4 ? head >> (32 + 8 * index) : tail >> (8 * (index - 4));
  }

  // The 8 bytes of a long string from `index` < length on, the first lowest, and zeros past its
  // end. Heaps are allocated in whole words, so it may load any aligned word that holds one of its
  // bytes.
  INLINE u64 word(u32 index) const {
    const u64 address = tail + index;
    const u64* aligned = (const u64*)(address & ~7ull);
    const u32 skipped = address & 7, left = length() - index;
    u64 word = aligned[0] >> (8 * skipped);
    if (skipped && left > 8 - skipped) word |= aligned[1] << (64 - 8 * skipped);
    return left < 8 ? word & ((1ull << (8 * left)) - 1) : word;
  }

  // Bytes 4 to 11, padded with zeros.
  INLINE u64 after_prefix() const { return is_inline() ? tail : word(4); }
};

BULKY bool equal(Text a, Text b) {
  if (a.head != b.head) return false;
  if (a.tail == b.tail) return true;
  if (a.is_inline()) return false;
  for (u32 i = 4; i < a.length(); i += 8) {
    if (a.word(i) != b.word(i)) return false;
  }
  return true;
}

// Orders two different words by their lowest differing byte.
INLINE int compare_bytes(u64 a, u64 b) {
  const int shift = (__ffsll(a ^ b) - 1) & 56;
  return (u8)(a >> shift) < (u8)(b >> shift) ? -1 : 1;
}

// Negative if `a` sorts before `b`, 0 if they are equal, and else positive.
BULKY int compare(Text a, Text b) {
  if ((a.head ^ b.head) >> 32) return compare_bytes(a.head >> 32, b.head >> 32);
  u64 x = a.after_prefix(), y = b.after_prefix();
  const u32 common = lesser(a.length(), b.length());
  for (u32 i = Text::INLINE_BYTES; x == y && i < common; i += 8) x = a.word(i), y = b.word(i);
  if (x != y) return compare_bytes(x, y);
  return (a.length() > b.length()) - (a.length() < b.length());
}

// The text whose view is the two words at `words`.
INLINE Text text_at(const u64* words) { return {words[0], words[1]}; }

// The place of `text` among `count` > 0 ascending values, which hold it.
BULKY u64 place_of(Text text, const Text* values, u64 count) {
  u64 first = 0;
  for (u64 half; (half = count / 2) > 0; count -= half) {
    if (compare(values[first + half], text) <= 0) first += half;
  }
  return first;
}

BULKY u64 hash(Text text) {
  u64 hash = mix(text.head);
  if (text.is_inline()) return mix(hash ^ text.tail);
  for (u32 i = 4; i < text.length(); i += 8) hash = mix(hash ^ text.word(i));
  return hash;
}

}  // namespace sql
