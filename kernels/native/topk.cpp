// Dynamic top-k counts. kernels/topk.py says what each count means.
#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <span>
#include <vector>

#include "arrays.h"

namespace endoshot {
namespace {

using Columns = std::vector<uint32_t>;
using Counts = Array<int32_t, -1, -1, -1>;

// Frames are taken a tile at a time and laid side by side, so that the loops over them vectorise.
constexpr size_t TILE = 64;
using Lanes = std::array<int32_t, TILE>;
// Up to here, comparing all pairs of classes without a branch is faster than selecting.
constexpr size_t FEW_CLASSES = 48;

// An integer that sorts best first, with NaN ahead of all and the zeros equal.
// Comparing the floats themselves would be no strict order once there is a NaN.
int32_t place_of(float score) {
  const int32_t bits = std::bit_cast<int32_t>(score), magnitude = bits & INT32_MAX, negative = bits >> 31;
  return magnitude > 0x7F800000 ? INT32_MIN : negative - (magnitude ^ negative);
}

// Marks the k best of `columns` in each frame, k being how many of them are present. The earlier column wins a tie.
void pick(const std::vector<Lanes>& places, const std::vector<Lanes>& present, const Columns& columns,
          std::vector<Lanes>& picks) {
  Lanes k{};
  for (const uint32_t column : columns)
    for (size_t t = 0; t < TILE; ++t) k[t] += present[column][t];
  if (columns.size() <= FEW_CLASSES) {
    for (const uint32_t column : columns) {
      const Lanes own = places[column];
      Lanes ahead{};
      for (const uint32_t other : columns)
        for (size_t t = 0; t < TILE; ++t) ahead[t] += places[other][t] < own[t] + (other < column);
      for (size_t t = 0; t < TILE; ++t) picks[column][t] = ahead[t] < k[t];
    }
    return;
  }
  std::vector<int64_t> keys(columns.size());
  for (const uint32_t column : columns) picks[column] = {};
  for (size_t t = 0; t < TILE; ++t) {
    if (k[t] == 0) continue;
    for (size_t i = 0; i < keys.size(); ++i) keys[i] = int64_t{places[columns[i]][t]} << 32 | columns[i];
    std::partial_sort(keys.begin(), keys.begin() + k[t], keys.end());
    for (const int64_t key : std::span(keys).first(k[t])) picks[static_cast<uint32_t>(key)][t] = 1;
  }
}

void topk(const Array<const float, -1, -1, -1>& scores, const Array<const uint8_t, -1, -1>& truth,
          const Array<const uint8_t, -1, -1>& members, const Counts& hits, const Counts& strict_hits,
          const Counts& picked, const Counts& correct) {
  const size_t replicates = scores.shape(0), frames = scores.shape(1), classes = scores.shape(2);
  const size_t groups = members.shape(0);
  require(has_shape(truth, frames, classes) && has_shape(members, groups, classes),
          "topk takes scores [R, N, C], truth [N, C] and members [G, C]");
  require(has_shape(hits, replicates, groups, frames) && has_shape(strict_hits, replicates, groups, frames) &&
              has_shape(picked, replicates, groups, classes) &&
              has_shape(correct, replicates, groups, classes),
          "topk fills hits and strict_hits [R, G, N], and picked and correct [R, G, C]");

  Columns every_class(classes);
  std::iota(every_class.begin(), every_class.end(), 0);
  std::vector<Columns> columns(groups);
  for (size_t group = 0; group < groups; ++group)
    for (const uint32_t column : every_class)
      if (members(group, column)) columns[group].push_back(column);

  std::fill_n(picked.data(), picked.size(), 0);
  std::fill_n(correct.data(), correct.size(), 0);
  std::vector<Lanes> places(classes), present(classes), overall(classes), within(classes);
  for (size_t first = 0; first < frames; first += TILE) {
    const size_t count = std::min(TILE, frames - first);
    for (size_t c = 0; c < classes; ++c) {
      present[c] = {};  // so nothing is picked beyond the last frame
      for (size_t t = 0; t < count; ++t) present[c][t] = truth.data()[(first + t) * classes + c] != 0;
    }
    for (size_t replicate = 0; replicate < replicates; ++replicate) {
      const float* tile = scores.data() + (replicate * frames + first) * classes;
      for (size_t c = 0; c < classes; ++c)
        for (size_t t = 0; t < count; ++t) places[c][t] = place_of(tile[t * classes + c]);
      pick(places, present, every_class, overall);
      for (size_t group = 0; group < groups; ++group) {
        const size_t slot = replicate * groups + group;
        const bool is_all = columns[group].size() == classes;
        if (!is_all) pick(places, present, columns[group], within);
        Lanes right{}, strictly_right{};
        for (const uint32_t c : columns[group]) {
          const Lanes& picks = is_all ? overall[c] : within[c];
          int32_t all_picks = 0, right_picks = 0;
          for (size_t t = 0; t < TILE; ++t) {
            const int32_t hit = picks[t] & present[c][t];
            all_picks += picks[t], right_picks += hit, right[t] += hit;
            strictly_right[t] += overall[c][t] & present[c][t];
          }
          picked.data()[slot * classes + c] += all_picks;
          correct.data()[slot * classes + c] += right_picks;
        }
        std::copy_n(right.begin(), count, hits.data() + slot * frames + first);
        std::copy_n(strictly_right.begin(), count, strict_hits.data() + slot * frames + first);
      }
    }
  }
}

}  // namespace

void bind_topk(nb::module_& module) {
  module.def("topk", &topk, array_arg("scores"), array_arg("truth"), array_arg("members"), array_arg("hits"),
             array_arg("strict_hits"), array_arg("picked"), array_arg("correct"), WithoutGil());
}

}  // namespace endoshot
