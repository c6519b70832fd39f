"""The step that `compiled` and `fused` share: our kernels around a backbone, with nothing read by the host."""

import torch
from torch import Tensor

from endoshot.engine import metrics
from endoshot.engine.backbones.base import Passes
from endoshot.engine.backends.buffers import Buffers
from endoshot.engine.backends.torch_compile import compiled
from endoshot.engine.model.method import class_scores, losses
from endoshot.engine.settings import Settings
from endoshot.kernels.adam import adam_step
from endoshot.kernels.gather import gather
from endoshot.kernels.ranking import ranking_loss

Backbone = Passes  # the released name


class FastBackend:
    capturable = True
    macro_f1 = staticmethod(metrics.macro_f1)
    evaluate = staticmethod(metrics.evaluate)

    def __init__(self, buffers: Buffers, backbone: Passes, compile_heads: bool) -> None:
        self._buffers, self._backbone = buffers, backbone
        self._heads = {
            name: torch.nn.Parameter(view) for name, view in buffers.heads(buffers.parameters).items()
        }
        self._head_gradients = list(buffers.heads(buffers.gradients).values())
        self._losses = compiled(losses) if compile_heads else losses

    def restart(self, settings: Settings, step: int) -> None:
        """All state is in the buffers."""

    def learn(self, frames: Tensor, plan: Tensor, truth: Tensor) -> Tensor:
        b = self._buffers
        gather(frames, plan, b.images, b.colours)
        features = self._backbone.forward(training=True).detach().requires_grad_()
        parts = self._losses(self._heads, features, b.texts, truth, b.margin, b.split, ranking_loss)
        gradients = torch.autograd.grad(parts, [features, *self._heads.values()], b.loss_weights)
        torch._foreach_copy_([self._backbone.feature_gradient, *self._head_gradients], list(gradients))
        self._backbone.backward()
        adam_step(b.parameters, b.gradients, b.first_moment, b.second_moment, b.schedule, b.step)
        return parts.detach()

    @torch.no_grad()
    def score(self, frames: Tensor, plan: Tensor) -> Tensor:
        gather(frames, plan, self._buffers.images, self._buffers.colours)
        return class_scores(self._heads, self._backbone.forward(training=False), self._buffers.vectors)
