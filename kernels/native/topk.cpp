// Dynamic top-k counts. kernels/topk.py says what each count means.
#include <algorithm>
#include <bit>
#include <numeric>
#include <span>
#include <vector>

#include "arrays.h"

namespace endoshot {
namespace {

using Columns = std::vector<uint32_t>;
using Counts = Array<int32_t, -1, -1, -1>;

// An integer that sorts best first: by score, with NaN ahead of all and the zeros equal, then by column.
// Comparing the floats themselves would be no strict order once there is a NaN.
uint64_t sort_key(float score, uint32_t column) {
  constexpr uint32_t sign = 0x80000000, infinity = 0x7F800000;
  const uint32_t bits = std::bit_cast<uint32_t>(score), magnitude = bits & ~sign;
  const uint32_t place = magnitude > infinity ? 0 : bits & sign ? sign + magnitude : sign - magnitude;
  return uint64_t{place} << 32 | column;
}

uint32_t column_of(uint64_t key) { return static_cast<uint32_t>(key); }

// The keys of the k best of `columns`, k being how many of them are present.
std::span<const uint64_t> pick(const float* score, const uint8_t* present, const Columns& columns,
                               uint64_t* keys) {
  size_t k = 0;
  for (const uint32_t column : columns) k += present[column] != 0;
  if (k == 0) return {};
  for (size_t i = 0; i < columns.size(); ++i) keys[i] = sort_key(score[columns[i]], columns[i]);
  std::partial_sort(keys, keys + k, keys + columns.size());
  return {keys, k};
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
  std::vector<uint64_t> overall_keys(classes), group_keys(classes);
  for (size_t replicate = 0; replicate < replicates; ++replicate) {
    for (size_t frame = 0; frame < frames; ++frame) {
      const float* score = scores.data() + (replicate * frames + frame) * classes;
      const uint8_t* present = truth.data() + frame * classes;
      const auto overall = pick(score, present, every_class, overall_keys.data());
      for (size_t group = 0; group < groups; ++group) {
        const size_t slot = replicate * groups + group;
        const uint8_t* member = members.data() + group * classes;
        int32_t right = 0, strictly_right = 0;
        for (const uint64_t key : overall)
          strictly_right += present[column_of(key)] && member[column_of(key)];
        for (const uint64_t key : pick(score, present, columns[group], group_keys.data())) {
          const bool hit = present[column_of(key)];
          right += hit;
          picked.data()[slot * classes + column_of(key)] += 1;
          correct.data()[slot * classes + column_of(key)] += hit;
        }
        hits.data()[slot * frames + frame] = right;
        strict_hits.data()[slot * frames + frame] = strictly_right;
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
