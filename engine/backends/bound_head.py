"""A lane's head and loss, on its buffers."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from endoshot.engine.backbones.base import in_backbone
from endoshot.engine.backends.buffers import Buffers
from endoshot.engine.model.method import class_scores, losses


class BoundHead:
    def __init__(
        self, buffers: Buffers, reference: bool = False, formula: Callable[..., Tensor] = losses
    ) -> None:
        """`formula` is `losses`, perhaps compiled."""
        self._buffers, self._formula, shape = buffers, formula, buffers.shape
        self.parameters = {
            name: nn.Parameter(view) for name, view in buffers.heads(buffers.parameters).items()
        }
        others = buffers.statistics_layout.views(buffers.statistics)
        self.tensors = {
            name: view for name, view in others.items() if not in_backbone(name)
        } | self.parameters
        self._mapper, self._loss = (
            shape.head.mapper(self.tensors, shape.widths),
            shape.loss.function(reference),
        )

    def losses(self, features: Tensor, truth: Tensor, split: Tensor) -> Tensor:
        b = self._buffers
        self._set_mode(training=True)
        return self._formula(
            self.tensors, features, b.texts, truth, b.margin, split, self._loss, self._mapper
        )

    @torch.no_grad()
    def scores(self, features: Tensor) -> Tensor:
        self._set_mode(training=False)
        return class_scores(self.tensors, features, self._buffers.vectors, self._mapper)

    def _set_mode(self, training: bool) -> None:
        if isinstance(self._mapper, nn.Module) and self._mapper.training != training:
            self._mapper.train(training)
