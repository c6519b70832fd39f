// One step of Adam over flat buffers. kernels/adam.py gives the formula.
#include <cmath>

#include "arrays.h"

namespace endoshot {
namespace {

// Roots and quotients bound this loop at 4 floats a vector. Every width rounds alike, as nothing is
// contracted.
#ifdef ENDOSHOT_X86
__attribute__((target_clones("avx512f", "avx2", "default")))
#endif
void update(float* parameter, const float* raw_gradient, float* mean, float* square, size_t size,
            const float* row, double beta2, float epsilon) {
  // Subtracted in double: in float, 1 - 0.999 is off in its fifth digit.
  const float keep = static_cast<float>(beta2), admit = static_cast<float>(1 - beta2);
  const float step_size = row[0], blend = row[1], correction = row[2], decay = row[3];
#pragma omp simd
  for (size_t i = 0; i < size; ++i) {
    const float gradient = raw_gradient[i] + decay * parameter[i];
    mean[i] += blend * (gradient - mean[i]);
    square[i] = keep * square[i] + admit * gradient * gradient;
    parameter[i] -= step_size * mean[i] / (std::sqrt(square[i]) * correction + epsilon);
  }
}

void adam(const Array<float, -1>& parameters, const Array<const float, -1>& gradients,
          const Array<float, -1>& first, const Array<float, -1>& second,
          const Array<const float, -1, 4>& schedule, int64_t step, double beta2, float epsilon, int threads) {
  const size_t size = parameters.shape(0);
  require(has_shape(gradients, size) && has_shape(first, size) && has_shape(second, size),
          "adam takes four buffers of one length");
  require(threads > 0, "adam needs at least one thread");
  if (step < 0 || static_cast<size_t>(step) >= schedule.shape(0))
    throw std::out_of_range("the step is outside Adam's schedule");

  const float* row = schedule.data() + 4 * step;
  const size_t shares = threads;
#pragma omp parallel for num_threads(threads) schedule(static)
  for (size_t share = 0; share < shares; ++share) {
    const size_t begin = size * share / shares, end = size * (share + 1) / shares;
    update(parameters.data() + begin, gradients.data() + begin, first.data() + begin, second.data() + begin,
           end - begin, row, beta2, epsilon);
  }
}

}  // namespace

void bind_adam(nb::module_& module) {
  module.def("adam", &adam, array_arg("parameters"), array_arg("gradients"), array_arg("first"),
             array_arg("second"), array_arg("schedule"), nb::arg("step"), nb::arg("beta2"),
             nb::arg("epsilon"), nb::arg("threads"), WithoutGil());
}

}  // namespace endoshot
