// Inflates Snappy and LZ4. Both are chains twice over: an element starts where the last one ends,
// and it copies what earlier ones wrote. A block breaks both, a tile of stored bytes at a time.
//
// 1. Each thread has a segment of the tile. For every byte of it, it works out where the chain
//    would leave the segment, if an element started there. One thread then hops along the segments.
// 2. A scan over the elements' sizes says where each writes.
// 3. The elements are marked in windows of the output.
//
// Unless the program defines ANY_PAGE as true, all pages are Snappy.
#pragma once
#include "window.cuh"

struct Deflated {
  const u8* in;
  u8* out;
  u32* status;
  u32 in_bytes, out_bytes;
  u64 is_lz4;
};

// A sequence, and where the next one is stored.
struct Element : Sequence {
  u32 next;
};

struct Snappy {
  static INLINE u32 start(const Deflated& page) {
    Cursor in = {page.in, page.in_bytes, 0};
    return in.varint() == page.out_bytes && in.at <= 5 ? in.at : NOWHERE;
  }

  static INLINE Element parse(Cursor in, u32) {
    const u32 tag = in.byte(), size = tag >> 2;
    Element element = {};
    if (tag % 4 == 0) {
      const u64 bytes = 1ull + (size < 60 ? size : in.little_endian(size - 59));
      element.literal = in.skip(bytes), element.literal_bytes = bytes;
    } else if (tag % 4 == 1) {
      element.offset = size / 8 << 8 | in.byte(), element.copy_bytes = 4 + size % 8;
    } else {
      element.offset = in.little_endian(tag % 4 == 2 ? 2 : 4), element.copy_bytes = 1 + size;
    }
    element.next = in.at;
    return element;
  }
};

struct Lz4 {
  static INLINE u32 start(const Deflated& page) { return page.in_bytes ? 0 : NOWHERE; }

  // A length goes on for as long as its bytes are 255, but for no more than `most` of them.
  static INLINE u32 length(Cursor& in, u32 length, u32 most) {
    for (u32 more = length == 15 ? 255 : 0; more == 255; most--) {
      if (most == 0) in.at = NOWHERE;
      length += more = in.byte();
    }
    return length;
  }

  static INLINE Element parse(Cursor in, u32 most) {
    const u32 token = in.byte();
    Element element = {};
    element.literal_bytes = length(in, token >> 4, most);
    element.literal = in.skip(element.literal_bytes);
    // The last element, and only that, has no copy.
    if (in.at != in.size) {
      element.offset = in.little_endian(2);
      element.copy_bytes = 4 + length(in, token % 16, most);
      if (in.at == in.size) in.at = NOWHERE;
    }
    element.next = in.at;
    return element;
  }
};

constexpr u32 TILE = INFLATE_THREADS * INFLATE_SEGMENT;
constexpr u32 BEYOND_TILE = 0xffff;
// A guess at an element gives up on a long length, and the tile then ends with that element.
constexpr u32 GUESSED_LENGTH_BYTES = 8, MOST_LENGTH_BYTES = 1 << 23;

struct Inflater {
  union {
    u16 exits[TILE];
    u32 cells[WINDOW];
  };
  u16 entries[INFLATE_THREADS];
  u32 next_tile;

  // Where the first element in this thread's segment starts, in the tile at `first`.
  template <class Format>
  INLINE u32 find_entry(const Deflated& page, u32 first) {
    const u32 own = threadIdx.x * INFLATE_SEGMENT, end = own + INFLATE_SEGMENT;
    const u32 last = lesser(TILE, page.in_bytes - first);
    for (u32 at = lesser(end, last); at-- > own;) {
      const Cursor in = {page.in, page.in_bytes, first + at};
      const u32 next = Format::parse(in, GUESSED_LENGTH_BYTES).next - first;
      exits[at] = next >= last ? BEYOND_TILE : next >= end ? next : exits[next];
    }
    entries[threadIdx.x] = BEYOND_TILE;
    __syncthreads();
    if (threadIdx.x == 0) {
      next_tile = 0;
      for (u32 at = 0; at != BEYOND_TILE; at = exits[at]) entries[at / INFLATE_SEGMENT] = at;
    }
    __syncthreads();
    return entries[threadIdx.x] == BEYOND_TILE ? NOWHERE : first + entries[threadIdx.x];
  }

  template <class Format>
  INLINE bool inflate(const Deflated& page) {
    const auto parse = [&](u32 at) {
      return Format::parse({page.in, page.in_bytes, at}, MOST_LENGTH_BYTES);
    };
    u32 first = Format::start(page), written = 0;
    while (first < page.in_bytes) {
      const u32 entry = find_entry<Format>(page, first);
      const u32 end = lesser(first + (threadIdx.x + 1) * INFLATE_SEGMENT, page.in_bytes);
      u64 bytes = 0, total;
      u32 next = entry;
      while (next < end) {
        const Element element = parse(next);
        bytes += element.bytes(), next = element.next;
      }
      if (entry != NOWHERE) atomicMax(&next_tile, next);
      u32 at = written + sum_before<INFLATE_THREADS>(bytes, total);
      first = next_tile;
      if (first == NOWHERE || total > page.out_bytes - written) return false;

      const u32 own_end = at + bytes, tile_end = written + total;
      Element element = bytes ? parse(entry) : Element{};
      for (; written < tile_end; written = lesser(written + WINDOW, tile_end)) {
        const Window window = Window::open(cells, written, tile_end);
        bool is_bad = false;
        while (at < lesser(own_end, window.end)) {
          is_bad |= !element.is_sound(at);
          window.mark(at, element);
          if (at + element.bytes() > window.end) break;
          at += element.bytes();
          if (at < own_end) element = parse(element.next);
        }
        if (__syncthreads_or(is_bad)) return false;
        window.write({page.in}, page.out);
      }
    }
    return first == page.in_bytes && written == page.out_bytes;
  }
};

extern "C" __global__ void __launch_bounds__(INFLATE_THREADS) inflate(const Deflated* pages) {
  __shared__ Inflater inflater;
  const Deflated page = pages[blockIdx.x];
  const bool is_whole =
      ANY_PAGE && page.is_lz4 ? inflater.inflate<Lz4>(page) : inflater.inflate<Snappy>(page);
  if (!is_whole && threadIdx.x == 0) atomicOr(page.status, FAILED);
}
