// The 7 x 7 convolution with stride 2, as a product over the patches of one output row at a time.
#pragma once

#include "norm.h"
#include "product.h"

namespace endoshot::dense {
namespace {

constexpr Index kPatchRow = 7 * 3, kPatch = 7 * kPatchRow, kPatchWords = ceil_div(kPatch, kPacked);
constexpr Index kPatchStride = ceil_div(kPatch, kLanes) * kLanes;  // zeros follow each patch

// Room for the patches of one row of the output.
inline PerShare patch_rows(Team& team, const Map& out) {
  const PerShare patches(team, out.width * kPatchStride / kPacked);
  zero(patches.data, patches.size * patches.shares);
  return patches;
}

// Writes the patches of one row of the output, whose rows are counted through all frames.
inline void gather_patches(const Map& images, const Map& out, Index line, Element* patches) {
  const Index frame = line / out.height, top = line % out.height * 2 - 3;
  const Index count = out.width, values = 3 * images.width;
  const Index first = min(2, count), end = (images.width - 2) / 2;  // the patches that touch neither side
  for (Index y = top; y < top + 7; ++y, patches += kPatchRow) {
    if (!inside(images, y, 0)) {
      for (Index x = 0; x < count; ++x) __builtin_memset(patches + x * kPatchStride, 0, kPatchRow * sizeof(Element));
      continue;
    }
    const Element* row = pixel(images, frame, y, 0);
    const auto clipped = [=](Index x) {
      for (Index i = 0, at = 6 * x - 9; i < kPatchRow; ++i, ++at)
        patches[x * kPatchStride + i] = at >= 0 && at < values ? row[at] : Element{};
    };
    Index x = 0;
    for (; x < first; ++x) clipped(x);
    for (; x < end; ++x) __builtin_memcpy(patches + x * kPatchStride, row + 6 * x - 9, kPatchRow * sizeof(Element));
    for (; x < count; ++x) clipped(x);
  }
}

void stem(Team& team, Map images, const Element* w, Map out, Stats stats) {
  float* whole_words = team.scratch(out.channels * kPatchWords);
  zero(whole_words, out.channels * kPatchWords);
  for (Index o = 0; o < out.channels; ++o) {
    __builtin_memcpy(whole_words + o * kPatchWords, w + o * kPatch, kPatch * sizeof(Element));
  }
  const Word* weights = transposed_panels(team, words(whole_words), out.channels, kPatchWords);
  const Moments moments(team, out, stats);
  const PerShare patches = patch_rows(team, out);
  in_runs(team, out.frames * out.height, 1, !stats.mean, [&](Index share, Index line, Index) {
    gather_patches(images, out, line, elements(patches[share]));
    for (Index o = 0; o < out.channels; o += kPanel) {
      Element* to = pixel(out, line * out.width) + o;
      product(
          in_elements, out.width, kPatchWords, Left<Fixed<kPatchStride / kPacked>>{words(patches[share])},
          {weights + o * kPatchWords},
          [=, stride = out.stride](Index row) INLINED { prefetch(to + row * stride); },
          store_to(to, out.stride));
    }
    moments.add(share, line * out.width, out.width);
  });
  moments.finish();
}

void stem_backward(Team& team, Map images, Map dy, float* dw) {
  const PerShare patches = patch_rows(team, dy), packed_patches(team, dy.width * kPatchStride),
                 packed_gradients(team, dy.width * kPanel), partials(team, kPatch * dy.channels);
  in_shares(team, dy.frames * dy.height, [&](Index share, Index begin, Index end) {
    zero(partials[share], partials.size);
    for (Index line = begin; line < end; ++line) {
      gather_patches(images, dy, line, elements(patches[share]));
      const Right down = rows_as_depth(elements(patches[share]), kPatchStride, dy.width, kPatchStride,
                                       words(packed_patches[share]), kPatchStride);
      for (Index o = 0; o < dy.channels; o += kPanel) {
        const Element *from = pixel(dy, line * dy.width) + o, *next = from + dy.width * dy.stride;
        product(
            in_elements, kPatch, ceil_div(dy.width, kPacked), Left<Fixed<1>, Fixed<kPatchStride>>{down.data},
            rows_as_depth(from, dy.stride, dy.width, kPanel, words(packed_gradients[share]), kPanel),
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
