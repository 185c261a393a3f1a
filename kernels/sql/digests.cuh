// MD5 (RFC 1321), SHA-256 (FIPS 180-4), and bytes as hexadecimal digits.
#pragma once
#include "text_kernel.cuh"

namespace sql {

INLINE u32 rotated_left(u32 word, u32 bits) { return word << bits | word >> (32 - bits); }
INLINE u32 rotated_right(u32 word, u32 bits) { return rotated_left(word, 32 - bits); }
INLINE u32 bytes_reversed(u32 word) {
  return (rotated_left(word, 8) & 0x00ff00ff) | (rotated_right(word, 8) & 0xff00ff00);
}

// The 8 digits of the bytes of `word`, from its lowest.
INLINE u64 hex_digits(u32 word) {
  u64 digits = 0;
#pragma unroll
  for (int i = 0; i < 8; i++) {
    const u64 digit = word >> 4 * (i ^ 1) & 15;
    digits |= (digit + (digit < 10 ? '0' : 'a' - 10)) << 8 * i;
  }
  return digits;
}

// Calls `work` with each 16 words of `text` after its padding: a set bit, zeros, and its bits'
// count.
template <bool IS_BIG_ENDIAN, class Work>
INLINE void for_each_block(Text text, Work work) {
  const u32 length = text.length();
  for (u32 first = 0; first < length + 9; first += 64) {
    u32 words[16];
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const u32 at = first + 8 * i;
      u64 pair = at < length ? word_at(text, at) : 0;
      if (length - at < 8) pair |= 0x80ull << 8 * (length - at);
      words[2 * i] = IS_BIG_ENDIAN ? bytes_reversed(pair) : (u32)pair;
      words[2 * i + 1] = IS_BIG_ENDIAN ? bytes_reversed(pair >> 32) : (u32)(pair >> 32);
    }
    if (first + 64 >= length + 9) {
      words[14 + IS_BIG_ENDIAN] = length << 3;
      words[15 - IS_BIG_ENDIAN] = length >> 29;
    }
    work(words);
  }
}

struct Hex {
  static INLINE Text of(Writer out, Text text, const u32*) {
    for (u32 at = 0; at < text.length(); at += 4) {
      const u32 count = 2 * lesser(text.length() - at, 4u);
      out.append(first_bytes(hex_digits(word_at(text, at)), count), count);
    }
    return out.finish();
  }
};

// The digest in hexadecimal. The table has the constant of each step.
struct Md5 {
  static INLINE Text of(Writer out, Text text, const u32* table) {
    u32 state[4] = {0x67452301, 0xefcdab89, 0x98badcfe, 0x10325476};
    if (!out.only_measures()) {
      for_each_block<false>(text, [&](const u32* words) {
        // A byte for each of a round's four rotations.
        const u32 rotations[4] = {0x16110c07, 0x140e0905, 0x17100b04, 0x150f0a06};
        u32 a = state[0], b = state[1], c = state[2], d = state[3];
#pragma unroll
        for (int step = 0; step < 64; step++) {
          const int round = step / 16;
          const u32 mixes[4] = {(b & c) | (~b & d), (d & b) | (~d & c), b ^ c ^ d, c ^ (b | ~d)};
          const int places[4] = {step, 5 * step + 1, 3 * step + 5, 7 * step};
          const u32 sum = a + mixes[round] + table[step] + words[places[round] % 16];
          a = d, d = c, c = b;
          b += rotated_left(sum, rotations[round] >> 8 * (step % 4) & 31);
        }
        state[0] += a, state[1] += b, state[2] += c, state[3] += d;
      });
    }
#pragma unroll
    for (int i = 0; i < 4; i++) out.append(hex_digits(state[i]), 8);
    return out.finish();
  }
};

// The digest's bytes. The table has the constant of each step, then the first state.
struct Sha256 {
  static INLINE u32 spread(u32 word, u32 a, u32 b) {
    return rotated_right(word, a) ^ rotated_right(word, b);
  }

  static INLINE Text of(Writer out, Text text, const u32* table) {
    u32 state[8];
#pragma unroll
    for (int i = 0; i < 8; i++) state[i] = table[64 + i];
    if (!out.only_measures()) {
      for_each_block<true>(text, [&](u32* words) {
        u32 held[8];
#pragma unroll
        for (int i = 0; i < 8; i++) held[i] = state[i];
#pragma unroll
        for (int step = 0; step < 64; step++) {
          if (step >= 16) {
            const u32 far = words[(step + 1) % 16], near = words[(step + 14) % 16];
            words[step % 16] += (spread(far, 7, 18) ^ far >> 3) + words[(step + 9) % 16] +
                                (spread(near, 17, 19) ^ near >> 10);
          }
          const u32 a = held[0], e = held[4];
          const u32 sum = held[7] + (spread(e, 6, 11) ^ rotated_right(e, 25)) +
                          ((e & held[5]) | (~e & held[6])) + table[step] + words[step % 16];
          const u32 majority = (a & held[1]) | ((a | held[1]) & held[2]);
#pragma unroll
          for (int i = 7; i > 0; i--) held[i] = held[i - 1];
          held[4] += sum;
          held[0] = sum + (spread(a, 2, 13) ^ rotated_right(a, 22)) + majority;
        }
#pragma unroll
        for (int i = 0; i < 8; i++) state[i] += held[i];
      });
    }
#pragma unroll
    for (int i = 0; i < 8; i++) out.append(bytes_reversed(state[i]), 4);
    return out.finish();
  }
};

}  // namespace sql
