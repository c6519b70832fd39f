// The 1 x 1 convolution. Each pass reads x once, and fetches what it needs next behind its arithmetic.
#pragma once

#include "norm.h"
#include "product.h"

namespace endoshot::dense {
namespace {

void conv1x1(Team& team, Map x, const Norm* norm, const float* w, Map out, Stats stats) {
  // A panel of kDepth weights stays in L1, and the kRows x kDepth activations that pass it in L2.
  constexpr Index kRows = 96, kDepth = 256, kStride = kDepth + kLine;
  const float* weights = transposed_panels(team, w, out.channels, x.channels);
  const Reader reader(team, norm ? *norm : Norm{}, norm ? x.channels : 0);
  const Moments moments(team, out, stats);
  const PerShare operands(team, kRows * kStride);
  const Index panels = out.channels / kPanel;
  const Index step = ceil_div(x.channels / kLine, ceil_div(x.channels, kDepth)) * kLine;

  in_runs(team, pixels(x), kRows, !stats.mean, [&](Index share, Index first, Index rows) {
    float* a = operands[share];
    for (Index k = 0; k < x.channels; k += step) {
      const Index depth = min(step, x.channels - k);
      for (Index row = 0; row < rows; ++row) {
        const float* from = pixel(x, first + row) + k;
        for (Index c = 0; c < depth; c += kLanes) {
          vec(a + row * kStride + c) = norm ? reader.at(k + c).read(vec(from + c)) : vec(from + c);
        }
      }
      const float* next = k + step < x.channels ? pixel(x, first) + k + step : pixel(x, first + kRows);
      for (Index panel = 0; panel < panels; ++panel) {
        float* to = pixel(out, first) + panel * kPanel;
        const auto fetch = [=, stride = x.stride, out_stride = out.stride](Index row) INLINED {
          for (Index c = panel * kLine; c < step; c += panels * kLine) prefetch(next + row * stride + c);
          prefetch(to + row * out_stride);
        };
        const Right b{weights + (panel * x.channels + k) * kPanel};
        if (k == 0) product(rows, depth, {a, kStride, 1}, b, fetch, store_to(to, out.stride));
        if (k > 0) product(rows, depth, {a, kStride, 1}, b, fetch, add_to(to, out.stride));
      }
    }
    moments.add(share, first, rows);
  });
  moments.finish();
}

// Goes through x a panel of channels at a time. The data gradient's last step needs x for the mask, and
// leaves the activations in L1 for the weight gradient.
void conv1x1_backward(Team& team, Map x, const Norm* norm, const float* w, Map dy, float* dw, Sink sink) {
  constexpr Index kRows = 192;
  const Index panels = x.channels / kPanel, outputs = dy.channels, panel_size = outputs * kPanel;
  float* weights = team.scratch(panels * panel_size);
  const auto each_weight = [&](auto visit) {
    in_shares(team, outputs, [&](Index, Index begin, Index end) {
      for (Index c = 0; c < x.channels; c += kLanes) {
        for (Index o = begin; o < end; ++o)
          visit(o * x.channels + c, c / kPanel * panel_size + o * kPanel + c % kPanel);
      }
    });
  };
  each_weight([=](Index plain, Index packed) { vec(weights + packed) = vec(w + plain); });
  const BackwardReader reader(team, norm ? *norm : Norm{}, norm ? x.channels : 0);
  const PerShare partials(team, panels * panel_size), operands(team, kRows * kPanel);

  in_shares(team, pixels(x), [&](Index share, Index begin, Index end) {
    zero(partials[share], partials.size);
    float* a = operands[share];
    for (Index first = begin; first < end; first += kRows) {
      const Index rows = min(kRows, end - first), x_stride = x.stride, g_stride = sink.g.stride;
      const float* gradient = pixel(dy, first);
      for (Index panel = 0; panel < panels; ++panel) {
        const Index c = panel * kPanel;
        const float* from = pixel(x, first) + c;
        float* g = pixel(sink.g, first) + c;
        const Right b{weights + panel * panel_size};
        const auto fetch = [=](Index row) INLINED {
          for (Index i = 0; i < kPanel; i += kLine)
            prefetch(from + row * x_stride + i), prefetch(g + row * g_stride + i);
        };
        if (norm) {
          Channels halves[2] = {reader.at(c), reader.at(c + kLanes)};
          product(rows, outputs, {gradient, dy.stride, 1}, b, fetch,
                  [=, &halves](Index row, Index half, Vec da) INLINED {
                    const Vec value = vec(from + row * x_stride + half * kLanes);
                    vec(g + row * g_stride + half * kLanes) += halves[half].back(value, da);
                    vec(a + row * kPanel + half * kLanes) = halves[half].read(value);
                  });
          for (Index half = 0; half < 2; ++half) reader.add(share, c + half * kLanes, halves[half]);
        } else {
          product(rows, outputs, {gradient, dy.stride, 1}, b, fetch,
                  [=](Index row, Index half, Vec da) INLINED {
                    vec(g + row * g_stride + half * kLanes) = da;
                    vec(a + row * kPanel + half * kLanes) = vec(from + row * x_stride + half * kLanes);
                  });
        }
        product(outputs, rows, {gradient, 1, dy.stride}, {a}, nothing,
                add_to(partials[share] + panel * panel_size, kPanel));
      }
      reader.carry(share);
    }
  });
  each_weight([=](Index plain, Index packed) { vec(dw + plain) = partials.total(packed); });
  reader.finish(sink, true);
}

}  // namespace
}  // namespace endoshot::dense
