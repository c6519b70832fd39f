// Checks the arguments of the dense-block primitives, and passes them to this processor's kernels.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <sys/syscall.h>
#include <unistd.h>

#include <mutex>

#include "../arrays.h"
#include "scratch.h"

namespace endoshot {

#ifdef ENDOSHOT_X86
bool dense::has_tiles() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  static const bool granted = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  return granted && __builtin_cpu_supports("avx512bf16");
}
#endif

namespace {

using namespace dense;
// NumPy has no bf16, so those arrays come as uint16.
template <typename Element>
using Stored = std::conditional_t<std::is_same_v<Element, Bf16>, uint16_t, Element>;
template <typename Element>
using MapArray = nb::ndarray<Stored<Element>, nb::ndim<4>, nb::device::cpu>;
template <typename Element>
using WeightArray = Array<Stored<Element>, -1, -1, -1, -1>;
using Vector = Array<float, -1>;
using Winners = Array<uint8_t, -1, -1, -1, -1>;
using StatsArgument = std::optional<std::tuple<Vector, Vector>>;
using NormArgument = std::tuple<Vector, Vector, Vector, Vector>;

struct InstructionSet {
  std::string name;
  std::tuple<const Kernels<float>*, const Kernels<Bf16>*> tables;
};

// Those that this processor can run, the best first. Only the first two below have instructions for bf16.
std::vector<InstructionSet> usable_sets() {
  std::vector<InstructionSet> found;
#ifdef ENDOSHOT_X86
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f");
  if (has_avx512 && has_tiles()) found.push_back({"amx", {&avx512_float, &amx_Bf16}});
  if (has_avx512 && __builtin_cpu_supports("avx512bf16"))
    found.push_back({"avx512bf16", {&avx512_float, &avx512_Bf16}});
  if (has_avx512) found.push_back({"avx512", {&avx512_float, &avx2_Bf16}});
  if (has_avx2) found.push_back({"avx2", {&avx2_float, &avx2_Bf16}});
#endif
  found.push_back({"portable", {&portable_float, &portable_Bf16}});
#ifdef ENDOSHOT_SANITIZE
  found.push_back({"portable16", {&portable16_float, &portable16_Bf16}});
#endif
  return found;
}

class Dense final : public Scratch {
 public:
  Dense(Index count, const std::string& instructions) {
    require(count >= 1 && count <= 1024, "threads must be from 1 to 1024");
    threads = count;
    for (const auto& [name, tables] : usable_sets()) tables_ = name == instructions ? tables : tables_;
    require(std::get<0>(tables_), "this processor lacks that instruction set");
  }

  template <typename Element, typename Kernel, typename... Arguments>
  void run(Kernel Kernels<Element>::*kernel, Arguments... arguments) {
    nb::gil_scoped_release released;
    const std::lock_guard alone(busy_);
    (std::get<const Kernels<Element>*>(tables_)->*kernel)(emptied(), arguments...);
  }

 private:
  decltype(InstructionSet::tables) tables_ = {};
  std::mutex busy_;
};

template <typename Value>
auto* as_elements(Value* data) {
  return reinterpret_cast<std::conditional_t<std::is_same_v<Value, uint16_t>, Bf16, Value>*>(data);
}

auto any_map(const auto& array) {
  const auto extent = [&](int axis) { return static_cast<Index>(array.shape(axis)); };
  require(array.size() > 0 && array.stride(3) == 1, "a map must have pixels, and contiguous channels");
  auto* const data = as_elements(array.data());
  Index stride = 0, pixels = 1;
  for (int axis = 2; axis >= 0; pixels *= extent(axis--)) {
    if (extent(axis) == 1) continue;
    if (pixels == 1) stride = array.stride(axis);
    require(stride >= extent(3) && array.stride(axis) == stride * pixels,
            "a map's pixels must be evenly spaced");
  }
  return Strided<std::remove_pointer_t<decltype(data)>>{data,      extent(0), extent(1),
                                                        extent(2), extent(3), stride ? stride : extent(3)};
}

auto map(const auto& array) {
  require(array.shape(3) % 32 == 0, "a map's channels must be a multiple of 32");
  const auto found = any_map(array);
  const auto bytes = reinterpret_cast<uintptr_t>(found.data) | found.stride * sizeof(*found.data);
  require(bytes % 4 == 0, "a map's pixels must start at multiples of 4 bytes");
  return found;
}

auto map(const auto& array, Index frames, Index height, Index width, Index channels) {
  require(has_shape(array, frames, height, width, channels), "a map has the wrong shape");
  return map(array);
}

auto like(const auto& array, const auto& x, Index channels) {
  return map(array, x.frames, x.height, x.width, channels);
}

auto halved(const auto& array, const auto& x, Index channels) {
  return map(array, x.frames, (x.height + 1) / 2, (x.width + 1) / 2, channels);
}

auto pooled(const auto& array, const auto& x, Index rows, Index columns) {
  require(rows > 0 && columns > 0, "a window must have pixels");
  return map(array, x.frames, x.height / rows, x.width / columns, x.channels);
}

auto image_map(const auto& array) {
  const auto images = any_map(array);
  require(images.channels == 3 && images.stride == 3, "images must be contiguous, with 3 channels");
  return images;
}

float* per_channel(const Vector& vector, const auto& x) {
  require(has_shape(vector, x.channels), "a vector must have one value per channel");
  return vector.data();
}

auto* weights(const auto& w, Index outputs, Index side, const auto& x) {
  require(has_shape(w, outputs, side, side, x.channels), "weights must be [out, kh, kw, in]");
  require(side != 3 || (outputs == 32 && x.channels == 128),
          "the 3 x 3 convolution takes 128 channels to 32");
  return as_elements(w.data());
}

uint8_t* winners(const Winners& array, const auto& out) {
  require(has_shape(array, out.frames, out.height, out.width, out.channels), "winners have the wrong shape");
  return array.data();
}

Stats stats_of(const StatsArgument& stats, const auto& x) {
  return stats ? std::apply([&](auto&... v) { return Stats{per_channel(v, x)...}; }, *stats) : Stats{};
}

Norm norm_of(const NormArgument& norm, const auto& x) {
  return std::apply([&](auto&... v) { return Norm{per_channel(v, x)...}; }, norm);
}

template <typename Element>
SinkOf<Element> sink_of(const auto& sink, const Strided<Element>& x) {
  return std::apply(
      [&](auto& g, auto&... v) {
        return SinkOf<Element>{like(g, x, x.channels), per_channel(v, x)...};
      },
      sink);
}

// The primitives on maps and weights of one type.
template <typename Element>
struct Checked {
  using Table = Kernels<Element>;
  using Maps = MapArray<Element>;
  using Weights = WeightArray<Element>;
  using SinkArgument = std::tuple<Maps, Vector, Vector, Vector, Vector>;

  static void stem(Dense& self, Maps in, Weights w, Maps to, StatsArgument stats) {
    const auto images = image_map(in), out = halved(to, images, w.shape(0));
    self.run(&Table::stem, images, weights(w, out.channels, 7, images), out, stats_of(stats, out));
  }

  static void stem_backward(Dense& self, Maps in, Maps gradient, WeightArray<float> dw) {
    const auto images = image_map(in), dy = halved(gradient, images, dw.shape(0));
    self.run(&Table::stem_backward, images, dy, weights(dw, dy.channels, 7, images));
  }

  static void max_pool(Dense& self, Maps in, NormArgument norm, Maps to, Winners winner,
                       StatsArgument stats) {
    const auto x = map(in), out = halved(to, x, x.channels);
    self.run(&Table::max_pool, x, norm_of(norm, x), out, winners(winner, out), stats_of(stats, out));
  }

  static void max_pool_backward(Dense& self, Maps in, NormArgument norm, Winners winner, Maps gradient,
                                SinkArgument sink) {
    const auto x = map(in), dy = halved(gradient, x, x.channels);
    self.run(&Table::max_pool_backward, x, norm_of(norm, x), winners(winner, dy), dy, sink_of(sink, x));
  }

  static void conv1x1(Dense& self, Maps in, NormArgument through, Weights w, Maps to, StatsArgument stats) {
    const auto x = map(in), out = like(to, x, w.shape(0));
    const Norm norm = norm_of(through, x);
    self.run(&Table::conv1x1, x, &norm, weights(w, out.channels, 1, x), out, stats_of(stats, out));
  }

  static void conv1x1_backward(Dense& self, Maps in, NormArgument through, Weights w, Maps gradient,
                               WeightArray<float> dw, SinkArgument sink) {
    const auto x = map(in), dy = like(gradient, x, w.shape(0));
    const Norm norm = norm_of(through, x);
    self.run(&Table::conv1x1_backward, x, &norm, weights(w, dy.channels, 1, x), dy,
             weights(dw, dy.channels, 1, x), sink_of(sink, x));
  }

  static void conv3x3(Dense& self, Maps in, NormArgument norm, Weights w, Maps to, StatsArgument stats) {
    const auto x = map(in), out = like(to, x, w.shape(0));
    self.run(&Table::conv3x3, x, norm_of(norm, x), weights(w, out.channels, 3, x), out, stats_of(stats, out));
  }

  static void conv3x3_backward(Dense& self, Maps in, NormArgument norm, Weights w, Maps gradient,
                               WeightArray<float> dw, SinkArgument sink) {
    const auto x = map(in), dy = like(gradient, x, w.shape(0));
    self.run(&Table::conv3x3_backward, x, norm_of(norm, x), weights(w, dy.channels, 3, x), dy,
             weights(dw, dy.channels, 3, x), sink_of(sink, x));
  }

  static void project(Dense& self, Maps in, Weights w, Maps to, StatsArgument stats) {
    const auto x = map(in), out = like(to, x, w.shape(0));
    self.run(&Table::conv1x1, x, nullptr, weights(w, out.channels, 1, x), out, stats_of(stats, out));
  }

  static void project_backward(Dense& self, Maps in, Weights w, Maps gradient, WeightArray<float> dw,
                               Maps dx) {
    const auto x = map(in), dy = like(gradient, x, w.shape(0));
    self.run(&Table::conv1x1_backward, x, nullptr, weights(w, dy.channels, 1, x), dy,
             weights(dw, dy.channels, 1, x), SinkOf<Element>{like(dx, x, x.channels)});
  }

  static void mean_pool(Dense& self, Maps in, NormArgument norm, Index rows, Index columns, Maps to) {
    const auto x = map(in);
    self.run(&Table::mean_pool, x, norm_of(norm, x), rows, columns, pooled(to, x, rows, columns));
  }

  static void mean_pool_backward(Dense& self, Maps in, NormArgument norm, Index rows, Index columns,
                                 Maps gradient, SinkArgument sink) {
    const auto x = map(in), dy = pooled(gradient, x, rows, columns);
    self.run(&Table::mean_pool_backward, x, norm_of(norm, x), rows, columns, dy, sink_of(sink, x));
  }

  static void global_pool(Dense& self, Maps in, NormArgument norm, MapArray<float> to) {
    const auto x = map(in);
    self.run(&Table::global_pool, x, norm_of(norm, x), x.height, x.width, pooled(to, x, x.height, x.width));
  }

  static void global_pool_backward(Dense& self, Maps in, NormArgument norm, MapArray<float> gradient,
                                   SinkArgument sink) {
    const auto x = map(in);
    self.run(&Table::global_pool_backward, x, norm_of(norm, x), x.height, x.width,
             pooled(gradient, x, x.height, x.width), sink_of(sink, x));
  }

  static void norm_backward(Dense& self, Maps in, std::tuple<Vector, Vector> stats, Maps g, Vector sum_g,
                            Vector sum_gx) {
    const auto x = map(in);
    self.run(&Table::norm_backward, x, stats_of(stats, x), like(g, x, x.channels), per_channel(sum_g, x),
             per_channel(sum_gx, x));
  }
};

// No argument may be converted: a kernel would write its results into the copy.
template <typename... Arguments>
void define(nb::class_<Dense>& dense, const char* name, void (*primitive)(Dense&, Arguments...)) {
  dense.def(name, primitive, (static_cast<void>(sizeof(Arguments)), nb::arg().noconvert().none())...);
}

template <typename On>
void define_all(nb::class_<Dense>& dense) {
  define(dense, "stem", On::stem);
  define(dense, "stem_backward", On::stem_backward);
  define(dense, "max_pool", On::max_pool);
  define(dense, "max_pool_backward", On::max_pool_backward);
  define(dense, "conv1x1", On::conv1x1);
  define(dense, "conv1x1_backward", On::conv1x1_backward);
  define(dense, "conv3x3", On::conv3x3);
  define(dense, "conv3x3_backward", On::conv3x3_backward);
  define(dense, "project", On::project);
  define(dense, "project_backward", On::project_backward);
  define(dense, "mean_pool", On::mean_pool);
  define(dense, "mean_pool_backward", On::mean_pool_backward);
  define(dense, "global_pool", On::global_pool);
  define(dense, "global_pool_backward", On::global_pool_backward);
  define(dense, "norm_backward", On::norm_backward);
}

}  // namespace

void bind_dense(nb::module_& module) {
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const auto& set : usable_sets()) names.push_back(set.name);
    return names;
  });
  nb::class_<Dense> dense(module, "Dense");
  dense.def(nb::init<Index, const std::string&>());
  dense.def("spin", [](Dense& self, Index steps, bool bf16) {
    Index operations = 0;
    bf16 ? self.run(&Kernels<Bf16>::spin, steps, &operations)
         : self.run(&Kernels<float>::spin, steps, &operations);
    return operations;
  });
  define_all<Checked<float>>(dense);
  define_all<Checked<Bf16>>(dense);
}

}  // namespace endoshot
