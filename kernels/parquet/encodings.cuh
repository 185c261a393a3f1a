// Parquet's encodings. Each is a chain of headers, which one thread follows, and of values, which
// the whole block then reads. `emit` gets each value with its number. All threads of the block make
// each call, and get the same result.
#pragma once
#include "page.cuh"

// Runs of a repeated value, and of packed ones, of `width` <= 32 bits.
template <class Emit>
INLINE bool read_runs(Cursor in, u32 width, u32 count, Emit emit) {
  constexpr u32 PACKED = 1u << 31, MOST_HEADER = 1 << 29;
  __shared__ u32 firsts[PAGE_RUNS + 1], sources[PAGE_RUNS], runs;
  for (u32 done = 0; done < count; done = firsts[runs]) {
    __syncthreads();
    if (threadIdx.x == 0) {
      u32 found = 0, next = done;
      for (; found < PAGE_RUNS && next < count && in.is_valid(); found++) {
        const u64 header = in.varint();
        if (header < 2 || header > MOST_HEADER) in.at = NOWHERE;
        const u32 values = lesser<u64>(header / 2 * (header % 2 ? 8 : 1), count - next);
        // The last run need not be stored beyond the last value.
        const u64 bits = header % 2 ? (u64)values * width : width;
        firsts[found] = next, sources[found] = in.skip((bits + 7) / 8) | (header % 2 ? PACKED : 0);
        next += values;
      }
      firsts[found] = next, runs = in.is_valid() ? found : 0;
    }
    __syncthreads();
    if (runs == 0) return false;
    for (u32 at = done + threadIdx.x; at < firsts[runs]; at += PAGE_THREADS) {
      u32 run = 0;
      for (u32 left = runs, half; (half = left / 2) > 0; left -= half) {
        if (firsts[run + half] <= at) run += half;
      }
      const bool is_packed = sources[run] & PACKED;
      emit(at, (u32)read_bits(in.bytes + (sources[run] & ~PACKED),
                              is_packed ? (u64)(at - firsts[run]) * width : 0,
                              is_packed ? width : (width + 7) / 8 * 8));
    }
  }
  return true;
}

// Integers of 32 or 64 `bits`, as packed differences. It leaves `in` after them.
template <class Emit>
INLINE bool read_deltas(Cursor& in, u32 bits, u32 count, Emit emit) {
  constexpr u64 MOST_BLOCK = 1 << 20;
  __shared__ u64 leasts[PAGE_RUNS];
  __shared__ u32 sources[PAGE_RUNS], widths[PAGE_RUNS], after;
  const auto fits = [=](i64 value) { return bits == 64 || value == (i32)value; };
  const u64 block = in.varint(), parts = in.varint(), total = in.varint();
  u64 value = in.zigzag();
  if (!in.is_valid() || total != count || !fits(value) || block - 1 >= MOST_BLOCK || block % 128 ||
      parts - 1 >= block || block % (parts * 32)) {
    return false;
  }
  if (count > 0 && threadIdx.x == 0) emit(0, value);
  const u32 part = block / parts;
  u32 width_at = 0, parts_left = 0;
  i64 least = 0;
  for (u32 done = 1; done < count;) {
    const u32 values = lesser(count - done, PAGE_RUNS * part);
    __syncthreads();
    if (threadIdx.x == 0) {
      for (u32 run = 0; run * part < values && in.is_valid(); run++, parts_left--) {
        if (parts_left == 0) least = in.zigzag(), width_at = in.skip(parts_left = parts);
        const u32 width = in.is_valid() ? in.bytes[width_at++] : 0;
        if (width > bits || !fits(least)) in.at = NOWHERE;
        leasts[run] = least, widths[run] = width, sources[run] = in.skip(part / 8 * width);
      }
      after = in.at;
    }
    __syncthreads();
    in.at = after;
    if (!in.is_valid()) return false;
    for (u32 at = threadIdx.x; at - threadIdx.x < values; at += PAGE_THREADS) {
      const u32 run = at / part;
      u64 step = 0, steps;
      if (at < values) {
        step =
            leasts[run] + read_bits(in.bytes + sources[run], at % part * widths[run], widths[run]);
      }
      const u64 before = sum_before(step, steps);
      if (at < values) emit(done + at, value + before + step);
      value += steps;
    }
    done += values;
  }
  return true;
}

// Strings that each follow their length.
template <class Emit>
INLINE bool read_strings(const Cursor& in, u32 count, Emit emit) {
  __shared__ u64 tile[PAGE_STRING_BYTES / 8];
  __shared__ u32 starts[PAGE_STRINGS + 1], strings;
  for (u32 done = 0, first = in.at; done < count; done += strings, first = starts[strings]) {
    const u32 bytes = lesser<u32>(PAGE_STRING_BYTES, in.size - first);
    for (u32 at = 8 * threadIdx.x; at < bytes; at += 8 * PAGE_THREADS) {
      tile[at / 8] = read_bits(in.bytes + first + at, 0, 8 * lesser(8u, bytes - at));
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      const u32 most = lesser<u32>(PAGE_STRINGS, count - done);
      u32 found = 0;
      u64 at = 0;
      for (; found < most && at + 4 <= bytes; found++) {
        const u8* length = (const u8*)tile + at;
        starts[found] = first + at;
        at += 4ull + (length[0] | length[1] << 8 | length[2] << 16 | (u32)length[3] << 24);
      }
      starts[found] = first + at, strings = at <= in.size - first ? found : 0;
    }
    __syncthreads();
    if (strings == 0) return false;
    for (u32 at = threadIdx.x; at < strings; at += PAGE_THREADS) {
      emit(done + at, in.bytes + starts[at] + 4, starts[at + 1] - starts[at] - 4);
    }
  }
  return true;
}

// Strings that follow each other in `size` bytes, with the lengths that `length` gives.
template <class Length, class Emit>
INLINE bool read_joined(const u8* bytes, u64 size, u32 count, Length length, Emit emit) {
  u64 used = 0, more;
  for (u32 at = threadIdx.x; at - threadIdx.x < count; at += PAGE_THREADS, used += more) {
    const u64 own = at < count ? length(at) : 0, first = used + sum_before(own, more);
    if (used + more > size) return false;
    if (at < count) emit(at, bytes + first, (u32)own);
  }
  return true;
}
