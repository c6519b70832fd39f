// Whole training steps of the heads on stored features. kernels/heads.py describes the operands.
#pragma once

#include <cstdint>

namespace endoshot::heads {

using Index = int64_t;

constexpr Index kMostLayers = 8;
constexpr Index kPadding = 64;  // floats; activations' rows are filled up with zeros to a multiple of it
constexpr Index kSamples = 4;   // and so is their number of rows, to a multiple of this

// A linear layer, by its offsets in the flat buffers. Its weight is [outputs, inputs].
struct Layer {
  Index weight, bias, outputs, inputs;
};

// Linear layers with ReLU between. Without any, it passes its input on.
struct Mlp {
  const Layer* layers;
  Index depth;
};

enum Loss : int { kRanking, kBce, kAsymmetric };

struct Objective {
  Loss loss;
  float margin, logit_scale, focus, shift;
  float weights[3];  // of the main, alignment and consistency losses
  bool split;
};

struct Task {
  Index steps, batch, features, classes, seen, width;
  const float* inputs;   // [steps, batch, features]
  const uint8_t* truth;  // [steps, batch, seen]
  const float* texts;    // [classes, width]
  const float* cosines;  // [classes, classes], of the texts
  Mlp visual, semantic;
  const float* adapter_mean;  // [features]; null unless the visual head is the adapter
  Objective objective;
  float *parameters, *first, *second;
  const float* schedule;  // [steps, 4]
  double beta2;
  float epsilon;
  float* losses;  // [steps, 3]
};

// Hands out zeroed, 64-byte aligned memory that lasts until the steps return.
struct Scratch {
  virtual float* zeros(Index floats) = 0;

 protected:
  ~Scratch() = default;
};

void portable_steps(const Task&, Scratch&), portable16_steps(const Task&, Scratch&);
void avx2_steps(const Task&, Scratch&), avx512_steps(const Task&, Scratch&);

}  // namespace endoshot::heads
