"""The step that `compiled` and `fused` share: our kernels around a backbone, with nothing read by the host."""

import torch
from torch import Tensor

from endoshot.engine import metrics
from endoshot.engine.backbones.base import Passes
from endoshot.engine.backends.bound_head import BoundHead
from endoshot.engine.backends.buffers import Buffers
from endoshot.engine.backends.torch_compile import compiled
from endoshot.engine.model.heads import Head
from endoshot.engine.settings import Settings
from endoshot.kernels.adam import adam_step


class FastBackend:
    capturable = True
    macro_f1 = staticmethod(metrics.macro_f1)

    def __init__(self, buffers: Buffers, backbone: Passes | None, compile_heads: bool) -> None:
        """Without a `backbone`, the store holds features."""
        self._buffers, self._backbone = buffers, backbone
        formula = compiled(Head.losses) if compile_heads else Head.losses
        self.head = BoundHead(buffers, reference=False, formula=formula)
        self._head_gradients = list(buffers.heads(buffers.gradients).values())

    def restart(self, settings: Settings, step: int) -> None:
        """All state is in the buffers."""

    def learn(self, frames: Tensor, plan: Tensor, truth: Tensor) -> Tensor:
        b = self._buffers
        features = self._features(frames, plan, training=True)
        leaves: list[Tensor] = list(self.head.parameters.values())
        targets = list(self._head_gradients)
        if self._backbone is not None:
            features = features.detach().requires_grad_()
            leaves.append(features)
            targets.append(self._backbone.feature_gradient)
        parts = self.head.losses(features, truth, b.split)
        gradients = torch.autograd.grad(parts, leaves, b.loss_weights, materialize_grads=True)
        torch._foreach_copy_(targets, list(gradients))
        if self._backbone is not None:
            self._backbone.backward()
        adam_step(b.parameters, b.gradients, b.first_moment, b.second_moment, b.schedule, b.step)
        return parts.detach()

    @torch.no_grad()
    def score(self, frames: Tensor, plan: Tensor) -> Tensor:
        return self.head.scores(self._features(frames, plan, training=False))

    def _features(self, frames: Tensor, plan: Tensor, training: bool) -> Tensor:
        batch = self._buffers.images
        self._buffers.shape.backbone.gather(frames, plan, batch)
        return batch if self._backbone is None else self._backbone.forward(training=training)
