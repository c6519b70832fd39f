// softmax(q k^T / sqrt(width)) v for each head, a few queries at a time, so that their scores stay in the cache.
// Only the first tokens are queries, as many as `out` has rows.
#pragma once

#include "functions.h"

namespace endoshot::vit {
namespace {

constexpr Index kQueries = 48;

// One head's columns as elements [padded_rows, padded_width], with zeros around them.
inline void copy_head(Matrix from, Index padded_rows, Index padded_width, float* row, Element* to) {
  for (Index r = 0; r < padded_rows; ++r, to += padded_width) {
    const float* values = from.data + min(r, from.rows - 1) * from.stride;
    if (r >= from.rows || from.columns < padded_width) {
      copy_padded(values, r < from.rows ? from.columns : 0, row, padded_width);
      values = row;
    }
    for (Index c = 0; c < padded_width; c += kLanes) store(to + c, vec(values + c));
  }
}

// Writes 2^(factor * (score - the largest)) for `tokens` scores, and returns the reciprocal of their sum.
inline float exponentiate(float* scores, Index tokens, float factor, Element* to) {
  const Index padded = round_up(tokens, kLanes);
  float* last = scores + padded - kLanes;
  vec(last) = lane_numbers() < int(tokens + kLanes - padded) ? vec(last) : Vec{} - __builtin_inff();
  Vec most = vec(scores), sum = {};
  for (Index i = kLanes; i < padded; i += kLanes) most = larger(most, vec(scores + i));
  most = largest_lane(most);
  for (Index i = 0; i < padded; i += kLanes) {
    const Vec weight = power_of_two((vec(scores + i) - most) * factor);
    store(to + i, weight);
    sum += weight;
  }
  return 1 / sum_of_lanes(sum)[0];
}

void attention(Team& team, Matrix qkv, Index heads, Matrix out) {
  const Index tokens = qkv.rows, width = out.columns / heads;
  const Index padded = round_up(tokens, kPanel), wide = round_up(width, kPanel), depth = ceil_div(width, kPacked);
  const float factor = kLog2E / __builtin_sqrtf(width);
  const auto room = [&](Index rows, Index columns) { return team.scratch(rows * columns); };
  float *row = room(1, wide), *scores = room(kQueries, padded), *results = room(kQueries, wide);
  float* reciprocals = room(1, kQueries);
  Element *head = elements(room(padded, wide)), *weights = elements(room(kQueries, padded));
  Word *keys = words(room(padded, depth)), *values = words(room(padded, wide));

  for (Index h = 0; h < heads; ++h) {
    const auto take = [&](Index third) {
      copy_head({qkv.data + (third * heads + h) * width, tokens, width, qkv.stride}, padded, wide, row, head);
    };
    take(1);
    for (Index t = 0; t < padded; ++t) {
      Word* column = keys + t / kPanel * depth * kPanel + t % kPanel;
      for (Index k = 0; k < depth; ++k) column[k * kPanel] = words(head + t * wide)[k];
    }
    take(2);
    for (Index c = 0; c < wide; c += kPanel) pack_rows(head + c, wide, tokens, kPanel, values + c * padded, kPanel);
    take(0);
    for (Index first = 0; first < out.rows; first += kQueries) {
      const Index rows = min(kQueries, out.rows - first);
      const Left<Index> queries{words(head + first * wide), wide / kPacked}, shares{words(weights), padded / kPacked};
      for (Index t = 0; t < padded; t += kPanel) {
        product(in_elements, rows, depth, queries, {keys + t * depth}, nothing, store_to(scores + t, padded));
      }
      for (Index r = 0; r < rows; ++r) {
        reciprocals[r] = exponentiate(scores + r * padded, tokens, factor, weights + r * padded);
      }
      for (Index c = 0; c < wide; c += kPanel) {
        const auto divide = [=](Index r, Index half, Vec sums) INLINED {
          vec(results + r * wide + c + half * kLanes) = sums * reciprocals[r];
        };
        product(in_elements, rows, ceil_div(tokens, kPacked), shares, {values + c * padded}, nothing, divide);
      }
      for (Index r = 0; r < rows; ++r) {
        copy_padded(results + r * wide, width, out.data + (first + r) * out.stride + h * width, width);
      }
    }
  }
}

}  // namespace
}  // namespace endoshot::vit
