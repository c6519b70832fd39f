// Elementwise functions and reductions on vectors, exact to about 1e-7.
#pragma once

#include "../dense/product.h"
#include "kernels.h"

namespace endoshot::vit {
namespace {

using namespace dense;

inline Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }
inline INLINED Vec larger(Vec a, Vec b) { return a > b ? a : b; }  // b, if either is a NaN
inline INLINED Vec smaller(Vec a, Vec b) { return a < b ? a : b; }
inline INLINED Vec magnitude(Vec x) { return (Vec)((Ints)x & 0x7fffffff); }

inline INLINED Ints lane_numbers() {
  Ints numbers;
  UNROLLED for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// Lane i gets lane i ^ distance.
inline INLINED Vec swapped(Vec x, int distance) {
#ifdef __clang__
  Vec other;
  UNROLLED for (int lane = 0; lane < kLanes; ++lane) other[lane] = x[lane ^ distance];
  return other;
#else
  return __builtin_shuffle(x, lane_numbers() ^ distance);
#endif
}

// Both give their result in every lane.
inline INLINED Vec sum_of_lanes(Vec x) {
  UNROLLED for (int distance = 1; distance < kLanes; distance *= 2) x += swapped(x, distance);
  return x;
}
inline INLINED Vec largest_lane(Vec x) {
  UNROLLED for (int distance = 1; distance < kLanes; distance *= 2) x = larger(x, swapped(x, distance));
  return x;
}

// 2^x = 2^n * 2^f, with n the nearest whole number and Taylor's series for f. It levels off at 2^-64 and 2^64,
// so that no later product is a denormal, which is slow.
inline INLINED Vec power_of_two(Vec x) {
  constexpr float kRounds = 0x1.8p23f;  // adding this leaves n in the lowest bits
  x = smaller(Vec{} + 64, larger(Vec{} - 64, x));
  const Vec shifted = x + kRounds, f = x - (shifted - kRounds);
  const Vec high = 5.55041087e-2f + f * (9.61812911e-3f + f * (1.33335581e-3f + f * 1.54035304e-4f));
  return (1 + f * (6.93147181e-1f + f * (2.40226507e-1f + f * high))) * (Vec)(((Words)shifted + 127) << 23);
}

constexpr float kLog2E = 1.44269504f;

inline INLINED Vec times_sigmoid(Vec x, Vec of) { return x / (1 + power_of_two(-kLog2E * of)); }

// x * Phi(x), with the tail of the normal distribution by formula 26.2.17 of Abramowitz and Stegun.
inline INLINED Vec gelu(Vec x) {
  const Vec t = 1 / (1 + 0.2316419f * magnitude(x));
  const Vec series =
      t * (0.319381530f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
  return relu(x) - 0.39894228f * magnitude(x) * series * power_of_two(-0.5f * kLog2E * x * x);
}

template <Activation kind>
inline INLINED Vec activated(Vec x) {
  if constexpr (kind == Activation::kGelu) return gelu(x);
  if constexpr (kind == Activation::kGeluTanh) return times_sigmoid(x, x * (1.59576912f + 7.13548163e-2f * x * x));
  if constexpr (kind == Activation::kQuickGelu) return times_sigmoid(x, 1.702f * x);
  return x;
}

// Copies `count` floats, and fills up to `padded` with zeros.
inline void copy_padded(const float* from, Index count, float* to, Index padded) {
  __builtin_memcpy(to, from, count * sizeof(float));
  zero(to + count, padded - count);
}

}  // namespace
}  // namespace endoshot::vit
