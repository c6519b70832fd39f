// Gather, crop, resize, flip and normalise frames from the store. kernels/gather.py describes the plan.
#include <nanobind/stl/array.h>

#include <algorithm>
#include <array>
#include <vector>

#include "arrays.h"

namespace endoshot {
namespace {

using Colour = std::array<float, 3>;
using Plan = nb::ndarray<const int64_t, nb::shape<-1, 6>, nb::device::cpu>;  // rows may be spaced apart

struct Box {
  int64_t frame, top, left, height, width;
  bool flip;
};

// The two source positions that a bilinear resize blends, and the weight of the second.
struct Tap {
  int64_t near, far;
  float weight;
};

Tap tap(int64_t position, int64_t extent, int64_t size) {
  const float scale = static_cast<float>(extent) / static_cast<float>(size);
  const float source = std::max(scale * (static_cast<float>(position) + 0.5f) - 0.5f, 0.0f);
  const int64_t near = std::min(static_cast<int64_t>(source), extent - 1);
  return {near, std::min(near + 1, extent - 1), source - static_cast<float>(near)};
}

float blend(float start, float end, float weight) { return start + weight * (end - start); }

class Sampler {
 public:
  Sampler(int64_t height, int64_t width, Colour mean, Colour deviation)
      : height_(height), width_(width), mean_(mean), deviation_(deviation) {
    for (int channel = 0; channel < 3; ++channel)
      for (int level = 0; level < 256; ++level)
        normalised_[channel][level] = normalise(static_cast<float>(level), channel);
  }

  void sample(const uint8_t* frame, const Box& box, float* out) const {
    if (box.height == height_ && box.width == width_)
      copy(frame, box.flip, out);
    else
      resize(frame, box, out);
  }

 private:
  float normalise(float level, int channel) const {
    return (level / 255 - mean_[channel]) / deviation_[channel];
  }

  // A full box holds only stored levels, so a table replaces all the arithmetic.
  void copy(const uint8_t* frame, bool flip, float* out) const {
    for (int64_t y = 0; y < height_; ++y) {
      for (int64_t x = 0; x < width_; ++x) {
        const uint8_t* pixel = frame + (y * width_ + (flip ? width_ - 1 - x : x)) * 3;
        for (int channel = 0; channel < 3; ++channel) *out++ = normalised_[channel][pixel[channel]];
      }
    }
  }

  void resize(const uint8_t* frame, const Box& box, float* out) const {
    std::vector<Tap> columns(width_);
    for (int64_t x = 0; x < width_; ++x) columns[x] = tap(box.flip ? width_ - 1 - x : x, box.width, width_);
    const uint8_t* corner = frame + (box.top * width_ + box.left) * 3;
    for (int64_t y = 0; y < height_; ++y) {
      const Tap row = tap(y, box.height, height_);
      const uint8_t *above = corner + row.near * width_ * 3, *below = corner + row.far * width_ * 3;
      for (const Tap& column : columns) {
        for (int channel = 0; channel < 3; ++channel) {
          const int64_t near = column.near * 3 + channel, far = column.far * 3 + channel;
          const float upper = blend(above[near], above[far], column.weight);
          const float lower = blend(below[near], below[far], column.weight);
          *out++ = normalise(blend(upper, lower, row.weight), channel);
        }
      }
    }
  }

  int64_t height_, width_;
  Colour mean_, deviation_;
  float normalised_[3][256];
};

bool fits(int64_t start, int64_t extent, int64_t size) {
  return start >= 0 && extent > 0 && extent <= size - start;
}

void gather(const Array<const uint8_t, -1, -1, -1, 3>& frames, const Plan& plan,
            const Array<float, -1, -1, -1, 3>& out, Colour mean, Colour deviation, int threads) {
  const int64_t stored = frames.shape(0), height = frames.shape(1), width = frames.shape(2);
  const int64_t batch = plan.shape(0), values = height * width * 3;
  require(has_shape(out, batch, height, width),
          "gather takes frames [F, H, W, 3], a plan [B, 6] and an output [B, H, W, 3]");
  require(threads > 0, "gather needs at least one thread");

  std::vector<Box> boxes(batch);
  for (int64_t i = 0; i < batch; ++i) {
    const Box box{plan(i, 0), plan(i, 1), plan(i, 2), plan(i, 3), plan(i, 4), plan(i, 5) != 0};
    if (!fits(box.frame, 1, stored) || !fits(box.top, box.height, height) ||
        !fits(box.left, box.width, width))
      throw std::out_of_range("a row of the plan points outside the frames");
    boxes[i] = box;
  }

  const Sampler sampler(height, width, mean, deviation);
#pragma omp parallel for num_threads(threads) schedule(static)
  for (int64_t i = 0; i < batch; ++i)
    sampler.sample(frames.data() + boxes[i].frame * values, boxes[i], out.data() + i * values);
}

}  // namespace

void bind_gather(nb::module_& module) {
  module.def("gather", &gather, array_arg("frames"), array_arg("plan"), array_arg("out"), nb::arg("mean"),
             nb::arg("deviation"), nb::arg("threads"), WithoutGil());
}

}  // namespace endoshot
