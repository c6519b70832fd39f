// Batch norm in pieces: statistics taken on store, scale and ReLU applied on load, and the backward sums.
#pragma once

#include "element.h"

namespace endoshot::dense {
namespace {

inline float rstd(float var) { return 1 / __builtin_sqrtf(var + 1e-5f); }

// Two doubles per channel and share. Floats add up only short runs of rows, and then come here.
class Totals {
 public:
  Totals(Team& team, Index channels) : channels_(channels), sums_(team, 4 * channels) {
    zero(sums_.data, sums_.size * sums_.shares);
  }

  double* of(Index share, Index which) const {
    return reinterpret_cast<double*>(sums_[share]) + which * channels_;
  }

  double total(Index which, Index channel) const {
    double sum = 0;
    for (Index share = 0; share < sums_.shares; ++share) sum += of(share, which)[channel];
    return sum;
  }

 private:
  Index channels_;
  PerShare sums_;
};

// The mean and variance of a map, from runs of rows that are still in the cache.
class Moments {
 public:
  Moments(Team& team, Map map, Stats stats) : map_(map), stats_(stats), totals_(team, map.channels) {}

  // Deviations are taken from the run's first row, so that a large mean cancels nothing.
  void add(Index share, Index first, Index rows) const {
    if (!stats_.mean) return;
    for (Index c = 0; c < map_.channels; c += 2 * kLanes) {
      const Element* at = pixel(map_, first) + c;
      const Vec origin[2] = {load(at), load(at + kLanes)};
      Vec sum[2] = {}, squares[2] = {};
      for (Index row = 0; row < rows; ++row, at += map_.stride) {
        UNROLLED for (int half = 0; half < 2; ++half) {
          const Vec deviation = load(at + half * kLanes) - origin[half];
          sum[half] += deviation;
          squares[half] += deviation * deviation;
        }
      }
      for (Index half = 0; half < 2; ++half) {
        double *firsts = totals_.of(share, 0) + c + half * kLanes, *seconds = firsts + map_.channels;
        for (Index lane = 0; lane < kLanes; ++lane) {
          const double from = origin[half][lane], moved = sum[half][lane];
          firsts[lane] += moved + rows * from;
          seconds[lane] += squares[half][lane] + from * (2 * moved + rows * from);
        }
      }
    }
  }

  void finish() const {
    if (!stats_.mean) return;
    for (Index c = 0; c < map_.channels; ++c) {
      const double mean = totals_.total(0, c) / pixels(map_);
      const double var = totals_.total(1, c) / pixels(map_) - mean * mean;
      stats_.mean[c] = mean;
      stats_.var[c] = var < 0 ? 0 : var;
    }
  }

 private:
  Map map_;
  Stats stats_;
  Totals totals_;
};

inline void take_stats(Team& team, Map map, Stats stats) {
  constexpr Index kRun = 64;
  if (!stats.mean) return;
  const Moments moments(team, map, stats);
  in_runs(team, pixels(map), kRun, false,
          [&](Index share, Index first, Index rows) { moments.add(share, first, rows); });
  moments.finish();
}

// One vector of channels as a reader sees it, and that reader's backward sums over a run of rows.
struct Channels {
  Vec read(Vec x) const { return relu(x * scale + shift); }

  // The part of g that this reader gives, for the gradient `da` of what it read.
  Vec back(Vec x, Vec da) {
    const Vec dz = x * scale + shift > 0 ? da : Vec{};
    sum += dz;
    sum_x += dz * (x - mean);
    return dz * scale;
  }

  Vec scale, shift, mean, sum = {}, sum_x = {};
};

class Reader {
 public:
  Reader(Team& team, Norm norm, Index channels)
      : norm_(norm), channels_(channels), scale_(team.scratch(2 * channels)), shift_(scale_ + channels) {
    for (Index c = 0; c < channels; ++c) {
      scale_[c] = norm.gamma[c] * rstd(norm.var[c]);
      shift_[c] = norm.beta[c] - scale_[c] * norm.mean[c];
    }
  }

  Channels at(Index c) const { return {vec(scale_ + c), vec(shift_ + c), vec(norm_.mean + c)}; }

  // Writes what the reader sees of `count` channels from `first` on. `from` and `to` point at the first of
  // them.
  void read(const Element* from, Index stride, Index rows, Index first, Index count, Element* to,
            Index step) const {
    const float *scale = scale_ + first, *shift = shift_ + first;
    for (Index row = 0; row < rows; ++row, from += stride, to += step) {
#pragma GCC unroll 2
      for (Index c = 0; c < count; c += kLanes)
        store(to + c, relu(load(from + c) * vec(scale + c) + vec(shift + c)));
    }
  }

 protected:
  Norm norm_;
  Index channels_;
  float *scale_, *shift_;
};

class BackwardReader : public Reader {
 public:
  BackwardReader(Team& team, Norm norm, Index channels)
      : Reader(team, norm, channels), recent_(team, 2 * channels), totals_(team, channels) {
    zero(recent_.data, recent_.size * recent_.shares);
  }

  void add(Index share, Index c, const Channels& run) const {
    vec(recent_[share] + c) += run.sum;
    vec(recent_[share] + channels_ + c) += run.sum_x;
  }

  // To be called every few hundred rows, and after a share's last.
  void carry(Index share) const {
    for (Index i = 0; i < 2 * channels_; ++i) totals_.of(share, 0)[i] += recent_[share][i];
    zero(recent_[share], 2 * channels_);
  }

  void finish(const Sink& sink, bool adds) const {
    for (Index c = 0; c < channels_; ++c) {
      sink.dbeta[c] = totals_.total(0, c);
      sink.dgamma[c] = totals_.total(1, c) * rstd(norm_.var[c]);
      sink.sum_g[c] = (adds ? sink.sum_g[c] : 0) + scale_[c] * sink.dbeta[c];
      sink.sum_gx[c] = (adds ? sink.sum_gx[c] : 0) + scale_[c] * sink.dgamma[c];
    }
  }

 private:
  PerShare recent_;
  Totals totals_;
};

void norm_backward(Team& team, Map x, Stats stats, Map g, const float* sum_g, const float* sum_gx) {
  float *offset = team.scratch(2 * x.channels), *slope = offset + x.channels;
  for (Index c = 0; c < x.channels; ++c) {
    offset[c] = sum_g[c] / pixels(x);
    slope[c] = sum_gx[c] * rstd(stats.var[c]) / pixels(x);
  }
  in_shares(team, pixels(x), [=](Index, Index begin, Index end) {
    for (Index row = begin; row < end; ++row) {
      const Index ahead = min(row + 12, end - 1);  // the processor does not foresee a narrow slice's next row
      for (Index c = 0; c < x.channels; c += kLineElements)
        prefetch(pixel(x, ahead) + c), prefetch(pixel(g, ahead) + c);
      for (Index c = 0; c < x.channels; c += kLanes) {
        const Vec through =
            vec(offset + c) + (load(pixel(x, row) + c) - vec(stats.mean + c)) * vec(slope + c);
        store(pixel(g, row) + c, load(pixel(g, row) + c) - through);
      }
    }
  });
}

}  // namespace
}  // namespace endoshot::dense
