// Checks the operands of the heads' steps, and runs them for one instruction set.
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <memory>
#include <new>
#include <string>
#include <vector>

#ifdef ENDOSHOT_X86
#include <xmmintrin.h>
#endif

#include "../arrays.h"
#include "steps.h"

namespace endoshot {
namespace {

using namespace heads;
using Layers = std::vector<std::array<Index, 4>>;

class Blocks final : public Scratch {
 public:
  float* zeros(Index floats) override {
    return blocks_.emplace_back(new (kAlignment) float[floats]()).get();
  }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Release {
    void operator()(float* block) const { operator delete[](block, kAlignment); }
  };
  std::vector<std::unique_ptr<float[], Release>> blocks_;
};

// Weight decay alone drives the weights of a dead ReLU, and their moments, down to denormal numbers, on which
// many processors take tens of times as long. While this lives, the thread takes them as zero.
struct WithoutDenormals {
#ifdef ENDOSHOT_X86
  WithoutDenormals() { _mm_setcsr(before | 0x8040); }
  ~WithoutDenormals() { _mm_setcsr(before); }
  const unsigned before = _mm_getcsr();
#endif
};

auto steps_for(const std::string& instructions) {
#ifdef ENDOSHOT_X86
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool is_wide = instructions == "amx" || instructions.starts_with("avx512");
  if (is_wide && __builtin_cpu_supports("avx512f")) return avx512_steps;
  if (instructions == "avx2" && has_avx2) return avx2_steps;
#endif
#ifdef ENDOSHOT_SANITIZE
  if (instructions == "portable16") return portable16_steps;
#endif
  require(instructions == "portable", "this processor lacks that instruction set");
  return portable_steps;
}

// Leaves in `width` that of the last layer's output.
std::vector<Layer> checked(const Layers& given, Index& width, Index size) {
  require(given.size() <= kMostLayers, "a head has too many layers");
  std::vector<Layer> layers;
  for (const auto& [weight, bias, outputs, inputs] : given) {
    require(inputs == width && outputs > 0, "a layer does not fit the one before it");
    require(weight >= 0 && weight <= size && outputs <= (size - weight) / inputs && bias >= 0 &&
                bias <= size - outputs,
            "a layer lies outside the parameters");
    layers.push_back({weight, bias, width = outputs, inputs});
  }
  return layers;
}

void head_steps(const Array<const float, -1, -1, -1>& inputs, const Array<const uint8_t, -1, -1, -1>& truth,
                const Array<const float, -1, -1>& texts, const Array<const float, -1, -1>& cosines,
                const Layers& visual, const Layers& semantic, const Array<const float, -1>& adapter_mean,
                int loss,
                const std::array<float, 4>& constants, const std::array<float, 3>& weights, bool split,
                const Array<float, -1>& parameters, const Array<float, -1>& first, const Array<float, -1>& second,
                const Array<const float, -1, 4>& schedule, double beta2, float epsilon,
                const Array<float, -1, 3>& losses, const std::string& instructions) {
  const Index steps = inputs.shape(0), batch = inputs.shape(1), features = inputs.shape(2);
  const Index classes = texts.shape(0), width = texts.shape(1), seen = truth.shape(2), size = parameters.shape(0);
  require(batch > 0 && features > 0 && width > 0 && seen > 0 && seen <= classes &&
              has_shape(truth, steps, batch) && has_shape(cosines, classes, classes) && has_shape(losses, steps),
          "the steps take inputs [N, B, D], truth [N, B, S] and at least S texts");
  require(has_shape(first, size) && has_shape(second, size), "the moments are not as long as the parameters");
  if (!has_shape(schedule, steps)) throw std::out_of_range("the steps run past Adam's schedule");
  require(loss >= kRanking && loss <= kAsymmetric, "unknown loss");
  Index mapped_frame = features, mapped_class = width;
  const auto visual_layers = checked(visual, mapped_frame, size);
  const auto semantic_layers = checked(semantic, mapped_class, size);
  const bool adapts = adapter_mean.is_valid();
  require(!visual.empty() && mapped_frame == mapped_class &&
              (!adapts || (mapped_frame == features && has_shape(adapter_mean, features))),
          "frames and classes are not mapped to one width");

  const auto [margin, logit_scale, focus, shift] = constants;
  const Task task{
      .steps = steps,
      .batch = batch,
      .features = features,
      .classes = classes,
      .seen = seen,
      .width = width,
      .inputs = inputs.data(),
      .truth = truth.data(),
      .texts = texts.data(),
      .cosines = cosines.data(),
      .visual = {visual_layers.data(), static_cast<Index>(visual.size())},
      .semantic = {semantic_layers.data(), static_cast<Index>(semantic.size())},
      .adapter_mean = adapts ? adapter_mean.data() : nullptr,
      .objective = {Loss(loss), margin, logit_scale, focus, shift, {weights[0], weights[1], weights[2]}, split},
      .parameters = parameters.data(),
      .first = first.data(),
      .second = second.data(),
      .schedule = schedule.data(),
      .beta2 = beta2,
      .epsilon = epsilon,
      .losses = losses.data(),
  };
  Blocks scratch;
  [[maybe_unused]] const WithoutDenormals flushing;
  steps_for(instructions)(task, scratch);
}

}  // namespace

void bind_heads(nb::module_& module) {
  module.def("head_steps", &head_steps, array_arg("inputs"), array_arg("truth"), array_arg("texts"),
             array_arg("cosines"), nb::arg("visual"), nb::arg("semantic"), array_arg("adapter_mean").none(), nb::arg("loss"),
             nb::arg("constants"), nb::arg("weights"), nb::arg("split"), array_arg("parameters"),
             array_arg("first"), array_arg("second"), array_arg("schedule"), nb::arg("beta2"),
             nb::arg("epsilon"), array_arg("losses"), nb::arg("instructions"), WithoutGil());
}

}  // namespace endoshot
