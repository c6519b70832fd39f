"""torchvision's DenseNets, and their fused kernels in kernels/dense."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from endoshot.engine.backbones.base import FusedBackbone, KernelError, Operands, Tensors, autocast
from endoshot.kernels.dense.bf16_timing import bf16_lead
from endoshot.kernels.dense.cases import NAMES, case_error, make_case
from endoshot.kernels.dense.layout import BOTTLENECK, STEM, backbone_shapes, dense_blocks
from endoshot.kernels.dense.native import NativePrimitives
from endoshot.kernels.dense.pass_case import pass_errors
from endoshot.kernels.dense.primitives import Primitives
from endoshot.kernels.dense.schedule import Schedule
from endoshot.kernels.gather import IMAGENET
from endoshot.kernels.layout import Shapes

NORM_BIAS, STEM_BIAS = 1.0, 0.5


@dataclass(frozen=True)
class DenseNet(FusedBackbone):
    layers: tuple[int, ...]
    """In each dense block."""

    normalization = IMAGENET
    stride = 32
    least_size_alone = 61  # leaves the last batch norm 2 x 2 values a channel; it cannot train on one

    @property
    def width(self) -> int:
        return dense_blocks(self.layers)[-1].channels

    def shapes(self) -> tuple[Shapes, Shapes]:
        return backbone_shapes(self.layers)

    def initialize(self, tensors: Tensors, random: torch.Generator) -> None:
        """As torchvision does: He's normal for convolutions, and batch norms that change nothing."""
        for name, tensor in tensors.items():
            if tensor.dim() == 4:
                tensor.copy_(torch.randn(tensor.shape, generator=random) * math.sqrt(2 / tensor[0].numel()))
            else:
                tensor.fill_(name.endswith((".weight", ".running_var")))

    def kept_values(self, size: int, backend: str) -> float:
        side = size / 4
        values = 3 * STEM * (2 * side) ** 2
        for block in dense_blocks(self.layers):
            kept = 2.5 * block.channels + BOTTLENECK * (block.layers + 1)
            if backend != "fused":  # each layer's concatenation, its normalised copy, and gradients
                kept += sum(2.5 * channels + BOTTLENECK for _, channels in block.named_layers())
            values += kept * side * side
            side /= 2
        return values

    def module(self) -> nn.Module:
        from torchvision import models  # takes seconds, and `fused` does without it

        return models.DenseNet(block_config=self.layers).features

    @staticmethod
    def features(module: nn.Module, images: Tensor) -> Tensor:
        with autocast(images):
            maps: Tensor = module(images.permute(0, 3, 1, 2))
        return maps.relu().float().mean((2, 3))

    def own_name(self, published: str) -> str:
        """torchvision's published files name a dense layer's parts `norm.1` and `conv.2`."""
        return re.sub(r"\.(norm|conv)\.([12])\.", r".\1\2.", published)

    def checking_weights(self) -> Tensors:
        """Batch-norm biases that leave fewer ReLUs near their kink, where rounding tips them.

        With larger ones no ReLU would cut, and the next norm would cancel the bias and so its gradient. With none,
        the next norms would cancel norm0's scale. The max pool lifts the stem's values, so its bias is smaller.
        """
        return {
            name: torch.full(size, STEM_BIAS if name == "features.norm0.bias" else NORM_BIAS)
            for name, size in self.shapes()[0].items()
            if name.endswith(".bias")
        }

    def fused(self, operands: Operands, threads: int, tiles: dict[str, int]) -> Schedule:
        return Schedule(primitives_for(operands.images.device, threads, tiles), self.layers, *operands)

    def tune(self, operands: Operands) -> dict[str, Any]:
        from endoshot.kernels.dense.gpu.tuning import tune

        return tune(self.fused(operands, threads=1, tiles={}))

    def kernel_errors(
        self, device: torch.device, dtype: torch.dtype, threads: int, tiles: dict[str, int]
    ) -> Iterator[KernelError]:
        primitives = primitives_for(device, threads, tiles)
        for name in NAMES:
            case = make_case(name, 3, 14, 14, 160, dtype, device)
            yield KernelError(f"dense block: {name}", case_error(primitives, case))
        for chosen in each_tuned_tile(tiles):
            errors = pass_errors(primitives_for(device, threads, chosen), dtype, device)
            tensor, error = max(errors.items(), key=itemgetter(1))
            yield KernelError("dense block: whole passes", error, tensor)

    def try_bf16(self) -> tuple[dict[str, float], float]:
        primitives = NativePrimitives(1)
        errors = {n: case_error(primitives, make_case(n, 2, 6, 6, 64, torch.bfloat16, "cpu")) for n in NAMES}
        return errors, bf16_lead(primitives)


def primitives_for(device: torch.device, threads: int, tiles: dict[str, int]) -> Primitives:
    if device.type == "cuda":
        from endoshot.kernels.dense.gpu.primitives import TritonPrimitives

        return TritonPrimitives(tiles)
    return NativePrimitives(threads)


def each_tuned_tile(tiles: dict[str, int]) -> list[dict[str, int]]:
    """Choices for maps of any size that between them use every tile in `tiles`, whose keys name a size."""
    used: dict[str, set[int]] = {}
    for key, index in tiles.items():
        used.setdefault(key.partition("/")[0], set()).add(index)
    turns = range(max(map(len, used.values()), default=1))
    return [{name: sorted(indices)[turn % len(indices)] for name, indices in used.items()} for turn in turns]
