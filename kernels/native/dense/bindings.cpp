// Checks the arguments of the dense-block primitives, and passes them to this processor's kernels.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <mutex>
#include <new>

#include "../arrays.h"
#include "kernels.h"

namespace endoshot {
namespace {

using namespace dense;
using Strided = nb::ndarray<float, nb::ndim<4>, nb::device::cpu>;
using Vector = Array<float, -1>;
using Weights = Array<float, -1, -1, -1, -1>;
using Winners = Array<uint8_t, -1, -1, -1, -1>;
using StatsArgument = std::optional<std::tuple<Vector, Vector>>;
using NormArgument = std::tuple<Vector, Vector, Vector, Vector>;
using SinkArgument = std::tuple<Strided, Vector, Vector, Vector, Vector>;

// The tables that this processor can run, the widest first.
std::vector<std::pair<std::string, const Kernels*>> usable_kernels() {
  std::vector<std::pair<std::string, const Kernels*>> found;
#ifdef ENDOSHOT_X86
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (has_avx2 && __builtin_cpu_supports("avx512f")) found.emplace_back("avx512", &avx512);
  if (has_avx2) found.emplace_back("avx2", &avx2);
#endif
  found.emplace_back("portable", &portable);
#ifdef ENDOSHOT_SANITIZE
  found.emplace_back("portable16", &portable16);
#endif
  return found;
}

// Keeps its blocks from call to call, so that a warm step allocates nothing.
class Dense final : public Team {
 public:
  Dense(Index count, const std::string& instructions) {
    require(count >= 1 && count <= 1024, "threads must be from 1 to 1024");
    threads = count;
    for (const auto& [name, table] : usable_kernels()) kernels_ = name == instructions ? table : kernels_;
    require(kernels_, "this processor lacks that instruction set");
  }

  float* scratch(Index floats) override {
    if (used_ == blocks_.size()) blocks_.emplace_back();
    Block& block = blocks_[used_++];
#ifdef ENDOSHOT_SANITIZE
    block.size = -1;  // a block of the exact size, so that an overrun shows
#endif
    if (block.size < floats) block = {Memory(new (kAlignment) float[floats]), floats};
    return block.memory.get();
  }

  template <typename Kernel, typename... Arguments>
  void run(Kernel Kernels::* kernel, Arguments... arguments) {
    nb::gil_scoped_release released;
    const std::lock_guard alone(busy_);
    used_ = 0;
    (kernels_->*kernel)(*this, arguments...);
  }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(float* memory) const { operator delete[](memory, kAlignment); }
  };
  using Memory = std::unique_ptr<float[], Free>;
  struct Block {
    Memory memory;
    Index size = -1;
  };

  const Kernels* kernels_ = nullptr;
  std::vector<Block> blocks_;
  size_t used_ = 0;
  std::mutex busy_;
};

Map any_map(const Strided& array) {
  const auto extent = [&](int axis) { return static_cast<Index>(array.shape(axis)); };
  require(array.size() > 0 && array.stride(3) == 1, "a map must have pixels, and contiguous channels");
  Index stride = 0, pixels = 1;
  for (int axis = 2; axis >= 0; pixels *= extent(axis--)) {
    if (extent(axis) == 1) continue;
    if (pixels == 1) stride = array.stride(axis);
    require(stride >= extent(3) && array.stride(axis) == stride * pixels,
            "a map's pixels must be evenly spaced");
  }
  return {array.data(), extent(0), extent(1), extent(2), extent(3), stride ? stride : extent(3)};
}

Map map(const Strided& array) {
  require(array.shape(3) % 32 == 0, "a map's channels must be a multiple of 32");
  return any_map(array);
}

Map map(const Strided& array, Index frames, Index height, Index width, Index channels) {
  require(has_shape(array, frames, height, width, channels), "a map has the wrong shape");
  return map(array);
}

Map like(const Strided& array, const Map& x, Index channels) {
  return map(array, x.frames, x.height, x.width, channels);
}

Map halved(const Strided& array, const Map& x, Index channels) {
  return map(array, x.frames, (x.height + 1) / 2, (x.width + 1) / 2, channels);
}

Map pooled(const Strided& array, const Map& x, Index rows, Index columns) {
  require(rows > 0 && columns > 0, "a window must have pixels");
  return map(array, x.frames, x.height / rows, x.width / columns, x.channels);
}

Map image_map(const Strided& array) {
  const Map images = any_map(array);
  require(images.channels == 3 && images.stride == 3, "images must be contiguous, with 3 channels");
  return images;
}

float* per_channel(const Vector& vector, const Map& x) {
  require(has_shape(vector, x.channels), "a vector must have one value per channel");
  return vector.data();
}

float* weights(const Weights& w, Index outputs, Index side, const Map& x) {
  require(has_shape(w, outputs, side, side, x.channels), "weights must be [out, kh, kw, in]");
  require(side != 3 || (outputs == 32 && x.channels == 128),
          "the 3 x 3 convolution takes 128 channels to 32");
  return w.data();
}

uint8_t* winners(const Winners& array, const Map& out) {
  require(has_shape(array, out.frames, out.height, out.width, out.channels), "winners have the wrong shape");
  return array.data();
}

Stats stats_of(const StatsArgument& stats, const Map& x) {
  return stats ? std::apply([&](auto&... v) { return Stats{per_channel(v, x)...}; }, *stats) : Stats{};
}

Norm norm_of(const NormArgument& norm, const Map& x) {
  return std::apply([&](auto&... v) { return Norm{per_channel(v, x)...}; }, norm);
}

Sink sink_of(const SinkArgument& sink, const Map& x) {
  return std::apply([&](auto& g, auto&... v) { return Sink{like(g, x, x.channels), per_channel(v, x)...}; },
                    sink);
}

void stem(Dense& self, Strided in, Weights w, Strided to, StatsArgument stats) {
  const Map images = image_map(in), out = halved(to, images, w.shape(0));
  self.run(&Kernels::stem, images, weights(w, out.channels, 7, images), out, stats_of(stats, out));
}

void stem_backward(Dense& self, Strided in, Strided gradient, Weights dw) {
  const Map images = image_map(in), dy = halved(gradient, images, dw.shape(0));
  self.run(&Kernels::stem_backward, images, dy, weights(dw, dy.channels, 7, images));
}

void max_pool(Dense& self, Strided in, NormArgument norm, Strided to, Winners winner, StatsArgument stats) {
  const Map x = map(in), out = halved(to, x, x.channels);
  self.run(&Kernels::max_pool, x, norm_of(norm, x), out, winners(winner, out), stats_of(stats, out));
}

void max_pool_backward(Dense& self, Strided in, NormArgument norm, Winners winner, Strided gradient,
                       SinkArgument sink) {
  const Map x = map(in), dy = halved(gradient, x, x.channels);
  self.run(&Kernels::max_pool_backward, x, norm_of(norm, x), winners(winner, dy), dy, sink_of(sink, x));
}

void conv1x1(Dense& self, Strided in, NormArgument through, Weights w, Strided to, StatsArgument stats) {
  const Map x = map(in), out = like(to, x, w.shape(0));
  const Norm norm = norm_of(through, x);
  self.run(&Kernels::conv1x1, x, &norm, weights(w, out.channels, 1, x), out, stats_of(stats, out));
}

void conv1x1_backward(Dense& self, Strided in, NormArgument through, Weights w, Strided gradient, Weights dw,
                      SinkArgument sink) {
  const Map x = map(in), dy = like(gradient, x, w.shape(0));
  const Norm norm = norm_of(through, x);
  self.run(&Kernels::conv1x1_backward, x, &norm, weights(w, dy.channels, 1, x), dy,
           weights(dw, dy.channels, 1, x), sink_of(sink, x));
}

void conv3x3(Dense& self, Strided in, NormArgument norm, Weights w, Strided to, StatsArgument stats) {
  const Map x = map(in), out = like(to, x, w.shape(0));
  self.run(&Kernels::conv3x3, x, norm_of(norm, x), weights(w, out.channels, 3, x), out, stats_of(stats, out));
}

void conv3x3_backward(Dense& self, Strided in, NormArgument norm, Weights w, Strided gradient, Weights dw,
                      SinkArgument sink) {
  const Map x = map(in), dy = like(gradient, x, w.shape(0));
  self.run(&Kernels::conv3x3_backward, x, norm_of(norm, x), weights(w, dy.channels, 3, x), dy,
           weights(dw, dy.channels, 3, x), sink_of(sink, x));
}

void project(Dense& self, Strided in, Weights w, Strided to, StatsArgument stats) {
  const Map x = map(in), out = like(to, x, w.shape(0));
  self.run(&Kernels::conv1x1, x, nullptr, weights(w, out.channels, 1, x), out, stats_of(stats, out));
}

void project_backward(Dense& self, Strided in, Weights w, Strided gradient, Weights dw, Strided dx) {
  const Map x = map(in), dy = like(gradient, x, w.shape(0));
  self.run(&Kernels::conv1x1_backward, x, nullptr, weights(w, dy.channels, 1, x), dy,
           weights(dw, dy.channels, 1, x), Sink{like(dx, x, x.channels)});
}

void mean_pool(Dense& self, Strided in, NormArgument norm, Index rows, Index columns, Strided to) {
  const Map x = map(in);
  self.run(&Kernels::mean_pool, x, norm_of(norm, x), rows, columns, pooled(to, x, rows, columns));
}

void mean_pool_backward(Dense& self, Strided in, NormArgument norm, Index rows, Index columns,
                        Strided gradient, SinkArgument sink) {
  const Map x = map(in), dy = pooled(gradient, x, rows, columns);
  self.run(&Kernels::mean_pool_backward, x, norm_of(norm, x), rows, columns, dy, sink_of(sink, x));
}

void norm_backward(Dense& self, Strided in, std::tuple<Vector, Vector> stats, Strided g, Vector sum_g,
                   Vector sum_gx) {
  const Map x = map(in);
  self.run(&Kernels::norm_backward, x, stats_of(stats, x), like(g, x, x.channels), per_channel(sum_g, x),
           per_channel(sum_gx, x));
}

// No argument may be converted: a kernel would write its results into the copy.
template <typename... Arguments>
void define(nb::class_<Dense>& dense, const char* name, void (*primitive)(Dense&, Arguments...)) {
  dense.def(name, primitive, (static_cast<void>(sizeof(Arguments)), nb::arg().noconvert().none())...);
}

}  // namespace

void bind_dense(nb::module_& module) {
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const auto& [name, table] : usable_kernels()) names.push_back(name);
    return names;
  });
  nb::class_<Dense> dense(module, "Dense");
  dense.def(nb::init<Index, const std::string&>());
  define(dense, "stem", stem);
  define(dense, "stem_backward", stem_backward);
  define(dense, "max_pool", max_pool);
  define(dense, "max_pool_backward", max_pool_backward);
  define(dense, "conv1x1", conv1x1);
  define(dense, "conv1x1_backward", conv1x1_backward);
  define(dense, "conv3x3", conv3x3);
  define(dense, "conv3x3_backward", conv3x3_backward);
  define(dense, "project", project);
  define(dense, "project_backward", project_backward);
  define(dense, "mean_pool", mean_pool);
  define(dense, "mean_pool_backward", mean_pool_backward);
  define(dense, "norm_backward", norm_backward);
}

}  // namespace endoshot
