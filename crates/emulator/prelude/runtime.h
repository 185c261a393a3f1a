// What a compiled program and the emulator share. src/instance.rs has the same structs, and
// src/warp.rs the same operations.
//
// A program is loaded once for each block in flight, so its variables belong to one block.
// `__shared__` variables are the only ones without an initial value: they make up `.bss`.

#define __CUDACC__ 1
#define __device__
#define __host__
#define __constant__ const
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(condition) ((void)0)

typedef __SIZE_TYPE__ size_t;
typedef __PTRDIFF_TYPE__ ptrdiff_t;

struct uint3 {
  unsigned x, y, z;
};
typedef uint3 dim3;

extern "C" char __bss_start[], _end[], emulator_dynamic_shared[];
extern "C" const size_t emulator_static_shared[];

namespace emulator {

typedef unsigned long long Word;

enum Operation : unsigned { YIELD, TRAP, BARRIER, SHUFFLE, BALLOT, MATCH, ACTIVE };

struct State {
  uint3 thread, block, block_size, grid_size;
  unsigned lane;
  unsigned until_preemption;
  void* fiber;
  Word (*suspend)(void** fiber, Operation, unsigned mask, Word value, unsigned source);
};

State state __attribute__((section(".data")));

struct Kernel {
  const char* name;
  void (*run)(void* const* arguments);
  const unsigned* argument_sizes;
  unsigned argument_count;
  unsigned most_threads;
};

struct Exports {
  const Kernel* kernels;
  size_t kernel_count;
  const size_t* static_shared_bytes = emulator_static_shared;
  State* state = &emulator::state;
  char* shared_start = __bss_start;
  char* shared_end = _end;
  char* dynamic_shared = emulator_dynamic_shared;
};

inline Word suspend(Operation operation, unsigned mask = 0, Word value = 0, unsigned source = 0) {
  return state.suspend(&state.fiber, operation, mask, value, source);
}

// Now and then lets other threads run, where the order of threads can matter.
__attribute__((noinline)) inline void preempt() {
  if (--state.until_preemption == 0) suspend(YIELD);
}

template <auto kernel, class... Arguments>
struct Launcher {
  static constexpr unsigned SIZES[] = {sizeof(Arguments)..., 0};

  static constexpr size_t packed_size() {
    size_t size = 0;
    ((size += -size % alignof(Arguments) + sizeof(Arguments)), ...);
    return size;
  }
  static_assert(packed_size() <= 4096, "a kernel takes at most 4096 bytes of arguments");

  template <int... I>
  static void run(void* const* arguments) {
    kernel(*(Arguments*)arguments[I]...);
  }
};

// The parameters after `name` are those of `__launch_bounds__`.
template <auto kernel, class... Arguments>
constexpr Kernel describe(void (*)(Arguments...), const char* name, unsigned threads, int = 0) {
  typedef Launcher<kernel, Arguments...> L;
  return {name, L::template run<__integer_pack((int)sizeof...(Arguments))...>, L::SIZES,
          sizeof...(Arguments), threads};
}

}  // namespace emulator

#define threadIdx (emulator::state.thread)
#define blockIdx (emulator::state.block)
#define blockDim (emulator::state.block_size)
#define gridDim (emulator::state.grid_size)
constexpr int warpSize = 32;
