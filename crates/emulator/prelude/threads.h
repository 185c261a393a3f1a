// Barriers, warp operations, fences and atomics.

namespace emulator {

// The low half counts the threads whose predicate holds, and the high half the others.
inline Word barrier(bool predicate) { return suspend(BARRIER, 0, predicate); }

template <class T>
Word word_of(T value) {
  static_assert(sizeof(T) <= sizeof(Word), "a warp exchanges at most 8 bytes at a time");
  Word word = 0;
  __builtin_memcpy(&word, &value, sizeof value);
  return word;
}

// Reads lane `source` of this lane's group of `width`, or this lane if there is no such lane.
template <class T>
T shuffle(unsigned mask, T value, unsigned source, unsigned width) {
  source = source < width ? (state.lane & -width) + source : state.lane;
  Word word = suspend(SHUFFLE, mask, word_of(value), source);
  __builtin_memcpy(&value, &word, sizeof value);
  return value;
}

template <class T>
void check_alignment(const T* address) {
  if ((size_t)address % sizeof(T)) __builtin_trap();
}

// Kernels on other streams run on other host threads, so this must really be atomic.
template <class T, class Change>
T update(T* address, Change change) {
  check_alignment(address);
  preempt();
  T old = *(volatile T*)address, changed;
  do {
    changed = change(old);
  } while (!__atomic_compare_exchange(address, &old, &changed, false, __ATOMIC_SEQ_CST,
                                      __ATOMIC_SEQ_CST));
  preempt();
  return old;
}

// `T`, in a parameter that takes no part in deducing it.
template <class T>
using Same = decltype(T());

template <class T, class... Allowed>
constexpr bool one_of = (__is_same(T, Allowed) || ...);

}  // namespace emulator

#define __syncthreads() ((void)emulator::barrier(false))
#define __syncthreads_count(...) ((int)emulator::barrier(__VA_ARGS__))
#define __syncthreads_or(...) ((int)(__syncthreads_count(__VA_ARGS__) != 0))
#define __syncthreads_and(...) ((int)(emulator::barrier(__VA_ARGS__) >> 32 == 0))
#define __activemask() ((unsigned)emulator::suspend(emulator::ACTIVE, 0, __COUNTER__))
#define __nanosleep(...) ((void)(__VA_ARGS__), (void)emulator::suspend(emulator::YIELD))
#define __trap() (emulator::suspend(emulator::TRAP), __builtin_unreachable())
#define __threadfence() (__atomic_thread_fence(__ATOMIC_SEQ_CST), emulator::preempt())
#define __threadfence_system() __threadfence()
#define __threadfence_block() emulator::preempt()

inline unsigned __ballot_sync(unsigned mask, int predicate) {
  return emulator::suspend(emulator::BALLOT, mask, predicate != 0);
}
inline int __any_sync(unsigned mask, int predicate) { return __ballot_sync(mask, predicate) != 0; }
inline int __all_sync(unsigned mask, int predicate) { return !__any_sync(mask, !predicate); }
inline void __syncwarp(unsigned mask = ~0u) { __ballot_sync(mask, 0); }

template <class T>
unsigned __match_any_sync(unsigned mask, T value) {
  return emulator::suspend(emulator::MATCH, mask, emulator::word_of(value));
}

#define EMULATE_SHUFFLE(name, source)                             \
  template <class T>                                              \
  auto name(unsigned mask, T value, unsigned n, int width = 32) { \
    unsigned lane = emulator::state.lane % width;                 \
    return emulator::shuffle(mask, +value, source, width);        \
  }
EMULATE_SHUFFLE(__shfl_sync, n % width)
EMULATE_SHUFFLE(__shfl_up_sync, lane - n % 32)
EMULATE_SHUFFLE(__shfl_down_sync, lane + n % 32)
EMULATE_SHUFFLE(__shfl_xor_sync, lane ^ n)

// The last arguments are the types that CUDA offers the operation for.
#define EMULATE_ATOMIC(name, result, ...)                                      \
  template <class T>                                                           \
  T name(T* address, emulator::Same<T> value) {                                \
    static_assert(emulator::one_of<T, __VA_ARGS__>, "CUDA lacks this " #name); \
    return emulator::update(address, [=](T old) -> T { return result; });      \
  }
EMULATE_ATOMIC(atomicAdd, old + value, int, unsigned, unsigned long long, float, double)
EMULATE_ATOMIC(atomicSub, old - value, int, unsigned)
EMULATE_ATOMIC(atomicExch, value, int, unsigned, unsigned long long, float)
EMULATE_ATOMIC(atomicMin, value < old ? value : old, int, unsigned, long long, unsigned long long)
EMULATE_ATOMIC(atomicMax, value > old ? value : old, int, unsigned, long long, unsigned long long)
EMULATE_ATOMIC(atomicAnd, (old & value), int, unsigned, long long, unsigned long long)
EMULATE_ATOMIC(atomicOr, old | value, int, unsigned, long long, unsigned long long)
EMULATE_ATOMIC(atomicXor, old ^ value, int, unsigned, long long, unsigned long long)
EMULATE_ATOMIC(atomicInc, old >= value ? 0 : old + 1, unsigned)
EMULATE_ATOMIC(atomicDec, old == 0 || old > value ? value : old - 1, unsigned)

template <class T>
T atomicCAS(T* address, emulator::Same<T> expected, emulator::Same<T> value) {
  static_assert(emulator::one_of<T, unsigned short, int, unsigned, unsigned long long>,
                "CUDA lacks this atomicCAS");
  return emulator::update(address, [=](T old) { return old == expected ? value : old; });
}

#define atomicAdd_block atomicAdd
#define atomicSub_block atomicSub
#define atomicExch_block atomicExch
#define atomicMin_block atomicMin
#define atomicMax_block atomicMax
#define atomicAnd_block atomicAnd
#define atomicOr_block atomicOr
#define atomicXor_block atomicXor
#define atomicInc_block atomicInc
#define atomicDec_block atomicDec
#define atomicCAS_block atomicCAS

template <class T>
T __ldg(const T* address) {
  emulator::check_alignment(address);
  return *address;
}

template <class T>
void __stcg(T* address, emulator::Same<T> value) {
  emulator::check_alignment(address);
  *address = value;
}

#define __ldca __ldg
#define __ldcg __ldg
#define __ldcs __ldg
#define __ldcv __ldg
#define __ldlu __ldg
#define __stcs __stcg
#define __stwb __stcg
#define __stwt __stcg
