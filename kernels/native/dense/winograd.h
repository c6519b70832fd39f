// The transforms of Winograd's F(4 x 4, 3 x 3), at the points 0, 1, -1, 2, -2 and infinity:
//   output tile = A' [(G w G') * (B' input B)] A,
// which takes 36 products for the 144 of a direct convolution.
#pragma once

#include "simd.h"

namespace endoshot::dense {
namespace {

constexpr Index kTile = 4, kSpan = 6, kPoints = kSpan * kSpan;

struct Input {  // B'
  static constexpr int kIn = 6, kOut = 6;
  static INLINED void apply(const Vec* d, Vec* t) {
    const Vec a = d[4] - 4 * d[2], b = d[3] - 4 * d[1], c = d[4] - d[2], e = d[3] - d[1];
    t[0] = c + 4 * (d[0] - d[2]), t[1] = a + b, t[2] = a - b;
    t[3] = c + 2 * e, t[4] = c - 2 * e, t[5] = d[5] - d[3] - 4 * e;
  }
};

struct Weight {  // G
  static constexpr int kIn = 3, kOut = 6;
  static INLINED void apply(const Vec* w, Vec* t) {
    const Vec a = (w[0] + w[2]) * (-1.f / 6), b = w[1] * (1.f / 6), c = w[0] * (1.f / 24) + w[2] * (1.f / 6);
    t[0] = w[0] * .25f, t[1] = a - b, t[2] = a + b, t[3] = c + .5f * b, t[4] = c - .5f * b, t[5] = w[2];
  }
};

struct WeightAdjoint {  // G'
  static constexpr int kIn = 6, kOut = 3;
  static INLINED void apply(const Vec* u, Vec* w) {
    const Vec a = (u[1] + u[2]) * (1.f / 6), b = (u[3] + u[4]) * (1.f / 6);
    w[0] = (u[0] + b) * .25f - a, w[1] = (u[2] - u[1]) * (1.f / 6) + (u[3] - u[4]) * (1.f / 12),
    w[2] = b - a + u[5];
  }
};

struct Output {  // A'
  static constexpr int kIn = 6, kOut = 4;
  static INLINED void apply(const Vec* m, Vec* y) {
    const Vec a = m[1] + m[2], b = m[1] - m[2], c = m[3] + m[4], d = m[3] - m[4];
    y[0] = m[0] + a + c, y[1] = b + 2 * d, y[2] = a + 4 * c, y[3] = b + 8 * d + m[5];
  }
};

struct OutputAdjoint {  // A
  static constexpr int kIn = 4, kOut = 6;
  static INLINED void apply(const Vec* y, Vec* m) {
    const Vec a = y[0] + y[2], b = y[1] + y[3], c = y[0] + 4 * y[2], d = y[1] + 4 * y[3];
    m[0] = y[0], m[1] = a + b, m[2] = a - b, m[3] = c + 2 * d, m[4] = c - 2 * d, m[5] = y[3];
  }
};

// Applies a transform down the columns and along the rows of load(i, j), into store(i, j, value).
template <typename T, typename Load, typename Store>
inline INLINED void transform(Load load, Store store) {
  Vec half[T::kOut][T::kIn], in[T::kIn], out[T::kOut];
  UNROLLED for (int j = 0; j < T::kIn; ++j) {
    UNROLLED for (int i = 0; i < T::kIn; ++i) in[i] = load(i, j);
    T::apply(in, out);
    UNROLLED for (int i = 0; i < T::kOut; ++i) half[i][j] = out[i];
  }
  UNROLLED for (int i = 0; i < T::kOut; ++i) {
    T::apply(half[i], out);
    UNROLLED for (int j = 0; j < T::kOut; ++j) store(i, j, out[j]);
  }
}

// The 36 points of a transformed vector, `step` floats apart.
inline auto from_points(const float* at, Index step) {
  return [=](int i, int j) INLINED { return vec(at + (i * kSpan + j) * step); };
}

inline auto to_points(float* at, Index step) {
  return [=](int i, int j, Vec value) INLINED { vec(at + (i * kSpan + j) * step) = value; };
}

}  // namespace
}  // namespace endoshot::dense
