// The 3 x 3 convolution from 128 channels to 32, by Winograd's method.
//
// The data gradient is the convolution of dy with the flipped weights, and the weight gradient is that
// convolution's adjoint. So both share the transform of dy, which is the narrow map, and read the wide map in
// tiles that do not overlap. bf16 maps take the same way, in fp32: that beats a direct convolution at bf16's peak,
// except AMX's.
#pragma once

#include "norm.h"
#include "product.h"
#include "winograd.h"

namespace endoshot::dense {
namespace {

constexpr Index kWide = 128, kNarrow = 32;
// A line is added to each distance between points, or all 36 would fall into one cache set.
constexpr Index kWeightStep = kWide * kNarrow + kLine;

// Size x Size pixels of a map, around the tile with the given number.
template <int Size>
class Window {
 public:
  Window(const Map& map, Index tile) : down_(map.width * map.stride), across_(map.stride) {
    const Index columns = ceil_div(map.width, kTile), rows = ceil_div(map.height, kTile),
                rim = (Size - kTile) / 2;
    const Index top = tile / columns % rows * kTile - rim, left = tile % columns * kTile - rim;
    corner_ = pixel(map, tile / (columns * rows), top, left);
    for (int i = 0; i < Size; ++i) {
      rows_ |= inside(map, top + i, 0) << i;
      columns_ |= inside(map, 0, left + i) << i;
    }
  }

  // Calls work(has), where has(i, j) says whether a pixel is on the map. Most windows need no such test.
  template <typename Work>
  INLINED void visit(Work work) const {
    if ((rows_ & columns_) == (1 << Size) - 1) return work([](int, int) INLINED { return true; });
    work([this](int i, int j) INLINED { return (rows_ >> i & columns_ >> j & 1) != 0; });
  }

  Element* at(int i, int j) const { return corner_ + i * down_ + j * across_; }

 private:
  Element* corner_;
  Index down_, across_;
  int rows_ = 0, columns_ = 0;
};

// Fetches a run of tiles from memory, a line at a time, behind the products. The transforms do too little
// arithmetic to hide that themselves. Off the map a prefetch is harmless.
template <Index Tiles>
class Fetcher {
 public:
  Fetcher(const Map& map, Index first) : down_(map.width * map.stride), across_(map.stride) {
    for (Index t = 0; t < Tiles; ++t) corners_[t] = Window<kTile>(map, first + t).at(0, 0);
  }

  // For `product`, whose rows are the tiles: channels [c, c + count) of each tile's pixel number `place`.
  auto lines(Index place, Index c, Index count) const {
    const Index offset = place / kTile * down_ + place % kTile * across_ + c;
    return [=, this](Index t) INLINED {
      for (Index i = 0; i < count; i += kLineElements) prefetch(corners_[t] + offset + i);
    };
  }

 private:
  const Element* corners_[Tiles];
  Index down_, across_;
};

// Transforms a window's channels, each pixel as read(c) gives it, into points that are `step` floats apart.
template <typename T, typename Read>
inline void transform_window(const Map& map, Index tile, Read read_at, float* points, Index step) {
  const Window<T::kIn> in(map, tile);
  in.visit([&](auto has) INLINED {
    for (Index c = 0; c < map.channels; c += kLanes) {
      const auto read = read_at(c);
      transform<T>([&](int i, int j) INLINED { return has(i, j) ? read(load(in.at(i, j) + c)) : Vec{}; },
                   to_points(points + c, step));
    }
  });
}

inline auto through(const Reader& reader) {
  return [&](Index c)
             INLINED { return [channels = reader.at(c)](Vec x) INLINED { return channels.read(x); }; };
}

constexpr auto as_it_is = [](Index) { return [](Vec x) { return x; }; };

inline Index tiles(const Map& map) {
  return map.frames * ceil_div(map.height, kTile) * ceil_div(map.width, kTile);
}

#ifdef AMX
// Directly, on a few lines with zeros around them. Three pixels side by side are then one row of a product.
void conv3x3(Team& team, Map x, Norm norm, const Element* w, Map out, Stats stats) {
  constexpr Index kPixel = kWide / kPacked, kPixels = 512;
  const Index pitch = x.width + 1, lines = ceil_div(kPixels, pitch), strips = ceil_div(x.height, lines);
  const Word* weights = transposed_panels(team, words(w), kNarrow, 9 * kPixel);
  const Reader reader(team, norm, kWide);
  const PerShare inputs(team, ((lines + 2) * pitch + 2) * kPixel), results(team, lines * pitch * kNarrow);

  in_runs(team, x.frames * strips, 1, true, [&](Index share, Index strip, Index) {
    const Index frame = strip / strips, top = strip % strips * lines, height = min(lines, x.height - top);
    float *padded = inputs[share], *sums = results[share];
    for (Index y = -1; y <= height; ++y) {
      float* line = padded + (y + 1) * pitch * kPixel;
      const bool is_inside = inside(x, top + y, 0);
      zero(line, (is_inside ? 1 : pitch) * kPixel);
      if (is_inside) reader.read(pixel(x, frame, top + y, 0), x.stride, x.width, 0, kWide, elements(line + kPixel), kWide);
    }
    zero(padded + (height + 2) * pitch * kPixel, 2 * kPixel);
    zero(sums, height * pitch * kNarrow);
    for (Index i = 0; i < 3; ++i) {
      const Left<Fixed<kPixel>> left{words(padded + i * pitch * kPixel)};
      const auto fetch = [=, next = pixel(x, frame, top + height, 0)](Index row) INLINED {
        prefetch(next + row * x.stride + i * kLineElements), prefetch(next + row * x.stride + 3 * kLineElements);
      };
      product(in_elements, height * pitch, 3 * kPixel, left, {weights + i * 3 * kPixel * kPanel}, fetch,
              add_to(sums, Fixed<kNarrow>{}));
    }
    for (Index y = 0; y < height; ++y) {
      for (Index i = 0; i < x.width; ++i) {
        const float* from = sums + (y * pitch + i) * kNarrow;
        Element* to = pixel(out, frame, top + y, i);
        store(to, vec(from)), store(to + kLanes, vec(from + kLanes));
      }
    }
  });
  take_stats(team, out, stats);
}
#else
inline const float* as_floats(Team&, const float* w) { return w; }
inline const float* as_floats(Team& team, const Bf16* w) {
  float* wide = team.scratch(kNarrow * 9 * kWide);
  for (Index i = 0; i < kNarrow * 9 * kWide; i += kLanes) vec(wide + i) = load(w + i);
  return wide;
}

void conv3x3(Team& team, Map x, Norm norm, const Element* w, Map out, Stats stats) {
  constexpr Index kTiles = 24, kWideStep = kTiles * kWide + kLine, kNarrowStep = kTiles * kNarrow + kLine;
  const float* taps =
      reinterpret_cast<const float*>(transposed_panels(team, words(as_floats(team, w)), kNarrow, 9 * kWide));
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

  in_runs(team, tiles(x), kTiles, true, [&](Index share, Index first, Index count) {
    float *wide = wides[share], *narrow = narrows[share];
    for (Index t = 0; t < count; ++t) {
      transform_window<Input>(x, first + t, through(reader), wide + t * kWide, kWideStep);
    }
    // Each two points bring in one pixel of the next tiles, and one of the output.
    const Fetcher<kTiles> next(x, first + kTiles), written(out, first);
    for (Index point = 0; point < kPoints; ++point) {
      for (Index o = 0; o < kNarrow; o += kPanel) {
        const auto wide_lines = next.lines(point / 2, point % 2 * kWide / 2 + 2 * o, 2 * kPanel);
        const auto narrow_lines = written.lines(point / 2, o, point % 2 * kPanel);
        const auto fetch = [=](Index t) INLINED { wide_lines(t), narrow_lines(t); };
        product(in_fp32, count, kWide, Left<Fixed<kWide>>{words(wide + point * kWideStep)},
                {words(weights + point * kWeightStep + o * kWide)}, fetch,
                store_to(narrow + point * kNarrowStep + o, Fixed<kNarrow>{}));
      }
    }
    for (Index t = 0; t < count; ++t) {
      const Window<kTile> to(out, first + t);
      to.visit([&](auto has) INLINED {
        for (Index c = 0; c < kNarrow; c += kLanes) {
          transform<Output>(from_points(narrow + t * kNarrow + c, kNarrowStep),
                            [&](int i, int j, Vec value) INLINED {
                              if (has(i, j)) store(to.at(i, j) + c, value);
                            });
        }
      });
    }
  });
  take_stats(team, out, stats);
}
#endif

void conv3x3_backward(Team& team, Map x, Norm norm, const Element* w, Map dy, float* dw, Sink sink) {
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
    transform<Weight>([=](int i, int j) INLINED { return load(w + last - (3 * i + j) * kWide); },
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
        transform_window<Input>(dy, first + t, as_it_is, narrow + t * kNarrow, kNarrowStep);
        transform_window<OutputAdjoint>(x, first + t, through(reader), wide + t * kWide, kWideStep);
      }
      // 16 points bring in these tiles of g, 16 the next ones of x, and the last 4 those of dy.
      const Fetcher<kTiles> written(sink.g, first), next(x, first + kTiles), next_dy(dy, first + kTiles);
      for (Index point = 0; point < kPoints; ++point) {
        const Word* gradient = words(narrow + point * kNarrowStep);
        for (Index c = 0; c < kWide; c += kPanel) {
          float* panel = wide + point * kWideStep + c;  // holds the activations, and then their gradient
          const Index place = point * kWeightStep + c * kNarrow;
          product(in_fp32, kNarrow, count, Left<Fixed<1>, Fixed<kNarrow>>{gradient}, {words(panel), kWide},
                  nothing, add_to(partials[share] + place, Fixed<kPanel>{}));
          const auto fetch = point < 32 ? (point < 16 ? written : next).lines(point % 16, c, kPanel)
                                        : next_dy.lines(point % 4 * 4 + c / kNarrow, c % kNarrow, kPanel);
          product(in_fp32, count, kNarrow, Left<Fixed<kNarrow>>{gradient}, {words(weights + place)}, fetch,
                  store_to(panel, Fixed<kWide>{}));
        }
      }
      for (Index t = 0; t < count; ++t) {
        const Window<kTile> in(x, first + t), g(sink.g, first + t);
        in.visit([&](auto has) INLINED {
          for (Index c = 0; c < kWide; c += kLanes) {
            Channels channels = reader.at(c);
            transform<Output>(from_points(wide + t * kWide + c, kWideStep),
                              [&](int i, int j, Vec da) INLINED {
                                if (has(i, j))
                                  store(g.at(i, j) + c, channels.back(load(in.at(i, j) + c), da));
                              });
            reader.add(share, c, channels);
          }
        });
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
