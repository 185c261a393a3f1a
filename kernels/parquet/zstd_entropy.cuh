// Decodes the Huffman and FSE streams of Zstd. Each is a chain of lookups that one thread must
// follow, so a warp takes several blocks, and gives each a team of four threads. The chains do the
// least that they can: what a sequence's codes stand for is left to `zstd_frames.cuh`.
#pragma once
#include "zstd.cuh"

constexpr u32 TEAM = 4;

INLINE u32 highest_bit(u32 word) { return 31 - __clz(word); }

struct __align__(16) Vector {
  u32 words[4];
};

// Reads a stream from its end to its start, through a copy in shared memory: a load that missed the
// cache would stall all the warp's streams. Bits before the start are arbitrary, so a reader must
// check at last that it stopped at the start.
struct Backward {
  static constexpr int VECTORS = 16, VECTOR_BITS = 128;
  // The bits that `refill` leaves to be read, at least.
  static constexpr int REFILLED_BITS = (VECTORS - 1) * VECTOR_BITS;
  // `word` may load one word past the copy, and ignores it.
  typedef Vector Copy[VECTORS + 1];

  Vector* copy;
  const Vector* vectors;
  // The stream's first bit and the copy's, in `vectors`, and the end of the unread bits in `copy`.
  int start, copied, at;

  // A stream ends with a set bit, which is not part of it.
  INLINE bool open(const u8* bytes, u32 first, u32 end) {
    if (first >= end || bytes[end - 1] == 0) return false;
    const u32 skipped = (u64)(bytes + first) % sizeof(Vector);
    vectors = (const Vector*)(bytes + first - skipped), start = 8 * skipped, copied = 0;
    at = start + 8 * (end - 1 - first) + highest_bit(bytes[end - 1]);
    return true;
  }

  INLINE void refill() {
    const int end = copied + at, first = (end >> 7) - (VECTORS - 1);
    Vector loaded[VECTORS];
#pragma unroll
    for (int i = 0; i < VECTORS; i++) loaded[i] = vectors[greater(first + i, 0)];
#pragma unroll
    for (int i = 0; i < VECTORS; i++) copy[i] = loaded[i];
    copied = first * VECTOR_BITS, at = end - copied;
  }

  // The 32 bits of the copy from `bit` up.
  INLINE u32 word(int bit) const {
    const u32* words = (const u32*)copy + (bit >> 5);
    return __funnelshift_r(words[0], words[1], bit);
  }

  INLINE u32 take(u32 count) { return low_bits(word(at -= count), count); }
  INLINE int left() const { return copied + at - start; }
};

// A state of an FSE table. The sum of a sequence's three has the sums of their counts of bits.
struct State {
  u32 word;

  static INLINE State of(u32 symbol, u32 extra_bits, u32 base, u32 bits) {
    return {(extra_bits + bits) << 24 | symbol << 16 | base << 5 | bits};
  }

  INLINE u32 bits() const { return word % 32; }
  INLINE u32 all_bits() const { return word >> 24; }
  INLINE u32 symbol() const { return word >> 16 & 255; }
  // The state that follows, if the stream's next bits are the lowest of `read`.
  INLINE u32 next(u32 read) const { return (word >> 5 & 511) | low_bits(read, word); }
};

// How many of a table's 2^`log` states each symbol has. A rare symbol has -1, which takes one.
struct Distribution {
  i16 counts[54];
  u16 symbols, log;

  // Passes a description, or makes `in` invalid.
  INLINE void read(Cursor& in, u32 most_symbols, u32 most_log) {
    if (!in.is_valid()) return;
    const u32 end = 8 * lesser(in.size - in.at, 1024u);
    u32 bit = 0, symbol = 0;
    const auto ahead = [&](u32 count) {
      return (u32)read_bits(in.bytes + in.at, bit, lesser(count, end - lesser(bit, end)));
    };
    log = 5 + ahead(4), bit = 4;
    u32 left = 1 << log;
    while (left > 0 && symbol < most_symbols && log <= most_log) {
      // The numbers up to `left + 1` may follow. The least of them take one bit fewer.
      const u32 bits = highest_bit(left + 1), shorter = (2 << bits) - (left + 2);
      const u32 both = ahead(bits + 1), low = low_bits(both, bits);
      const int count = (low < shorter || low == both ? low : both - shorter) - 1;
      bit += bits + (low >= shorter);
      counts[symbol++] = count, left -= count < 0 ? 1 : count;
      for (u32 zeros = count == 0 ? 3 : 0; zeros == 3; bit += 2) {
        zeros = ahead(2);
        for (u32 i = 0; i < zeros && symbol < most_symbols; i++) counts[symbol++] = 0;
      }
    }
    symbols = symbol;
    in.skip(left == 0 ? (bit + 7) / 8 : NOWHERE);
  }

  INLINE void predefine(u32 kind) {
    // Each digit is a count, plus 1.
    const char* digits = kind == LITERAL_LENGTH ? "543333333333322233333333343222220000"
                         : kind == OFFSET ? "22222233322222222222222200000"
                                          : "25433333322222222222222222222222222222222222220000000";
    for (symbols = 0; digits[symbols]; symbols++) counts[symbols] = digits[symbols] - '1';
    log = kind == OFFSET ? 5 : 6;
  }

  // That of one kind of code. It makes `in` invalid if there is none.
  INLINE void read_code(Cursor& in, u32 kind, u32 mode) {
    enum : u32 { PREDEFINED, ONE_SYMBOL, DESCRIBED };
    if (mode == PREDEFINED) predefine(kind);
    if (mode == DESCRIBED) read(in, code_count(kind), kind == OFFSET ? 8 : 9);
    if (mode == ONE_SYMBOL) {
      const u32 only = in.byte();
      if (only >= code_count(kind)) return (void)(in.at = NOWHERE);
      for (u32 symbol = 0; symbol <= only; symbol++) counts[symbol] = symbol == only;
      symbols = only + 1, log = 0;
    }
  }

  // Fills the table, and spoils the counts.
  INLINE void build(State* states, u32 kind) {
    const u32 size = 1 << log, step = size / 2 + size / 8 + 3;
    u32 common = size;
    for (u32 symbol = 0; symbol < symbols; symbol++) {
      if (counts[symbol] < 0) states[--common].word = symbol;
    }
    for (int placed = 0, at = 0, symbol = -1, left = 0; placed < common; placed++, left--) {
      while (left <= 0) left = counts[++symbol];
      while (at >= common) at = (at + step) & (size - 1);
      states[at].word = symbol, at = (at + step) & (size - 1);
    }
    for (u32 at = 0; at < size; at++) {
      const u32 symbol = states[at].word, rank = greater<int>(counts[symbol], 1);
      const u32 bits = highest_bit(size) - highest_bit(rank);
      counts[symbol] = rank + 1;
      states[at] = State::of(symbol, extra_bits(kind, symbol), (rank << bits) - size, bits);
    }
  }
};

// Three of its threads each build a table, and the fourth then follows the stream.
struct SequenceTeam {
  static constexpr int MOST_BITS = 31 + 16 + 16 + 9 + 9 + 8, TABLE = 512;

  // The tables of lengths, and then that of offsets, which is half as large.
  State states[2 * TABLE + TABLE / 2];
  union {
    Distribution distributions[TEAM];
    Backward::Copy copy;
  };
  u32 logs[CODES], stream;

  INLINE State* table(u32 kind) { return states + (kind == OFFSET ? 2 : kind / 2) * TABLE; }

  INLINE bool prepare(const ZstdBlock& block, u32 member) {
    Cursor in = {block.in, block.end, block.modes[member]};
    Distribution& own = distributions[member];
    const u32 modes = in.byte();
    // Only reading a description shows where the next one starts.
    for (u32 kind = 0; kind <= member && kind < CODES; kind++) {
      own.read_code(in, kind, modes >> (6 - 2 * kind) & 3);
    }
    if (!in.is_valid()) return false;
    if (member == CODES) {
      stream = in.at;
    } else {
      logs[member] = own.log, own.build(table(member), member);
    }
    return true;
  }

  INLINE bool decode(const ZstdBlock& block, u32 member) {
    if (member != CODES) return true;
    Backward in = {copy};
    if (!in.open(block.in, stream, block.end)) return false;
    in.refill();
    u32 literal_state = in.take(logs[LITERAL_LENGTH]), offset_state = in.take(logs[OFFSET]);
    u32 match_state = in.take(logs[MATCH_LENGTH]);
    block.first_sequence_bit() = 8 * (stream - block.modes[CODES]) + in.left();
    u32* const out = block.scratch;
    State sum = {};
    for (u32 done = 0, count = block.sequence_count; done < count; in.refill()) {
      const u32 pause = lesser(done + ZSTD_ROUND, count);
      do {
        const State literal = table(LITERAL_LENGTH)[literal_state];
        const State offset = table(OFFSET)[offset_state], match = table(MATCH_LENGTH)[match_state];
        sum = {literal.word + offset.word + match.word};
        const u32 read = in.word(in.at -= sum.all_bits());
        offset_state = offset.next(read);
        match_state = match.next(read >> offset.bits());
        literal_state = literal.next(read >> (offset.word + match.word) % 32);
        out[done++] = __byte_perm(__byte_perm(literal.word, offset.word, 0x62),
                                  __byte_perm(match.word, sum.word, 0x72), 0x5410);
      } while (done < pause && in.at >= MOST_BITS);
    }
    // No states follow the last sequence.
    return in.left() + (int)sum.bits() == 0;
  }
};

// One of its threads reads the Huffman code, and each then follows a stream.
struct LiteralTeam {
  static constexpr u32 MOST_BITS = 11, SYMBOLS = 256;

  // For each value of the next `bits` bits: a symbol in the high byte, and its code's length.
  u16 codes[1 << MOST_BITS];
  Backward::Copy copies[TEAM];
  union {
    struct {
      Distribution distribution;
      State states[64];
    } of_weights;
    // The symbols by rising weight, and where those of each weight end.
    struct {
      u8 symbols[SYMBOLS];
      u16 ends[MOST_BITS + 1];
    } sorted;
  };
  u32 bits;

  // A symbol of weight `w` has 2^(w - 1) entries of `codes`. Weights lie there until it is filled.
  INLINE u8* weights() { return (u8*)codes; }

  // Gives how many there are, or 0 if they are damaged.
  INLINE u32 read_weights(const u8* tree) {
    const u32 header = *tree++;
    if (header >= 128) {
      for (u32 i = 0; i < header - 127; i++) weights()[i] = tree[i / 2] >> (i % 2 ? 0 : 4) & 15;
      return header - 127;
    }
    Cursor description = {tree, header, 0};
    Backward in = {copies[0]};
    of_weights.distribution.read(description, MOST_BITS + 1, 6);
    if (!in.open(tree, description.at, header)) return 0;
    const u32 log = of_weights.distribution.log;
    of_weights.distribution.build(of_weights.states, LITERAL_LENGTH);
    in.refill();
    // Two states take turns, until one lacks the bits to go on.
    State state = of_weights.states[in.take(log)], other = of_weights.states[in.take(log)];
    for (u32 count = 0; in.left() >= 0 && count + 2 < SYMBOLS;) {
      weights()[count++] = state.symbol();
      const State next = of_weights.states[state.next(in.take(state.bits()))];
      state = other, other = next;
      if (in.left() < 0) return weights()[count] = state.symbol(), count + 1;
    }
    return 0;
  }

  INLINE bool prepare(const ZstdBlock& block, u32 member) {
    if (member != 0) return true;
    u32 count = read_weights(block.in + block.tree), entries = 0;
    for (u32 symbol = 0; symbol < count; symbol++) entries += 1 << weights()[symbol] >> 1;
    if (entries == 0 || entries >> MOST_BITS) return false;
    // The last symbol has the entries that fill the table.
    bits = highest_bit(entries) + 1;
    const u32 rest = (1 << bits) - entries;
    if (rest & (rest - 1)) return false;
    weights()[count++] = highest_bit(rest) + 1;

    for (u32 weight = 0; weight <= MOST_BITS; weight++) sorted.ends[weight] = 0;
    for (u32 symbol = 0; symbol < count; symbol++) sorted.ends[weights()[symbol]]++;
    if (sorted.ends[1] == 0) return false;
    for (u32 weight = 0, first = 0; weight <= MOST_BITS; weight++) {
      const u32 alike = sorted.ends[weight];
      sorted.ends[weight] = first, first += alike;
    }
    for (u32 symbol = 0; symbol < count; symbol++) {
      sorted.symbols[sorted.ends[weights()[symbol]]++] = symbol;
    }
    return true;
  }

  INLINE void fill(u32 member) {
    for (u32 weight = 1, filled = 0; weight <= bits; weight++) {
      const u32 first = sorted.ends[weight - 1], length = bits + 1 - weight;
      const u32 entries = (sorted.ends[weight] - first) << (weight - 1);
      for (u32 entry = member; entry < entries; entry += TEAM) {
        codes[filled + entry] = sorted.symbols[first + (entry >> (weight - 1))] << 8 | length;
      }
      filled += entries;
    }
  }

  INLINE bool decode(const ZstdBlock& block, u32 member) {
    // A round reads up to 6 single symbols, and then words of 4, each from the next 64 bits.
    constexpr u32 ROUND_WORDS = (Backward::REFILLED_BITS - 6 * MOST_BITS - 64) / (4 * MOST_BITS);
    const u32 streams = block.literal_kind == ZstdBlock::ONE_STREAM ? 1 : TEAM;
    if (member >= streams) return true;
    Backward in = {copies[member]};
    if (!in.open(block.in, block.streams[member], block.streams[member + 1])) return false;
    const u32 share = (block.literal_count + streams - 1) / streams, unused = 32 - bits;
    u8* out = block.decoded_literals() + member * share;
    for (u32 left = lesser(share, block.literal_count - member * share); left > 0;) {
      in.refill();
      for (; left > 0 && ((u64)out % 4 || left < 4); left--) {
        const u32 code = codes[in.word(in.at - 32) >> unused];
        *out++ = code >> 8, in.at -= code % 32;
      }
      for (u32 words = lesser(left / 4, ROUND_WORDS); words > 0; words--, left -= 4, out += 4) {
        u32 high = in.word(in.at - 32), low = in.word(in.at - 64), symbols = 0, sum = 0;
#pragma unroll
        for (int i = 0; i < 4; i++) {
          const u32 code = codes[high >> unused];
          high = __funnelshift_l(low, high, code), low <<= code % 32;
          symbols = __byte_perm(symbols, code, 0x5321), sum += code;
        }
        *(u32*)out = symbols, in.at -= sum % 256;
      }
    }
    return in.left() == 0;
  }
};

// `jobs` lists the blocks that have sequences, and then those whose literals are coded. A warp
// lasts as long as its longest block, so both lists should be in order of size.
extern "C" __global__ void __launch_bounds__(ZSTD_TEAMS* TEAM)
    decode_entropy(const ZstdBlock* blocks, const u32* jobs, u32 sequence_jobs, u32 literal_jobs) {
  __shared__ union {
    SequenceTeam sequences;
    LiteralTeam literals;
  } teams[ZSTD_TEAMS];
  __shared__ bool is_ready[ZSTD_TEAMS][TEAM];

  const u32 index = threadIdx.x / TEAM, member = threadIdx.x % TEAM;
  const u32 sequence_warps = (sequence_jobs + ZSTD_TEAMS - 1) / ZSTD_TEAMS;
  const bool has_sequences = blockIdx.x < sequence_warps;
  const u32 job = has_sequences
                      ? blockIdx.x * ZSTD_TEAMS + index
                      : sequence_jobs + (blockIdx.x - sequence_warps) * ZSTD_TEAMS + index;
  const bool has_job = job < sequence_jobs + (has_sequences ? 0 : literal_jobs);
  const ZstdBlock& block = blocks[has_job ? jobs[job] : 0];
  auto& team = teams[index];

  is_ready[index][member] = has_job && (has_sequences ? team.sequences.prepare(block, member)
                                                      : team.literals.prepare(block, member));
  __syncthreads();
  bool is_sound = true;
  for (u32 other = 0; other < TEAM; other++) is_sound &= is_ready[index][other];
  if (is_sound && !has_sequences) team.literals.fill(member);
  __syncthreads();
  is_sound = is_sound && (has_sequences ? team.sequences.decode(block, member)
                                        : team.literals.decode(block, member));
  if (has_job && !is_sound) atomicOr(block.status, FAILED);
}
