// AUROC and average precision in one pass over a sorted column. kernels/rank_areas.py has the formulas.
#include <algorithm>
#include <span>
#include <vector>

#include "arrays.h"

namespace endoshot {
namespace {

using Keys = Array<const uint64_t, -1, -1>;  // each column from the best score down: its place, then its row
using Truth = Array<const uint8_t, -1, -1>;
using Numbers = Array<const int32_t, -1>;
using Run = std::span<const uint64_t>;

uint32_t row_of(uint64_t key) { return static_cast<uint32_t>(key); }

bool are_below(const Numbers& numbers, size_t end) {
  return std::all_of(numbers.data(), numbers.data() + numbers.size(),
                     [end](int32_t number) { return static_cast<size_t>(number) < end; });
}

// Calls `visit` with each run of equal scores.
template <typename Visit>
void for_each_run(const Keys& keys, size_t column, Visit visit) {
  const size_t frames = keys.shape(1);
  const uint64_t *key = keys.data() + column * frames, *end = key + frames;
  while (key < end) {
    const uint64_t* first = key;
    do require(row_of(*key) < frames, "a key names no frame");
    while (++key < end && *key >> 32 == *first >> 32);
    visit(Run(first, key));
  }
}

// A present frame loses to the absent ones before its run, and half to those in it. Its precision is the run's last.
struct Tally {
  double absent = 0, present = 0, twice_lost = 0, precision = 0;

  double auroc() const { return (2 * present * absent - twice_lost) / (2 * present * absent); }
  double average_precision() const { return precision / present; }
};

void rank_areas(const Keys& keys, const Truth& truth, const Numbers& rows, const Numbers& parts,
                const Array<double, 2, -1, -1>& areas) {
  const size_t classes = keys.shape(0), frames = keys.shape(1), count = areas.shape(1);
  require(has_shape(truth, frames, classes) && has_shape(rows, frames) && has_shape(parts, frames) &&
              has_shape(areas, 2, count, classes) && are_below(rows, frames) && are_below(parts, count),
          "rank_areas takes keys [C, N], truth [N, C], rows [N] below N and parts [N] below P, and fills [2, P, C]");
  std::vector<uint32_t> cells(frames);  // part and label, so that a frame costs one random read
  for (size_t column = 0; column < classes; ++column) {
    for (size_t i = 0; i < frames; ++i) cells[i] = 2u * parts(rows(i)) + (truth(rows(i), column) != 0);
    std::vector<Tally> tallies(count);
    // A branch on the label would be mispredicted, so the label is a factor.
    const auto each = [&](Run run, auto add) {
      for (const uint64_t key : run) add(tallies[cells[row_of(key)] / 2], cells[row_of(key)] % 2);
    };
    for_each_run(keys, column, [&](Run run) {
      const auto before = [](Tally& own, double label) { own.twice_lost += label * own.absent; };
      const auto within = [](Tally& own, double label) { own.present += label, own.absent += 1 - label; };
      const auto after = [](Tally& own, double label) {
        own.twice_lost += label * own.absent;
        own.precision += label * own.present / (own.present + own.absent);
      };
      const auto alone = [&](Tally& own, double label) { before(own, label), within(own, label), after(own, label); };
      if (run.size() == 1) return each(run, alone);
      each(run, before), each(run, within), each(run, after);
    });
    for (size_t part = 0; part < count; ++part) {
      areas(0, part, column) = tallies[part].auroc();
      areas(1, part, column) = tallies[part].average_precision();
    }
  }
}

void left_out_areas(const Keys& keys, const Truth& truth, const Numbers& parts, const Numbers& blocks,
                    const Array<double, 2, -1, -1, -1>& areas) {
  const size_t classes = keys.shape(0), frames = keys.shape(1), width = areas.shape(1), count = areas.shape(2);
  require(has_shape(truth, frames, classes) && has_shape(parts, frames) && has_shape(blocks, frames) &&
              has_shape(areas, 2, width, count, classes) && are_below(parts, count) && are_below(blocks, width),
          "left_out_areas takes keys [C, N], truth [N, C], parts [N] below P and blocks [N] below B, and fills "
          "[2, B, P, C]");
  for (size_t column = 0; column < classes; ++column) {
    // A block's tally counts its own frames, and sums over the present frames of the other blocks.
    std::vector<Tally> wholes(count), tallies(count * width);
    const auto for_other_blocks = [&](Run run, auto add) {
      for (const uint64_t key : run) {
        const size_t row = row_of(key), part = parts(row), block = blocks(row);
        if (!truth(row, column)) continue;
        const Tally whole = wholes[part], kept = tallies[part * width + block];
        for (Tally& own : std::span(tallies).subspan(part * width, width))
          add(own, whole.absent - own.absent, whole.present - own.present);
        tallies[part * width + block] = kept;
      }
    };
    for_each_run(keys, column, [&](Run run) {
      for_other_blocks(run, [](Tally& own, double absent, double) { own.twice_lost += absent; });
      for (const uint64_t key : run) {
        const size_t row = row_of(key), part = parts(row);
        const double label = truth(row, column) != 0;
        for (Tally* own : {&wholes[part], &tallies[part * width + blocks(row)]})
          own->present += label, own->absent += 1 - label;
      }
      for_other_blocks(run, [](Tally& own, double absent, double present) {
        own.twice_lost += absent, own.precision += present / (present + absent);
      });
    });
    for (size_t slot = 0; slot < count * width; ++slot) {
      const size_t part = slot / width, block = slot % width;
      Tally rest = tallies[slot];
      rest.absent = wholes[part].absent - rest.absent, rest.present = wholes[part].present - rest.present;
      areas(0, block, part, column) = rest.auroc();
      areas(1, block, part, column) = rest.average_precision();
    }
  }
}

}  // namespace

void bind_rank_areas(nb::module_& module) {
  module.def("rank_areas", &rank_areas, array_arg("keys"), array_arg("truth"), array_arg("rows"), array_arg("parts"),
             array_arg("areas"), WithoutGil());
  module.def("left_out_areas", &left_out_areas, array_arg("keys"), array_arg("truth"), array_arg("parts"),
             array_arg("blocks"), array_arg("areas"), WithoutGil());
}

}  // namespace endoshot
