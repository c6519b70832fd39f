// The 1 x 1 convolution. Each pass reads x once, and fetches what it needs next behind its arithmetic.
#pragma once

#include "norm.h"
#include "product.h"

namespace endoshot::dense {
namespace {

void conv1x1(Team& team, Map x, const Norm* norm, const Element* w, Map out, Stats stats) {
  // A panel of kDepth words of weights stays in L1, and the kRows x kDepth activations that pass it in L2.
  constexpr Index kRows = 96, kDepth = 256, kStride = kDepth + kLine;
  const Word* weights = transposed_panels(team, words(w), out.channels, x.channels / kPacked);
  const Reader reader(team, norm ? *norm : Norm{}, norm ? x.channels : 0);
  const Moments moments(team, out, stats);
  const PerShare operands(team, kRows * kStride), unrounded(team, kRows * out.channels);
  const Index panels = out.channels / kPanel;
  const Index step =
      ceil_div(x.channels / kLineElements, ceil_div(x.channels, kDepth * kPacked)) * kLineElements;

  in_runs(team, pixels(x), kRows, !stats.mean, [&](Index share, Index first, Index rows) {
    for (Index k = 0; k < x.channels; k += step) {
      const Index depth = min(step, x.channels - k);
      const Element* from = pixel(x, first) + k;
      Element* a = elements(operands[share]);
      if (norm) {
        reader.read(from, x.stride, rows, k, depth, a, kStride * kPacked);
      } else {
        for (Index row = 0; row < rows; ++row) {
          __builtin_memcpy(a + row * kStride * kPacked, from + row * x.stride, depth * sizeof(Element));
        }
      }
      const bool last = k + step >= x.channels;
      const Element* next = last ? pixel(x, first + kRows) : from + step;
      for (Index panel = 0; panel < panels; ++panel) {
        Element* to = pixel(out, first) + panel * kPanel;
        float* earlier = unrounded[share] + panel * kRows * kPanel;
        const auto fetch = [=, stride = x.stride, out_stride = out.stride](Index row) INLINED {
          for (Index c = panel * kLineElements; c < step; c += panels * kLineElements)
            prefetch(next + row * stride + c);
          for (Index c = 0; c < kPanel; c += kLineElements) prefetch(to + row * out_stride + c);
        };
        const auto finish = [=, stride = out.stride](Index row, Index half, Vec sums) INLINED {
          float* kept = earlier + row * kPanel + half * kLanes;
          if (k > 0) sums += vec(kept);
          last ? store(to + row * stride + half * kLanes, sums) : store(kept, sums);
        };
        const Right b{weights + (panel * x.channels + k) / kPacked * kPanel};
        product(in_elements, rows, depth / kPacked, Left<Fixed<kStride>>{words(a)}, b, fetch, finish);
      }
    }
    moments.add(share, first, rows);
  });
  moments.finish();
}

// The data gradient's last step for one panel: mask, add to g, and keep what the reader saw of x.
struct Masking {
  INLINED void operator()(Index row, Index half, Vec da) {
    const Vec value = load(x + row * x_stride + half * kLanes);
    Element* total = g + row * g_stride + half * kLanes;
    store(total, load(total) + halves[half].back(value, da));
    store(seen + row * kPanel + half * kLanes, halves[half].read(value));
  }

  Channels halves[2];
  const Element* x;
  Element *g, *seen;
  Index x_stride, g_stride;
};

// Goes through x a panel of channels at a time. The data gradient's last step needs x for the mask, and
// leaves the activations in L1 for the weight gradient.
void conv1x1_backward(Team& team, Map x, const Norm* norm, const Element* w, Map dy, float* dw, Sink sink) {
  constexpr Index kRows = 192;
  const Index panels = x.channels / kPanel, outputs = dy.channels, panel_size = outputs * kPanel;
  Word* weights = words(team.scratch(panels * panel_size / kPacked));
  in_shares(team, panels, [&](Index, Index begin, Index end) {
    for (Index panel = begin; panel < end; ++panel) {
      pack_rows(w + panel * kPanel, x.channels, outputs, kPanel, weights + panel * panel_size / kPacked,
                kPanel);
    }
  });
  const BackwardReader reader(team, norm ? *norm : Norm{}, norm ? x.channels : 0);
  const PerShare partials(team, panels * panel_size), activations(team, kRows * kPanel),
      packed_activations(team, kRows * kPanel), packed_gradients(team, kRows * (outputs + kLine));

  in_shares(team, pixels(x), [&](Index share, Index begin, Index end) {
    zero(partials[share], partials.size);
    Element* a = elements(activations[share]);
    for (Index first = begin; first < end; first += kRows) {
      const Index rows = min(kRows, end - first), x_stride = x.stride, g_stride = sink.g.stride;
      const Left<Index> gradient{words(pixel(dy, first)), dy.stride / kPacked};
      const Right down = rows_as_depth(pixel(dy, first), dy.stride, rows, outputs,
                                       words(packed_gradients[share]), outputs + kLine);
#ifdef AMX  // whose tiles cannot be loaded transposed. Packed, the gradients fill only half of their room.
      Word* turned = words(packed_gradients[share]) + kRows / kPacked * down.step;
      for (Index k = 0; k < ceil_div(rows, kPacked); ++k) {
        for (Index o = 0; o < outputs; ++o) turned[o * (kRows / kPacked) + k] = down.data[k * down.step + o];
      }
      const Left<Fixed<kRows / kPacked>> by_output{turned};
#else
      const Left<Fixed<1>, Index> by_output{down.data, {}, down.step};
#endif
      for (Index panel = 0; panel < panels; ++panel) {
        const Index c = panel * kPanel;
        const Element* from = pixel(x, first) + c;
        Element* g = pixel(sink.g, first) + c;
        const Right b{weights + panel * panel_size / kPacked};
        const bool last = panel + 1 == panels;
        const Element* next_x = last ? pixel(x, first + kRows) : from + kPanel;
        const Element* next_g = last ? pixel(sink.g, first + kRows) : g + kPanel;
        const auto fetch = [=](Index row) INLINED {
          for (Index i = 0; i < kPanel; i += kLineElements)
            prefetch(next_x + row * x_stride + i), prefetch(next_g + row * g_stride + i);
        };
        if (norm) {
          const Masking masking{{reader.at(c), reader.at(c + kLanes)}, from, g, a, x_stride, g_stride};
          const Masking done = product(in_elements, rows, outputs / kPacked, gradient, b, fetch, masking);
          for (Index half = 0; half < 2; ++half) reader.add(share, c + half * kLanes, done.halves[half]);
        } else {
          product(in_elements, rows, outputs / kPacked, gradient, b, fetch, store_to(g, g_stride));
        }
        const Right read = rows_as_depth(norm ? a : from, norm ? kPanel : x_stride, rows, kPanel,
                                         words(packed_activations[share]), kPanel);
        product(in_elements, outputs, ceil_div(rows, kPacked), by_output, read, nothing,
                add_to(partials[share] + panel * panel_size, Fixed<kPanel>{}));
      }
      reader.carry(share);
    }
  });
  in_shares(team, outputs, [&](Index, Index begin, Index end) {
    for (Index o = begin; o < end; ++o) {
      for (Index c = 0; c < x.channels; c += kLanes) {
        vec(dw + o * x.channels + c) = partials.total(c / kPanel * panel_size + o * kPanel + c % kPanel);
      }
    }
  });
  reader.finish(sink, true);
}

}  // namespace
}  // namespace endoshot::dense
