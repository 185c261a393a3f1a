// Leaves out of entries the bits that they all share, and puts them back.
#pragma once
#include "common.cuh"

// For each of an entry's `words`, `found` gets the first entry's, the bits in which any other
// differs from that, and the greatest low half, which is the length of a text. It starts as zeros.
extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    compare_entries(const u64* entries, u64 count, u64 words, u64* found) {
  for (u64 word = 0; word < words; word++, found += 3) {
    u64 differences = 0, length = 0;
    for (u64 at = grid_thread(); at < count; at += grid_threads()) {
      const u64 value = entries[at * words + word];
      differences |= value ^ entries[word];
      length = greater(length, (u64)(u32)value);
    }
    for (int mask = WARP / 2; mask > 0; mask /= 2) {
      differences |= shuffle_xor(differences, mask);
      length = greater(length, shuffle_xor(length, mask));
    }
    if (grid_thread() == 0) found[0] = entries[word];
    if (lane() == 0 && (differences & ~peek(found + 1))) atomicOr(found + 1, differences);
    if (lane() == 0 && length > peek(found + 2)) atomicMax(found + 2, length);
  }
}

// So many `bits` of one `word`, from `shift` on. The others are those of `base`.
struct BitField {
  u64 word, base, shift, bits;
  INLINE u64 mask() const { return bits ? ~0ull >> (64 - bits) : 0; }
};

// The `fields` follow each other in a packed entry. There is one for each whole word.
struct Packing {
  const BitField* fields;
  u64 count, words, packed_words;
  u64 *whole, *packed;
};

extern "C" __global__ void __launch_bounds__(ROW_THREADS) pack_entries(Packing all) {
  for (u64 at = grid_thread(); at < all.count; at += grid_threads()) {
    u64* next = all.packed + at * all.packed_words;
    u128 held = 0;
    u32 bits = 0;
    for (const BitField* field = all.fields; field < all.fields + all.words; field++) {
      const u64 value = all.whole[at * all.words + field->word] >> field->shift;
      held |= (u128)(value & field->mask()) << bits;
      bits += field->bits;
      if (bits >= 64) *next++ = (u64)held, held >>= 64, bits -= 64;
    }
    if (next < all.packed + (at + 1) * all.packed_words) *next = (u64)held;
  }
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS) unpack_entries(Packing all) {
  for (u64 at = grid_thread(); at < all.count; at += grid_threads()) {
    const u64* next = all.packed + at * all.packed_words;
    u128 held = 0;
    u32 bits = 0;
    for (const BitField* field = all.fields; field < all.fields + all.words; field++) {
      if (bits < field->bits) held |= (u128)*next++ << bits, bits += 64;
      all.whole[at * all.words + field->word] = (field->base & ~(field->mask() << field->shift)) |
                                                ((u64)held & field->mask()) << field->shift;
      held >>= field->bits, bits -= field->bits;
    }
  }
}
