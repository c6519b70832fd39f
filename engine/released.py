"""The release's calls that take a DenseNet's layers, on today's backbones. moves.py gives them their old paths."""

from typing import Any

from torch import Tensor, nn

from endoshot.engine.backbones import DENSENETS, PAPER_BACKBONE, find_backbone
from endoshot.engine.backbones.base import Tensors
from endoshot.engine.backbones.densenet import DenseNet, primitives_for
from endoshot.engine.backends.buffers import Buffers
from endoshot.engine.device.machine import Compute
from endoshot.engine.model.weights import draw_weights, flat_layouts
from endoshot.engine.plan.jobs import LaneShape
from endoshot.kernels.dense.primitives import Primitives
from endoshot.kernels.dense.schedule import Schedule
from endoshot.kernels.layout import Layout


def _densenet(layers: tuple[int, ...] | DenseNet) -> DenseNet:
    if isinstance(layers, DenseNet):  # a Shape that is being copied
        return layers
    names = {known: name for name, known in DENSENETS.items()}
    return DenseNet(names.get(tuple(layers), f"densenet{tuple(layers)}"), tuple(layers))


class Shape(LaneShape):
    def __new__(
        cls,
        layers: tuple[int, ...],
        batch: int,
        size: int,
        width: int,
        classes: int,
        seen: int,
        texts: int,
        steps: int,
        epochs: int,
        scored: int,
        *later: Any,
    ) -> "Shape":
        sizes = batch, size, width, classes, seen, texts, steps, epochs, scored
        return cls._make(LaneShape(_densenet(layers), *sizes, *later))


def model_layouts(layers: tuple[int, ...], width: int) -> tuple[Layout, Layout]:
    return flat_layouts(_densenet(layers), width)


def initialize(tensors: Tensors, seed: int, replicate: int) -> None:
    draw_weights(find_backbone(PAPER_BACKBONE), tensors, seed, replicate)  # the same for every DenseNet


def stock_backbone(layers: tuple[int, ...], tensors: dict[str, Tensor]) -> nn.Module:
    return _densenet(layers).module_over(tensors)


stock_features = DenseNet.features


def device_primitives(compute: Compute) -> Primitives:
    return primitives_for(compute.device, compute.threads, compute.tiles)


def fused_backbone(
    shape: LaneShape, compute: Compute, buffers: Buffers, primitives: Primitives | None = None
) -> Schedule:
    return Schedule(primitives or device_primitives(compute), shape.layers, *buffers.operands)
