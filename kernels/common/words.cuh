// Arrays whose values have a width that only the launch knows.
#pragma once
#include "common.cuh"

// A value of 1, 2, 4 or 8 bytes, or word `index` of a wider one.
INLINE u64 load_word(const u8* values, u64 row, u32 bytes, u32 index = 0) {
  const u8* value = values + row * bytes;
  if (bytes == 1) return *value;
  if (bytes == 2) return *(const u16*)value;
  return bytes == 4 ? *(const u32*)value : ((const u64*)value)[index];
}

INLINE void store_word(u8* values, u64 row, u32 bytes, u64 word, u32 index = 0) {
  u8* value = values + row * bytes;
  if (bytes == 1) *value = word;
  if (bytes == 2) *(u16*)value = word;
  if (bytes == 4) *(u32*)value = word;
  if (bytes >= 8) ((u64*)value)[index] = word;
}

// Up to 64 bits, from bit `first` of `bytes` on. It loads the aligned words that hold them.
INLINE u64 read_bits(const u8* bytes, u64 first, u32 width) {
  if (width == 0) return 0;
  const u64 address = (u64)bytes + first / 8;
  const u64* aligned = (const u64*)(address & ~7ull);
  const u32 skipped = (address & 7) * 8 + first % 8;
  u64 word = aligned[0] >> skipped;
  if (skipped + width > 64) word |= aligned[1] << (64 - skipped);
  return word & ~0ull >> (64 - width);
}

// A value of 1 to 64 bits, in an array whose `first` address is in bits.
INLINE u64 load_bits(u64 first, u64 row, u32 bits) {
  const u64 at = first + row * bits;
  const u64* words = (const u64*)(at / 64 * 8);
  const u32 shift = at % 64;
  u64 value = words[0] >> shift;
  if (shift + bits > 64) value |= words[1] << (64 - shift);
  return value & ~0ull >> (64 - bits);
}

// The same for any width, or word `index` of a wider value. It reads no byte beyond an array that
// is not packed.
INLINE u64 load_field(u64 first, u64 row, u32 bits, u32 index = 0) {
  if (bits < 8 || (bits & (bits - 1))) return load_bits(first, row, bits);
  return load_word((const u8*)(first / 8), row, bits / 8, index);
}
