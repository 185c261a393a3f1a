// LIKE with any pattern. `%` is any characters, `_` is one, and `\` makes the next one plain.
#pragma once
#include "strings.cuh"

namespace sql {

INLINE u8 lower_case(u8 byte) { return byte >= 'A' && byte <= 'Z' ? byte | 0x20 : byte; }

// The bytes at place `at` that match the byte `wanted` of a pattern, or 0.
template <bool ANY_CASE>
INLINE u32 bytes_matching(Text text, u32 at, u8 wanted) {
  if (!ANY_CASE) return text.byte(at) == wanted;
  // Unicode folds two characters to ASCII letters: the kelvin sign and the long s.
  const u64 word = word_at(text, at);
  if (first_bytes(word, 3) == 0xaa84e2) return lower_case(wanted) == 'k' ? 3 : 0;
  if (first_bytes(word, 2) == 0xbfc5) return lower_case(wanted) == 's' ? 2 : 0;
  return lower_case(word) == lower_case(wanted);
}

// With `ANY_CASE`, the pattern must be ASCII.
template <bool ANY_CASE>
__device__ __noinline__ bool like(Text text, Text pattern) {
  // After a mismatch the last `%` takes one more character. No earlier one ever needs to.
  u32 at = 0, next = 0, retry_at = 0, retry_next = 0;
  while (at < text.length()) {
    u32 matched = 0;
    if (next < pattern.length()) {
      u8 wanted = pattern.byte(next++);
      if (wanted == '%') {
        if (next == pattern.length()) return true;
        retry_at = at, retry_next = next;
        continue;
      }
      if (wanted == '_') {
        matched = character_bytes(text.byte(at));
      } else {
        if (wanted == '\\' && next < pattern.length()) wanted = pattern.byte(next++);
        matched = bytes_matching<ANY_CASE>(text, at, wanted);
      }
    }
    at += matched;
    if (matched) continue;
    if (!retry_next) return false;
    retry_at += character_bytes(text.byte(retry_at));
    at = retry_at, next = retry_next;
  }
  while (next < pattern.length() && pattern.byte(next) == '%') next++;
  return next == pattern.length();
}

}  // namespace sql
