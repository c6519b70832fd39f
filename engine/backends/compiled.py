"""The backbone of the `compiled` back end: torchvision's DenseNet under torch.compile."""

import torch
from torch import Tensor

from endoshot.engine.backends.compiler import compiled
from endoshot.engine.backends.stock import stock_backbone, stock_features
from endoshot.engine.buffers import Buffers
from endoshot.engine.jobs import Shape
from endoshot.kernels.dense.layout import dense_blocks


class CompiledBackbone:
    def __init__(self, shape: Shape, buffers: Buffers) -> None:
        self._images = buffers.images
        # The module updates copies of the running statistics. Given inputs that it mutates and that share one
        # storage, the compiler would check every pair of them for overlap.
        statistics = buffers.statistics_layout.views(buffers.statistics)
        copies = {name: view.clone() for name, view in statistics.items()}
        self._statistics, self._copies = list(statistics.values()), list(copies.values())
        self._module = stock_backbone(shape.layers, buffers.layout.views(buffers.parameters) | copies)
        named = dict(self._module.named_parameters(prefix="features"))
        gradients = buffers.layout.views(buffers.gradients)
        self._parameters, self._gradients = list(named.values()), [gradients[name] for name in named]
        self.feature_gradient = buffers.parameters.new_zeros(
            shape.batch, dense_blocks(shape.layers)[-1].channels
        )
        self._pending: list[Tensor] = []

    def forward(self, training: bool) -> Tensor:
        torch._foreach_copy_(self._copies, self._statistics)
        features = compiled(stock_features)(self._module.train(training), self._images)
        if training:
            self._pending = [features]
        return features

    def backward(self) -> None:
        gradients = torch.autograd.grad(self._pending.pop(), self._parameters, self.feature_gradient)
        # A foreach copy becomes one launch per tensor unless all strides agree, so copy flat memory.
        torch._foreach_copy_([_flat(own) for own in self._gradients], [_flat(new) for new in gradients])
        torch._foreach_copy_(self._statistics, self._copies)


def _flat(tensor: Tensor) -> Tensor:
    return tensor.permute(0, 2, 3, 1).reshape(-1) if tensor.dim() == 4 else tensor
