// The frames of a window whose ends are at a distance from the row's own value.
#pragma once
#include "floats.cuh"
#include "sql.cuh"

namespace sql {

template <class T>
INLINE T in_order(T value) {
  return value;
}
INLINE i32 in_order(f32 value) { return place_in_order(value); }
INLINE i64 in_order(f64 value) { return place_in_order(value); }

// A sorted column, whose `validity` may be 0.
template <class T>
struct SortedColumn {
  u64 values, validity;
  bool descending, nulls_first;

  // The first row from `start` to `end` that is not before `target` or, if `past`, is after it.
  // With `has_target` false, the target is before all values.
  INLINE i64 edge(bool past, i64 start, i64 end, T target, bool has_target) const {
    while (start < end) {
      const i64 middle = start + (end - start) / 2;
      const auto value = in_order(array<T>(values)[middle]), other = in_order(target);
      const bool is_before = value == other ? past : (value < other) != descending;
      const bool is_null = validity && !array<bool>(validity)[middle];
      if (is_null ? nulls_first : has_target && is_before) {
        start = middle + 1;
      } else {
        end = middle;
      }
    }
    return start;
  }
};

}  // namespace sql
