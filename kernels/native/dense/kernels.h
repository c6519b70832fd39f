// The dense-block primitives of kernels/dense/primitives.py, as one table per instruction set and precision.
#pragma once

#include <cstdint>

namespace endoshot::dense {

using Index = int64_t;

struct Bf16 {
  uint16_t bits;
};

// A map [frames, height, width, channels], with `stride` elements from one pixel to the next.
template <typename Element>
struct Strided {
  Element* data;
  Index frames, height, width, channels, stride;
};

struct Norm {
  const float *mean, *var, *gamma, *beta;
};

// Both are null in evaluation.
struct Stats {
  float *mean, *var;
};

template <typename Element>
struct SinkOf {
  Strided<Element> g;
  float *sum_g, *sum_gx, *dgamma, *dbeta;
};

// A lane's threads and scratch memory. Work is cut into `threads` fixed shares, so results depend on that
// number and not on how the shares are scheduled.
struct Team {
  Index threads;
  // Uninitialised, 64-byte aligned, and valid until the primitive returns. Not for use inside a share.
  virtual float* scratch(Index floats) = 0;

 protected:
  ~Team() = default;
};

// A null `norm` reads x as it is; the backward pass then writes only `sink.g`, and overwrites it.
template <typename Element>
struct Kernels {
  using Map = Strided<Element>;
  using Sink = SinkOf<Element>;
  void (*stem)(Team&, Map images, const Element* w, Map out, Stats);
  void (*stem_backward)(Team&, Map images, Map dy, float* dw);
  void (*max_pool)(Team&, Map x, Norm, Map out, uint8_t* winner, Stats);
  void (*max_pool_backward)(Team&, Map x, Norm, const uint8_t* winner, Map dy, Sink);
  void (*conv1x1)(Team&, Map x, const Norm*, const Element* w, Map out, Stats);
  void (*conv1x1_backward)(Team&, Map x, const Norm*, const Element* w, Map dy, float* dw, Sink);
  void (*conv3x3)(Team&, Map x, Norm, const Element* w, Map out, Stats);
  void (*conv3x3_backward)(Team&, Map x, Norm, const Element* w, Map dy, float* dw, Sink);
  void (*mean_pool)(Team&, Map x, Norm, Index rows, Index columns, Map out);
  void (*mean_pool_backward)(Team&, Map x, Norm, Index rows, Index columns, Map dy, Sink);
  void (*global_pool)(Team&, Map x, Norm, Index rows, Index columns, Strided<float> out);
  void (*global_pool_backward)(Team&, Map x, Norm, Index rows, Index columns, Strided<float> dy, Sink);
  void (*norm_backward)(Team&, Map x, Stats, Map g, const float* sum_g, const float* sum_gx);
  void (*spin)(Team&, Index steps, Index* operations);
};

// portable16 has the vector width of AVX-512, so that the sanitized build tests that width on any processor.
extern const Kernels<float> portable_float, portable16_float, avx2_float, avx512_float;
extern const Kernels<Bf16> portable_Bf16, portable16_Bf16, avx2_Bf16, avx512_Bf16, amx_Bf16;

// Whether the processor has AMX, and Linux lets this process use it.
bool has_tiles();

}  // namespace endoshot::dense
