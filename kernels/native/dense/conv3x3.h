// The 3 x 3 convolution from 128 channels to 32, by Winograd's method.
//
// The data gradient is the convolution of dy with the flipped weights, and the weight gradient is that
// convolution's adjoint. So both share the transform of dy, which is the narrow map, and read the wide map in
// tiles that do not overlap.
#pragma once

#include "norm.h"
#include "product.h"
#include "winograd.h"

namespace endoshot::dense {
namespace {

constexpr Index kWide = 128, kNarrow = 32;
// A line is added to each distance between points, or all 36 would fall into one cache set.
constexpr Index kWeightStep = kWide * kNarrow + kLine;

// Size x Size pixels of a map, around the tile with the given number. Those off the map are null.
template <int Size>
struct Window {
  Window(const Map& map, Index tile) {
    const Index across = ceil_div(map.width, kTile), down = ceil_div(map.height, kTile),
                rim = (Size - kTile) / 2;
    const Index frame = tile / (across * down), top = tile / across % down * kTile - rim,
                left = tile % across * kTile - rim;
    for (int i = 0; i < Size; ++i) {
      for (int j = 0; j < Size; ++j) {
        at[i][j] = inside(map, top + i, left + j) ? pixel(map, frame, top + i, left + j) : nullptr;
      }
    }
  }

  void fetch(Index channels) const {
    for (int i = 0; i < Size; ++i) {
      for (int j = 0; j < Size; ++j) {
        for (Index c = 0; at[i][j] && c < channels; c += kLine) prefetch(at[i][j] + c);
      }
    }
  }

  float* at[Size][Size];
};

inline Index tiles(const Map& map) {
  return map.frames * ceil_div(map.height, kTile) * ceil_div(map.width, kTile);
}

void conv3x3(Team& team, Map x, Norm norm, const float* w, Map out, Stats stats) {
  constexpr Index kTiles = 24, kWideStep = kTiles * kWide + kLine, kNarrowStep = kTiles * kNarrow + kLine;
  const float* taps = transposed_panels(team, w, kNarrow, 9 * kWide);
  float* weights = team.scratch(kPoints * kWeightStep);  // [point, panel, kWide, kPanel]
  in_shares(team, kWide * kNarrow / kLanes, [=](Index, Index begin, Index end) {
    constexpr Index kSize = kWide * kPanel;
    for (Index at = begin * kLanes; at < end * kLanes; at += kLanes) {
      const float* from = taps + at / kSize * 9 * kSize + at % kSize;
      transform<Weight>([=](int i, int j) INLINED { return vec(from + (3 * i + j) * kSize); },
                        to_points(weights + at, kWeightStep));
    }
  });
  const Reader reader(team, norm, kWide);
  const PerShare wides(team, kPoints * kWideStep), narrows(team, kPoints * kNarrowStep);

  in_shares(team, tiles(x), [&](Index share, Index begin, Index end) {
    float *wide = wides[share], *narrow = narrows[share];
    for (Index first = begin; first < end; first += kTiles) {
      const Index count = min(kTiles, end - first);
      for (Index t = 0; t < count; ++t) {
        const Window<kSpan> in(x, first + t);
        for (Index c = 0; c < kWide; c += kLanes) {
          const Channels channels = reader.at(c);
          transform<Input>([&](int i, int j)
                               INLINED { return in.at[i][j] ? channels.read(vec(in.at[i][j] + c)) : Vec{}; },
                           to_points(wide + t * kWide + c, kWideStep));
        }
      }
      for (Index point = 0; point < kPoints; ++point) {
        for (Index o = 0; o < kNarrow; o += kPanel) {
          product(count, kWide, {wide + point * kWideStep, kWide, 1},
                  {weights + point * kWeightStep + o * kWide}, nothing,
                  store_to(narrow + point * kNarrowStep + o, kNarrow));
        }
      }
      for (Index t = 0; t < count; ++t) {
        const Window<kTile> to(out, first + t);
        for (Index c = 0; c < kNarrow; c += kLanes) {
          transform<Output>(from_points(narrow + t * kNarrow + c, kNarrowStep),
                            [&](int i, int j, Vec value) INLINED {
                              if (to.at[i][j]) vec(to.at[i][j] + c) = value;
                            });
        }
      }
    }
  });
  take_stats(team, out, stats);
}

void conv3x3_backward(Team& team, Map x, Norm norm, const float* w, Map dy, float* dw, Sink sink) {
  constexpr Index kTiles = 36, kWideStep = kTiles * kWide + kLine, kNarrowStep = kTiles * kNarrow + kLine;
  // Visits the place of each vector's last tap in w, and of its first point in [point, panel, kNarrow,
  // kPanel].
  const auto each_weight = [&](auto visit) {
    in_shares(team, kWide * kNarrow / kLanes, [&](Index, Index begin, Index end) {
      for (Index at = begin * kLanes; at < end * kLanes; at += kLanes) {
        const Index o = at / kPanel % kNarrow, c = at / (kPanel * kNarrow) * kPanel + at % kPanel;
        visit((o * 9 + 8) * kWide + c, at);
      }
    });
  };
  float* weights = team.scratch(kPoints * kWeightStep);
  each_weight([=](Index last, Index at) {
    transform<Weight>([=](int i, int j) INLINED { return vec(w + last - (3 * i + j) * kWide); },
                      to_points(weights + at, kWeightStep));
  });
  const BackwardReader reader(team, norm, kWide);
  const PerShare wides(team, kPoints * kWideStep), narrows(team, kPoints * kNarrowStep),
      partials(team, kPoints * kWeightStep);

  in_shares(team, tiles(x), [&](Index share, Index begin, Index end) {
    float *wide = wides[share], *narrow = narrows[share];
    zero(partials[share], partials.size);
    for (Index first = begin; first < end; first += kTiles) {
      const Index count = min(kTiles, end - first);
      for (Index t = 0; t < count; ++t) {
        const Window<kSpan> gradient(dy, first + t);
        for (Index c = 0; c < kNarrow; c += kLanes) {
          transform<Input>([&](int i, int j)
                               INLINED { return gradient.at[i][j] ? vec(gradient.at[i][j] + c) : Vec{}; },
                           to_points(narrow + t * kNarrow + c, kNarrowStep));
        }
        const Window<kTile> in(x, first + t);
        for (Index c = 0; c < kWide; c += kLanes) {
          const Channels channels = reader.at(c);
          transform<OutputAdjoint>(
              [&](int i, int j) INLINED { return in.at[i][j] ? channels.read(vec(in.at[i][j] + c)) : Vec{}; },
              to_points(wide + t * kWide + c, kWideStep));
        }
      }
      for (Index point = 0; point < kPoints; ++point) {
        const float* gradient = narrow + point * kNarrowStep;
        for (Index c = 0; c < kWide; c += kPanel) {
          float* panel = wide + point * kWideStep + c;  // holds the activations, and then their gradient
          const Index place = point * kWeightStep + c * kNarrow;
          product(kNarrow, count, {gradient, 1, kNarrow}, {panel, kWide}, nothing,
                  add_to(partials[share] + place, kPanel));
          product(count, kNarrow, {gradient, kNarrow, 1}, {weights + place}, nothing, store_to(panel, kWide));
        }
      }
      for (Index t = 0; t < count; ++t) {
        const Window<kTile> in(x, first + t), g(sink.g, first + t);
        for (Index c = 0; c < kWide; c += kLanes) {
          Channels channels = reader.at(c);
          transform<Output>(from_points(wide + t * kWide + c, kWideStep), [&](int i, int j, Vec da) INLINED {
            if (in.at[i][j]) vec(g.at[i][j] + c) = channels.back(vec(in.at[i][j] + c), da);
          });
          reader.add(share, c, channels);
        }
      }
      reader.carry(share);
    }
  });
  each_weight([=](Index last, Index at) {
    transform<WeightAdjoint>(
        [=](int i, int j) INLINED { return partials.total(at + (i * kSpan + j) * kWeightStep); },
        [=](int i, int j, Vec value) INLINED { vec(dw + last - (3 * i + j) * kWide) = value; });
  });
  reader.finish(sink, false);
}

}  // namespace
}  // namespace endoshot::dense
