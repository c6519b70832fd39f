// One step of Adam over flat buffers. kernels/adam.py gives the formula.
#include <cmath>

#include "arrays.h"

namespace endoshot {
namespace {

void adam(const Array<float, -1>& parameters, const Array<const float, -1>& gradients,
          const Array<float, -1>& first, const Array<float, -1>& second,
          const Array<const float, -1, 4>& schedule, int64_t step, double beta2, float epsilon, int threads) {
  const size_t size = parameters.shape(0);
  require(has_shape(gradients, size) && has_shape(first, size) && has_shape(second, size),
          "adam takes four buffers of one length");
  require(threads > 0, "adam needs at least one thread");
  if (step < 0 || static_cast<size_t>(step) >= schedule.shape(0))
    throw std::out_of_range("the step is outside Adam's schedule");

  float *parameter = parameters.data(), *mean = first.data(), *square = second.data();
  const float* raw_gradient = gradients.data();
  const float* row = schedule.data() + 4 * step;
  // Subtracted in double: in float, 1 - 0.999 is off in its fifth digit.
  const float keep = static_cast<float>(beta2), admit = static_cast<float>(1 - beta2);

#pragma omp parallel num_threads(threads) firstprivate(epsilon)
  {
    const float step_size = row[0], blend = row[1], correction = row[2], decay = row[3];
#pragma omp for simd schedule(static)
    for (size_t i = 0; i < size; ++i) {
      const float gradient = raw_gradient[i] + decay * parameter[i];
      mean[i] += blend * (gradient - mean[i]);
      square[i] = keep * square[i] + admit * gradient * gradient;
      parameter[i] -= step_size * mean[i] / (std::sqrt(square[i]) * correction + epsilon);
    }
  }
}

}  // namespace

void bind_adam(nb::module_& module) {
  module.def("adam", &adam, array_arg("parameters"), array_arg("gradients"), array_arg("first"),
             array_arg("second"), array_arg("schedule"), nb::arg("step"), nb::arg("beta2"),
             nb::arg("epsilon"), nb::arg("threads"), WithoutGil());
}

}  // namespace endoshot
