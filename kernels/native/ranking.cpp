// Each frame's ranking loss and its slope in every score. kernels/ranking.py gives the formula.
#include <algorithm>

#include "arrays.h"

namespace endoshot {
namespace {

void ranking(const Array<const float, -1, -1>& scores, const Array<const uint8_t, -1, -1>& truth,
             float margin, const Array<float, -1>& losses, const Array<float, -1, -1>& slopes) {
  const size_t frames = scores.shape(0), classes = scores.shape(1);
  require(
      has_shape(truth, frames, classes) && has_shape(losses, frames) && has_shape(slopes, frames, classes),
      "ranking takes scores, truth and slopes [B, S], and losses [B]");

  for (size_t frame = 0; frame < frames; ++frame) {
    const float* score = scores.data() + frame * classes;
    const uint8_t* is_present = truth.data() + frame * classes;
    float* slope = slopes.data() + frame * classes;
    std::fill_n(slope, classes, 0.0f);
    double loss = 0;
    for (size_t present = 0; present < classes; ++present) {
      if (!is_present[present]) continue;
      for (size_t absent = 0; absent < classes; ++absent) {
        const float hinge = (margin + score[absent]) - score[present];
        if (is_present[absent] || hinge <= 0) continue;  // a NaN passes, and reaches the loss
        loss += hinge;
        slope[absent] += 1;
        slope[present] -= 1;
      }
    }
    losses.data()[frame] = static_cast<float>(loss);
  }
}

}  // namespace

void bind_ranking(nb::module_& module) {
  module.def("ranking", &ranking, array_arg("scores"), array_arg("truth"), nb::arg("margin"),
             array_arg("losses"), array_arg("slopes"), WithoutGil());
}

}  // namespace endoshot
