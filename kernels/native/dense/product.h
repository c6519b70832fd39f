// The matrix product under every convolution. It hands each finished row to its caller while that is still in
// registers, which is where masks, sums and accumulation are fused in. A library's product could not.
#pragma once

#include "element.h"
#ifdef AMX
#include "tiles.h"
#endif

namespace endoshot::dense {
namespace {

// A register tile is kTileRows rows of 2 vectors. With its operands it fills AVX2's 16 registers, or
// AVX-512's 32. Its height decides no sum's order.
constexpr Index kPanel = 2 * kLanes;
constexpr int kTileRows = kLanes == 16 ? 12 : 6;

// A distance that is known when compiling, and so needs no register for each row of a tile.
template <Index N>
struct Fixed {
  constexpr operator Index() const { return N; }
};

// Word (i, k) of the left operand lies at data[i * row + k * step], so a transposed one needs no copy.
template <typename Row, typename Step = Fixed<1>>
struct Left {
  const Word* data;
  Row row = {};
  Step step = {};
};

// A panel of kPanel columns, with `step` words between its rows.
struct Right {
  const Word* data;
  Index step = kPanel;
};

// One step of a product of floats, whatever the maps are.
constexpr auto in_fp32 = [](Vec sums, Word a, Words b) INLINED { return dot<1>(sums, a, b); };
constexpr auto in_elements = [](Vec sums, Word a, Words b) INLINED { return dot<kPacked>(sums, a, b); };

template <int Rows>
inline INLINED void product_rows(auto step, Index first, Index depth, auto a, Right b, auto before,
                                 auto& finish) {
  Vec sums[Rows][2] = {};
  UNROLLED for (int i = 0; i < Rows; ++i) before(first + i);
  const Word *left = a.data + first * a.row, *right = b.data;
#if LANES < 16  // a step of the tall tile is long enough as it is
#pragma GCC unroll 4
#endif
  for (Index k = 0; k < depth; ++k, left += a.step, right += b.step) {
    const Words low = word_vec(right), high = word_vec(right + kLanes);
    UNROLLED for (int i = 0; i < Rows; ++i) {
      sums[i][0] = step(sums[i][0], left[i * a.row], low);
      sums[i][1] = step(sums[i][1], left[i * a.row], high);
    }
  }
  UNROLLED for (int i = 0; i < Rows; ++i) {
    finish(first + i, 0, sums[i][0]);
    finish(first + i, 1, sums[i][1]);
  }
}

// [rows, depth] words times one panel. Calls finish(row, half, sums) for both vectors of each row, and
// before(row) ahead of that row's arithmetic, early enough for a prefetch to arrive. Returns `finish`, which
// may have kept sums of its own.
__attribute__((noinline)) auto product(auto step, Index rows, Index depth, auto a, Right b, auto before,
                                       auto finish) {
  constexpr int kShorter = 2 * kTileRows / 3;  // two of these are better than a full tile and half of one
  Index i = 0;
  for (; rows - i >= kTileRows && rows - i != 2 * kShorter; i += kTileRows) {
    product_rows<kTileRows>(step, i, depth, a, b, before, finish);
  }
  for (; rows - i >= kShorter; i += kShorter) product_rows<kShorter>(step, i, depth, a, b, before, finish);
  for (; rows - i >= kShorter / 2; i += kShorter / 2)
    product_rows<kShorter / 2>(step, i, depth, a, b, before, finish);
  for (; i < rows; ++i) product_rows<1>(step, i, depth, a, b, before, finish);
  return finish;
}

#ifdef AMX
// The same in tiles, where the left operand is bf16 and not transposed. A last tile steps back over finished rows
// instead of reading past the end. While one pair of tiles is multiplied, the vector units finish the pair before.
template <typename Row>
__attribute__((noinline)) auto product(decltype(in_elements) step, Index rows, Index depth, Left<Row> a, Right b,
                                       auto before, auto finish) {
  const Index height = min(kSide, rows), steps = depth / kSide, each = steps ? ceil_div(2 * kSide, steps) : 0;
  const auto top = [=](Index first) { return min(first, rows - height); };
  alignas(64) float sums[2 * kSide * kPanel];
  Index done = 0;
  const auto finish_up_to = [&](Index end) INLINED {
    for (; done < end; ++done) {
      const float* row = sums + (done & kSide) * kPanel + (done - top(done & -kSide)) * kPanel;
      Vec low = vec(row), high = vec(row + kLanes);
      for (Index k = steps * kSide; k < depth; ++k) {
        low = step(low, a.data[done * a.row + k], word_vec(b.data + k * b.step));
        high = step(high, a.data[done * a.row + k], word_vec(b.data + k * b.step + kLanes));
      }
      finish(done, 0, low), finish(done, 1, high);
    }
  };
  shape_tiles(height);
  for (Index first = 0, next = 0; first < rows; first += 2 * kSide) {
    const Word* lower = first + kSide < rows ? a.data + top(first + kSide) * a.row : nullptr;
    if (!steps) finish_up_to(first);
    tile_product(steps, a.data + top(first) * a.row, lower, a.row, b.data, b.step, sums, [&](Index i) INLINED {
      for (const Index end = min(rows, first + min((i + 1) * each, 2 * kSide)); next < end; ++next) before(next);
      finish_up_to(min(first, done + each));
    });
  }
  finish_up_to(rows);
  return finish;
}
#endif

// The product's arithmetic without its memory, to measure the processor's peak.
#ifdef AMX
void spin(Team& team, Index steps, Index* operations) {
  in_shares(team, team.threads, [&](Index, Index, Index) {
    shape_tiles(kSide);
    for (Index step = 0; step < steps; ++step) {
      multiply_tiles<0, 4, 6>(), multiply_tiles<1, 4, 7>(), multiply_tiles<2, 5, 6>(), multiply_tiles<3, 5, 7>();
    }
  });
  *operations = team.threads * steps * kPanel * kPanel * kSide * kPacked * 2;
}
#else
void spin(Team& team, Index steps, Index* operations) {
  const PerShare kept(team, 2 * kTileRows * kLanes);
  zero(kept.data, kept.size * kept.shares);
  in_shares(team, team.threads, [&](Index share, Index, Index) {
    Vec sums[2 * kTileRows];
    const Word a = *words(kept[share]);
    const Words b = word_vec(words(kept[share]));
    UNROLLED for (int i = 0; i < 2 * kTileRows; ++i) sums[i] = vec(kept[share] + i * kLanes);
    for (Index step = 0; step < steps; ++step) {
      UNROLLED for (int i = 0; i < 2 * kTileRows; ++i) sums[i] = dot<kPacked>(sums[i], a, b);
    }
    UNROLLED for (int i = 0; i < 2 * kTileRows; ++i) vec(kept[share] + i * kLanes) = sums[i];
  });
  *operations = team.threads * steps * 2 * kTileRows * kLanes * kPacked * 2;
}
#endif

constexpr auto nothing = [](Index) {};

inline auto store_to(auto* out, auto stride) {
  return [=](Index row, Index half, Vec sums) INLINED { store(out + row * stride + half * kLanes, sums); };
}

inline auto add_to(float* out, auto stride) {
  return [=](Index row, Index half, Vec sums) INLINED { vec(out + row * stride + half * kLanes) += sums; };
}

// Copies [rows, columns] elements as words, for a product whose depth runs down the rows.
inline void pack_rows(const Element* from, Index stride, Index rows, Index columns, Word* to, Index step) {
  for (Index row = 0; row < rows; row += kPacked, from += kPacked * stride, to += step) {
    for (Index c = 0; c < columns; c += kLanes)
      word_vec(to + c) = down_the_rows(from + c, stride, row + 1 == rows);
  }
}

// The same without a copy where the elements are words already.
inline Right rows_as_depth(const Element* from, Index stride, Index rows, Index columns, Word* room,
                           Index step) {
  if constexpr (kPacked == 1) return {words(from), stride};
  pack_rows(from, stride, rows, columns, room, step);
  return {room, step};
}

// The transpose of w [columns, depth], both in words, as panels [columns / kPanel, depth, kPanel].
inline const Word* transposed_panels(Team& team, const Word* w, Index columns, Index depth) {
  using Four = uint32_t __attribute__((vector_size(16), aligned(4), may_alias));
  Word* panels = words(team.scratch(columns * depth));
  in_shares(team, columns / kPanel, [=](Index, Index begin, Index end) {
    for (Index panel = begin; panel < end; ++panel) {
      const Word* from = w + panel * kPanel * depth;
      Word* to = panels + panel * kPanel * depth;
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
