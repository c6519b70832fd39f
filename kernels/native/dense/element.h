// All that differs between fp32 and bf16 maps: loading, storing, and one step of a product.
//
// A product's operands come in words of 32 bits: one float, or two bf16 values that follow each other along
// its depth. Everything else is computed in fp32.
#pragma once

#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

#include "simd.h"

namespace endoshot::dense {
namespace {

using Element = ELEMENT;
using Map = Strided<Element>;
using Sink = SinkOf<Element>;
using Word = uint32_t __attribute__((may_alias));
using Words = uint32_t __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
using Halves = uint16_t __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

constexpr Index kPacked = sizeof(Word) / sizeof(Element);  // elements in a word
constexpr Index kLineElements = kLine * kPacked;

inline Word* words(void* at) { return static_cast<Word*>(at); }
inline const Word* words(const void* at) { return static_cast<const Word*>(at); }
inline Words& word_vec(Word* at) { return *reinterpret_cast<Words*>(at); }
inline Words word_vec(const Word* at) { return *reinterpret_cast<const Words*>(at); }
inline Element* elements(float* scratch) { return reinterpret_cast<Element*>(scratch); }

inline Vec load(const float* at) { return vec(at); }
inline void store(float* at, Vec x) { vec(at) = x; }

inline Words widened(const Bf16* at) {
#ifdef __AVX512BF16__
  return (Words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(at)));
#else
  return __builtin_convertvector(*reinterpret_cast<const Halves*>(at), Words);
#endif
}

inline Ints widened(const uint8_t* at) {
#ifdef __AVX512BF16__
  return (Ints)_mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(at)));
#else
  Ints wide;
  for (Index lane = 0; lane < kLanes; ++lane) wide[lane] = at[lane];
  return wide;
#endif
}

inline Vec load(const Bf16* at) { return (Vec)(widened(at) << 16); }

// Rounds to the nearest even value. The portable form follows the instruction, which also flushes denormals.
inline void store(Bf16* at, Vec x) {
#ifdef __AVX512BF16__
  *reinterpret_cast<Halves*>(at) = (Halves)_mm512_cvtneps_pbh(x);
#else
  const Words bits = (Words)x, high = bits >> 16, nearest = (bits + 0x7fff + (high & 1)) >> 16;
  const Words rounded = x != x ? high | 0x40 : (high & 0x7f80) == 0 ? high & 0x8000 : nearest;
  *reinterpret_cast<Halves*>(at) = __builtin_convertvector(rounded, Halves);
#endif
}

// sums + a * b, summed over the `Packed` elements of each word.
template <Index Packed>
inline INLINED Vec dot(Vec sums, Word a, Words b) {
  const Words each = Words{} + a;
  if constexpr (Packed == 1) return sums + (Vec)each * (Vec)b;
#ifdef __AVX512BF16__
  // With the intrinsic, GCC 12 moves the sums from register to register, and spills some.
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(b), "v"(each));
  return sums;
#else
  // As the instruction does it: the odd elements first. Both products are exact.
  return sums + (Vec)(each & 0xffff0000) * (Vec)(b & 0xffff0000) + (Vec)(each << 16) * (Vec)(b << 16);
#endif
}

// The words of a vector of columns, for a product whose depth runs down the rows. Past the `last` row are
// zeros.
inline Words down_the_rows(const float* at, Index, bool) { return word_vec(words(at)); }
inline Words down_the_rows(const Bf16* at, Index stride, bool last) {
  return last ? widened(at) : widened(at) | widened(at + stride) << 16;
}

}  // namespace
}  // namespace endoshot::dense
