// Vectors of LANES floats, and matrices whose rows are padded with zeros so that no loop over them has a tail.
#pragma once

#include "steps.h"

#define INLINED inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

namespace endoshot::heads {
namespace {

constexpr Index kLanes = LANES;
using Vec = float __attribute__((vector_size(4 * LANES), aligned(4)));

constexpr Index min(Index a, Index b) { return a < b ? a : b; }
constexpr Index round_up(Index a, Index b) { return (a + b - 1) / b * b; }
INLINED Vec& vec(float* at) { return *reinterpret_cast<Vec*>(at); }
INLINED Vec vec(const float* at) { return *reinterpret_cast<const Vec*>(at); }

// Weights are not padded. Unless `kWhole`, only the first `count` floats are theirs, which may be none.
template <bool kWhole>
INLINED Vec load(const float* at, Index count) {
  if (kWhole || count >= kLanes) return vec(at);
  Vec some{};
  for (Index i = 0; i < count; ++i) some[i] = at[i];
  return some;
}

template <bool kWhole>
INLINED void store(float* at, Index count, Vec value) {
  if (kWhole || count >= kLanes)
    vec(at) = value;
  else
    for (Index i = 0; i < count; ++i) at[i] = value[i];
}

INLINED Vec root(Vec x) {
#pragma omp simd
  for (Index i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
}

// Every second lane of a and then of b, from `first` on.
INLINED Vec alternate(Vec a, Vec b, int first) {
  using Ints = int32_t __attribute__((vector_size(4 * LANES)));
  Ints lanes{};
  UNROLLED for (int i = 0; i < kLanes; ++i) lanes[i] = 2 * i + first;
#ifdef __clang__
  Vec picked{};
  for (int i = 0; i < kLanes; ++i) picked[i] = lanes[i] < kLanes ? a[lanes[i]] : b[lanes[i] - kLanes];
  return picked;
#else
  return __builtin_shuffle(a, b, lanes);
#endif
}

// Lane i of the result is the sum over all lanes of parts[i].
template <Index kCount = kLanes>
INLINED Vec sums_of_each(Vec* parts) {
  if constexpr (kCount == 1) {
    return parts[0];
  } else {
    UNROLLED for (Index i = 0; i < kCount / 2; ++i)
      parts[i] = alternate(parts[2 * i], parts[2 * i + 1], 0) + alternate(parts[2 * i], parts[2 * i + 1], 1);
    return sums_of_each<kCount / 2>(parts);
  }
}

struct Rows {
  Rows() = default;
  // The extra line keeps rows whose length is a power of two out of one another's cache sets.
  Rows(Scratch& scratch, Index count, Index length)
      : count(count),
        length(length),
        stride(round_up(length, kPadding) + 16),
        data(scratch.zeros(round_up(count, kSamples) * stride)) {}

  float* operator[](Index row) const { return data + row * stride; }
  void clear() const { __builtin_memset(data, 0, count * stride * sizeof(float)); }
  void fill(const float* dense) const {
    for (Index row = 0; row < count; ++row)
      __builtin_memcpy((*this)[row], dense + row * length, length * sizeof(float));
  }

  Index count, length, stride;
  float* data;
};

// Of padded rows.
inline float dot(const float* a, const float* b, Index length) {
  Vec parts[4] = {};
  for (Index i = 0; i < length; i += 4 * kLanes)
    UNROLLED for (Index k = 0; k < 4; ++k) parts[k] += vec(a + i + k * kLanes) * vec(b + i + k * kLanes);
  const Vec all = (parts[0] + parts[1]) + (parts[2] + parts[3]);
  float sum = 0;
  for (Index i = 0; i < kLanes; ++i) sum += all[i];
  return sum;
}

inline void add_scaled(float* to, float factor, const float* from, Index length) {
  for (Index i = 0; i < length; i += kLanes) vec(to + i) += factor * vec(from + i);
}

}  // namespace
}  // namespace endoshot::heads
