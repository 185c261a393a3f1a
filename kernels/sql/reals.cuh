// CUDA's functions are within 2 ulps, also where the true result is a double. These give that one.
#pragma once
#include "floats.cuh"

namespace sql {

// Also gives a whole number for the double that is nearest to a negative power of ten.
BULKY f64 exact_log10(f64 x) {
  const f64 result = log10(x), whole = rint(result);
  if (!(fabs(result - whole) < 0x1p-40 && fabs(whole) <= 22)) return result;
  f64 power = 1;
  for (int i = fabs(whole); i > 0; i--) power *= 10;
  return x == (whole < 0 ? 1 / power : power) ? whole + 0.0 : result;
}

BULKY f64 exact_log2(f64 x) {
  int exponent;
  return frexp(x, &exponent) == 0.5 ? exponent - 1 : log2(x);
}

// An exact root has at most 18 bits.
BULKY f64 exact_cbrt(f64 x) {
  const f64 result = cbrt(x),
            rounded = bit_cast<f64>((bit_cast<u64>(result) + (1ull << 34)) >> 35 << 35);
  return x != 0 && fma(rounded * rounded, rounded, -x) == 0 && fabs(x) > 0x1p-900 ? rounded
                                                                                  : result;
}

// A power is exact only if exact square roots make its exponent whole. That is then below 64,
// unless the base is a power of two.
__device__ __noinline__ inline f64 exact_pow(f64 x, f64 y) {
  f64 base = x, times = y;
  for (int i = 0; i < 10 && times != rint(times); i++, times *= 2) {
    const f64 root = sqrt(base);
    if (fma(root, root, -base) != 0 || (base < 0x1p-900 && root * root != base)) return pow(x, y);
    base = root;
  }
  int exponent;
  const f64 fraction = frexp(base, &exponent);
  const int count = fabs(times) <= 4096 ? (int)fabs(times) : 0;
  if (count == 0 || count != fabs(times) || base == 0 || !(fabs(fraction) < 1)) return pow(x, y);
  if (fabs(fraction) == 0.5)
    return ldexp(base < 0 && count % 2 ? -1.0 : 1.0, (exponent - 1) * (int)times);
  if (times < 0 || count >= 64) return pow(x, y);
  // The product is held as the sum of two doubles.
  f64 high = fraction, low = 0;
  for (int i = 1; i < count; i++) {
    const f64 product = high * fraction;
    low = fma(high, fraction, -product) + low * fraction, high = product;
  }
  return ldexp(high + low, exponent * count);
}

}  // namespace sql
