// Maximum and mean pooling of a normalised map.
#pragma once

#include "norm.h"

namespace endoshot::dense {
namespace {

// Calls visit(share, frame, y, x) for every pixel, and after_line(share) at the end of each row.
template <typename Visit, typename AfterLine>
void each_pixel(Team& team, const auto& map, Visit visit, AfterLine after_line) {
  in_shares(team, map.frames * map.height, [&](Index share, Index begin, Index end) {
    for (Index line = begin; line < end; ++line) {
      for (Index x = 0; x < map.width; ++x) visit(share, line / map.height, line % map.height, x);
      after_line(share);
    }
  });
}

// A pool's backward pass. gradient_at(frame, y, x) gives the function from a channel to that pixel's `da`.
template <typename GradientAt>
void pool_backward(Team& team, Map x, Norm norm, Sink sink, GradientAt gradient_at) {
  const BackwardReader reader(team, norm, x.channels);
  const auto visit = [&](Index share, Index frame, Index row, Index column) {
    const auto da = gradient_at(frame, row, column);
    const Element* from = pixel(x, frame, row, column);
    Element* g = pixel(sink.g, frame, row, column);
    for (Index c = 0; c < x.channels; c += kLanes) {
      Channels channels = reader.at(c);
      store(g + c, channels.back(load(from + c), da(c)));
      reader.add(share, c, channels);
    }
  };
  each_pixel(team, x, visit, [&](Index share) { reader.carry(share); });
  reader.finish(sink, false);
}

inline Index winner_at(const Map& out, Index frame, Index y, Index x) {
  return ((frame * out.height + y) * out.width + x) * out.channels;
}

void max_pool(Team& team, Map x, Norm norm, Map out, uint8_t* winner, Stats stats) {
  const Reader reader(team, norm, x.channels);
  const auto visit = [&](Index, Index frame, Index row, Index column) {
    const Element* window[9];
    for (int place = 0; place < 9; ++place) {
      const Index down = 2 * row - 1 + place / 3, across = 2 * column - 1 + place % 3;
      window[place] = inside(x, down, across) ? pixel(x, frame, down, across) : nullptr;
    }
    Element* to = pixel(out, frame, row, column);
    uint8_t* places = winner + winner_at(out, frame, row, column);
    for (Index c = 0; c < x.channels; c += kLanes) {
      const Channels channels = reader.at(c);
      Vec largest = Vec{} - 1;
      Ints first = {};
#pragma GCC unroll 9
      for (int place = 0; place < 9; ++place) {
        if (!window[place]) continue;
        const Vec value = channels.read(load(window[place] + c));
        first = value <= largest ? first : Ints{} + place;
        largest = value <= largest ? largest : value;
      }
      store(to + c, largest);
      *reinterpret_cast<Bytes*>(places + c) = __builtin_convertvector(first, Bytes);
    }
  };
  each_pixel(team, out, visit, [](Index) {});
  take_stats(team, out, stats);
}

void max_pool_backward(Team& team, Map x, Norm norm, const uint8_t* winner, Map dy, Sink sink) {
  pool_backward(team, x, norm, sink, [=](Index frame, Index row, Index column) {
    struct {
      const Element* dy;
      const uint8_t* winner;
      int place;
    } windows[4] = {};  // the one, two or four that hold this pixel
    int count = 0;
    for (Index y = row / 2; y <= min((row + 1) / 2, dy.height - 1); ++y) {
      for (Index z = column / 2; z <= min((column + 1) / 2, dy.width - 1); ++z) {
        const int place = 3 * (row - 2 * y + 1) + column - 2 * z + 1;
        windows[count++] = {pixel(dy, frame, y, z), winner + winner_at(dy, frame, y, z), place};
      }
    }
    return [=](Index c) INLINED {
      Vec da = {};
      for (int i = 0; i < count; ++i) {
        da += widened(windows[i].winner + c) == windows[i].place ? load(windows[i].dy + c) : Vec{};
      }
      return da;
    };
  });
}

template <typename Pooled>
void mean_pool(Team& team, Map x, Norm norm, Index rows, Index columns, Strided<Pooled> out) {
  const Reader reader(team, norm, x.channels);
  const float weight = 1.f / (rows * columns);
  const auto visit = [&](Index, Index frame, Index row, Index column) {
    Pooled* to = pixel(out, frame, row, column);
    const Element* corner = pixel(x, frame, row * rows, column * columns);
    for (Index c = 0; c < x.channels; c += kLanes) {
      const Channels channels = reader.at(c);
      Vec mean = {};
      for (Index i = 0; i < rows; ++i) {
        for (Index j = 0; j < columns; ++j)
          mean += weight * channels.read(load(corner + (i * x.width + j) * x.stride + c));
      }
      store(to + c, mean);
    }
  };
  each_pixel(team, out, visit, [](Index) {});
}

template <typename Pooled>
void mean_pool_backward(Team& team, Map x, Norm norm, Index rows, Index columns, Strided<Pooled> dy,
                        Sink sink) {
  const float weight = 1.f / (rows * columns);
  pool_backward(team, x, norm, sink, [=](Index frame, Index row, Index column) {
    const Index y = row / rows, z = column / columns;
    const Pooled* from = inside(dy, y, z) ? pixel(dy, frame, y, z) : nullptr;
    return [=](Index c) INLINED { return from ? weight * load(from + c) : Vec{}; };
  });
}

}  // namespace
}  // namespace endoshot::dense
