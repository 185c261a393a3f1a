// Builds a row's text from parts. A first run only measures text that is too long to be inline.
#pragma once
#include "sql.cuh"
#include "strings.cuh"

namespace sql {

// No string may be as long as this.
constexpr u32 TOO_LONG = 1u << 31;

// The words that each string takes in a heap, unless it lies somewhere already. One that is too
// long asks for more than a card has.
struct HeapWords {
  const Text* views;
  typedef u32 Raw;
  INLINE Raw load(u64 row) const {
    const Text view = views[row];
    return view.tail ? 0 : (u32)view.head;
  }
  INLINE bool eval(Raw length, u64, u64& words) const {
    words = length <= Text::INLINE_BYTES ? 0 : length < TOO_LONG ? (length + 7) / 8 : 1ull << 40;
    return true;
  }
};

class Writer {
 public:
  // On the second run, `offsets` has the first word of each row's text in the `heap`.
  static INLINE bool has_work(u64 offsets, u64 heap, u64 row) {
    return !heap || array<u64>(offsets)[row] != array<u64>(offsets)[row + 1];
  }

  static INLINE Writer of(u64 offsets, u64 heap, u64 row) {
    Writer writer = {};
    if (heap) writer.target = array<u64>(heap) + array<u64>(offsets)[row];
    return writer;
  }

  // Whether text that is too long to be inline is only measured, so that its bytes do not matter.
  INLINE bool only_measures() const { return !target; }

  template <class Write>
  INLINE Writer after(Write write) const {
    Writer next = *this;
    write(next);
    return next;
  }

  // Appends the `count` low bytes of a word whose others are zeros.
  INLINE void append(u64 word, u32 count) {
    const u32 used = length % 8;
    pending |= word << (8 * used);
    if (used + count >= 8) {
      flush();
      pending = used ? word >> (64 - 8 * used) : 0;
    }
    length += count;
  }

  BULKY void append(Text text, u32 start, u32 end) {
    if (!target && length > Text::INLINE_BYTES) {
      length += end - start;
      return;
    }
    for (; start < end; start += 8) {
      append(first_bytes(word_at(text, start), end - start), lesser(end - start, 8u));
    }
  }

  INLINE void append(Text text) { append(text, 0, text.length()); }

  INLINE Text finish() {
    if (length % 8) flush();
    const u64 head = lesser<u64>(length, TOO_LONG) | first << 32;
    return {head, length > Text::INLINE_BYTES ? (u64)target : first >> 32 | second << 32};
  }

 private:
  u64* target;
  u64 length, pending, first, second;

  INLINE void flush() {
    if (length < 8) first = pending;
    if (length / 8 == 1) second = pending;
    if (target) target[length / 8] = pending;
  }
};

}  // namespace sql
