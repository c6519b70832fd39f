// The matrix product under every convolution. It hands each finished row to its caller while that is still in
// registers, which is where masks, sums and accumulation are fused in. A library's product could not.
#pragma once

#include "simd.h"

namespace endoshot::dense {
namespace {

constexpr Index kPanel = 2 * kLanes;  // 6 rows of 2 vectors, with 3 operands, fill AVX2's 16 registers

// Element (i, k) of the left operand lies at data[i * row + k * step], so a transposed one needs no copy.
struct Left {
  const float* data;
  Index row, step;
};

// A panel of kPanel columns, with `step` floats between its rows.
struct Right {
  const float* data;
  Index step = kPanel;
};

template <int Rows, typename Before, typename Finish>
inline INLINED void product_rows(Index first, Index depth, Left a, Right b, Before before, Finish finish) {
  Vec sums[Rows][2] = {};
  UNROLLED for (int i = 0; i < Rows; ++i) before(first + i);
  const float *left = a.data + first * a.row, *right = b.data;
#pragma GCC unroll 4
  for (Index k = 0; k < depth; ++k, left += a.step, right += b.step) {
    const Vec low = vec(right), high = vec(right + kLanes);
    UNROLLED for (int i = 0; i < Rows; ++i) {
      sums[i][0] += left[i * a.row] * low;
      sums[i][1] += left[i * a.row] * high;
    }
  }
  UNROLLED for (int i = 0; i < Rows; ++i) {
    finish(first + i, 0, sums[i][0]);
    finish(first + i, 1, sums[i][1]);
  }
}

// [rows, depth] times one panel. Calls finish(row, half, sums) for both vectors of each row, and before(row)
// ahead of that row's arithmetic, early enough for a prefetch to arrive.
template <typename Before, typename Finish>
__attribute__((noinline)) void product(Index rows, Index depth, Left a, Right b, Before before,
                                       Finish finish) {
  Index i = 0;
  for (; rows - i >= 6 && rows - i != 8; i += 6) product_rows<6>(i, depth, a, b, before, finish);
  for (; rows - i >= 4; i += 4) product_rows<4>(i, depth, a, b, before, finish);
  for (; i < rows; ++i) product_rows<1>(i, depth, a, b, before, finish);
}

constexpr auto nothing = [](Index) {};

inline auto store_to(float* out, Index stride) {
  return [=](Index row, Index half, Vec sums) INLINED { vec(out + row * stride + half * kLanes) = sums; };
}

inline auto add_to(float* out, Index stride) {
  return [=](Index row, Index half, Vec sums) INLINED { vec(out + row * stride + half * kLanes) += sums; };
}

// The transpose of w [columns, depth] as panels [columns / kPanel, depth, kPanel].
inline const float* transposed_panels(Team& team, const float* w, Index columns, Index depth) {
  using Four = float __attribute__((vector_size(16), aligned(4)));
  float* panels = team.scratch(columns * depth);
  in_shares(team, columns / kPanel, [=](Index, Index begin, Index end) {
    for (Index panel = begin; panel < end; ++panel) {
      const float* from = w + panel * kPanel * depth;
      float* to = panels + panel * kPanel * depth;
      for (Index k = 0; k + 4 <= depth; k += 4) {
        for (Index j = 0; j < kPanel; j += 4) {
          Four r[4];
          UNROLLED for (int i = 0; i < 4; ++i) r[i] =
              *reinterpret_cast<const Four*>(from + (j + i) * depth + k);
          UNROLLED for (int i = 0; i < 4; ++i) {
            *reinterpret_cast<Four*>(to + (k + i) * kPanel + j) = Four{r[0][i], r[1][i], r[2][i], r[3][i]};
          }
        }
      }
      for (Index k = depth - depth % 4; k < depth; ++k) {
        for (Index j = 0; j < kPanel; ++j) to[k * kPanel + j] = from[j * depth + k];
      }
    }
  });
  return panels;
}

}  // namespace
}  // namespace endoshot::dense
