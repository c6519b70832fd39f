"""The backbone of the `compiled` back end: its stock module under torch.compile."""

import torch
from torch import Tensor

from endoshot.engine.backbones.base import PREFIX, in_backbone
from endoshot.engine.backends.buffers import Buffers
from endoshot.engine.backends.torch_compile import compiled


class CompiledBackbone:
    def __init__(self, buffers: Buffers) -> None:
        shape = buffers.shape
        self._images, self._features = buffers.images, shape.backbone.features
        # The module updates copies of the running statistics. Given inputs that it mutates and that share one
        # storage, the compiler would check every pair of them for overlap.
        views = buffers.statistics_layout.views(buffers.statistics)
        statistics = {name: view for name, view in views.items() if in_backbone(name)}
        copies = {name: view.clone() for name, view in statistics.items()}
        self._statistics, self._copies = list(statistics.values()), list(copies.values())
        self._module = shape.backbone.module_over(buffers.layout.views(buffers.parameters) | copies)
        named = {name: p for name, p in self._module.named_parameters(prefix=PREFIX) if p.requires_grad}
        gradients = buffers.layout.views(buffers.gradients)
        self._parameters, self._gradients = list(named.values()), [gradients[name] for name in named]
        self.feature_gradient = buffers.parameters.new_zeros(shape.batch, shape.backbone.width)
        self._pending: list[Tensor] = []

    def forward(self, training: bool) -> Tensor:
        _copy(self._copies, self._statistics)
        features = compiled(self._features)(self._module.train(training), self._images)
        if training:
            self._pending = [features]
        return features

    def backward(self) -> None:
        gradients = torch.autograd.grad(
            self._pending.pop(), self._parameters, self.feature_gradient, materialize_grads=True
        )
        # A foreach copy becomes one launch per tensor unless all strides agree, so copy flat memory.
        torch._foreach_copy_([_flat(own) for own in self._gradients], [_flat(new) for new in gradients])
        _copy(self._statistics, self._copies)


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:  # a network without batch norms has no statistics
        torch._foreach_copy_(targets, sources)


def _flat(tensor: Tensor) -> Tensor:
    return tensor.permute(0, 2, 3, 1).reshape(-1) if tensor.dim() == 4 else tensor
