// A linear layer's operands in int8. kernels/vit.py rounds the weights, and gives the reasons.
//
// A block of inputs is 32 words of unsigned bytes, and then its scale. Word j holds inputs j, j + 32, j + 64 and
// j + 96. A column's block of weights is 32 words of signed bytes in that order, the sum's start, and its scale.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "functions.h"

namespace endoshot::vit {
namespace {

constexpr Index kByteWords = kBlock / 4, kInputWords = kByteWords + 1, kWeightWords = kByteWords + 2;
constexpr Index kChunk = kLanes == 16 ? 3 : 6;  // blocks whose panel of weights has 13 KB

// sums + the products of the bytes in two words of a row and two words of each column.
#if LANES == 8
// AVX2 multiplies bytes only into 16 bits. Summing four products there, before widening, spares a quarter of
// the multiplications. The weights are rounded so that such a sum cannot overflow.
constexpr Index kNarrowSum = 4, kLevels = 96;
constexpr int kByteRows = 4;
inline INLINED Ints byte_dots(Ints sums, Words a0, Words a1, Words b0, Words b1) {
  const __m256i narrow = _mm256_add_epi16(_mm256_maddubs_epi16((__m256i)a0, (__m256i)b0),
                                          _mm256_maddubs_epi16((__m256i)a1, (__m256i)b1));
  sums += (Ints)_mm256_madd_epi16(narrow, _mm256_set1_epi16(1));
  asm("" : "+x"(sums));  // or GCC puts all additions last, and spills what they wait for
  return sums;
}
#else
constexpr Index kNarrowSum = 0, kLevels = 127;
constexpr int kByteRows = kLanes == 16 ? 8 : 2;
inline INLINED Ints byte_dot(Ints sums, Words a, Words b) {
#ifdef __AVX512VNNI__
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#else
  UNROLLED for (int bit = 0; bit < 32; bit += 8) sums += (Ints)(a >> bit & 255) * ((Ints)(b << (24 - bit)) >> 24);
#endif
  return sums;
}
inline INLINED Ints byte_dots(Ints sums, Words a0, Words a1, Words b0, Words b1) {
  return byte_dot(byte_dot(sums, a0, b0), a1, b1);
}
#endif

// Turns a block by the Walsh-Hadamard matrix, and rounds it to whole numbers from 0 to 2 kLevels.
inline void pack_block(const float* from, Word* to) {
  constexpr int kVectors = kBlock / kLanes, kQuarter = kVectors / 4;
  Vec x[kVectors], most = {};
  UNROLLED for (int i = 0; i < kVectors; ++i) {
    x[i] = vec(from + i * kLanes);
    UNROLLED for (int distance = 1; distance < kLanes; distance *= 2) {
      x[i] = swapped(x[i], distance) + x[i] * ((lane_numbers() & distance) != 0 ? Vec{} - 1 : Vec{} + 1);
    }
  }
  UNROLLED for (int distance = 1; distance < kVectors; distance *= 2) {
    UNROLLED for (int i = 0; i < kVectors; ++i) {
      if (i & distance) continue;
      const Vec sum = x[i] + x[i + distance];
      x[i + distance] = x[i] - x[i + distance];
      x[i] = sum;
    }
  }
  UNROLLED for (int i = 0; i < kVectors; ++i) most = larger(most, magnitude(x[i]));
  const Vec scale = larger(Vec{} + 1e-20f, largest_lane(most)) / float{kLevels}, steps = 1 / scale;
  UNROLLED for (int j = 0; j < kQuarter; ++j) {
    Words bytes = {};
    UNROLLED for (int byte = 0; byte < 4; ++byte) {
      const Vec shifted = x[byte * kQuarter + j] * steps + (kLevels + 0.5f);
      bytes |= (Words) __builtin_convertvector(shifted, Ints) << 8 * byte;
    }
    word_vec(to + j * kLanes) = bytes;
  }
  to[kByteWords] = ((Words)scale)[0];
}

template <int Rows>
inline INLINED void multiply_rows(Index blocks, const Word* a, const Word* b, float* out) {
  constexpr Index kRow = kChunk * kInputWords;
  for (Index block = 0; block < blocks; ++block, a += kInputWords, b += kWeightWords * kPanel) {
    const auto weights = [=](Index word, int half) INLINED { return word_vec(b + word * kPanel + half * kLanes); };
    Ints sums[Rows][2];
    UNROLLED for (int i = 0; i < 2 * Rows; ++i) sums[i / 2][i % 2] = (Ints)weights(kByteWords, i % 2);
#pragma GCC unroll 2
    for (Index k = 0; k < kByteWords; k += 2) {
      const Words low0 = weights(k, 0), high0 = weights(k, 1), low1 = weights(k + 1, 0), high1 = weights(k + 1, 1);
      UNROLLED for (int i = 0; i < Rows; ++i) {
        const Words a0 = Words{} + a[i * kRow + k], a1 = Words{} + a[i * kRow + k + 1];
        sums[i][0] = byte_dots(sums[i][0], a0, a1, low0, low1);
        sums[i][1] = byte_dots(sums[i][1], a0, a1, high0, high1);
      }
    }
    UNROLLED for (int i = 0; i < 2 * Rows; ++i) {
      const Vec scale = (Vec)(Words{} + a[i / 2 * kRow + kByteWords]) * (Vec)weights(kByteWords + 1, i % 2);
      vec(out + i * kLanes) += __builtin_convertvector(sums[i / 2][i % 2], Vec) * scale;
    }
  }
}

// sums [rows, kPanel] += inputs [rows, kChunk * kInputWords] times `blocks` of a panel of weights.
__attribute__((noinline)) void multiply(Index rows, Index blocks, const Word* inputs, const Word* weights,
                                        float* sums, auto before) {
  Index i = 0;
  for (; i + kByteRows <= rows; i += kByteRows) {
    UNROLLED for (int row = 0; row < kByteRows; ++row) before(i + row);
    multiply_rows<kByteRows>(blocks, inputs + i * kChunk * kInputWords, weights, sums + i * kPanel);
  }
  for (; i < rows; ++i) multiply_rows<1>(blocks, inputs + i * kChunk * kInputWords, weights, sums + i * kPanel);
}

}  // namespace
}  // namespace endoshot::vit
