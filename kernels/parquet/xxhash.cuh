// XXH64 with a seed of 0, whose low half is the checksum of a Zstd frame.
#pragma once
#include "page.cuh"

INLINE u64 rotate_left(u64 word, u32 bits) { return word << bits | word >> (64 - bits); }

// All of a block's threads call it, and get the hash. It starts with a barrier. The hash has only
// four chains, so the other threads just bring their words to shared memory.
template <int WORDS>
INLINE u64 xxhash(const u8* bytes, u32 size, u64 (&staged)[WORDS]) {
  constexpr u64 P1 = 0x9e3779b185ebca87, P2 = 0xc2b2ae3d27d4eb4f, P3 = 0x165667b19e3779f9,
                P4 = 0x85ebca77c2b2ae63, P5 = 0x27d4eb2f165667c5;
  const auto stir = [](u64 sum) { return rotate_left(sum, 31) * P1; };
  const u32 words = size / 32 * 4, own = threadIdx.x;
  u64 chain = own == 0 ? P1 + P2 : own == 1 ? P2 : own == 2 ? 0 : -P1;
  __syncthreads();
  for (u32 first = 0; first < words; first += WORDS) {
    const u32 count = lesser<u32>(WORDS, words - first);
    for (u32 word = own; word < count; word += blockDim.x) {
      staged[word] = read_bits(bytes, 64ull * (first + word), 64) * P2;
    }
    __syncthreads();
    if (own < 4) {
      for (u32 word = own; word < count; word += 4) chain = stir(chain + staged[word]);
    }
    __syncthreads();
  }
  if (own < 4) staged[own] = chain;
  __syncthreads();

  u64 hash = P5;
  if (words > 0) {
    hash = rotate_left(staged[0], 1) + rotate_left(staged[1], 7) + rotate_left(staged[2], 12) +
           rotate_left(staged[3], 18);
    for (u32 index = 0; index < 4; index++) hash = (hash ^ stir(staged[index] * P2)) * P1 + P4;
  }
  hash += size;
  u32 at = 8 * words;
#pragma unroll 1
  for (; size - at >= 8; at += 8) {
    hash = rotate_left(hash ^ stir(read_bits(bytes + at, 0, 64) * P2), 27) * P1 + P4;
  }
  if (size - at >= 4) {
    hash = rotate_left(hash ^ read_bits(bytes + at, 0, 32) * P1, 23) * P2 + P3, at += 4;
  }
#pragma unroll 1
  for (; at < size; at++) hash = rotate_left(hash ^ bytes[at] * P5, 11) * P1;
  hash = (hash ^ hash >> 33) * P2;
  hash = (hash ^ hash >> 29) * P3;
  return hash ^ hash >> 32;
}
