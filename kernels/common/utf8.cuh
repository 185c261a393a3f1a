// Checks text that comes from a file.
#pragma once
#include "words.cuh"

INLINE bool is_utf8(const u8* bytes, u32 length) {
  for (u32 at = 0; at < length;) {
    const u32 ahead = lesser(8u, length - at);
    if ((read_bits(bytes + at, 0, 8 * ahead) & 0x8080808080808080ull) == 0) {
      at += ahead;
      continue;
    }
    const u32 lead = bytes[at++], more = (lead >= 0xc0) + (lead >= 0xe0) + (lead >= 0xf0);
    if (lead < 0x80) continue;
    if (lead < 0xc2 || lead > 0xf4 || more > length - at) return false;
    u32 point = lead & 0x3f >> more;
#pragma unroll 1
    for (u32 left = more; left > 0; left--) {
      if ((bytes[at] & 0xc0) != 0x80) return false;
      point = point << 6 | (bytes[at++] & 0x3f);
    }
    const u32 least = more == 1 ? 0x80 : more == 2 ? 0x800 : 0x10000;
    if (point < least || point > 0x10ffff || point >> 11 == 0xd800 >> 11) return false;
  }
  return true;
}
