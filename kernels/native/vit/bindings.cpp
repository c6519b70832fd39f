// Checks the arguments of a transformer's operations, and passes them to this processor's kernels.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <map>

#include "../arrays.h"
#include "../dense/scratch.h"
#include "kernels.h"

namespace endoshot {
namespace {

using namespace vit;
using Rows = nb::ndarray<float, nb::ndim<2>, nb::device::cpu>;

// `instructions` is one of `instruction_sets()`.
const Kernels& find_kernels(const std::string& instructions, const std::string& precision) {
  using Three = std::map<std::string, const Kernels*>;
  std::map<std::string, Three> usable;
  const auto offer = [&](const char* name, const Kernels& fp32, const Kernels& bf16, const Kernels& int8) {
    usable[name] = {{"fp32", &fp32}, {"bf16", &bf16}, {"int8", &int8}};
  };
  offer("portable", portable_fp32, portable_bf16, portable_int8);
#ifdef ENDOSHOT_SANITIZE
  offer("portable16", portable16_fp32, portable16_bf16, portable16_int8);
#endif
#ifdef ENDOSHOT_X86
  const Kernels& bytes = __builtin_cpu_supports("avx512vnni") ? avx512_int8 : avx2_int8;
  if (__builtin_cpu_supports("avx2")) offer("avx2", avx2_fp32, avx2_bf16, avx2_int8);
  if (__builtin_cpu_supports("avx512f")) offer("avx512", avx512_fp32, avx2_bf16, bytes);
  if (__builtin_cpu_supports("avx512bf16")) offer("avx512bf16", avx512_fp32, avx512_bf16, bytes);
  if (dense::has_tiles()) offer("amx", avx512_fp32, amx_bf16, bytes);
#endif
  const Kernels* found = usable[instructions][precision];
  require(found, "this processor lacks that instruction set, or there is no such precision");
  return *found;
}

Team& this_thread() {
  thread_local dense::Scratch scratch;
  return scratch.emptied();
}

Matrix matrix(const Rows& array) {
  const Matrix found{array.data(), Index(array.shape(0)), Index(array.shape(1)), array.stride(0)};
  require(array.size() > 0 && (found.columns == 1 || array.stride(1) == 1), "a matrix needs contiguous rows");
  return found;
}

void linear(const Kernels& kernels, const Rows& x, const Array<const int32_t, -1, -1, -1>& weights,
            const Array<const float, -1>& gain, const Array<const float, -1>& bias, std::optional<float> epsilon,
            int activation, bool adds, const Rows& out) {
  const Index blocks = (x.shape(1) + kBlock - 1) / kBlock, columns = weights.shape(0) * kernels.panel;
  require(has_shape(weights, weights.shape(0), blocks * kernels.block_words, kernels.panel),
          "the weights are not packed for these inputs and kernels");
  require(has_shape(gain, blocks * kBlock) && has_shape(bias, columns) && has_shape(out, x.shape(0), columns),
          "gain, bias and out must have the padded sizes of the weights");
  require(activation >= 0 && activation <= int(Activation::kQuickGelu), "there is no such activation");
  const Linear layer{reinterpret_cast<const uint32_t*>(weights.data()), gain.data(), bias.data(),
                     epsilon.value_or(-1), Activation(activation), adds};
  kernels.linear(this_thread(), matrix(x), layer, matrix(out));
}

void attention(const Kernels& kernels, const Rows& qkv, Index heads, const Rows& out) {
  require(heads > 0 && out.shape(1) % heads == 0 && qkv.shape(1) == 3 * out.shape(1),
          "qkv must be three times as wide as out, and the heads must divide that");
  require(out.shape(0) <= qkv.shape(0), "out has more rows than there are tokens");
  kernels.attention(this_thread(), matrix(qkv), heads, matrix(out));
}

}  // namespace

void bind_vit(nb::module_& module) {
  nb::class_<Kernels>(module, "VitKernels")
      .def_ro("panel", &Kernels::panel)
      .def_ro("narrow_sum", &Kernels::narrow_sum)
      .def_ro("levels", &Kernels::levels)
      .def("linear", linear, array_arg("x"), array_arg("weights"), array_arg("gain"), array_arg("bias"),
           nb::arg("epsilon").none(), nb::arg("activation"), nb::arg("adds"), array_arg("out"), WithoutGil())
      .def("attention", attention, array_arg("qkv"), nb::arg("heads"), array_arg("out"), WithoutGil());
  module.def("vit_kernels", find_kernels, nb::rv_policy::copy);
}

}  // namespace endoshot
