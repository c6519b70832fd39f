"""A DenseNet's tensors under torchvision's names, and their places in a flat buffer."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

STEM, GROWTH, BOTTLENECK = 64, 32, 128
ALIGNMENT = 16  # elements; keeps every tensor fit for vector loads in fp32 and bf16

Shapes = dict[str, tuple[int, ...]]


class Block(NamedTuple):
    """A dense block, which starts with `inputs` channels and adds GROWTH per layer."""

    number: int
    inputs: int
    layers: int

    @property
    def channels(self) -> int:
        return self.inputs + GROWTH * self.layers

    @property
    def transition(self) -> str:
        return f"features.transition{self.number}"

    def named_layers(self) -> Iterator[tuple[str, int]]:
        """Each layer's name and the number of channels that it reads."""
        for layer in range(self.layers):
            yield f"features.denseblock{self.number}.denselayer{layer + 1}", self.inputs + GROWTH * layer


def dense_blocks(layers: tuple[int, ...]) -> list[Block]:
    """The blocks of a DenseNet with this many layers in each, such as (6, 12, 24, 16)."""
    blocks: list[Block] = []
    for number, count in enumerate(layers, 1):
        blocks.append(Block(number, blocks[-1].channels // 2 if blocks else STEM, count))
    return blocks


def backbone_shapes(layers: tuple[int, ...]) -> tuple[Shapes, Shapes]:
    """The shapes of the parameters and of the running statistics, in torchvision's order."""
    parameters: Shapes = {"features.conv0.weight": (STEM, 3, 7, 7)}
    statistics: Shapes = {}

    def norm(name: str, channels: int) -> None:
        parameters[f"{name}.weight"] = parameters[f"{name}.bias"] = (channels,)
        statistics[f"{name}.running_mean"] = statistics[f"{name}.running_var"] = (channels,)

    norm("features.norm0", STEM)
    *_, last = blocks = dense_blocks(layers)
    for block in blocks:
        for name, channels in block.named_layers():
            norm(f"{name}.norm1", channels)
            parameters[f"{name}.conv1.weight"] = (BOTTLENECK, channels, 1, 1)
            norm(f"{name}.norm2", BOTTLENECK)
            parameters[f"{name}.conv2.weight"] = (GROWTH, BOTTLENECK, 3, 3)
        if block is not last:
            norm(f"{block.transition}.norm", block.channels)
            parameters[f"{block.transition}.conv.weight"] = (block.channels // 2, block.channels, 1, 1)
    norm("features.norm5", last.channels)
    return parameters, statistics


class Layout:
    """Named tensors one after another in a flat buffer. Convolution weights lie channels-last."""

    def __init__(self, shapes: Shapes) -> None:
        self.shapes = shapes
        self.offsets: dict[str, int] = {}
        self.size = 0
        for name, shape in shapes.items():
            self.offsets[name] = self.size
            self.size += math.ceil(math.prod(shape) / ALIGNMENT) * ALIGNMENT

    def zeros(self, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.zeros(self.size, device=device, dtype=dtype)

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """Every tensor, in torch's shape, as a view of `flat`."""
        views = {}
        for name, shape in self.shapes.items():
            piece = flat[self.offsets[name] :][: math.prod(shape)]
            if len(shape) == 4:
                views[name] = piece.view(shape[0], *shape[2:], shape[1]).permute(0, 3, 1, 2)
            else:
                views[name] = piece.view(shape)
        return views
