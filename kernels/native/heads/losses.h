// The three losses of engine/model/method.py, and their gradient in the mapped frames and classes.
#pragma once

#include "rows.h"

namespace endoshot::heads {
namespace {

constexpr float kLeastNorm = 1e-12f;  // as torch's normalize

// Writes `from` at unit length, and returns the factor.
inline float to_unit(float* unit, const float* from, Index length) {
  const float norm = __builtin_sqrtf(dot(from, from, length));
  const float factor = 1 / (norm < kLeastNorm ? kLeastNorm : norm);
  for (Index i = 0; i < length; i += kLanes) vec(unit + i) = factor * vec(from + i);
  return factor;
}

// Adds to `to` the gradient before `to_unit`, given the gradient after it.
inline void add_before_unit(float* to, const float* gradient, const float* unit, float factor, Index length) {
  const float along = dot(gradient, unit, length);
  for (Index i = 0; i < length; i += kLanes) vec(to + i) += factor * (vec(gradient + i) - along * vec(unit + i));
}

inline float softplus(float x) { return (x > 0 ? x : 0) + __builtin_log1pf(__builtin_expf(-__builtin_fabsf(x))); }

// One frame's main loss, and its slope in each score. The batch's loss is the mean over frames.
inline double frame_loss(const Objective& objective, const float* scores, const uint8_t* truth, Index seen,
                         float* slopes) {
  double loss = 0;
  if (objective.loss == kRanking) {
    for (Index c = 0; c < seen; ++c) slopes[c] = 0;
    for (Index present = 0; present < seen; ++present) {
      for (Index absent = 0; truth[present] && absent < seen; ++absent) {
        const float hinge = (objective.margin + scores[absent]) - scores[present];
        if (truth[absent] || hinge <= 0) continue;  // a NaN passes, and reaches the loss
        loss += hinge;
        slopes[absent] += 1;
        slopes[present] -= 1;
      }
    }
    return loss;
  }
  for (Index c = 0; c < seen; ++c) {
    const float logit = objective.logit_scale * scores[c], p = 1 / (1 + __builtin_expf(-logit));
    float slope = 0;
    if (truth[c] || objective.loss == kBce) {
      loss += softplus(truth[c] ? -logit : logit);
      slope = p - (truth[c] != 0);
    } else if (const float q = p - objective.shift; !(q <= 0)) {
      const float surprise = -__builtin_log1pf(-q), weight = __builtin_powf(q, objective.focus - 1);
      loss += weight * q * surprise;
      slope = weight * (objective.focus * surprise + q / (1 - q)) * p * (1 - p);
    }
    slopes[c] = slope * objective.logit_scale / seen;
  }
  return loss / seen;
}

class Losses {
 public:
  Losses(const Task& task, Index length, Scratch& scratch)
      : task_(task),
        length_(length),
        units_(scratch, task.classes, length),
        unit_gradients_(scratch, task.classes, length),
        work_(scratch, 6, length),
        numbers_(scratch, 3, task.classes) {}

  // Overwrites `losses` and both gradients. `d_classes` is null if the classes are not learned.
  void operator()(const Rows& frames, const Rows& classes, const uint8_t* truth, float* losses,
                  const Rows& d_frames, const Rows* d_classes) const {
    float* factors = numbers_[0];
    for (Index c = 0; c < task_.classes; ++c) factors[c] = to_unit(units_[c], classes[c], length_);
    d_frames.clear();
    if (d_classes) d_classes->clear(), unit_gradients_.clear();
    double sums[2] = {};
    for (Index b = 0; b < task_.batch; ++b) {
      add_frame(frames[b], classes, truth + b * task_.seen, sums, d_frames[b],
                task_.objective.split ? nullptr : d_classes);
    }
    losses[0] = sums[0] / task_.batch;
    losses[1] = 1 - sums[1] / task_.batch;
    losses[2] = d_classes ? consistency() : 0;
    for (Index c = 0; d_classes && c < task_.classes; ++c)
      add_before_unit((*d_classes)[c], unit_gradients_[c], units_[c], factors[c], length_);
  }

 private:
  void add_frame(const float* frame, const Rows& classes, const uint8_t* truth, double* sums, float* d_frame,
                 const Rows* d_classes) const {
    work_.clear();
    float *unit = work_[0], *d_unit = work_[1], *centre = work_[2], *unit_centre = work_[3];
    float *d_unit_centre = work_[4], *d_centre = work_[5], *scores = numbers_[1], *slopes = numbers_[2];
    const Index seen = task_.seen;
    const float factor = to_unit(unit, frame, length_);
    const float main = task_.objective.weights[0] / task_.batch, pull = -task_.objective.weights[1] / task_.batch;

    Index present = 0;
    for (Index c = 0; c < seen; ++c) scores[c] = dot(unit, units_[c], length_), present += truth[c] != 0;
    sums[0] += frame_loss(task_.objective, scores, truth, seen, slopes);
    for (Index c = 0; c < seen; ++c) {
      add_scaled(d_unit, main * slopes[c], units_[c], length_);
      if (d_classes) add_scaled(unit_gradients_[c], main * slopes[c], unit, length_);
      if (truth[c]) add_scaled(centre, 1.0f / present, classes[c], length_);
    }

    const float centre_factor = to_unit(unit_centre, centre, length_);
    sums[1] += dot(unit, unit_centre, length_);
    add_scaled(d_unit, pull, unit_centre, length_);
    add_before_unit(d_frame, d_unit, unit, factor, length_);
    if (!d_classes) return;
    add_scaled(d_unit_centre, pull, unit, length_);
    add_before_unit(d_centre, d_unit_centre, unit_centre, centre_factor, length_);
    for (Index c = 0; c < seen; ++c)
      if (truth[c]) add_scaled((*d_classes)[c], 1.0f / present, d_centre, length_);
  }

  float consistency() const {
    const Index classes = task_.classes;
    const float share = task_.objective.weights[2] / (classes * classes);
    double sum = 0;
    for (Index i = 0; i < classes; ++i) {
      for (Index j = 0; j < classes; ++j) {
        const float excess = dot(units_[i], units_[j], length_) - task_.cosines[i * classes + j];
        sum += __builtin_fabsf(excess);
        if (i != j) add_scaled(unit_gradients_[i], share * ((excess > 0) - (excess < 0)), units_[j], length_);
      }
    }
    return sum / (classes * classes);
  }

  const Task& task_;
  Index length_;
  Rows units_, unit_gradients_, work_, numbers_;
};

}  // namespace
}  // namespace endoshot::heads
