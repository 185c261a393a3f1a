// What every row program uses.
#pragma once
#include "common.cuh"
#include "text.cuh"

namespace sql {

// A 256-bit integer in two's complement, least significant word first.
struct __align__(16) i256 {
  u64 words[4];
};

INLINE i128 from_words(u64 low, u64 high) { return (i128)((u128)high << 64 | low); }

// Word `index` of a value, the least significant first.
INLINE u64 word_of(f32 value, int) { return bit_cast<u32>(value); }
INLINE u64 word_of(f64 value, int) { return bit_cast<u64>(value); }
INLINE u64 word_of(i128 value, int index) { return (u64)(value >> 64 * index); }
INLINE u64 word_of(Text value, int index) { return index ? value.tail : value.head; }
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

// Whether the `words` words at two addresses hold the same values. `texts` has a bit for each word
// at which a view starts.
BULKY bool same_keys(u64 first, u64 second, u32 words, u128 texts) {
  const u64 *a = array<u64>(first), *b = array<u64>(second);
  for (u32 i = 0; i < words; i += 1 + (u32)(texts >> i & 1)) {
    if (texts >> i & 1 ? !equal(text_at(a + i), text_at(b + i)) : a[i] != b[i]) return false;
  }
  return true;
}

// The length of the run of sorted entries with the same keys as the one at `first`, up to `most`.
// Each lies `step` bytes after the one before.
BULKY u64 run_length(u64 first, i64 step, u64 most, u32 words, u128 texts) {
  auto is_in_run = [&](u64 index) { return same_keys(first, first + index * step, words, texts); };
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
