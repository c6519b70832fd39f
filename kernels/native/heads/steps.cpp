// Compiled once per instruction set: STEPS names the result, and LANES is the floats in a vector. As in
// dense/kernels.cpp, all else has internal linkage and uses no standard template.
#include "steps.h"

#include "linear.h"
#include "losses.h"

namespace endoshot::heads {
namespace {

// A head's activations for `count` rows, and their gradients.
struct Pass {
  Pass(Mlp mlp, Index count, Index inputs, Scratch& scratch) : mlp(mlp), slopes(scratch.zeros(count * kTileRows)) {
    for (Index i = 0; i <= mlp.depth; ++i) {
      values[i] = Rows(scratch, count, i ? mlp.layers[i - 1].outputs : inputs);
      gradients[i] = Rows(scratch, count, values[i].length);
    }
  }

  const Rows& output() const { return values[mlp.depth]; }
  const Rows& output_gradient() const { return gradients[mlp.depth]; }

  void forward(const float* parameters) const {
    for (Index i = 0; i < mlp.depth; ++i)
      heads::forward(mlp.layers[i], parameters, values[i], values[i + 1], i + 1 < mlp.depth);
  }

  void backward(const Adam& adam) const {
    for (Index i = mlp.depth - 1; i >= 0; --i) {
      const Rows &x = values[i], &dx = gradients[i];
      heads::backward(mlp.layers[i], adam, x, gradients[i + 1], i ? &dx : nullptr, slopes);
      for (Index at = 0; i && at < x.count * x.stride; at += kLanes)
        vec(dx.data + at) = vec(x.data + at) > 0 ? vec(dx.data + at) : Vec{};
    }
  }

  Mlp mlp;
  float* slopes;
  Rows values[kMostLayers + 1], gradients[kMostLayers + 1];
};

inline void to_adapter_input(float* x, const Rows& mean) {
  to_unit(x, x, mean.length);
  add_scaled(x, -1, mean[0], mean.length);
  to_unit(x, x, mean.length);
  const float scale = __builtin_sqrtf(mean.length);
  for (Index i = 0; i < mean.length; i += kLanes) vec(x + i) *= scale;
}

}  // namespace

void STEPS(const Task& task, Scratch& scratch) {
  const Pass visual(task.visual, task.batch, task.features, scratch);
  const Pass semantic(task.semantic, task.classes, task.width, scratch);
  const Rows &inputs = visual.values[0], &frames = visual.output();
  const Losses losses(task, frames.length, scratch);
  semantic.values[0].fill(task.texts);
  const Rows mean(scratch, 1, task.features);
  const Index adapted = task.adapter_mean ? task.batch : 0;
  if (adapted) mean.fill(task.adapter_mean);
  for (Index step = 0; step < task.steps; ++step) {
    inputs.fill(task.inputs + step * task.batch * task.features);
    for (Index b = 0; b < adapted; ++b) to_adapter_input(inputs[b], mean);
    visual.forward(task.parameters);
    for (Index b = 0; b < adapted; ++b) add_scaled(frames[b], 1, inputs[b], frames.length);
    semantic.forward(task.parameters);
    losses(frames, semantic.output(), task.truth + step * task.batch * task.seen, task.losses + 3 * step,
           visual.output_gradient(), task.semantic.depth ? &semantic.output_gradient() : nullptr);

    const float* row = task.schedule + 4 * step;
    // Subtracted in double: in float, 1 - 0.999 is off in its fifth digit.
    const Adam adam{task.parameters, task.first, task.second, row[0], row[1], row[2], row[3],
                    static_cast<float>(task.beta2), static_cast<float>(1 - task.beta2), task.epsilon};
    semantic.backward(adam);
    visual.backward(adam);
  }
}

}  // namespace endoshot::heads
