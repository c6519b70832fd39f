// A linear layer on a small batch. Backward, a tile of weights is read once: it passes the gradient on, and takes
// its own gradient and Adam's update while in registers. No weight's gradient is ever stored.
#pragma once

#include "rows.h"

namespace endoshot::heads {
namespace {

// One step's row of the schedule; kernels/adam.py gives the formula.
struct Adam {
  float *parameters, *first, *second;
  float step_size, blend, correction, decay, keep, admit, epsilon;

  template <bool kWhole>
  INLINED void update(Index at, Index count, Vec gradient) const {
    const Vec weight = load<kWhole>(parameters + at, count);
    Vec mean = load<kWhole>(first + at, count), square = load<kWhole>(second + at, count);
    gradient += decay * weight;
    mean += blend * (gradient - mean);
    square = keep * square + admit * gradient * gradient;
    store<kWhole>(first + at, count, mean);
    store<kWhole>(second + at, count, square);
    store<kWhole>(parameters + at, count, weight - step_size * mean / (root(square) * correction + epsilon));
  }
};

// Forward, a tile has kLanes sums, so that they reduce to one vector.
constexpr Index kOutputs = kLanes / kSamples;

inline void forward(const Layer& layer, const float* parameters, const Rows& x, const Rows& y, bool relu) {
  const Index inputs = layer.inputs, whole = inputs / kLanes * kLanes;
  for (Index output = 0; output < layer.outputs; output += kOutputs) {
    const float* weights[kOutputs];  // past the last output, its row again
    UNROLLED for (Index o = 0; o < kOutputs; ++o)
      weights[o] = parameters + layer.weight + min(output + o, layer.outputs - 1) * inputs;
    const float* ahead = weights[kOutputs - 1] + inputs;
    for (Index sample = 0; sample < x.count; sample += kSamples) {
      Vec parts[kLanes] = {};
      const auto add = [&]<bool kWhole>(Index i) __attribute__((always_inline)) {
        Vec w[kOutputs];
        UNROLLED for (Index o = 0; o < kOutputs; ++o) w[o] = load<kWhole>(weights[o] + i, inputs - i);
        UNROLLED for (Index s = 0; s < kSamples; ++s) {
          const Vec value = vec(x[sample + s] + i);
          UNROLLED for (Index o = 0; o < kOutputs; ++o) parts[s * kOutputs + o] += w[o] * value;
        }
      };
      for (Index i = 0; i < whole; i += kLanes, ahead += kOutputs * kLanes / 4) {
        __builtin_prefetch(ahead, 0, 2);  // at a batch of 16, just the next outputs' weights
        add.template operator()<true>(i);
      }
      if (whole < inputs) add.template operator()<false>(whole);
      const Vec sums = sums_of_each(parts);
      for (Index s = 0; s < min(kSamples, x.count - sample); ++s) {
        for (Index o = 0; o < min(kOutputs, layer.outputs - output); ++o) {
          const float sum = sums[s * kOutputs + o] + parameters[layer.bias + output + o];
          y[sample + s][output + o] = relu && sum < 0 ? 0 : sum;  // a NaN stays one
        }
      }
    }
  }
}

// Backward, a tile is this many outputs by this many vectors of inputs.
constexpr Index kTileRows = 4, kTileVectors = kLanes == 16 ? 4 : 2, kTileWidth = kTileVectors * kLanes;

// `slopes` is the gradient of the tile's outputs, as [samples, kRows].
template <Index kRows, bool kWhole>
INLINED void backward_tile(const Layer& layer, const Adam& adam, Index output, Index input, const float* slopes,
                           const Rows& x, const Rows* dx) {
  const auto place = [&](Index r, Index v) {
    return layer.weight + (output + r) * layer.inputs + input + v * kLanes;
  };
  const auto left = [&](Index v) { return layer.inputs - input - v * kLanes; };
  Vec tile[kRows][kTileVectors];
  if (dx) {
    UNROLLED for (Index r = 0; r < kRows; ++r)
      UNROLLED for (Index v = 0; v < kTileVectors; ++v)
        tile[r][v] = load<kWhole>(adam.parameters + place(r, v), left(v));
    for (Index sample = 0; sample < x.count; ++sample) {
      float* to = (*dx)[sample] + input;
      Vec sum[kTileVectors];
      UNROLLED for (Index v = 0; v < kTileVectors; ++v) sum[v] = vec(to + v * kLanes);
      UNROLLED for (Index r = 0; r < kRows; ++r)
        UNROLLED for (Index v = 0; v < kTileVectors; ++v) sum[v] += slopes[sample * kRows + r] * tile[r][v];
      UNROLLED for (Index v = 0; v < kTileVectors; ++v) vec(to + v * kLanes) = sum[v];
    }
  }
  UNROLLED for (Index r = 0; r < kRows; ++r)
    UNROLLED for (Index v = 0; v < kTileVectors; ++v) tile[r][v] = Vec{};
  // The next outputs' weights and moments follow these in memory. A line of each per sample fetches them evenly.
  Index ahead = place(kRows, 0) + input * (kRows - 1);
  for (Index sample = 0; sample < x.count; ++sample, ahead += kRows * kTileWidth / 16) {
    __builtin_prefetch(adam.parameters + ahead, 1, 2);
    __builtin_prefetch(adam.first + ahead, 1, 2);
    __builtin_prefetch(adam.second + ahead, 1, 2);
    UNROLLED for (Index v = 0; v < kTileVectors; ++v) {
      const Vec value = vec(x[sample] + input + v * kLanes);
      UNROLLED for (Index r = 0; r < kRows; ++r) tile[r][v] += slopes[sample * kRows + r] * value;
    }
  }
  UNROLLED for (Index r = 0; r < kRows; ++r)
    UNROLLED for (Index v = 0; v < kTileVectors; ++v) adam.update<kWhole>(place(r, v), left(v), tile[r][v]);
}

template <Index kRows>
void backward_rows(const Layer layer, const Adam adam, Index output, const Rows x, const Rows& dy,
                   const Rows* dx, float* slopes) {
  for (Index sample = 0; sample < x.count; ++sample)
    UNROLLED for (Index r = 0; r < kRows; ++r) slopes[sample * kRows + r] = dy[sample][output + r];
  Index input = 0;
  for (; input + kTileWidth <= layer.inputs; input += kTileWidth)
    backward_tile<kRows, true>(layer, adam, output, input, slopes, x, dx);
  if (input < layer.inputs) backward_tile<kRows, false>(layer, adam, output, input, slopes, x, dx);
}

// Updates the layer, and writes `dx` unless that is null. `slopes` has room for kTileRows floats a sample.
inline void backward(const Layer& layer, const Adam& adam, const Rows& x, const Rows& dy, const Rows* dx,
                     float* slopes) {
  if (dx) dx->clear();
  Index output = 0;
  for (; output + kTileRows <= layer.outputs; output += kTileRows)
    backward_rows<kTileRows>(layer, adam, output, x, dy, dx, slopes);
  for (; output < layer.outputs; ++output) backward_rows<1>(layer, adam, output, x, dy, dx, slopes);
  for (output = 0; output < layer.outputs; output += kLanes) {
    Vec sum{};
    for (Index sample = 0; sample < x.count; ++sample) sum += vec(dy[sample] + output);
    adam.update<false>(layer.bias + output, layer.outputs - output, sum);
  }
}

}  // namespace
}  // namespace endoshot::heads
