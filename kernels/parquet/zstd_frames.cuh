// Writes the bytes of Zstd frames whose entropy codes are decoded. Each frame has a block of
// threads, which takes a tile of sequences at a time.
//
// 1. A scan over the sequences' bits says where each has its extra bits, and so gives its values.
// 2. A second scan says where each takes its literals and writes, and which offsets it may repeat.
// 3. The sequences are marked in windows of the output.
#pragma once
#include "window.cuh"
#include "xxhash.cuh"
#include "zstd.cuh"

struct ZstdFrame {
  u8* out;
  u32* status;
  u32 bytes, first_block, blocks, most_block_bytes;
  u32 has_checksum, checksum;
};

// What a run of sequences does: it takes literals, writes bytes, and changes the recent offsets.
struct Progress {
  // Offsets are less than this. A run that starts in mid-frame does not know those before it, so
  // `earlier(i) - n` stands for the one that was at place `i`, less `n`.
  static constexpr u32 UNKNOWN = 1 << 30;
  static INLINE u32 earlier(u32 place) { return (place + 1) * UNKNOWN + UNKNOWN / 2; }

  u32 literals, bytes, recent[3];

  static INLINE Progress none() { return {0, 0, {earlier(0), earlier(1), earlier(2)}}; }

  INLINE u32 at(u32 place) const {
    return place == 0 ? recent[0] : place == 1 ? recent[1] : recent[2];
  }

  // Adds a sequence whose `offset` is still a choice: 0 to 2 repeat a recent offset, 3 is 1 less
  // than the latest, and any other is 4 more than a new one.
  INLINE void add(const Sequence& sequence) {
    const u32 choice = sequence.offset;
    const u32 offset = choice > 3 ? choice - 4 : choice == 3 ? recent[0] - 1 : at(choice);
    if (choice > 1) recent[2] = recent[1];
    if (choice > 0) recent[1] = recent[0];
    recent[0] = offset;
    literals += sequence.literal_bytes, bytes += sequence.bytes();
  }

  INLINE Progress operator+(Progress later) const {
    later.literals += literals, later.bytes += bytes;
#pragma unroll
    for (int i = 0; i < 3; i++) {
      const u32 place = later.recent[i] / UNKNOWN - 1;
      if (later.recent[i] >= UNKNOWN) later.recent[i] += at(place) - earlier(place);
    }
    return later;
  }
};

// Gives `total` plus the `own` of each earlier thread in turn, and adds those of all to `total`. A
// barrier must lie between two calls for one type.
template <class T>
INLINE T add_in_order(T own, T& total) {
  constexpr int WARPS = INFLATE_THREADS / WARP;
  __shared__ T of_warps[WARPS];
  const auto scan = [](T sum, int lanes) {
#pragma unroll
    for (int distance = 1; distance < lanes; distance *= 2) {
      const T before = shuffle_up(sum, distance);
      if (lane() >= distance) sum = before + sum;
    }
    return sum;
  };
  own = scan(own, WARP);
  if (lane() == WARP - 1) of_warps[warp()] = own;
  __syncthreads();
  const T through_warp = total + scan(of_warps[lane() % WARPS], WARPS);
  const T before_warp = shuffle(through_warp, warp() - 1), in_warp = shuffle_up(own, 1);
  const T before = warp() == 0 ? total : before_warp;
  total = shuffle(through_warp, WARPS - 1);
  return lane() == 0 ? before : before + in_warp;
}

struct FrameWriter {
  static constexpr u32 TILE = INFLATE_THREADS * ZSTD_ITEMS;

  union {
    u32 cells[WINDOW];
    u64 hashed[WINDOW / 2];
  };
  // For each code of literal lengths, and of match lengths: its least value, and its extra bits.
  struct {
    u32 least : 24, bits : 8;
  } lengths[2][64];

  INLINE void list_lengths() {
    const u32 kind = threadIdx.x < 64 ? LITERAL_LENGTH : MATCH_LENGTH, code = threadIdx.x % 64;
    if (threadIdx.x >= 128 || code >= code_count(kind)) return;
    u32 least = kind == MATCH_LENGTH ? 3 : 0;
    for (u32 lower = 0; lower < code; lower++) least += 1 << extra_bits(kind, lower);
    lengths[threadIdx.x / 64][code] = {least, extra_bits(kind, code)};
  }

  // The sequence of some `codes`, whose extra bits end at bit `end`. Its offset is a choice.
  INLINE Sequence read(const u8* bytes, u32 end, u32 codes) const {
    const auto literal = lengths[0][codes & 255], match = lengths[1][codes >> 16 & 255];
    const u32 offset_bits = codes >> 8 & 255, length_bits = literal.bits + match.bits;
    const u64 extra = read_bits(bytes, end - offset_bits - length_bits, offset_bits + length_bits);
    const u32 literal_bytes = literal.least + low_bits(extra, literal.bits);
    const u32 copy_bytes = match.least + low_bits(extra >> literal.bits, match.bits);
    // No page is long enough for the greatest offset, so a clamped one fails.
    const u32 value =
        lesser(1u << offset_bits | (u32)(extra >> length_bits), Progress::UNKNOWN + 2);
    return {0, literal_bytes, value > 3 ? value + 1 : value - (literal_bytes > 0), copy_bytes};
  }

  // Writes a block's sequences, unless they go past byte `most`.
  INLINE bool write_sequences(const ZstdBlock& block, Literals literals, u8* out, u32 most,
                              Progress& progress) {
    const u32 count = block.sequence_count;
    for (u32 tile = 0, passed_bits = 0; tile < count; tile += TILE) {
      const u32 first = tile + threadIdx.x * ZSTD_ITEMS;
      u32 codes[ZSTD_ITEMS], bits = 0;
#pragma unroll
      for (int i = 0; i < ZSTD_ITEMS; i++) {
        codes[i] = first + i < count ? block.scratch[first + i] : 0;
        bits += codes[i] >> 24;
      }
      u32 end = block.first_sequence_bit() - add_in_order(bits, passed_bits);

      Sequence sequences[ZSTD_ITEMS];
      Progress own = Progress::none();
#pragma unroll
      for (int i = 0; i < ZSTD_ITEMS; i++) {
        sequences[i] = first + i < count ? read(block.sequence_bytes(), end, codes[i]) : Sequence{};
        own.add(sequences[i]), end -= codes[i] >> 24;
      }
      u32 written = progress.bytes;
      own = add_in_order(own, progress);

      const u32 own_literal = own.literals, own_first = own.bytes;
      bool is_sound = progress.bytes <= most && progress.literals <= block.literal_count;
#pragma unroll
      for (int i = 0; i < ZSTD_ITEMS; i++) {
        const u32 at = own.bytes;
        own.add(sequences[i]), sequences[i].offset = own.recent[0];
        is_sound &= sequences[i].is_sound(at);
      }
      if (__syncthreads_or(!is_sound)) return false;

      for (; written < progress.bytes; written += WINDOW) {
        const Window window = Window::open(cells, written, progress.bytes);
        if (own_first < window.end && own.bytes > window.first) {
          u32 at = own_first, literal = own_literal;
#pragma unroll
          for (int i = 0; i < ZSTD_ITEMS; i++) {
            sequences[i].literal = literal, window.mark(at, sequences[i]);
            literal += sequences[i].literal_bytes, at += sequences[i].bytes();
          }
        }
        __syncthreads();
        window.write(literals, out);
      }
    }
    return true;
  }

  static INLINE void copy(Literals literals, u32 first, u32 count, u8* out) {
    constexpr int ITEMS = 8;
    for (u32 at = threadIdx.x; at < count; at += ITEMS * INFLATE_THREADS) {
      u8 bytes[ITEMS];
#pragma unroll
      for (int i = 0; i < ITEMS; i++) {
        bytes[i] = *literals.address(first + lesser(at + i * INFLATE_THREADS, count - 1));
      }
#pragma unroll
      for (int i = 0; i < ITEMS; i++) {
        if (at + i * INFLATE_THREADS < count) out[at + i * INFLATE_THREADS] = bytes[i];
      }
    }
  }

  INLINE bool write(const ZstdFrame& frame, const ZstdBlock* blocks) {
    Progress progress = {0, 0, {1, 4, 8}};
    bool has_lengths = false;
    for (u32 index = 0; index < frame.blocks; index++) {
      const ZstdBlock& block = blocks[frame.first_block + index];
      const u32 most = lesser(progress.bytes + frame.most_block_bytes, frame.bytes);
      Literals literals = {block.in + block.streams[0]};
      if (block.literal_kind == ZstdBlock::REPEATED) literals.mask = 0;
      if (block.literal_kind >= ZstdBlock::ONE_STREAM) literals.bytes = block.decoded_literals();
      if (block.sequence_count > 0 && !has_lengths) list_lengths(), has_lengths = true;
      progress.literals = 0;
      if (!write_sequences(block, literals, frame.out, most, progress)) return false;
      const u32 rest = block.literal_count - progress.literals;
      if (rest > most - progress.bytes) return false;
      copy(literals, progress.literals, rest, frame.out + progress.bytes);
      progress.bytes += rest;
    }
    return progress.bytes == frame.bytes &&
           (!frame.has_checksum || (u32)xxhash(frame.out, frame.bytes, hashed) == frame.checksum);
  }
};

extern "C" __global__ void __launch_bounds__(INFLATE_THREADS, ZSTD_FRAMES_AT_ONCE)
    write_frames(const ZstdFrame* frames, const ZstdBlock* blocks) {
  __shared__ FrameWriter writer;
  const ZstdFrame& frame = frames[blockIdx.x];
  // The scratch of its blocks may then be unwritten, or lead outside the page.
  if (__syncthreads_or(peek(frame.status) & FAILED)) return;
  if (!writer.write(frame, blocks) && threadIdx.x == 0) atomicOr(frame.status, FAILED);
}
