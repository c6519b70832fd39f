// A linear layer's operands in fp32 or bf16. int8_blocks.h has the same names.
#pragma once

#include "functions.h"

namespace endoshot::vit {
namespace {

constexpr Index kInputWords = kBlock / kPacked, kWeightWords = kInputWords;  // for a block of inputs
constexpr Index kChunk = kLanes == 16 ? kPacked : 2 * kPacked;  // blocks whose panel of weights has 16 KB
constexpr Index kNarrowSum = 0, kLevels = 0;

inline void pack_block(const float* from, Word* to) {
  for (Index i = 0; i < kBlock; i += kLanes) store(reinterpret_cast<Element*>(to) + i, vec(from + i));
}

// sums [rows, kPanel] += inputs [rows, kChunk * kInputWords] times `blocks` of a panel of weights.
inline void multiply(Index rows, Index blocks, const Word* inputs, const Word* weights, float* sums, auto before) {
  const Left<Fixed<kChunk * kInputWords>> left{inputs};
  product(in_elements, rows, blocks * kInputWords, left, {weights}, before, add_to(sums, Fixed<kPanel>{}));
}

}  // namespace
}  // namespace endoshot::vit
