"""The step that `compiled` and `fused` share: our kernels around a backbone, with nothing read by the host."""

import torch
from torch import Tensor

from endoshot.engine import metrics
from endoshot.engine.backbones.base import Passes
from endoshot.engine.backends.base import Backend
from endoshot.engine.backends.buffers import Buffers
from endoshot.engine.backends.torch_compile import compiled
from endoshot.engine.model.heads import Head
from endoshot.engine.settings import Settings
from endoshot.kernels.adam import adam_step


class FastBackend(Backend):
    capturable = True
    macro_f1 = staticmethod(metrics.macro_f1)

    def __init__(self, buffers: Buffers, backbone: Passes | None, compile_heads: bool) -> None:
        """Without a `backbone`, the store holds features."""
        losses = compiled(Head.losses) if compile_heads else Head.losses
        super().__init__(buffers, losses, buffers.shape.loss.function(reference=False))
        self._backbone = backbone
        gradients = buffers.layout.views(buffers.gradients)
        self._head_gradients = [gradients[name] for name in self._head_parameters]

    def restart(self, settings: Settings, step: int) -> None:
        """All state is in the buffers."""

    def learn(self, frames: Tensor, plan: Tensor, truth: Tensor) -> Tensor:
        b = self._buffers
        features = self._features(frames, plan, training=True)
        leaves: list[Tensor] = list(self._head_parameters.values())
        targets = list(self._head_gradients)
        if self._backbone is not None:
            features = features.detach().requires_grad_()
            leaves.append(features)
            targets.append(self._backbone.feature_gradient)
        parts = self._losses(features, truth, b.split)
        gradients = torch.autograd.grad(parts, leaves, b.loss_weights, materialize_grads=True)
        torch._foreach_copy_(targets, list(gradients))
        if self._backbone is not None:
            self._backbone.backward()
        adam_step(b.parameters, b.gradients, b.first_moment, b.second_moment, b.schedule, b.step)
        return parts.detach()

    def _features(self, frames: Tensor, plan: Tensor, training: bool) -> Tensor:
        batch = self._buffers.images
        self._buffers.shape.backbone.gather(frames, plan, batch)
        return batch if self._backbone is None else self._backbone.forward(training=training)
