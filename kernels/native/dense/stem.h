// The 7 x 7 convolution with stride 2, as a product over the patches of one output row at a time.
#pragma once

#include "norm.h"
#include "product.h"

namespace endoshot::dense {
namespace {

constexpr Index kPatchRow = 7 * 3, kPatch = 7 * kPatchRow;

// Writes [out.width, kPatch] for one row of the output, whose rows are counted through all frames.
inline void gather_patches(const Map& images, const Map& out, Index line, float* to) {
  const Index frame = line / out.height, top = line % out.height * 2 - 3;
  for (Index left = -3; left < 2 * out.width - 3; left += 2) {
    for (Index y = top; y < top + 7; ++y, to += kPatchRow) {
      if (inside(images, y, left) && inside(images, y, left + 6)) {
        __builtin_memcpy(to, pixel(images, frame, y, left), kPatchRow * sizeof(float));
        continue;
      }
      for (Index i = 0; i < kPatchRow; ++i) {
        to[i] = inside(images, y, left + i / 3) ? pixel(images, frame, y, left + i / 3)[i % 3] : 0;
      }
    }
  }
}

void stem(Team& team, Map images, const float* w, Map out, Stats stats) {
  const float* weights = transposed_panels(team, w, out.channels, kPatch);
  const Moments moments(team, out, stats);
  const PerShare patches(team, out.width * kPatch);
  in_runs(team, out.frames * out.height, 1, !stats.mean, [&](Index share, Index line, Index) {
    gather_patches(images, out, line, patches[share]);
    for (Index o = 0; o < out.channels; o += kPanel) {
      float* to = pixel(out, line * out.width) + o;
      product(
          out.width, kPatch, {patches[share], kPatch, 1}, {weights + o * kPatch},
          [=, stride = out.stride](Index row) INLINED { prefetch(to + row * stride); },
          store_to(to, out.stride));
    }
    moments.add(share, line * out.width, out.width);
  });
  moments.finish();
}

void stem_backward(Team& team, Map images, Map dy, float* dw) {
  const PerShare patches(team, dy.width * kPatch), partials(team, kPatch * dy.channels);
  in_shares(team, dy.frames * dy.height, [&](Index share, Index begin, Index end) {
    zero(partials[share], partials.size);
    for (Index line = begin; line < end; ++line) {
      gather_patches(images, dy, line, patches[share]);
      for (Index o = 0; o < dy.channels; o += kPanel) {
        const float* next = pixel(dy, (line + 1) * dy.width) + o;
        product(
            kPatch, dy.width, {patches[share], 1, kPatch}, {pixel(dy, line * dy.width) + o, dy.stride},
            [=, stride = dy.stride](Index row) INLINED { prefetch(next + row * stride); },
            add_to(partials[share] + o, dy.channels));
      }
    }
  });
  for (Index k = 0; k < kPatch; ++k) {
    for (Index o = 0; o < dy.channels; o += kLanes) {
      const Vec total = partials.total(k * dy.channels + o);
      for (Index lane = 0; lane < kLanes; ++lane) dw[(o + lane) * kPatch + k] = total[lane];
    }
  }
}

}  // namespace
}  // namespace endoshot::dense
