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
