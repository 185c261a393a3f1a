// Functions of strings that search for a part, or that write new text.
#pragma once
#include "search.cuh"
#include "text_writer.cuh"

namespace sql {

// The character at place `at`, as the bytes that it has there.
INLINE u32 character_at(Text text, u32 at) {
  const u64 word = word_at(text, at);
  return first_bytes(word, character_bytes(word));
}

// The place of the character that ends at `end` > 0.
INLINE u32 character_before(Text text, u32 end) {
  while (--end > 0 && (text.byte(end) & 0xc0) == 0x80) {
  }
  return end;
}

INLINE bool has_character(Text text, u32 character) {
  for (u32 at = 0; at < text.length(); at += character_bytes(text.byte(at))) {
    if (character_at(text, at) == character) return true;
  }
  return false;
}

BULKY Text trimmed(Text text, Text characters, bool left, bool right) {
  u32 start = 0, end = text.length();
  while (left && start < end && has_character(characters, character_at(text, start))) {
    start += character_bytes(text.byte(start));
  }
  while (right && start < end) {
    const u32 last = character_before(text, end);
    if (!has_character(characters, character_at(text, last))) break;
    end = last;
  }
  return slice(text, start, lesser(end, text.length()));
}

// The number of the character at which `part` first starts, from 1, or 0.
BULKY u32 position(Text text, Text part) {
  const i64 end = match_anywhere(text, 0, part);
  return end < 0 ? 0 : 1 + character_count(slice(text, 0, end - part.length()));
}

// The field of that `number` between delimiters, from the end if it is negative, or no text.
BULKY Text field(Text text, Text delimiter, i64 number) {
  const i64 width = delimiter.length();
  if (width == 0) return number == 1 || number == -1 ? text : Text{};
  i64 start = 0, end = text.length();
  for (; number > 0; number--) {
    const i64 after = match_anywhere(text, start, delimiter);
    if (number == 1) return slice(text, start, after < 0 ? end : after - width);
    if (after < 0) break;
    start = after;
  }
  for (; number < 0; number++) {
    i64 at = end - width;
    while (at >= 0 && !lies_at(text, at, delimiter)) at--;
    if (number == -1) return slice(text, at < 0 ? 0 : at + width, end);
    if (at < 0) break;
    end = at;
  }
  return {};
}

BULKY void write_replaced(Writer& out, Text text, Text old, Text replacement) {
  u32 done = 0;
  for (i64 after; old.length() && (after = match_anywhere(text, done, old)) >= 0; done = after) {
    out.append(text, done, after - old.length());
    out.append(replacement);
  }
  out.append(text, done, text.length());
}

// `text`, cut or filled to `width` characters.
BULKY void write_padded(Writer& out, Text text, i64 width, Text fill, bool left) {
  const u32 end = skip_characters(text, 0, width), step = character_count(fill);
  if (!left) out.append(text, 0, end);
  for (i64 lacking = greater(width, 0ll) - character_count(text); step && lacking > 0;
       lacking -= step) {
    out.append(fill, 0, skip_characters(fill, 0, lacking));
  }
  if (left) out.append(text, 0, end);
}

// The host's tables for a change of case. They are sorted by a character's bytes, the first
// highest.
struct Cases {
  struct __align__(16) Change {
    u32 character, length;
    u64 bytes;
  };
  // What the characters from one on are to a sigma beside them.
  enum Role : u32 { OTHER, CASED, IGNORED };
  struct Roles {
    u32 character, role;
  };

  u64 changes, change_count, roles, role_count;

  template <class T>
  static INLINE T find(u64 table, u32 count, u32 character) {
    const T* items = array<T>(table);
    return items[last_place(count, [=](u32 i) { return items[i].character <= character; })];
  }

  static INLINE u32 key(u32 character) { return __byte_perm(character, 0, 0x0123); }

  INLINE u32 role_at(Text text, u32 at) const {
    return find<Roles>(roles, role_count, key(character_at(text, at))).role;
  }

  // Whether the sigma at `at` ends a word.
  INLINE bool is_final(Text text, u32 at) const {
    u32 before = IGNORED, after = IGNORED;
    for (u32 i = at; i > 0 && before == IGNORED;)
      before = role_at(text, i = character_before(text, i));
    for (at += 2; at < text.length() && after == IGNORED; at += character_bytes(text.byte(at))) {
      after = role_at(text, at);
    }
    return before == CASED && after != CASED;
  }

  __device__ __noinline__ Change changed(Text text, u32 at, bool lower) const {
    constexpr u32 CAPITAL_SIGMA = 0xa3ce, FINAL_SIGMA = 0x82cf;
    const u32 character = character_at(text, at);
    if (lower && character == CAPITAL_SIGMA && is_final(text, at)) return {0, 2, FINAL_SIGMA};
    const Change change = find<Change>(changes, change_count, key(character));
    return change.character == key(character) ? change
                                              : Change{0, character_bytes(character), character};
  }
};

BULKY void write_in_case(Writer& out, Text text, Cases cases, bool lower) {
  for (u32 at = 0; at < text.length();) {
    const u64 word = word_at(text, at);
    if (word & HIGH_BIT_OF_BYTES) {
      const Cases::Change change = cases.changed(text, at, lower);
      out.append(change.bytes, change.length);
      at += character_bytes(word);
      continue;
    }
    // The high bit of a byte comes to say whether it is a letter of the other case.
    const u64 first = lower ? 'A' : 'a';
    const u64 letters = (word + (0x80 - first) * LOW_BIT_OF_BYTES) &
                        ~(word + (0x80 - first - 26) * LOW_BIT_OF_BYTES);
    out.append(word ^ (letters & HIGH_BIT_OF_BYTES) >> 2, lesser(text.length() - at, 8u));
    at += 8;
  }
}

// Whether an automaton accepts `text`. A state has the next one for each byte, and then whether
// it accepts at the end. States 0 and 1 are never left.
BULKY bool is_accepted(Text text, u64 table, u32 state) {
  constexpr u32 COLUMNS = 257;
  const u16* next = array<u16>(table);
  for (u32 at = 0; at < text.length() && state > 1; at += 8) {
    u64 word = word_at(text, at);
    for (u32 left = lesser(text.length() - at, 8u); left > 0; left--, word >>= 8) {
      state = next[state * COLUMNS + (u8)word];
    }
  }
  return next[state * COLUMNS + COLUMNS - 1];
}

}  // namespace sql
