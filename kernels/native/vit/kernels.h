// The operations of kernels/vit.py, as one table per instruction set and precision. Each runs on one thread.
#pragma once

#include "../dense/kernels.h"

namespace endoshot::vit {

using dense::Index;
using dense::Team;

constexpr Index kBlock = 128;  // inputs that share a scale in int8. Every product's depth is padded to this.

struct Matrix {
  float* data;
  Index rows, columns, stride;
};

enum class Activation { kNone, kGelu, kGeluTanh, kQuickGelu };

// out (+)= activation((standardised(x) * gain) @ weights + bias)
struct Linear {
  const uint32_t* weights;  // [panels, words, panel]
  const float *gain, *bias;
  float epsilon;  // negative where x is not standardised
  Activation activation;
  bool adds;
};

struct Kernels {
  Index panel;        // columns of a panel of weights
  Index block_words;  // words of one column for kBlock inputs
  Index narrow_sum;   // in int8, the products that are summed in 16 bits, if any
  Index levels;       // in int8, inputs are rounded to this many steps on each side of 0
  void (*linear)(Team&, Matrix x, Linear, Matrix out);
  void (*attention)(Team&, Matrix qkv, Index heads, Matrix out);
};

extern const Kernels portable_fp32, portable16_fp32, avx2_fp32, avx512_fp32;
extern const Kernels portable_bf16, portable16_bf16, avx2_bf16, avx512_bf16, amx_bf16;
extern const Kernels portable_int8, portable16_int8, avx2_int8, avx512_int8;

}  // namespace endoshot::vit
