"""The places of named tensors in a flat buffer."""

import math

import torch
from torch import Tensor

ALIGNMENT = 16  # elements; keeps every tensor fit for vector loads in fp32 and bf16

Shapes = dict[str, tuple[int, ...]]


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
        """Every tensor, in torch's shape, as a view of `flat`. That may have a first axis of replicates."""
        views, axis = {}, flat.shape[:-1]
        for name, shape in self.shapes.items():
            piece = flat.narrow(-1, self.offsets[name], math.prod(shape))
            if len(shape) == 4:
                views[name] = piece.view(*axis, shape[0], *shape[2:], shape[1]).movedim(-1, -3)
            else:
                views[name] = piece.view(axis + shape)
        return views
