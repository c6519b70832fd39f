// A linear layer, with the layer norm before it and the activation or the residual sum after it.
//
// One frame has few rows, so each weight is used briefly and comes from main memory. A chunk of one panel stays in
// the first-level cache while the next is fetched. That chunk of the inputs, and the sums of a band of panels,
// stay in the second.
#pragma once

#ifdef INT8
#include "int8_blocks.h"
#else
#include "float_blocks.h"
#endif

namespace endoshot::vit {
namespace {

constexpr Index kMostRows = 288, kBand = 128 / kPanel;

// (x - mean) / sqrt(variance + epsilon), in place, on `count` floats that zeros follow.
inline void standardise(float* x, Index count, float epsilon) {
  Vec sum = {}, squares = {};
  for (Index i = 0; i < count; i += kLanes) sum += vec(x + i);
  const Vec mean = sum_of_lanes(sum) / float(count);
  for (Index i = 0; i < count; i += kLanes) {
    const Vec centred = lane_numbers() < int(count - i) ? vec(x + i) - mean : Vec{};
    squares += (vec(x + i) = centred) * centred;
  }
  const float factor = 1 / __builtin_sqrtf(sum_of_lanes(squares)[0] / count + epsilon);
  for (Index i = 0; i < count; i += kLanes) vec(x + i) *= factor;
}

// The product's left operand: [chunks, rows, kChunk blocks].
inline void pack_inputs(Matrix x, const Linear& layer, float* row, Word* packed) {
  const Index depth = round_up(x.columns, kBlock);
  for (Index r = 0; r < x.rows; ++r) {
    copy_padded(x.data + r * x.stride, x.columns, row, depth);
    if (layer.epsilon >= 0) standardise(row, x.columns, layer.epsilon);
    for (Index i = 0; i < depth; i += kLanes) vec(row + i) *= vec(layer.gain + i);
    for (Index block = 0; block < depth / kBlock; ++block) {
      pack_block(row + block * kBlock, packed + ((block / kChunk * x.rows + r) * kChunk + block % kChunk) * kInputWords);
    }
  }
}

// From sums [panels, rows, kPanel].
template <Activation kind>
void write_band(const float* sums, bool adds, Matrix out) {
  for (Index r = 0; r < out.rows; ++r) {
    for (Index c = 0; c < out.columns; c += kLanes) {
      float* to = out.data + r * out.stride + c;
      const Vec value = activated<kind>(vec(sums + (c / kPanel * out.rows + r) * kPanel + c % kPanel));
      vec(to) = adds ? vec(to) + value : value;
    }
  }
}

constexpr void (*kWriters[])(const float*, bool, Matrix) = {
    write_band<Activation::kNone>, write_band<Activation::kGelu>, write_band<Activation::kGeluTanh>,
    write_band<Activation::kQuickGelu>};

inline void linear_rows(const Word* inputs, Index blocks, const Linear& layer, float* sums, Matrix out) {
  const Index rows = out.rows, panels = out.columns / kPanel;
  const Index fetched = kChunk * kWeightWords * kPanel / (2 * rows);  // words from one prefetch to the next
  const auto weights = [&](Index panel, Index block) {
    return words(layer.weights) + (panel * blocks + block) * kWeightWords * kPanel;
  };
  for (Index first = 0; first < panels; first += kBand) {
    const Index band = min(kBand, panels - first);
    for (Index p = 0; p < band; ++p) {
      const Vec low = vec(layer.bias + (first + p) * kPanel), high = vec(layer.bias + (first + p) * kPanel + kLanes);
      for (float *to = sums + p * rows * kPanel, *end = to + rows * kPanel; to < end; to += kPanel) {
        vec(to) = low, vec(to + kLanes) = high;
      }
    }
    for (Index block = 0; block < blocks; block += kChunk) {
      for (Index p = 0; p < band; ++p) {
        const Word* next = p + 1 < band              ? weights(first + p + 1, block)
                           : block + kChunk < blocks ? weights(first, block + kChunk)
                                                     : weights(first + band, 0);
        const auto fetch = [=](Index row) INLINED {
          prefetch(next + 2 * row * fetched), prefetch(next + (2 * row + 1) * fetched);
        };
        multiply(rows, min(kChunk, blocks - block), inputs + block * rows * kInputWords, weights(first + p, block),
                 sums + p * rows * kPanel, fetch);
      }
    }
    kWriters[int(layer.activation)](sums, layer.adds, {out.data + first * kPanel, rows, band * kPanel, out.stride});
  }
}

void linear(Team& team, Matrix x, Linear layer, Matrix out) {
  const Index blocks = ceil_div(x.columns, kBlock);
  const Index most = round_up(ceil_div(x.rows, ceil_div(x.rows, kMostRows)), kTileRows);
  float *row = team.scratch(blocks * kBlock), *sums = team.scratch(kBand * most * kPanel);
  Word* inputs = words(team.scratch(round_up(blocks, kChunk) * most * kInputWords));
  for (Index first = 0; first < x.rows; first += most) {
    const Index rows = min(most, x.rows - first);
    pack_inputs({x.data + first * x.stride, rows, x.columns, x.stride}, layer, row, inputs);
    linear_rows(inputs, blocks, layer, sums, {out.data + first * out.stride, rows, out.columns, out.stride});
  }
}

}  // namespace
}  // namespace endoshot::vit
