// Searches of the sorted tables that the host makes for a row program.
#pragma once
#include "sql.cuh"

namespace sql {

// The last of `count` > 0 places where `holds` is true, or 0. It is true up to some place only.
template <class Test>
INLINE u32 last_place(u32 count, Test holds) {
  u32 first = 0;
  while (count > 1) {
    const u32 half = count / 2;
    if (holds(first + half)) first += half;
    count -= half;
  }
  return first;
}

template <class T>
BULKY bool is_listed(T value, u64 table, u32 count) {
  const T* items = array<T>(table);
  return items[last_place(count, [=](u32 i) { return items[i] <= value; })] == value;
}

// In the table, the view of a long string holds its distance from the table's start.
BULKY bool is_listed(Text value, u64 table, u32 count) {
  const auto item = [=](u32 i) {
    const Text text = array<Text>(table)[i];
    return Text{text.head, text.is_inline() ? text.tail : table + text.tail};
  };
  return equal(item(last_place(count, [=](u32 i) { return compare(item(i), value) <= 0; })), value);
}

}  // namespace sql
