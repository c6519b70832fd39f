"""A small random backbone, to check an implementation that merges calls across primitives."""

import math

import torch
from torch import Tensor

from endoshot.kernels.compare import tensor_errors
from endoshot.kernels.dense.layout import backbone_shapes
from endoshot.kernels.dense.primitives import Primitives
from endoshot.kernels.dense.reference import ReferencePrimitives
from endoshot.kernels.dense.schedule import Schedule
from endoshot.kernels.layout import Layout


def pass_errors(
    primitives: Primitives,
    dtype: torch.dtype,
    device: torch.device | str,
    layers: tuple[int, ...] = (4, 2),
    batch: int = 3,
    size: int = 36,
) -> dict[str, float]:
    """The error against the reference of the features, of each running statistic and of each gradient.

    Both backward passes start from the forward pass of `primitives`. No ReLU can then fall differently, so
    the gradients' errors are those of rounding alone, without a network's amplification.
    """
    random = torch.Generator().manual_seed(0)
    layout, running = map(Layout, backbone_shapes(layers))
    parameters = layout.zeros()
    for name, view in layout.views(parameters).items():
        if view.dim() == 4:
            view.normal_(0, math.sqrt(2 / view[0].numel()), generator=random)
        else:
            view.normal_(name.endswith("weight"), 0.2, generator=random)
    # Unless ReLUs cut some of the pool's maxima, the next norms cancel this one, and its gradients are all rounding.
    layout.views(parameters)["features.norm0.bias"].sub_(1.5)
    images = torch.randn(batch, size, size, 3, generator=random).to(device, dtype)
    gradients, statistics = layout.zeros(device), running.zeros(device)
    schedule = Schedule(primitives, layers, images, parameters.to(device), gradients, statistics)
    schedule.feature_gradient.copy_(torch.randn(schedule.features.shape, generator=random))

    def forward(by: Primitives) -> dict[str, Tensor]:
        schedule.primitives = by
        statistics.fill_(1)
        evaluated = schedule.forward(training=False).clone()
        statistics.zero_()
        features = schedule.forward(training=True).clone()
        return {"features": features, "features in evaluation": evaluated} | running.views(statistics.clone())

    def backward(by: Primitives) -> dict[str, Tensor]:
        schedule.primitives = by
        gradients.fill_(math.nan)
        schedule.backward()
        return layout.views(gradients.clone())

    want = forward(ReferencePrimitives())
    errors, got = tensor_errors(forward(primitives), want), backward(primitives)
    schedule.primitives = primitives
    schedule.forward(training=True)
    return errors | tensor_errors(got, backward(ReferencePrimitives()))
