// What every generated row program uses.
#pragma once
#include "common.cuh"
#include "text.cuh"

namespace sql {

// A 256-bit integer in two's complement, least significant word first.
struct __align__(16) i256 {
  u64 words[4];
};

INLINE i128 from_words(u64 low, u64 high) { return (i128)((u128)high << 64 | low); }

// Word `index` of an integer that is extended to any width, the least significant first.
template <class T>
INLINE u64 word_of(T value, int index) {
  return (u64)((i128)value >> lesser(64 * index, 127));
}

INLINE u64 word_of(const i256& value, int index) { return value.words[index]; }

// `value` as an integer of 8 or 16 bits, held in 32. NVRTC 13.0 gets the 16-bit negation of -32768
// wrong, and derives one from such code as `a + b == 0`, so it is never shown that a value is
// small.
template <class T>
INLINE i32 wrapped(u32 value) {
#ifdef __CUDACC_RTC__
  asm("" : "+r"(value));
#endif
  i32 result = (T)value;
#ifdef __CUDACC_RTC__
  asm("" : "+r"(result));
#endif
  return result;
}

// The array at an address in device memory.
template <class T>
INLINE T* array(u64 address) {
  T* values = (T*)address;
#ifdef __CUDACC_RTC__
  __builtin_assume(__isGlobal(values));
#endif
  return values;
}

// False, though the compiler cannot tell. Testing it cuts a long program into blocks, without which
// the time to compile it grows as the square of its length.
INLINE bool never() {
  u32 multiprocessors = 1;
#ifdef __CUDACC_RTC__
  asm volatile("mov.u32 %0, %%nsmid;" : "=r"(multiprocessors));
#endif
  return multiprocessors == 0;
}

// The length of the run of sorted entries that are the `same` as the one at `first`, up to `most`.
// Each lies `step` words after the one before.
template <class Same>
INLINE u64 run_length(const u64* first, i64 step, u64 most, Same same) {
  auto is_in_run = [&](u64 index) { return same(first, first + (i64)index * step); };
  u64 inside = 0, outside = 1;
  for (; outside < most && is_in_run(outside); outside *= 2) inside = outside;
  for (outside = lesser(outside, most); outside - inside > 1;) {
    const u64 middle = inside + (outside - inside) / 2;
    (is_in_run(middle) ? inside : outside) = middle;
  }
  return outside;
}

// Reports that an expression failed on `row`, and gives false, which drops the row. The word at
// `faults` keeps the complement of the first such row.
INLINE bool fail(u64 faults, u64 row) {
  if (peek((u64*)faults) < ~row) atomicMax((u64*)faults, ~row);
  return false;
}

}  // namespace sql
