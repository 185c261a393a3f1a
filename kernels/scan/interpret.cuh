// Runs any row program. The source goes on to define Machine::execute, from the table of
// operations.
//
// A warp takes a tile of 128 rows, 4 to a thread, through all the instructions, and shares nothing
// with other warps. A register has one word of a value for each of those rows: in two halves of 512
// bytes, each with two rows of every lane. An integer is extended to a whole word. A uniform, which
// is the same for all rows, lies in device memory as one lane's part of a register would.
//
// An instruction is its opcode below its length in units of 16 bytes, and then the offset of each
// word of its operands and of its result. That of a uniform is odd.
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

template <class T>
struct EachRow {
  T of[LANE_ROWS];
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

class Machine {
 public:
  INLINE Machine(const Interpretation& job) : job(job) {
    registers = job.registers ? job.registers + grid_thread() / WARP * job.register_bytes
                              : (u8*)dynamic_shared + warp() * job.register_bytes;
    registers += lane() * sizeof(TwoRows);
  }

  INLINE void run(u64 tile) {
    this->tile = tile, live = 0;
    EACH_ROW(r) {
      live |= (job.places ? job.masks[tile].of[r] >> lane() & 1 : number(r) < job.rows) << r;
    }
    instruction = job.instructions;
    for (head = *instruction; head.of[0] && __any_sync(ALL_LANES, live);) {
      const Quarters* following = instruction + (head.of[0] >> 16);
      const Quarters next = *following;
      execute(head.of[0] & 0xffff);
      instruction = following, head = next;
    }
    if (!job.masks || job.places) return;
    Quarters masks;
    EACH_ROW(r) masks.of[r] = __ballot_sync(ALL_LANES, is_live(r));
    if (lane() == 0) job.masks[tile] = masks;
  }

 private:
  const Interpretation& job;
  u8* registers;
  u64 tile;
  // A bit for each of the thread's rows that is still there.
  u32 live;
  const Quarters* instruction;
  Quarters head;

  INLINE void execute(u32 opcode);

  INLINE bool is_live(int r) const { return live >> r & 1; }
  INLINE void drop(int r) { live &= ~(1u << r); }
  INLINE u64 number(int r) const { return tile * TILE_ROWS + r * WARP + lane(); }
  INLINE u64 row(int r) const { return job.first_row + number(r); }

  INLINE u64 at(int r) const {
    if (!job.places) return number(r);
    const Quarters masks = job.masks[tile];
    u32 before = __popc(masks.of[r] & lanes_below());
    EACH_ROW(earlier) before += earlier < r ? __popc(masks.of[earlier]) : 0;
    return job.places[tile] + before;
  }

  INLINE u32 offset(int field) const {
    return field < 4 ? head.of[field] : instruction[field / 4].of[field % 4];
  }
  INLINE const u8* source(int field) const {
    return (offset(field) & 1 ? job.uniforms - 1 : registers) + offset(field);
  }
  INLINE u8* target(int field) const { return registers + offset(field); }
  static INLINE u32 row_offset(u32 r) { return r / 2 * HALF_REGISTER + r % 2 * 8; }

  template <class T>
  struct Held {
    static constexpr int WORDS = (sizeof(T) + 7) / 8;
    u64 words[WORDS];

    INLINE void set(const T& value) {
      if constexpr (sizeof(T) >= 8) {
        memcpy(words, &value, sizeof value);
      } else if constexpr (T(0.5) == 0.5) {
        words[0] = bit_cast<u32>(value);
      } else {
        words[0] = value;
      }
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

  template <class T>
  INLINE EachRow<T> read(int field) const {
    Held<T> held[LANE_ROWS];
#pragma unroll
    for (int word = 0; word < Held<T>::WORDS; word++) {
      const u8* first = source(field + word);
      const TwoRows halves[2] = {*(const TwoRows*)first, *(const TwoRows*)(first + HALF_REGISTER)};
      EACH_ROW(r) held[r].words[word] = halves[r / 2].of[r % 2];
    }
    EachRow<T> values;
    EACH_ROW(r) values.of[r] = held[r].value();
    return values;
  }

  template <class T>
  INLINE void write(int field, const EachRow<T>& values) const {
    Held<T> held[LANE_ROWS];
    EACH_ROW(r) held[r].set(values.of[r]);
#pragma unroll
    for (int word = 0; word < Held<T>::WORDS; word++) {
      u8* first = target(field + word);
      *(TwoRows*)first = {{held[0].words[word], held[1].words[word]}};
      *(TwoRows*)(first + HALF_REGISTER) = {{held[2].words[word], held[3].words[word]}};
    }
  }

  template <class T>
  INLINE T get(int field, u32 r) const {
    Held<T> held;
#pragma unroll
    for (int word = 0; word < Held<T>::WORDS; word++) {
      held.words[word] = *(const u64*)(source(field + word) + row_offset(r));
    }
    return held.value();
  }

  template <class T>
  INLINE void put(int field, u32 r, const T& value) const {
    Held<T> held;
    held.set(value);
#pragma unroll
    for (int word = 0; word < Held<T>::WORDS; word++) {
      *(u64*)(target(field + word) + row_offset(r)) = held.words[word];
    }
  }
};

extern "C" __global__ void __launch_bounds__(INTERPRETER_THREADS, INTERPRETER_BLOCKS)
    interpret(const Interpretation job) {
  Machine machine(job);
  for (u64 tile = grid_thread() / WARP; tile * TILE_ROWS < job.rows;
       tile += grid_threads() / WARP) {
    machine.run(tile);
  }
}
