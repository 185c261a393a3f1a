// `regexp_replace`, `regexp_match` and `regexp_count`, by an automaton whose states are lists of
// threads, in the order of priority. Each thread has the places at which it entered and left the
// groups that the replacement names. src/codegen/expression/captures.rs builds the table.
#pragma once
#include "nested.cuh"
#include "text_kernel.cuh"

namespace sql {

struct Regex {
  // Both slots of a group that took no part in a match.
  static constexpr u32 UNSET = ~0u;

  // The table starts with these, and the steps of the states follow.
  struct Header {
    u32 slots, is_global, parts, part_count;
    // The first step of the state in which a search starts: at the text's start, and elsewhere.
    u32 starts[2];
    // The class of each byte, then that of the text's end.
    u32 classes[257];
  };

  // A move is the number of a thread, above a bit for each of its slots that takes the present
  // place.
  struct Step {
    // The first step of the next state, or 0 if it has no thread.
    u32 next;
    // 1 more than the move that ends a match before the byte, or 0.
    u32 match;
    // The count of the next threads, followed by the move of each, or 0 if they stay as they are.
    u32 moves;
  };

  typedef u32 Slots[REGEX_SLOTS];

  static INLINE void apply(u32 move, u32 at, const Slots* threads, u32* slots, u32 count) {
#pragma unroll 1
    for (u32 i = 0; i < count; i++) slots[i] = move >> i & 1 ? at : threads[move >> REGEX_SLOTS][i];
  }

  // Whether there is a match from `at` on.
  static INLINE bool find(Text text, u32 at, const u32* table, u32* match) {
    const Header& header = *(const Header*)table;
    Slots threads[2][REGEX_THREADS];
    for (u32 i = 0; i < header.slots; i++) threads[0][0][i] = UNSET;
    bool is_found = false;
    u64 bytes = 0;
    for (u32 state = header.starts[at > 0], side = 0, left = 0; state; at++, left--, bytes >>= 8) {
      if (!left && at < text.length()) bytes = word_at(text, at), left = 8;
      const Step step =
          ((const Step*)(table + state))[header.classes[at < text.length() ? (u8)bytes : 256]];
      if (step.match) {
        apply(step.match - 1, at, threads[side], match, header.slots);
        is_found = true;
      }
      if (step.moves) {
#pragma unroll 1
        for (u32 i = 0; i < table[step.moves]; i++) {
          apply(table[step.moves + 1 + i], at, threads[side], threads[side ^ 1][i], header.slots);
        }
        side ^= 1;
      }
      state = step.next;
    }
    return is_found;
  }

  // Gives `visit` the slots of the first match, or of each.
  template <class Visit>
  static INLINE void each_match(Text text, const u32* table, Visit visit) {
    Slots match;
    for (u32 from = 0, last_end = UNSET; from <= text.length() && find(text, from, table, match);) {
      // An empty match just after another does not count.
      if (match[1] == last_end) {
        from += from < text.length() ? character_bytes(text.byte(from)) : 1;
        continue;
      }
      visit(match);
      if (!((const Header*)table)->is_global) return;
      last_end = from = match[1];
    }
  }

  // A part of the replacement is up to 4 bytes and their count, or a group's first slot and 0.
  template <class Visit>
  static INLINE void each_part(const u32* table, Visit visit) {
    const Header& header = *(const Header*)table;
#pragma unroll 1
    for (u32 i = 0; i < header.part_count; i++) visit(table + header.parts + 2 * i);
  }
};

// A result that is one stretch of the text points into that, and so needs no second run.
struct RegexReplace : Regex {
  static INLINE Text of(Writer out, Text text, const u32* table) {
    u32 copied = 0, stretches = 0, first = 0, end = 0;
    bool has_literal = false;
    const auto copy = [&](u32 from, u32 to) {
      if (from < to) stretches++, first = from, end = to;
      out.append(text, from, to);
    };
    each_match(text, table, [&](const u32* match) {
      copy(copied, match[0]);
      each_part(table, [&](const u32* part) {
        has_literal |= part[1] > 0;
        part[1] ? out.append(part[0], part[1]) : copy(match[part[0]], match[part[0] + 1]);
      });
      copied = match[1];
    });
    copy(copied, text.length());
    return stretches == 1 && !has_literal ? slice(text, first, end) : out.finish();
  }
};

// A list of those of the replacement's groups that took part in the match. With none, no bytes.
struct RegexGroups : Regex {
  static INLINE Text of(Writer out, Text text, const u32* table) {
    each_match(text, table, [&](const u32* match) {
      write_list(out, text, [&](auto visit) {
        each_part(table, [&](const u32* part) {
          if (match[part[0]] != UNSET) visit(match[part[0]], match[part[0] + 1]);
        });
      });
    });
    return out.finish();
  }
};

// The number of the matches, in 4 bytes.
struct RegexCount : Regex {
  static INLINE Text of(Writer out, Text text, const u32* table) {
    u32 count = 0;
    each_match(text, table, [&](const u32*) { count++; });
    out.append(count, 4);
    return out.finish();
  }
};

}  // namespace sql
