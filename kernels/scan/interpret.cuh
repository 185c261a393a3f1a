// Runs any row program. The source goes on to define execute and execute_long, from the
// table of operations.
//
// A warp takes a tile of 128 rows, 4 to a thread, through all the instructions, and shares nothing
// with other warps. A register has one word of a value for each of those rows: in two halves of 512
// bytes, each with two rows of every lane. An integer is extended to a whole word. A uniform, which
// is the same for all rows, lies in device memory as one lane's part of a register would.
//
// An instruction is a head, and then offsets: that of the first word of its result, those of the
// words of its operands, and those of the result's other words. That of a uniform is odd. The head
// has the opcode in 16 bits, the length in units of 16 bytes in 8, and in 4 bits each the words to
// read before the operation and to write after it. A long operation is a function that reads and
// writes for itself, as one function of them all would take several times as long to compile.
#pragma once
#include "common.cuh"

constexpr int LANE_ROWS = 4, TILE_ROWS = LANE_ROWS * WARP, HALF_REGISTER = 512;

#define EACH_ROW(r) _Pragma("unroll") for (int r = 0; r < LANE_ROWS; r++)
#define EACH_LIVE_ROW(r) \
  _Pragma("unroll 1") for (u32 left = live, r; r = __ffs(left) - 1, left; left &= left - 1)

struct __align__(16) Quarters {
  u32 of[4];
};

struct __align__(16) TwoRows {
  u64 of[2];
};

// One word of each of a thread's rows.
struct EachRow {
  u64 of[LANE_ROWS];
};

template <class T>
struct Held {
  static constexpr int WORDS = (sizeof(T) + 7) / 8;
  u64 words[WORDS];

  static INLINE Held of(const T& value) {
    Held held;
    if constexpr (sizeof(T) >= 8) {
      memcpy(held.words, &value, sizeof value);
    } else if constexpr (T(0.5) == 0.5) {
      held.words[0] = bit_cast<u32>(value);
    } else {
      held.words[0] = value;
    }
    return held;
  }

  INLINE T value() const {
    if constexpr (sizeof(T) == 1) {
      return words[0] & 1;
    } else {
      T value;
      memcpy(&value, words, sizeof value);
      return value;
    }
  }
};

// A thread's part of the registers and the uniforms, as one instruction names them.
struct Operands {
  u8* registers;
  const u8* uniforms;
  const u32* fields;

  INLINE const u8* source(u32 offset) const {
    return (offset & 1 ? uniforms - 1 : registers) + offset;
  }
  static INLINE u32 row_offset(u32 r) { return r / 2 * HALF_REGISTER + r % 2 * 8; }

  // The value that begins with word `first` of the operands.
  template <class T>
  INLINE T get(int first, u32 r) const {
    Held<T> held;
#pragma unroll
    for (int word = 0; word < Held<T>::WORDS; word++) {
      held.words[word] = *(const u64*)(source(__ldg(fields + 2 + first + word)) + row_offset(r));
    }
    return held.value();
  }

  // Sets the result of an operation whose operands have so many words.
  template <class T>
  INLINE void put(int operands, u32 r, const T& value) const {
    const Held<T> held = Held<T>::of(value);
#pragma unroll
    for (int word = 0; word < Held<T>::WORDS; word++) {
      const u32 offset = __ldg(fields + 1 + (word ? operands + word : 0));
      *(u64*)(registers + offset + row_offset(r)) = held.words[word];
    }
  }
};

// The operands and the result of a short operation that reads so many words.
template <int READS>
struct Fetched {
  EachRow in[READS], out[2];

  template <class T>
  INLINE T get(int first, int r) const {
    Held<T> held;
    held.words[0] = in[first].of[r];
    if constexpr (Held<T>::WORDS > 1) held.words[1] = in[first + 1].of[r];
    return held.value();
  }

  template <class T>
  INLINE void put(int, int r, const T& value) {
    const Held<T> held = Held<T>::of(value);
    out[0].of[r] = held.words[0];
    if constexpr (Held<T>::WORDS > 1) out[1].of[r] = held.words[1];
  }
};

struct Interpretation {
  const u8* uniforms;
  const Quarters* instructions;
  // The registers of all warps, if shared memory cannot hold them, and the bytes of one warp's.
  u8* registers;
  u64 register_bytes;
  u64 first_row, rows;
  // For each tile, the lanes that each of a thread's rows is left in. They are written if there are
  // no `places`. If there are, they are read, and `places` has the rows left before each tile.
  Quarters* masks;
  const u64* places;
};

INLINE u32 length_of(u32 head) { return head >> 16 & 0xff; }

// Gives the rows that are left of those that are `live`.
__device__ __noinline__ u32 execute_long(u32 opcode, const Operands operands, u32 live);

// Runs a short operation. It clears the bits of `live` whose rows it drops.
template <int READS>
INLINE void execute(u32 opcode, Fetched<READS>& words, u32& live);

INLINE void write(u8* first, const EachRow& word) {
  *(TwoRows*)first = {{word.of[0], word.of[1]}};
  *(TwoRows*)(first + HALF_REGISTER) = {{word.of[2], word.of[3]}};
}

template <int READS>
INLINE void step(const Quarters& head, const Operands& operands, u32& live) {
  Fetched<READS> words;
#pragma unroll
  for (int word = 0; word < READS; word++) {
    const u8* first =
        operands.source(word < 2 ? head.of[2 + word % 2] : __ldg(operands.fields + 2 + word));
    const TwoRows low = *(const TwoRows*)first, high = *(const TwoRows*)(first + HALF_REGISTER);
    words.in[word] = {{low.of[0], low.of[1], high.of[0], high.of[1]}};
  }
  execute(head.of[0] & 0xffff, words, live);
  const u32 writes = head.of[0] >> 28;
  if (writes > 0) write(operands.registers + head.of[1], words.out[0]);
  if (writes > 1) write(operands.registers + __ldg(operands.fields + 2 + READS), words.out[1]);
}

// A thread's way through the instructions, for one tile.
struct Cursor {
  const Quarters* instruction;
  // A bit for each of the thread's rows that is still there.
  u32 live;
};

// Runs instructions up to one that is not short. It calls nothing, so it keeps all in registers.
__device__ __noinline__ Cursor execute_short(u8* registers, const u8* uniforms, Cursor at) {
  for (Quarters head = *at.instruction; head.of[0] >> 24 && __any_sync(ALL_LANES, at.live);) {
    const Operands operands = {registers, uniforms, at.instruction->of};
    at.instruction += length_of(head.of[0]);
    const Quarters next = *at.instruction;
    const u32 reads = head.of[0] >> 24 & 15;
    if (reads == 2) {
      step<2>(head, operands, at.live);
    } else if (reads == 1) {
      step<1>(head, operands, at.live);
    } else if (reads == 3) {
      step<3>(head, operands, at.live);
    } else {
      step<4>(head, operands, at.live);
    }
    head = next;
  }
  return at;
}

// The opcodes of the two operations that have no operand.
constexpr u32 ROW = 1, PLACE = 2;

// The numbers of a thread's rows from `first` on. With a `mask`, only the rows that it has count.
INLINE EachRow numbered(u64 first, const Quarters* mask) {
  EachRow numbers;
  EACH_ROW(r) {
    const u32 lanes = mask ? mask->of[r] : ALL_LANES;
    numbers.of[r] = first + __popc(lanes & lanes_below());
    first += __popc(lanes);
  }
  return numbers;
}

extern "C" __global__ void __launch_bounds__(INTERPRETER_THREADS, INTERPRETER_BLOCKS)
    interpret(const Interpretation job) {
  u8* registers = job.registers ? job.registers + grid_thread() / WARP * job.register_bytes
                                : (u8*)dynamic_shared + warp() * job.register_bytes;
  registers += lane() * sizeof(TwoRows);
  for (u64 tile = grid_thread() / WARP; tile * TILE_ROWS < job.rows;
       tile += grid_threads() / WARP) {
    const u64 first = tile * TILE_ROWS;
    const Quarters* mask = job.places ? job.masks + tile : nullptr;
    Cursor at = {job.instructions, 0};
    EACH_ROW(r) {
      at.live |= (mask ? mask->of[r] >> lane() & 1 : first + r * WARP + lane() < job.rows) << r;
    }
    while (true) {
      at = execute_short(registers, job.uniforms, at);
      const u32 *fields = at.instruction->of, head = fields[0], opcode = head & 0xffff;
      if (!head || !__any_sync(ALL_LANES, at.live)) break;
      if (opcode == ROW) {
        write(registers + fields[1], numbered(job.first_row + first, nullptr));
      } else if (opcode == PLACE) {
        write(registers + fields[1], numbered(mask ? job.places[tile] : first, mask));
      } else {
        at.live = execute_long(opcode, {registers, job.uniforms, fields}, at.live);
      }
      at.instruction += length_of(head);
    }
    if (!job.masks || job.places) continue;
    Quarters lanes;
    EACH_ROW(r) lanes.of[r] = __ballot_sync(ALL_LANES, at.live >> r & 1);
    if (lane() == 0) job.masks[tile] = lanes;
  }
}
