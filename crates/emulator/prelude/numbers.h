// Vector types, bit operations, conversions and mathematics.
//
// Nearly all are macros or templates, which cost a program that does not use them no time.

#define memcpy __builtin_memcpy
#define memset __builtin_memset

namespace emulator {

template <class T>
struct alignas(2 * sizeof(T)) Vector2 {
  T x, y;
};

template <class T>
struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) Vector4 {
  T x, y, z, w;
};

template <class Vector, class... T>
Vector make(T... values) {
  return {(decltype(Vector::x))values...};
}

template <class To, class From>
To reinterpret(Same<From> from) {
  return __builtin_bit_cast(To, from);
}

// A card's conversion to an integer saturates. It gives 0 for a float NaN that becomes a 32-bit
// integer, and the top bit alone for any other NaN.
template <class To, class From>
To saturate(From x) {
  constexpr To TOP = (To)1 << (8 * sizeof(To) - 1), LEAST = TOP < 0 ? TOP : 0, MOST = ~LEAST;
  if (x != x) return sizeof(From) == 4 && sizeof(To) == 4 ? 0 : TOP;
  return x <= (From)LEAST ? LEAST : x >= (From)MOST ? MOST : (To)x;
}

template <class T>
int leading_zeros(Same<T> x) {
  return x ? __builtin_clzll(x) - 64 + 8 * sizeof x : 8 * sizeof x;
}

template <class T>
T reverse_bits(Same<T> x) {
  T reversed = 0;
  for (size_t i = 0; i < 8 * sizeof x; i++) reversed = reversed << 1 | (x >> i & 1);
  return reversed;
}

template <class T, class Wide>
T multiply_high(Same<T> a, Same<T> b) {
  return (Wide)a * b >> 8 * sizeof(T);
}

inline Word join(unsigned low, unsigned high) { return (Word)high << 32 | low; }

}  // namespace emulator

#define EMULATE_VECTORS(name, T)        \
  typedef emulator::Vector2<T> name##2; \
  typedef emulator::Vector4<T> name##4;
EMULATE_VECTORS(char, signed char)
EMULATE_VECTORS(uchar, unsigned char)
EMULATE_VECTORS(short, short)
EMULATE_VECTORS(ushort, unsigned short)
EMULATE_VECTORS(int, int)
EMULATE_VECTORS(uint, unsigned)
EMULATE_VECTORS(longlong, long long)
EMULATE_VECTORS(ulonglong, unsigned long long)
EMULATE_VECTORS(float, float)
EMULATE_VECTORS(double, double)
#define make_int2 emulator::make<int2>
#define make_int4 emulator::make<int4>
#define make_uint2 emulator::make<uint2>
#define make_uint4 emulator::make<uint4>
#define make_longlong2 emulator::make<longlong2>
#define make_ulonglong2 emulator::make<ulonglong2>
#define make_float2 emulator::make<float2>
#define make_float4 emulator::make<float4>
#define make_double2 emulator::make<double2>

#define __popc __builtin_popcount
#define __popcll __builtin_popcountll
#define __ffs __builtin_ffs
#define __ffsll __builtin_ffsll
#define __clz emulator::leading_zeros<unsigned>
#define __clzll emulator::leading_zeros<emulator::Word>
#define __brev emulator::reverse_bits<unsigned>
#define __brevll emulator::reverse_bits<emulator::Word>
#define __mulhi (emulator::multiply_high<int, long long>)
#define __umulhi (emulator::multiply_high<unsigned, emulator::Word>)
#define __mul64hi (emulator::multiply_high<long long, __int128>)
#define __umul64hi (emulator::multiply_high<emulator::Word, unsigned __int128>)

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned result = 0;
  for (int i = 0; i < 4; i++)
    result |= (emulator::join(low, high) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

#define EMULATE_FUNNEL(name, result)                           \
  template <class = void>                                      \
  unsigned name(unsigned low, unsigned high, unsigned shift) { \
    return emulator::join(low, high) result;                   \
  }
EMULATE_FUNNEL(__funnelshift_l, << shift % 32 >> 32)
EMULATE_FUNNEL(__funnelshift_r, >> shift % 32)
EMULATE_FUNNEL(__funnelshift_lc, << (shift < 32 ? shift : 32) >> 32)
EMULATE_FUNNEL(__funnelshift_rc, >> (shift < 32 ? shift : 32))

#define __float_as_int (emulator::reinterpret<int, float>)
#define __float_as_uint (emulator::reinterpret<unsigned, float>)
#define __int_as_float (emulator::reinterpret<float, int>)
#define __uint_as_float (emulator::reinterpret<float, unsigned>)
#define __double_as_longlong (emulator::reinterpret<long long, double>)
#define __longlong_as_double (emulator::reinterpret<double, long long>)
#define __double2hiint(...) ((int)(__double_as_longlong(__VA_ARGS__) >> 32))
#define __double2loint(...) ((int)__double_as_longlong(__VA_ARGS__))
#define __hiloint2double(high, low) __longlong_as_double(emulator::join(low, high))

#define EMULATE_ROUNDING(name, From, To, rounding)             \
  template <class T = From>                                    \
  To name(emulator::Same<T> x) {                               \
    return emulator::saturate<To, T>(__builtin_##rounding(x)); \
  }
#define EMULATE_CONVERSIONS(Float, name, Integer)                  \
  EMULATE_ROUNDING(__##Float##2##name##_rn, Float, Integer, rint)  \
  EMULATE_ROUNDING(__##Float##2##name##_rz, Float, Integer, trunc) \
  EMULATE_ROUNDING(__##Float##2##name##_rd, Float, Integer, floor) \
  EMULATE_ROUNDING(__##Float##2##name##_ru, Float, Integer, ceil)  \
  template <class T = Integer>                                     \
  Float __##name##2##Float##_rn(emulator::Same<T> x) {             \
    return x;                                                      \
  }
EMULATE_CONVERSIONS(float, int, int)
EMULATE_CONVERSIONS(float, uint, unsigned)
EMULATE_CONVERSIONS(float, ll, long long)
EMULATE_CONVERSIONS(float, ull, unsigned long long)
EMULATE_CONVERSIONS(double, int, int)
EMULATE_CONVERSIONS(double, uint, unsigned)
EMULATE_CONVERSIONS(double, ll, long long)
EMULATE_CONVERSIONS(double, ull, unsigned long long)
#define __double2float_rn(...) ((float)(double)(__VA_ARGS__))

#define EMULATE_ARITHMETIC(name, T, operator) \
  template <class = void>                     \
  T name(T a, T b) {                          \
    return a operator b;                      \
  }
EMULATE_ARITHMETIC(__dadd_rn, double, +)
EMULATE_ARITHMETIC(__dsub_rn, double, -)
EMULATE_ARITHMETIC(__dmul_rn, double, *)
EMULATE_ARITHMETIC(__ddiv_rn, double, /)
EMULATE_ARITHMETIC(__fadd_rn, float, +)
EMULATE_ARITHMETIC(__fsub_rn, float, -)
EMULATE_ARITHMETIC(__fmul_rn, float, *)
EMULATE_ARITHMETIC(__fdiv_rn, float, /)
#define __fma_rn __builtin_fma
#define __fmaf_rn __builtin_fmaf

#define EMULATE_MATH(name)                                   \
  template <class... T>                                      \
  float name##f(T... x) {                                    \
    return __builtin_##name##f(x...);                        \
  }                                                          \
  template <class... T>                                      \
  auto name(T... x) {                                        \
    if constexpr (__is_same(decltype((0 + ... + x)), float)) \
      return __builtin_##name##f(x...);                      \
    else                                                     \
      return __builtin_##name(x...);                         \
  }
EMULATE_MATH(sqrt)
EMULATE_MATH(fabs)
EMULATE_MATH(floor)
EMULATE_MATH(ceil)
EMULATE_MATH(round)
EMULATE_MATH(rint)
EMULATE_MATH(trunc)
EMULATE_MATH(fmod)
EMULATE_MATH(fma)
EMULATE_MATH(fmin)
EMULATE_MATH(fmax)
EMULATE_MATH(ldexp)
EMULATE_MATH(scalbn)
EMULATE_MATH(copysign)
EMULATE_MATH(exp)
EMULATE_MATH(exp2)
EMULATE_MATH(log)
EMULATE_MATH(log2)
EMULATE_MATH(log10)
EMULATE_MATH(pow)
EMULATE_MATH(sin)
EMULATE_MATH(cos)
EMULATE_MATH(tan)
EMULATE_MATH(asin)
EMULATE_MATH(acos)
EMULATE_MATH(atan)
EMULATE_MATH(atan2)
// The C library's is up to 4 ulps off for a double, where CUDA's is within 1.
template <class T>
T cbrt(T x) {
  return __builtin_cbrtl(x);
}
#define frexp __builtin_frexp
#define frexpf __builtin_frexpf
#define llabs __builtin_llabs

#define EMULATE_TEST(name)      \
  template <class T>            \
  bool name(T x) {              \
    return __builtin_##name(x); \
  }
EMULATE_TEST(isnan)
EMULATE_TEST(isinf)
EMULATE_TEST(isfinite)
EMULATE_TEST(signbit)

template <class A, class B>
auto min(A a, B b) -> decltype(a + b) {
  return b < a || a != a ? b : a;
}

template <class A, class B>
auto max(A a, B b) -> decltype(a + b) {
  return b > a || a != a ? b : a;
}

template <class T>
auto abs(T x) {
  return x <= 0 ? 0 - x : x;
}
