// Vectors of LANES floats, and the division of work among threads.
#pragma once

#include "kernels.h"

#define INLINED __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 24")

namespace endoshot::dense {
namespace {

constexpr Index kLanes = LANES;
constexpr Index kLine = 16;  // floats in a cache line
using Vec = float __attribute__((vector_size(4 * LANES), aligned(4)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Bytes = uint8_t __attribute__((vector_size(LANES), aligned(1)));

inline Vec& vec(float* at) { return *reinterpret_cast<Vec*>(at); }
inline Vec vec(const float* at) { return *reinterpret_cast<const Vec*>(at); }
inline Vec relu(Vec x) { return x < 0 ? Vec{} : x; }  // this way round, a NaN stays one
inline void zero(float* at, Index count) { __builtin_memset(at, 0, count * sizeof(float)); }
inline void prefetch(const void* at) { __builtin_prefetch(at, 0, 2); }
constexpr Index min(Index a, Index b) { return a < b ? a : b; }
constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

inline Index pixels(const auto& map) { return map.frames * map.height * map.width; }
inline auto* pixel(const auto& map, Index row) { return map.data + row * map.stride; }
inline auto* pixel(const auto& map, Index frame, Index y, Index x) {
  return pixel(map, (frame * map.height + y) * map.width + x);
}
inline bool inside(const auto& map, Index y, Index x) {
  return y >= 0 && y < map.height && x >= 0 && x < map.width;
}

// Calls work(share, begin, end) for each thread's share of [0, count), empty ones too.
template <typename Work>
void in_shares(const Team& team, Index count, Work work) {
  const Index shares = team.threads;
#pragma omp parallel for num_threads(shares) schedule(static, 1) if (shares > 1)
  for (Index share = 0; share < shares; ++share)
    work(share, count * share / shares, count * (share + 1) / shares);
}

// Scratch memory of the same size for each share.
struct PerShare {
  PerShare(Team& team, Index floats)
      : size(ceil_div(floats, kLine) * kLine), shares(team.threads), data(team.scratch(size * shares)) {}

  float* operator[](Index share) const { return data + share * size; }

  // The vector at `offset`, summed over the shares in their order.
  Vec total(Index offset) const {
    Vec sum = vec(data + offset);
    for (Index share = 1; share < shares; ++share) sum += vec(data + share * size + offset);
    return sum;
  }

  Index size, shares;
  float* data;
};

// Calls work(share, first, length) for runs of at most `run` that cover [0, count). With `helping`, a thread
// that has finished its share takes runs of the others, so that one slow core does not hold up the rest. That
// is only for work that sums nothing per share.
template <typename Work>
void in_runs(Team& team, Index count, Index run, bool helping, Work work) {
  const Index shares = team.threads;
  const PerShare cursors(team, kLine);
  const auto cursor = [&](Index share) { return reinterpret_cast<Index*>(cursors[share]); };
  for (Index share = 0; share < shares; ++share) *cursor(share) = count * share / shares;
  in_shares(team, shares, [&](Index share, Index, Index) {
    for (Index i = 0; i < (helping ? shares : 1); ++i) {
      const Index owner = (share + i) % shares, end = count * (owner + 1) / shares;
      for (Index first; (first = __atomic_fetch_add(cursor(owner), run, __ATOMIC_RELAXED)) < end;) {
        work(share, first, min(run, end - first));
      }
    }
  });
}

}  // namespace
}  // namespace endoshot::dense
