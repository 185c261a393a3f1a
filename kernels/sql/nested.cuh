// Lists, maps and structs. Each value is a string of bytes, as src/column/nested/mod.rs lays them
// out. Any string is safe to read as one.
#pragma once
#include "floats.cuh"
#include "text_writer.cuh"

namespace sql {

INLINE u64 word_within(Text bytes, u32 at) { return at < bytes.length() ? word_at(bytes, at) : 0; }

BULKY Text slice_within(Text bytes, u32 start, u32 end) {
  return slice(bytes, start, lesser(end, bytes.length()));
}

// Its elements have so many bytes each, or with a `width` of 0, are strings.
struct List {
  Text bytes;
  u32 width, count;
  bool has_nulls;

  static INLINE List of(Text bytes, u32 width) {
    const u32 head = word_within(bytes, 0);
    const u32 most = (greater(bytes.length(), 4u) - 4) / (width ? width : 4);
    return {bytes, width, lesser(head / 2, most), head % 2 == 1};
  }

  INLINE bool is_valid(u32 at) const {
    return !has_nulls || bytes.byte(bytes.length() - count + at);
  }

  INLINE Text element(u32 at) const {
    if (width) return slice(bytes, 4 + at * width, 4 + (at + 1) * width);
    const u64 ends = word_at(bytes, 4 * at);
    return slice_within(bytes, at ? (u32)ends : 4 + 4 * count, ends >> 32);
  }
};

// The place of the first element that is `wanted`, or -1.
BULKY i32 find_element(Text bytes, u32 width, Text wanted) {
  const List list = List::of(bytes, width);
  for (u32 at = 0; at < list.count; at++) {
    if (equal(list.element(at), wanted) && list.is_valid(at)) return at;
  }
  return -1;
}

// The first entry of a map whose key is `wanted`, or no bytes. A key has that `width`, and `start`s
// there in its entry.
BULKY Text find_entry(Text bytes, u32 width, u32 start, Text wanted) {
  const List map = List::of(bytes, 0);
  for (u32 at = 0; at < map.count; at++) {
    const Text entry = map.element(at);
    const u32 end = width ? start + width : (u32)word_within(entry, 1);
    if (equal(slice_within(entry, start, end), wanted)) return entry;
  }
  return {0, 0};
}

// Whether a list has all of the `others`, or else any. A null is found as a value is.
BULKY bool has_elements(Text bytes, Text others, u32 width, bool needs_all) {
  const List list = List::of(bytes, width), wanted = List::of(others, width);
  for (u32 other = 0; other < wanted.count; other++) {
    bool is_found = false;
    if (wanted.is_valid(other)) {
      is_found = find_element(bytes, width, wanted.element(other)) >= 0;
    } else {
      is_found = list.has_nulls;
    }
    if (is_found != needs_all) return is_found;
  }
  return needs_all;
}

// Reads a list of floats or doubles from its start, with one load for each 8 bytes.
class Floats {
 public:
  INLINE Floats(const List& list) : width(list.width) {
    if (list.bytes.is_inline()) {
      held = list.bytes.tail, bytes = 8;
    } else {
      const u64 address = list.bytes.tail + 4;
      words = (const u64*)(address & ~7ull);
      held = *words++ >> 8 * (address % 8), bytes = 8 - address % 8;
    }
  }

  INLINE f64 next() {
    u64 word = held;
    if (bytes < width) {
      const u64 more = *words++;
      word |= more << 8 * bytes;
      held = more >> 4 * (width - bytes) >> 4 * (width - bytes), bytes += 8;
    } else {
      held = held >> 4 * width >> 4 * width;
    }
    bytes -= width;
    return width == 4 ? widened(bit_cast<f32>((u32)word)) : bit_cast<f64>(word);
  }

 private:
  const u64* words = nullptr;
  u64 held;
  u32 width, bytes;
};

// The sum of the products of two vectors' elements, or of their squared differences, in order. A
// new NaN has the sign that the host gives it.
BULKY f64 vector_sum(Text first, u32 first_width, Text second, u32 second_width, bool is_product,
                     bool nan_is_negative) {
  const List lists[2] = {List::of(first, first_width), List::of(second, second_width)};
  const u32 count = lesser(lists[0].count, lists[1].count);
  f64 sum = is_product ? 0.0 : -0.0;
  if (count == 0) return sum;
  Floats firsts(lists[0]), seconds(lists[1]);
  for (u32 at = 0; at < count && sum == sum; at++) {
    const f64 a = firsts.next(), b = seconds.next();
    const f64 term = is_product ? a * b : (a - b) * (a - b);
    sum += term;
    if (sum != sum) sum = with_host_nan(sum, a, b, nan_is_negative);
  }
  return sum;
}

// A list of the strings that `each` gives its argument, as their start and end in `text`.
template <class Each>
INLINE void write_list(Writer& out, Text text, Each each) {
  u32 count = 0;
  each([&](u32, u32) { count++; });
  out.append(2 * count, 4);
  u32 written = 4 + 4 * count;
  each([&](u32 start, u32 end) { out.append(written += end - start, 4); });
  each([&](u32 start, u32 end) { out.append(text, start, end); });
}

INLINE void write_split(Writer& out, Text text, Text delimiter) {
  write_list(out, text, [&](auto visit) {
    for (i64 start = text.length() ? 0 : -1; start >= 0;) {
      const i64 next = delimiter.length() ? match_anywhere(text, start, delimiter) : -1;
      visit(start, next < 0 ? text.length() : next - delimiter.length());
      start = next;
    }
  });
}

}  // namespace sql
