// Intel's matrix unit, AMX. A tile register is 16 rows of 16 words, and one instruction multiplies two of them.
// Tiles 0 to 3 hold 32 x 32 sums, 4 and 5 the left operand, and 6 and 7 the right.
#pragma once

#include "element.h"

namespace endoshot::dense {
namespace {

constexpr Index kSide = 16;

// Any library may change the tiles' shapes, so each product sets them.
inline void shape_tiles(uint8_t rows) {
  struct alignas(64) {
    uint8_t palette = 1, unused[15] = {};
    uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16];
  } const shapes{.rows = {rows, rows, rows, rows, rows, rows, kSide, kSide}};
  asm volatile("ldtilecfg %0" : : "m"(shapes));
}

// GCC's intrinsics do not tell it that these touch memory.
template <int Tile>
inline INLINED void load_tile(const Word* from, Index step) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2" : : "r"(from), "r"(step), "i"(Tile) : "memory");
}

template <int Tile>
inline INLINED void store_tile(float* to, Index step) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" : : "r"(to), "r"(step), "i"(Tile) : "memory");
}

template <int Sums, int Left, int Right>
inline INLINED void multiply_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Left), "i"(Right));
}

// sums [32, 32] = two tiles' rows, `row` words apart, times a panel. Calls between(i) after each of the `steps`.
inline INLINED void tile_product(Index steps, const Word* upper, const Word* lower, Index row, const Word* right,
                                 Index step, float* sums, auto between) {
  asm volatile("tilezero %tmm0; tilezero %tmm1; tilezero %tmm2; tilezero %tmm3");
  for (Index i = 0; i < steps; ++i, right += kSide * step) {
    load_tile<4>(upper + i * kSide, row), load_tile<6>(right, step), multiply_tiles<0, 4, 6>();
    load_tile<7>(right + kSide, step), multiply_tiles<1, 4, 7>();
    if (lower) load_tile<5>(lower + i * kSide, row), multiply_tiles<2, 5, 6>(), multiply_tiles<3, 5, 7>();
    between(i);
  }
  store_tile<0>(sums, 2 * kSide), store_tile<1>(sums + kSide, 2 * kSide);
  if (!lower) return;
  store_tile<2>(sums + 2 * kSide * kSide, 2 * kSide), store_tile<3>(sums + (2 * kSide + 1) * kSide, 2 * kSide);
}

}  // namespace
}  // namespace endoshot::dense
