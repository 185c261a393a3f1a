// Zstd, as RFC 8878 defines it. A frame is a list of blocks, each of literals and of sequences.
//
// 1. The host reads the headers of frames and blocks, and says where each part lies.
// 2. `zstd_entropy.cuh` decodes all blocks at once: their literals, and their sequences' codes.
// 3. `zstd_frames.cuh` turns each frame's codes into sequences, and writes its bytes.
#pragma once
#include "page.cuh"

// Its places count from `in`. The host has checked that they lie in the page, and in order.
struct ZstdBlock {
  enum : u32 { RAW, REPEATED, ONE_STREAM, FOUR_STREAMS };

  const u8* in;
  // A word for each sequence, one for the first's bit, and then any decoded literals.
  u32* scratch;
  u32* status;
  u32 literal_kind, literal_count;
  // The description of the Huffman code, which may be in an earlier block.
  u32 tree;
  // Where each stream of literals starts, and where the last ends.
  u32 streams[5];
  u32 sequence_count;
  // The byte of modes in the block that describes each code's table, and in this block.
  u32 modes[4];
  u32 end;

  // Bits count from this byte, and sequences are read from the last bit to the first.
  INLINE const u8* sequence_bytes() const { return in + modes[3]; }
  INLINE u32& first_sequence_bit() const { return scratch[sequence_count]; }
  INLINE u8* decoded_literals() const { return (u8*)(scratch + sequence_count + 1); }
};

// A sequence's three codes, in the order of their tables. Its word of scratch has a byte for each,
// and then the number of bits that lie between it and the next sequence.
enum : u32 { LITERAL_LENGTH, OFFSET, MATCH_LENGTH, CODES };

// The bits that follow a code, and pick one of its values.
INLINE u32 extra_bits(u32 kind, u32 code) {
  // Between the codes that have none and those that each have one more, a digit says how many.
  constexpr u64 BETWEEN = 0x54433221111;
  if (kind == OFFSET) return code;
  const bool is_match = kind == MATCH_LENGTH;
  const u32 first = is_match ? 32 : 16, end = is_match ? 43 : 25;
  if (code >= end) return code - (is_match ? 36 : 19);
  return code < first ? 0 : BETWEEN >> 4 * (code - first) & 15;
}

INLINE u32 code_count(u32 kind) { return kind == LITERAL_LENGTH ? 36 : kind == OFFSET ? 32 : 53; }

INLINE u32 low_bits(u32 word, u32 count) { return word & ~(~0u << count % 32); }
