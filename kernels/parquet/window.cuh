// Writes inflated bytes, a window at a time. A copy may read what the copy before it wrote, and a
// block breaks that chain: every byte of the window becomes a value or a pointer to an earlier
// byte, and the pointers are followed by doubling.
#pragma once
#include "page.cuh"

constexpr u32 WINDOW = INFLATE_THREADS * INFLATE_ITEMS;

// Literal bytes, then a copy of earlier output. Either may be empty.
struct Sequence {
  u32 literal, literal_bytes, offset, copy_bytes;
  INLINE u64 bytes() const { return (u64)literal_bytes + copy_bytes; }

  // Whether its copy reads only bytes that exist, if it is written from byte `at` on.
  INLINE bool is_sound(u32 at) const { return !copy_bytes || offset - 1 < at + literal_bytes; }
};

// The bytes that sequences take their literals from.
struct Literals {
  const u8* bytes;
  // Masks a literal's place. It is 0 if one byte stands for all.
  u32 mask = ~0u >> 1;

  INLINE const u8* address(u32 place) const { return bytes + (place & mask); }
};

// The output from byte `first` to byte `end`. All threads open it, mark their sequences, pass a
// barrier, and write it.
struct Window {
  // A marked cell holds a copy's offset, or this flag and the distance to a literal's place.
  static constexpr u32 LITERAL = 1u << 31;
  // Later a cell holds a byte, or this number plus the distance in bytes to another cell.
  static constexpr u32 POINTER = 256;

  u32* cells;
  u32 first, end;

  // It is a barrier, so the window may copy all that the block has written.
  static INLINE Window open(u32 (&cells)[WINDOW], u32 first, u32 most) {
    for (int i = 0; i < INFLATE_ITEMS; i++) cells[i * INFLATE_THREADS + threadIdx.x] = 0;
    __syncthreads();
    return {cells, first, lesser(first + WINDOW, most)};
  }

  // Notes the source of some output at its first byte in the window, and at each warp's first.
  INLINE void mark(u32 at, u32 bytes, u32 source) const {
    const u32 last = lesser(at + bytes, end);
#pragma unroll 1
    for (at = greater(at, first); at < last; at += WARP - (at - first) % WARP) {
      cells[at - first] = source;
    }
  }

  INLINE void mark(u32 at, const Sequence& sequence) const {
    mark(at, sequence.literal_bytes, LITERAL | (sequence.literal - at));
    mark(at + sequence.literal_bytes, sequence.copy_bytes, sequence.offset);
  }

  INLINE void write(Literals literals, u8* out) const {
    const u32 count = end - first;
    u32 own[INFLATE_ITEMS];
    // Nothing in this loop uses a loaded byte, so all its loads overlap.
#pragma unroll
    for (int i = 0; i < INFLATE_ITEMS; i++) {
      const u32 cell = i * INFLATE_THREADS + threadIdx.x, at = first + cell;
      const u32 marks = __ballot_sync(ALL_LANES, cells[cell] != 0) & ((2u << lane()) - 1);
      const u32 source = shuffle(cells[cell], WARP - 1 - __clz(marks));
      const u8* byte = source & LITERAL ? literals.address(at + source) : out + (at - source);
      own[i] = cell < count ? POINTER + (cell - source) * sizeof(u32) : 0;
      if (cell < count && source > cell) own[i] = *byte;
    }
    for (bool was_open = true;;) {
      u32 all = 0;
      if (was_open) {
#pragma unroll
        for (int i = 0; i < INFLATE_ITEMS; i++) {
          all |= cells[i * INFLATE_THREADS + threadIdx.x] = own[i];
        }
      }
      was_open = all >= POINTER;
      if (!__syncthreads_or(was_open)) break;
      if (was_open) {
#pragma unroll
        for (int i = 0; i < INFLATE_ITEMS; i++) {
          if (own[i] >= POINTER) own[i] = *(const u32*)((const u8*)cells + own[i] - POINTER);
        }
      }
      __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < INFLATE_ITEMS; i++) {
      const u32 cell = i * INFLATE_THREADS + threadIdx.x;
      if (cell < count) (out + first + threadIdx.x)[i * INFLATE_THREADS] = own[i];
    }
  }
};
